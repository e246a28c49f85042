package consultoken

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/ledger"
)

// state is all that a node knows of one allocation. Only the allocation's
// [owner] touches it.
type state struct {
	allocID string
	limits  limits

	want []Spec
	// start is not nil until the keeper's first publish, and running is true after it.
	start   *start
	running bool
	// started is in the ledger: the allocation has had all its tokens once.
	started bool
	// endedAt is zero unless the allocation has ended.
	endedAt time.Time

	// tokens go from the oldest to the newest.
	tokens []*entry
	logins map[Key]*task
	// loginsOut counts, by cluster, the logins that may still bring a token.
	loginsOut map[string]int

	published []*entry
	// republish asks for a publish even if the tokens are the same.
	republish  bool
	publishing task

	// places are where the services of an ended allocation must still be removed.
	places        map[consulhttp.Tenancy]*task
	registrations map[instanceKey]*registration
	// sending holds the instances that a request to the agent is about right now.
	sending map[instanceKey]bool
	loans   map[string]ledger.Loan

	// unsaved is what the ledger lacks, and dirty says that it has grown since the last try.
	unsaved ledger.Batch
	dirty   bool
}

type limits struct {
	budget, checkEvery time.Duration
	// logins is how many one allocation may have under way on one cluster.
	logins int
}

// start tracks the work up to a keeper's first publish.
type start struct {
	// restore says that the allocation may be running, so that nothing may be taken from it.
	restore     bool
	deadline    time.Time
	interrupted error
	// err is the outcome, once the state has let go of this start.
	err error
}

// stage is how far a token has come.
type stage int

const (
	// unconfirmed tokens have not been read back from Consul yet.
	unconfirmed stage = iota
	held
	// adopted tokens came from [Manager.Exchange]. They are only kept until the end.
	adopted
	// owed tokens are to be logged out.
	owed
)

type entry struct {
	// Summaries share the token, so only [entry.edit] may change it.
	*Token
	stage stage
	// task is the one request that is about this token: a read, a check for its
	// instance, or its logout.
	task
	// since is when the login began, or when the token became owed.
	since time.Time
	// checkAt is zero until Consul has confirmed the token to this keeper.
	checkAt  time.Time
	recorded bool
	// lent says that this process has handed the token to Nomad.
	lent bool
	// unused says that the instance of a dropped service has gone.
	unused bool
}

// edit gives the entry a copy of its token, and returns that.
func (e *entry) edit() *Token {
	e.Token = new(*e.Token)
	return e.Token
}

// task is a piece of work that is tried until it succeeds.
type task struct {
	busy    bool
	err     error
	retryAt time.Time
	pause   *backoff.ExponentialBackOff
}

// fail sets the next try, after about 40% of the time that the fault has lasted.
func (t *task) fail(err error, now time.Time) {
	if t.pause == nil || now.Sub(t.retryAt) > time.Minute {
		t.pause = &backoff.ExponentialBackOff{InitialInterval: 50 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 1.4, MaxInterval: 20 * time.Second}
	}
	t.err, t.retryAt = err, now.Add(t.pause.NextBackOff())
}

// forgetFailures lets the next try come at once.
func (t *task) forgetFailures() { *t = task{busy: t.busy} }

func newState(allocID string, limits limits) state {
	return state{
		allocID: allocID, limits: limits,
		logins: map[Key]*task{}, loginsOut: map[string]int{}, places: map[consulhttp.Tenancy]*task{},
		registrations: map[instanceKey]*registration{}, sending: map[instanceKey]bool{}, loans: map[string]ledger.Loan{},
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

// setWant gives every login that has failed a new chance.
func (s *state) setWant(want []Spec) {
	s.want = slices.Grow([]Spec(nil), len(want))
	current, logins := s.current(), make(map[Key]*task, len(want))
	for _, spec := range want {
		if logins[spec.Key] != nil {
			continue
		}
		s.want = append(s.want, spec)
		logins[spec.Key] = cmp.Or(s.logins[spec.Key], &task{})
		logins[spec.Key].forgetFailures()
		// A port label can change though the key stays.
		if e := current[spec.Key]; e != nil && e.Spec.Instance != spec.Instance {
			token := e.edit()
			token.Spec.Instance, token.Spec.Port, s.republish = spec.Instance, spec.Port, true
			s.saveToken(e)
		}
	}
	s.logins = logins
	for _, e := range s.tokens {
		e.unused = false
	}
}

func (s *state) add(e *entry) {
	if len(s.tokens) > 0 {
		e.edit().order = s.tokens[len(s.tokens)-1].order + 1
	}
	s.tokens = append(s.tokens, e)
	s.saveToken(e)
}

// release marks tokens for logout, if they are at one of the given stages.
func (s *state) release(tokens []*entry, now time.Time, stages ...stage) {
	for _, e := range tokens {
		if slices.Contains(stages, e.stage) {
			e.stage, e.since = owed, now
			e.forgetFailures()
			s.saveToken(e)
		}
	}
}

// missing returns why wanted keys have no usable token: one temporary reason,
// and one permanent reason. Both are nil if no token is missing.
func (s *state) missing(fit func(Key) bool) (passing, lasting error) {
	unread := map[Key]error{}
	for _, e := range s.tokens {
		if e.stage == unconfirmed && e.err != nil && temporary(e.err) {
			unread[e.Spec.Key] = e.err
		}
	}
	var unanswered error
	for _, spec := range s.want {
		if fit(spec.Key) {
			continue
		}
		switch err := cmp.Or(unread[spec.Key], s.logins[spec.Key].err); {
		case err == nil && unanswered == nil:
			unanswered = spec.loginError(consulhttp.NewError(context.DeadlineExceeded))
		case err != nil && temporary(err) && passing == nil:
			passing = spec.loginError(err)
		case err != nil && !temporary(err) && lasting == nil:
			lasting = spec.loginError(err)
		}
	}
	return cmp.Or(passing, unanswered), lasting
}

// debt returns how many tokens are still to be logged out, and the last reason
// why clean-up failed. The allocation is settled once no clean-up is left, and
// none can still arise.
func (s *state) debt() (tokens int, settled bool, reason error) {
	for _, t := range s.places {
		reason = cmp.Or(reason, t.err)
	}
	for _, e := range s.tokens {
		if e.stage == owed {
			tokens, reason = tokens+1, cmp.Or(reason, e.err)
		}
	}
	for _, count := range s.loginsOut {
		tokens += count
	}
	return tokens, tokens+len(s.places) == 0, reason
}
