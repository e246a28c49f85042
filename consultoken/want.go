package consultoken

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// Want is something that an allocation wants: a [Claim], [Update], [Start],
// [Stop], [Pause], [End] or [Revoke].
type Want interface{ apply(*allocation) condition }

// Wait waits until a [Want] is met, or has failed. If ctx ends first, the work goes on.
type Wait func(ctx context.Context) error

// Want says what an allocation wants from now on, and returns at once.
func (m *Manager) Want(allocID string, want Want) Wait { return m.change(allocID, want.apply) }

func (m *Manager) change(allocID string, apply func(*allocation) condition) Wait {
	a := m.lock(allocID)
	if a == nil {
		return func(context.Context) error { return ErrClosed }
	}
	defer a.unlock()
	c := apply(a)
	return func(ctx context.Context) error { return a.await(ctx, c) }
}

func met(err error) condition { return func() (bool, error) { return true, err } }

// Claim makes the caller the allocation's host, in the place of any other, and even if
// the allocation was taken for ended. It asks nothing of Consul until a [Start].
type Claim struct {
	JWTs JWTSource
	// Publish is handed all wanted tokens, in the order wanted, whenever they change;
	// never concurrently, and only with tokens that are in the ledger. A token that
	// is replaced stays valid until Publish has returned nil. It may be nil.
	Publish func([]Token) error
	// KeepReplaced is for a host that may go on using a token after it was handed
	// the next. A replaced token then stays until it expires or the allocation ends.
	KeepReplaced bool
	// OnDemand is for a host that hands tokens out with [Manager.Token]. After the first
	// start, a token is then only kept up while a live secret or a registration needs it.
	OnDemand bool
}

func (w Claim) apply(a *allocation) condition {
	a.leave(ErrStopped)
	if a.phase == ended {
		clear(a.issued)
		a.enter(idle)
	}
	a.host, a.stopping, a.startErr = &w, false, nil
	return met(nil)
}

// Update says which tokens the allocation needs. While it runs, the wait is for the
// tokens that are new. An error names one that is missing, and takes no other away.
type Update struct{ Specs []Spec }

func (w Update) apply(a *allocation) condition {
	if a.host != nil {
		a.setWant(w.Specs)
	}
	return func() (bool, error) {
		if a.phase != running || a.stopping {
			return true, nil
		}
		published, dropped := map[Key]bool{}, false
		for _, e := range a.published {
			published[e.Spec.Key], dropped = true, dropped || a.logins[e.Spec.Key] == nil
		}
		needed := a.needed()
		passing, lasting := a.missing(func(key Key) bool { return published[key] || !needed(key) })
		if passing == nil && !dropped && !a.republish && !a.publishing.busy {
			return true, lasting
		}
		if reason := cmp.Or(lasting, a.publishing.err, passing); reason != nil {
			return false, fmt.Errorf("%w: %w", ErrStillTrying, reason)
		}
		return false, ErrStillTrying
	}
}

// Start gets the wanted tokens, publishes them, and keeps them up from then on.
//
// A first start is all or nothing: an error leaves no token, except those that
// [Manager.Token] has handed out. If the allocation has started before, its tasks may
// be running. Start then waits up to 5 s for Consul to confirm or replace the
// tokens in the ledger, publishes what it has, and fails only if Publish does.
type Start struct {
	// Running says that the tasks run already, whatever the ledger knows.
	Running bool
}

func (w Start) apply(a *allocation) condition {
	if a.host == nil || a.stopping && !a.started {
		return met(ErrStopped)
	}
	if a.phase == idle {
		if w.Running && !a.started {
			a.started = true
			a.version++
		}
		a.enter(starting)
		if a.started {
			a.enter(restoring)
		}
		a.work, a.cancelWork = context.WithCancel(a.manager.ctx)
		a.startErr, a.published, a.republish = nil, nil, true
		a.forgetFailures()
		for _, e := range a.tokens {
			e.checked, e.checkAt = time.Time{}, time.Now()
		}
	}
	return func() (bool, error) { return a.phase != starting && a.phase != restoring, a.startErr }
}

// Stop says that the tasks are being stopped. It ends a [Start] that is waiting for
// Consul. Published tokens stay, and are still replaced, for the tasks that drain.
type Stop struct{}

func (Stop) apply(a *allocation) condition {
	a.stopping = true
	return met(nil)
}

// Pause ends the host's claim, and keeps the tokens for the next. The wait is for a Publish that is under way.
type Pause struct{}

func (Pause) apply(a *allocation) condition {
	a.leave(ErrStopped)
	return func() (bool, error) { return !a.publishing.busy, nil }
}

func (a *allocation) leave(reason error) {
	a.cancelWork()
	if a.phase == starting || a.phase == restoring {
		a.startErr = reason
	}
	if a.phase != ended {
		a.enter(idle)
	}
	a.host, a.published, a.want, a.logins = nil, nil, nil, nil
}

// End is for an allocation that has ended. It removes the services, and only then
// logs the tokens out. A wait that ends sooner gives [ErrCleanUpPending].
type End struct {
	// Tenancies are where to look for services, besides those that the ledger knows.
	Tenancies []consulhttp.Tenancy
}

func (w End) apply(a *allocation) condition {
	all := slices.Clone(w.Tenancies)
	for _, e := range a.tokens {
		if e.stage != logoutPending && e.Spec.ID != "" {
			all = append(all, e.tenancy())
		}
	}
	for _, r := range a.registrations {
		if !slices.ContainsFunc(all, r.isIn) {
			all = append(all, r.Tenancy)
		}
	}
	for _, tenancy := range all {
		if a.manager.config.Services != nil && a.manager.client(tenancy.Cluster) != nil && a.removals[tenancy] == nil {
			a.removals[tenancy] = &task{}
		}
	}
	a.leave(ErrStopped)
	if a.phase != ended {
		a.enter(ended)
	}
	return Revoke{}.apply(a)
}

// Revoke is like [End], but leaves the services alone, since the allocation may still run.
type Revoke struct{}

func (Revoke) apply(a *allocation) condition {
	a.leave(ErrStopped)
	a.started = false
	a.version++
	clear(a.registrations)
	if a.phase != ended {
		clear(a.issued)
	}
	a.forgetFailures()
	for _, e := range a.tokens {
		a.release(e)
	}
	return a.cleanedUp
}

// Drain waits until the clean-up of the given allocations, or of all, has finished; see [ErrCleanUpPending].
func (m *Manager) Drain(ctx context.Context, allocIDs ...string) error {
	var known []string
	m.read(func(s *state) { known = append(known, s.id) }, allocIDs...)
	var errs []error
	for _, allocID := range known {
		errs = append(errs, m.change(allocID, func(a *allocation) condition { return a.cleanedUp })(ctx))
	}
	return errors.Join(errs...)
}

// cleanedUp is met once no logout or removal is left, and no login can still bring one.
func (s *state) cleanedUp() (bool, error) {
	tokens, reason := 0, error(nil)
	for _, t := range s.removals {
		reason = cmp.Or(reason, t.err)
	}
	for _, e := range s.tokens {
		if e.stage == logoutPending {
			tokens, reason = tokens+1, cmp.Or(reason, e.err)
		}
	}
	for _, count := range s.loginsOut {
		tokens += count
	}
	if tokens+len(s.removals) == 0 && !s.publishing.busy && s.isSaved() {
		return true, nil
	}
	err := fmt.Errorf("%w for allocation %s (%d to log out)", ErrCleanUpPending, s.id, tokens)
	if reason != nil {
		err = fmt.Errorf("%w: %w", err, reason)
	}
	return false, err
}
