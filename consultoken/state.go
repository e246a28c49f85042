package consultoken

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// phase is where an allocation is in its life. No host keeps a copy of it.
type phase int

const (
	// idle: no host has started it, its start has failed, or its host has left.
	idle phase = iota
	// starting: a first start, which is all or nothing.
	starting
	// restoring: a later start. Its tasks may be running, so nothing is taken from it.
	restoring
	running
	ended
)

// state is all that a node knows of one allocation.
type state struct {
	id     string
	limits limits

	phase phase
	// since is when the phase began.
	since time.Time
	// started is in the ledger: the allocation has had all its tokens once.
	started  bool
	startErr error
	// host is nil while nobody has claimed the allocation.
	host *Claim
	// stopping says that its tasks are being stopped, and closing that the manager is.
	stopping, closing bool

	want []Spec
	// logins has an element for each wanted key.
	logins map[Key]*task
	// loginsOut counts, by cluster, the logins that may still bring a token.
	loginsOut map[string]int
	// asked counts the callers that wait for a key's token.
	asked map[Key]int
	// tokens go from the oldest to the newest.
	tokens []*entry
	// issued holds the secrets that Nomad was handed, by their digests.
	issued map[string]*issued

	published []*entry
	// republish asks for a publish even if the tokens are the same.
	republish  bool
	publishing task

	registrations map[instanceKey]*registration
	// sending holds the instances that a request to the agent is about right now.
	sending map[instanceKey]bool
	// removals are where the services of an ended allocation must still be removed.
	removals map[consulhttp.Tenancy]*task

	// version grows with each change that the ledger must have, and saved is the one that it has.
	version, saved uint64
	saving         task
}

type limits struct {
	budget, checkEvery time.Duration
	// logins is how many one allocation may have under way on one cluster.
	logins int
}

// stage is how far a token has come.
type stage int

const (
	// unconfirmed tokens are not yet both in the ledger and read back from Consul.
	unconfirmed stage = iota
	held
	// fallback tokens are only kept until the end, and never replaced; see [Manager.Exchange].
	fallback
	logoutPending
)

// entry is a token that the allocation has.
type entry struct {
	Token
	stage stage
	// task is the one request that is about this token: a read, a look for its
	// instance, or its logout.
	task
	loginBegan time.Time
	// logoutAt is when the token was marked for logout, or is to be.
	logoutAt time.Time
	// checked is when Consul last confirmed the token, and checkAt when to ask again. Both may be zero.
	checked, checkAt time.Time
	recorded         bool
	// handedOut says that Nomad may have the secret.
	handedOut bool
	// unused says that the instance of a dropped service has gone.
	unused bool
}

// task is a piece of work that is tried until it succeeds.
type task struct {
	busy bool
	err  error
	// failingSince is when the first of the latest tries failed.
	failingSince, retryAt time.Time
	pause                 *backoff.ExponentialBackOff
}

// fail sets the next try, after about 40% of the time that the fault has lasted.
func (t *task) fail(err error, now time.Time) {
	if t.pause == nil || now.Sub(t.retryAt) > time.Minute {
		t.pause = &backoff.ExponentialBackOff{InitialInterval: 50 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 1.4, MaxInterval: 20 * time.Second}
	}
	t.err, t.failingSince, t.retryAt = err, cmp.Or(t.failingSince, now), now.Add(t.pause.NextBackOff())
}

// reset lets the next try come at once.
func (t *task) reset() { *t = task{busy: t.busy} }

func newState(allocID string) *state {
	return &state{
		id: allocID, loginsOut: map[string]int{}, asked: map[Key]int{}, issued: map[string]*issued{},
		registrations: map[instanceKey]*registration{}, sending: map[instanceKey]bool{}, removals: map[consulhttp.Tenancy]*task{},
	}
}

func (s *state) enter(p phase) { s.phase, s.since = p, time.Now() }

// isSaved reports whether there is no write to wait for. Nobody waits for a ledger that is failing.
func (s *state) isSaved() bool { return s.saved == s.version || s.saving.err != nil }

// isEmpty reports whether the ledger needs no record of the allocation.
func (s *state) isEmpty() bool {
	return !s.started && len(s.tokens)+len(s.registrations)+len(s.removals) == 0 && (len(s.issued) == 0 || s.phase == ended)
}

// forgetFailures gives all work that has failed a new chance.
func (s *state) forgetFailures() {
	s.publishing.reset()
	for _, t := range s.logins {
		t.reset()
	}
	for _, t := range s.removals {
		t.reset()
	}
	for _, e := range s.tokens {
		e.reset()
	}
}

// current returns the newest held token of each key.
func (s *state) current() map[Key]*entry {
	byKey := make(map[Key]*entry, len(s.tokens))
	for _, e := range s.tokens {
		if e.stage == held {
			byKey[e.Spec.Key] = e
		}
	}
	return byKey
}

// newest returns the newest held token that matches, or nil.
func (s *state) newest(match func(*entry) bool) *entry {
	for _, e := range slices.Backward(s.tokens) {
		if e.stage == held && match(e) {
			return e
		}
	}
	return nil
}

func (s *state) newestOf(key Key) *entry {
	return s.newest(func(e *entry) bool { return e.Spec.Key == key })
}

func (s *state) setWant(want []Spec) {
	before, current := s.logins, s.current()
	s.want, s.logins = make([]Spec, 0, len(want)), make(map[Key]*task, len(want))
	for _, spec := range want {
		if s.logins[spec.Key] != nil {
			continue
		}
		s.want = append(s.want, spec)
		s.logins[spec.Key] = cmp.Or(before[spec.Key], &task{})
		s.logins[spec.Key].reset()
		if e := current[spec.Key]; e != nil && e.Spec.Instance != spec.Instance {
			e.Spec.Instance, s.republish = spec.Instance, true
			s.version++
		}
	}
	for key, e := range current {
		e.unused = false
		// One that is dropped gets a last check, since its secret may come to stand for another token.
		if (before[key] == nil) != (s.logins[key] == nil) {
			e.checkAt = time.Now()
		}
	}
}

// needed says which of the wanted keys are worth a login; see [Claim.OnDemand].
func (s *state) needed() func(Key) bool {
	if s.host == nil || !s.host.OnDemand || s.phase == starting {
		return func(Key) bool { return true }
	}
	live, registered := map[Key]bool{}, map[instanceKey]bool{}
	for _, secret := range s.issued {
		live[secret.Key] = live[secret.Key] || secret.isSwappable()
	}
	for key, r := range s.registrations {
		registered[instanceKey{key.cluster, r.Name}] = true
	}
	return func(key Key) bool {
		return live[key] || s.asked[key] > 0 || key.Service && registered[instanceKey{key.Cluster, key.Name}]
	}
}

// missing returns why wanted keys have no token that fits: one temporary reason,
// and one permanent reason. Both are nil if no token is missing.
func (s *state) missing(fits func(Key) bool) (passing, lasting error) {
	unread := map[Key]error{}
	for _, e := range s.tokens {
		if e.stage != logoutPending && isTemporary(e.err) {
			unread[e.Spec.Key] = e.err
		}
	}
	var unanswered error
	for _, spec := range s.want {
		if fits(spec.Key) {
			continue
		}
		switch err := cmp.Or(unread[spec.Key], s.logins[spec.Key].err); {
		case err == nil && unanswered == nil:
			unanswered = spec.loginError(consulhttp.NewError(context.DeadlineExceeded))
		case isTemporary(err) && passing == nil:
			passing = spec.loginError(err)
		case err != nil && !isTemporary(err) && lasting == nil:
			lasting = spec.loginError(err)
		}
	}
	return cmp.Or(passing, unanswered), lasting
}
