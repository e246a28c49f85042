package consultoken

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/consulhook/consulhook/internal/ledger"
)

// TokenState says what has become of a token. Its values are stable.
type TokenState string

// The states of a token.
const (
	// StateOriginal is a token as Nomad got it.
	StateOriginal TokenState = "original"
	// StateReplaced is one that was replaced on time, so that its secret stands for the replacement.
	StateReplaced TokenState = "replaced"
	// StateManaged is one that Nomad never saw: a replacement, or that of a service added in place.
	StateManaged TokenState = "managed"
	// StateDeleted is one that was deleted, or whose workload lost another token that way.
	StateDeleted TokenState = "deleted"
	// StateLoggedOut is one that its holder has logged out.
	StateLoggedOut TokenState = "logged-out"
	// StateExpired is one that has expired with no replacement.
	StateExpired TokenState = "expired"
	// StateMissing is one that is wanted, but whose login fails.
	StateMissing TokenState = "missing"
	// StateLogoutPending is one that is still to be logged out.
	StateLogoutPending TokenState = "logout-pending"
)

// Status is what a node knows of an allocation. It holds no secret.
type Status struct {
	ID, Namespace, JobID string
	// Started says that it has had all its tokens once, in this process or an earlier one, and has not ended.
	Started bool
	// Starting says that a first start is under way.
	Starting bool
	// StartErr is why the last start failed, at FailedAt.
	StartErr error
	FailedAt time.Time
	// Tokens has those that the node holds, and those whose secrets Nomad still has.
	Tokens []TokenStatus
	// Instances are the IDs of the recorded registrations.
	Instances []string
	// CleanUpSince is when the oldest unfinished logout or removal was due, or zero.
	CleanUpSince time.Time
	// CleanUpErr and LedgerErr say why the last try failed, if it did.
	CleanUpErr, LedgerErr error
}

// TokenStatus describes one token.
type TokenStatus struct {
	Key        Key
	AccessorID string
	AuthMethod string
	Expires    time.Time
	State      TokenState
	// Live says that Consul should have the token, and that it is not marked for logout.
	Live bool
	// Issued says that Nomad has its secret.
	Issued bool
	// Fallback and Adopted say that it came from [Manager.Exchange] or [Manager.Adopt].
	Fallback, Adopted bool
	// Err is why the last request about it, or the login for its replacement, failed.
	Err error
	// UpkeepFailsSince is set while it cannot be replaced, or its service cannot be registered with it.
	UpkeepFailsSince time.Time
}

// Status describes an allocation, and reports whether the ledger should have a record of it.
func (m *Manager) Status(allocID string) (status Status, recorded bool) {
	m.read(func(s *state) { status, recorded = s.status(), !s.isEmpty() }, allocID)
	return status, recorded
}

// Statuses describes the allocations that have tokens or unfinished clean-up, sorted by ID.
func (m *Manager) Statuses() (all []Status) {
	m.read(func(s *state) {
		if !s.isEmpty() {
			all = append(all, s.status())
		}
	})
	return all
}

// ReadStatuses is [Manager.Statuses] for a ledger that no manager has open. It changes nothing.
func ReadStatuses(ledgerPath string) ([]Status, []ledger.Damage, error) {
	contents, err := ledger.Read(ledgerPath)
	if err != nil {
		return nil, nil, err
	}
	states, err := restore(contents)
	all := make([]Status, len(states))
	for i, s := range states {
		all[i] = s.status()
	}
	return all, contents.Damaged, err
}

// Tokens returns the tokens that are held for an allocation, oldest first.
func (m *Manager) Tokens(allocID string) (tokens []Token) {
	m.read(func(s *state) {
		for _, e := range s.tokens {
			if e.stage == held {
				tokens = append(tokens, e.Token)
			}
		}
	}, allocID)
	return tokens
}

func (s *state) status() Status {
	status := Status{ID: s.id, Started: s.started, Starting: s.phase == starting, LedgerErr: s.saving.err}
	status.Namespace, status.JobID = s.job()
	if s.startErr != nil {
		status.StartErr, status.FailedAt = s.startErr, s.since
	}
	for _, t := range s.removals {
		status.CleanUpSince, status.CleanUpErr = s.since, cmp.Or(status.CleanUpErr, t.err)
	}
	repeats := map[string]task{}
	for key, r := range s.registrations {
		status.Instances = append(status.Instances, key.id)
		if r.err != nil {
			repeats[r.Name] = r.task
		}
	}
	needed := sync.OnceValue(s.needed)
	secrets, current := map[string]*issued{}, s.current()
	for digest, secret := range s.issued {
		secrets[cmp.Or(secret.AccessorID, digest)] = secret
	}
	for _, e := range s.tokens {
		token := e.status(secrets[e.AccessorID], current[e.Spec.Key])
		delete(secrets, e.AccessorID)
		if t := s.logins[e.Spec.Key]; t != nil && current[e.Spec.Key] == e {
			repeat := repeats[e.Spec.Name]
			token.Err = cmp.Or(t.err, token.Err, repeat.err)
			if since := cmp.Or(t.failingSince, repeat.failingSince); !since.IsZero() && needed()(e.Spec.Key) {
				token.UpkeepFailsSince = since
			}
		}
		if e.stage == logoutPending {
			status.CleanUpErr = cmp.Or(status.CleanUpErr, e.err)
			if status.CleanUpSince.IsZero() || e.logoutAt.Before(status.CleanUpSince) {
				status.CleanUpSince = e.logoutAt
			}
		}
		status.Tokens = append(status.Tokens, token)
	}
	for _, id := range slices.Sorted(maps.Keys(secrets)) {
		if s.phase != ended {
			status.Tokens = append(status.Tokens, secrets[id].status(StateReplaced))
		}
	}
	for _, spec := range s.want {
		if err := s.logins[spec.Key].err; err != nil && current[spec.Key] == nil {
			status.Tokens = append(status.Tokens, TokenStatus{Key: spec.Key, State: StateMissing, Err: err})
		}
	}
	return status
}

// job returns the allocation's namespace and job, as far as any stamp says.
func (s *state) job() (namespace, jobID string) {
	if len(s.tokens) > 0 {
		return s.tokens[0].Spec.Stamp.Namespace, s.tokens[0].Spec.Stamp.JobID
	}
	if len(s.want) > 0 {
		return s.want[0].Stamp.Namespace, s.want[0].Stamp.JobID
	}
	return "", ""
}

func (e *entry) status(secret *issued, current *entry) TokenStatus {
	token := TokenStatus{Key: e.Spec.Key, AccessorID: e.AccessorID, State: StateManaged}
	if secret != nil {
		token = secret.status(StateOriginal)
	}
	expired := !e.Expires.IsZero() && !time.Now().Before(e.Expires)
	token.AuthMethod, token.Expires, token.Err = e.Spec.AuthMethod, e.Expires, e.err
	token.Live = e.logoutAt.IsZero() && !e.Gone && !expired
	switch {
	case !e.logoutAt.IsZero():
		token.State = StateLogoutPending
	case secret != nil && secret.isRevoked():
	case e.stage == held && current != e:
		token.State = StateReplaced
	case expired:
		token.State = StateExpired
	case e.Gone:
		token.State = StateDeleted
	}
	return token
}

// status describes a secret, with the given state unless it is revoked.
func (i *issued) status(state TokenState) TokenStatus {
	if i.LoggedOut {
		state = StateLoggedOut
	} else if i.Deleted {
		state = StateDeleted
	}
	return TokenStatus{Key: i.Key, AccessorID: i.AccessorID, State: state, Issued: true, Fallback: i.Fallback, Adopted: i.Adopted}
}
