package consultoken

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// endedMemory is how long the node remembers that an allocation has ended, so
// that it can turn away what Nomad still sends for it.
const endedMemory = 10 * time.Minute

// ErrOwed says that a wait ended before the clean-up did. The [Manager] goes on
// with it, and so does the next one that opens the same ledger.
var ErrOwed = errors.New("clean-up in Consul has not finished")

// End is for an allocation that has ended. It closes its [Keeper], removes its
// services from the given places and from those of its tokens, and only then
// logs the tokens out. It waits for that until ctx ends; see [ErrOwed].
func (m *Manager) End(ctx context.Context, allocID string, places ...consulhttp.Tenancy) error {
	return m.wantNothing(ctx, allocID, func(o *owner) {
		all := slices.Clone(places)
		for _, e := range o.tokens {
			if e.stage != owed && e.Spec.Instance != "" {
				all = append(all, e.place())
			}
		}
		for _, r := range o.registrations {
			if !slices.ContainsFunc(all, r.isIn) {
				all = append(all, consulhttp.Tenancy(r.Place))
			}
		}
		for _, place := range all {
			if _, none := m.services.(noServices); !none && m.clients[place.Cluster] != nil && o.places[place] == nil {
				o.places[place] = &task{}
			}
		}
		if o.endedAt.IsZero() {
			o.endedAt = time.Now()
		}
	})
}

// Revoke is like [Manager.End], but leaves the allocation's services alone.
func (m *Manager) Revoke(ctx context.Context, allocID string) error {
	return m.wantNothing(ctx, allocID, func(o *owner) { clear(o.loans) })
}

// Drain waits until the clean-up of every allocation has finished; see [ErrOwed].
func (m *Manager) Drain(ctx context.Context) error {
	var errs []error
	for _, allocID := range m.Allocations() {
		errs = append(errs, m.awaitSettled(ctx, allocID))
	}
	return errors.Join(errs...)
}

func (m *Manager) wantNothing(ctx context.Context, allocID string, prepare func(*owner)) error {
	if err := m.await(context.Background(), allocID, func(o *owner) bool {
		if !o.closeKeeper() {
			return false
		}
		prepare(o)
		o.started = false
		o.saveAllocation()
		for key := range o.registrations {
			o.forgetRegistration(key)
		}
		for _, t := range o.places {
			t.forgetFailures()
		}
		for _, e := range o.tokens {
			e.forgetFailures()
		}
		o.release(o.tokens, time.Now(), held, adopted)
		return true
	}); err != nil {
		return err
	}
	return m.awaitSettled(ctx, allocID)
}

func (m *Manager) awaitSettled(ctx context.Context, allocID string) error {
	// The summary says why the wait was not enough.
	_ = m.await(ctx, allocID, func(o *owner) bool {
		_, settled, _ := o.debt()
		return settled
	})
	return m.summaryOf(allocID).debt
}
