package consultoken

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"
)

const (
	// restoreWait is how long a restart waits to hear that its tokens are alive.
	restoreWait = 5 * time.Second
	// rollbackWait is how long a failed start waits for its logouts.
	rollbackWait = 2 * time.Second
)

// Keeper keeps the tokens of one allocation. It is safe for concurrent use.
type Keeper struct {
	manager *Manager
	allocID string
	jwts    JWTSource
	publish func([]Token) error
}

// Keep returns the keeper of an allocation's tokens. There can be one at a time.
//
// It calls publish with all wanted tokens, in the order wanted, whenever they
// change; never concurrently, and only with tokens that are in the ledger. A
// token that is replaced stays valid until publish has returned nil.
func (m *Manager) Keep(allocID string, jwts JWTSource, publish func([]Token) error) (*Keeper, error) {
	k := &Keeper{m, allocID, jwts, publish}
	var refusal error
	err := m.do(allocID, func(o *owner) {
		switch {
		case o.keeper != nil:
			refusal = fmt.Errorf("the tokens of allocation %s already have a keeper", allocID)
		case len(o.places) > 0:
			refusal = fmt.Errorf("allocation %s has ended", allocID)
		default:
			o.keeper, o.endedAt = k, time.Time{}
		}
	})
	if err := cmp.Or(err, refusal); err != nil {
		return nil, err
	}
	return k, nil
}

// Reconcile is [Keeper.Want] and then [Keeper.Await].
func (k *Keeper) Reconcile(ctx context.Context, want []Spec) error {
	k.Want(want)
	return k.Await(ctx)
}

// Want says which tokens the allocation needs from now on, and returns at once.
// The keeper begins to act on it with the first [Keeper.Await].
func (k *Keeper) Want(want []Spec) {
	want = slices.Clone(want)
	k.manager.post(k.allocID, func(o *owner) {
		if o.keeper == k {
			o.setWant(want)
		}
	})
}

// Await waits until the published tokens are the wanted ones. The keeper keeps
// them so in the background until [Keeper.Close]. How Await fails depends on
// whether the allocation may be running:
//
//   - The first time, it is all or nothing: an error leaves no token.
//   - After a restart, it waits up to 5 s for Consul to confirm or replace the
//     tokens in the ledger, publishes what it then has, and fails only if publish does.
//   - Later, an error names a token that is still missing. The others stay, and
//     the keeper goes on trying.
func (k *Keeper) Await(ctx context.Context) error {
	var first *start
	if err := k.manager.do(k.allocID, func(o *owner) {
		if o.keeper == k && !o.running {
			first = o.begin()
		}
	}); err != nil {
		return err
	}
	if first == nil {
		return k.awaitChange(ctx)
	}
	defer context.AfterFunc(ctx, func() {
		k.manager.post(k.allocID, func(*owner) { first.interrupted = context.Cause(ctx) })
	})()
	if err := k.manager.await(context.Background(), k.allocID, func(o *owner) bool { return o.start != first }); err != nil {
		return err
	}
	if first.err != nil {
		rollback, cancel := context.WithTimeout(ctx, rollbackWait)
		defer cancel()
		_ = k.manager.awaitSettled(rollback, k.allocID) // What is left is retried in the background.
	}
	return first.err
}

// begin returns the start that is under way, or a new one.
func (o *owner) begin() *start {
	if o.start != nil {
		return o.start
	}
	o.start = &start{deadline: time.Now().Add(o.limits.budget)}
	if o.started {
		o.start = &start{restore: true, deadline: time.Now().Add(min(restoreWait, o.limits.budget))}
	}
	o.work, o.cancelWork = context.WithCancel(o.manager.ctx)
	o.published, o.republish, o.publishing = nil, true, task{}
	for _, e := range o.tokens {
		e.checkAt = time.Time{}
	}
	return o.start
}

// awaitChange waits for the tokens that are new, and not for any replacement.
func (k *Keeper) awaitChange(ctx context.Context) error {
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, k.manager.limits.budget)
	defer cancel()
	var passing, lasting error
	err := k.manager.await(ctx, k.allocID, func(o *owner) bool {
		if o.keeper != k {
			lasting = ErrClosed
			return true
		}
		published, dropped := map[Key]bool{}, false
		for _, e := range o.published {
			published[e.Spec.Key], dropped = true, dropped || o.logins[e.Spec.Key] == nil
		}
		passing, lasting = o.missing(func(key Key) bool { return published[key] })
		done := passing == nil && !dropped && !o.republish && !o.publishing.busy
		passing = cmp.Or(o.publishing.err, passing)
		return done
	})
	switch {
	case err == nil:
		return lasting
	case ctx.Err() == context.DeadlineExceeded && passing != nil:
		return fmt.Errorf("%w after %s: %w", ErrStillTrying, time.Since(began).Round(time.Second), cmp.Or(lasting, passing))
	}
	return fmt.Errorf("waiting for Consul: %w", err)
}

// Close stops the keeper and keeps its tokens. It may be called again, but not
// from publish.
func (k *Keeper) Close() {
	// A closed manager has closed its keepers.
	_ = k.manager.await(context.Background(), k.allocID, func(o *owner) bool { return o.keeper != k || o.closeKeeper() })
}

// closeKeeper returns false until a start and a publish that are under way have ended.
func (o *owner) closeKeeper() bool {
	if o.start != nil {
		o.start.interrupted = cmp.Or(o.start.interrupted, ErrClosed)
	}
	if o.start != nil || o.publishing.busy {
		return false
	}
	o.stopWork()
	o.keeper, o.published = nil, nil
	o.setWant(nil)
	return true
}
