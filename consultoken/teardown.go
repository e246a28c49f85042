package consultoken

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"
)

// ErrOwed says that a wait ended before the clean-up did. The [Manager] goes on
// with it, and so does the next one that opens the same ledger.
var ErrOwed = errors.New("clean-up in Consul is still owed")

// End is for an allocation that has ended. It closes its [Keeper], removes its
// services from the given places and from those of its tokens, and only then
// logs the tokens out. It waits for that until ctx ends; see [ErrOwed].
func (m *Manager) End(ctx context.Context, allocID string, places ...Place) error {
	return m.giveUp(ctx, allocID, func(a *account) {
		if m.services == nil {
			return
		}
		all := slices.Clone(places)
		for _, token := range a.held {
			if token.Spec.Instance != "" {
				all = append(all, token.place())
			}
		}
		for _, place := range all {
			if m.clients[place.Cluster] != nil && !slices.Contains(a.sweep, place) {
				a.sweep = append(a.sweep, place)
			}
		}
	})
}

// Revoke is like [Manager.End], but leaves the allocation's services alone.
func (m *Manager) Revoke(ctx context.Context, allocID string) error {
	return m.giveUp(ctx, allocID, func(*account) {})
}

// Drain waits until nothing is owed for any allocation; see [ErrOwed].
func (m *Manager) Drain(ctx context.Context) error {
	var errs []error
	for _, allocID := range m.Allocations() {
		errs = append(errs, m.await(ctx, allocID, (*account).settled))
	}
	return errors.Join(errs...)
}

func (m *Manager) giveUp(ctx context.Context, allocID string, prepare func(*account)) error {
	if err := m.enter(); err != nil {
		return err
	}
	defer m.calls.Done()
	m.closeKeeper(allocID)
	m.record(allocID, func(a *account) []change {
		prepare(a)
		return a.oweAll()
	})
	return m.await(ctx, allocID, (*account).settled)
}

func (a *account) oweAll() []change {
	a.started = false
	changes := []change{a.save()}
	for _, token := range a.held {
		changes = append(changes, a.owe(token))
	}
	a.hurry()
	return changes
}

// owe hands tokens over to be logged out.
func (m *Manager) owe(allocID string, tokens ...Token) {
	m.record(allocID, func(a *account) (changes []change) {
		for _, token := range tokens {
			changes = append(changes, a.owe(token))
			a.hurry()
		}
		return changes
	})
}

// record is update for clean-up, which a full disk must not stop.
func (m *Manager) record(allocID string, edit func(*account) []change) {
	if err := m.update(allocID, edit).wait(); err != nil {
		m.log.Error("clean-up goes on without its record", "alloc_id", allocID, "error", err)
	}
}

// hurry cuts short the wait before the next round.
func (a *account) hurry() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// repay works off an account's debt in rounds, until none is left.
func (m *Manager) repay(a *account, wake <-chan struct{}) {
	pause := newBackoff()
	since := time.Now()
	for {
		var sweep []Place
		var owed []Token
		// The debt is on disk before it is acted on, or a crash could revive a dead token.
		_ = m.update(a.allocID, func(a *account) []change {
			if !a.inDebt() {
				a.wake, a.lastErr = nil, nil
				return nil
			}
			sweep, owed = slices.Clone(a.sweep), slices.Collect(maps.Values(a.owed))
			return []change{a.save()}
		}).wait()
		if len(sweep)+len(owed) == 0 {
			return
		}
		if len(sweep) == 0 {
			since = time.Now()
		}
		err := m.round(a.allocID, sweep, owed, time.Since(since) > m.budget)
		if m.ctx.Err() != nil {
			return
		}
		if err == nil {
			continue
		}
		m.log.Warn("clean-up in Consul failed, and will be tried again", "alloc_id", a.allocID, "error", err)
		select {
		case <-m.ctx.Done():
			return
		case <-wake:
		case <-time.After(pause.NextBackOff()):
		}
	}
}

// round tries each debt once. Tokens wait for their cluster's services to go,
// unless those are overdue: a stuck instance must not make a token immortal.
func (m *Manager) round(allocID string, sweep []Place, owed []Token, overdue bool) error {
	swept, sweepErr := each(sweep, func(place Place) error {
		client, err := m.client(place.Cluster)
		if err != nil || m.services == nil {
			return err
		}
		return m.services.Remove(m.ctx, client, allocID, place)
	})
	wasSwept := func(place Place) bool { return slices.Contains(swept, place) }
	unswept := slices.DeleteFunc(sweep, wasSwept)
	owed = slices.DeleteFunc(owed, func(token Token) bool {
		return !overdue && slices.ContainsFunc(unswept, func(place Place) bool { return place.Cluster == token.Spec.Cluster })
	})
	gone, logoutErr := each(owed, func(token Token) error {
		client, err := m.client(token.Spec.Cluster)
		if err != nil {
			return err
		}
		return client.logout(m.ctx, token)
	})
	for _, token := range gone {
		m.log.Debug("logged out", "alloc_id", allocID, "workload", token.Spec.Key, "accessor_id", token.AccessorID)
	}
	err := cmp.Or(sweepErr, logoutErr)
	m.record(allocID, func(a *account) []change {
		a.lastErr = err
		a.sweep = slices.DeleteFunc(a.sweep, wasSwept)
		changes := []change{a.save()}
		for _, token := range gone {
			changes = append(changes, a.forget(token))
		}
		return changes
	})
	return err
}

// each runs do on all items at once. It returns those that succeeded, and the
// first error: the others usually say the same.
func each[T Place | Token](items []T, do func(T) error) (succeeded []T, first error) {
	errs := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { errs[i] = do(item) })
	}
	running.Wait()
	for i, err := range errs {
		if err == nil {
			succeeded = append(succeeded, items[i])
		} else if first == nil {
			first = err
		}
	}
	return succeeded, first
}
