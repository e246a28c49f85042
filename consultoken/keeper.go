package consultoken

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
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
	log     hclog.Logger

	ctx     context.Context
	cancel  context.CancelCauseFunc
	working sync.WaitGroup
	// turn admits one Reconcile at a time, and guards live.
	turn chan struct{}
	live bool

	// holdings belong to the first Reconcile, and from then on to the running pass.
	holdings holdings

	mu       sync.Mutex
	want     []Spec
	schedule schedule
}

// Keep returns the keeper of an allocation's tokens. There can be one at a time.
//
// It calls publish with all wanted tokens, in the order wanted, whenever they
// change; never concurrently, and only with tokens that are in the ledger. A
// token that is replaced stays valid until publish has returned nil.
func (m *Manager) Keep(allocID string, jwts JWTSource, publish func([]Token) error) (*Keeper, error) {
	if err := m.enter(); err != nil {
		return nil, err
	}
	defer m.calls.Done()
	k := &Keeper{
		manager:  m,
		allocID:  allocID,
		jwts:     jwts,
		log:      m.log.With("alloc_id", allocID),
		turn:     make(chan struct{}, 1),
		holdings: holdings{publish: publish, dead: map[string]bool{}},
		schedule: newSchedule(),
	}
	k.ctx, k.cancel = context.WithCancelCause(context.Background())
	var err error
	m.update(allocID, func(a *account) []change {
		switch {
		case m.closed:
			err = ErrClosed
		case a.keeper != nil:
			err = fmt.Errorf("the tokens of allocation %s already have a keeper", allocID)
		case len(a.sweep) > 0:
			err = fmt.Errorf("allocation %s has ended", allocID)
		default:
			a.keeper = k
			k.holdings.tokens = oldestFirst(a.held)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return k, nil
}

// Reconcile makes the published tokens the wanted ones, and keeps them so in the
// background until [Keeper.Close]. It is idempotent. How it fails depends on
// whether the allocation may be running:
//
//   - The first time, it is all or nothing: an error leaves no token.
//   - After a restart, it publishes what the ledger holds, waits up to 5 s for
//     Consul to confirm or replace that, and fails only if publish does.
//   - Later, an error names a token that is still missing. The others stay, and
//     the keeper goes on trying.
func (k *Keeper) Reconcile(ctx context.Context, want []Spec) error {
	if !k.begin() {
		return ErrClosed
	}
	defer k.working.Done()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(k.ctx, func() { cancel(ErrClosed) })()

	k.turn <- struct{}{}
	defer func() { <-k.turn }()
	want = distinct(want)
	switch {
	case k.live && k.satisfied(want):
		k.request(want, true)
		return nil
	case k.live:
		// Nomad registers services only after this returns, so it waits for no replacement.
		return k.change(ctx, want, k.manager.budget, func(o passOutcome) error { return o.lacking })
	case k.manager.Started(k.allocID):
		return k.restore(ctx, want)
	}
	return k.start(ctx, want)
}

// Close stops the keeper and keeps its tokens. It may be called again, but not
// from publish.
func (k *Keeper) Close() {
	k.mu.Lock()
	k.cancel(ErrClosed)
	k.schedule.stop()
	k.mu.Unlock()
	k.working.Wait()
	k.manager.update(k.allocID, func(a *account) []change {
		if a.keeper == k {
			a.keeper = nil
		}
		return nil
	})
}

// begin admits work, which must end with k.working.Done.
func (k *Keeper) begin() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.ctx.Err() != nil {
		return false
	}
	k.working.Add(1)
	return true
}

func distinct(want []Spec) []Spec {
	seen := make(map[Key]bool, len(want))
	return slices.DeleteFunc(slices.Clone(want), func(spec Spec) bool {
		repeated := seen[spec.Key]
		seen[spec.Key] = true
		return repeated
	})
}

func (k *Keeper) start(ctx context.Context, want []Spec) error {
	if err := k.obtainFirst(ctx, want); err != nil {
		k.holdings.tokens = nil
		k.manager.record(k.allocID, (*account).oweAll)
		wait, cancel := context.WithTimeout(ctx, rollbackWait)
		defer cancel()
		_ = k.manager.await(wait, k.allocID, (*account).settled) // What is left is retried in the background.
		return err
	}
	k.live = true
	k.request(want, true)
	return nil
}

func (k *Keeper) obtainFirst(ctx context.Context, want []Spec) error {
	budget, cancel := context.WithTimeout(ctx, k.manager.budget)
	defer cancel()
	// A crash during an earlier start may have left tokens, which are reused.
	_ = k.check(budget, want)
	missing := k.holdings.needed(want, time.Now())
	tokens, err := k.obtainAll(budget, missing)
	k.holdings.tokens = append(k.holdings.tokens, tokens...)
	switch {
	case err != nil && ctx.Err() != nil:
		return fmt.Errorf("logging in to Consul: %w", context.Cause(ctx))
	case err != nil && budget.Err() != nil:
		return fmt.Errorf("gave up after %s: %w", k.manager.budget, err)
	case err != nil:
		return err
	}
	err = k.manager.update(k.allocID, func(a *account) []change {
		a.started = true
		return []change{a.save()}
	}).wait()
	// A full disk must not fail an allocation that needs nothing new.
	if err != nil && len(missing) > 0 {
		return err
	}
	return k.holdings.publishWanted(want)
}

func (k *Keeper) restore(ctx context.Context, want []Spec) error {
	if err := k.holdings.publishWanted(want); err != nil {
		return err
	}
	k.live = true
	anyFault := func(o passOutcome) error { return worse(o.lacking, o.stale) }
	if err := k.change(ctx, want, min(restoreWait, k.manager.budget), anyFault); err != nil {
		k.log.Warn("going on with the tokens in the ledger", "error", err)
	}
	return nil
}

// change waits for a pass that leaves no fault, or one that will not pass.
func (k *Keeper) change(ctx context.Context, want []Spec, patience time.Duration, fault func(passOutcome) error) error {
	timeout := time.NewTimer(patience)
	defer timeout.Stop()
	var last error
	for result := k.request(want, false); ; result = result.next {
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for Consul: %w", context.Cause(ctx))
		case <-timeout.C:
			return fmt.Errorf("still trying after %s: %w", patience, cmp.Or(last, errors.New("no answer from Consul")))
		case <-result.done:
		}
		if last = fault(result.passOutcome); last == nil || !temporary(last) {
			return last
		}
	}
}
