package consultoken

import (
	"context"
	"fmt"
)

// account is what a node holds and owes for one allocation. It mirrors the
// ledger, and goes on when the ledger cannot be written. Manager.mu guards it.
type account struct {
	allocID string
	// held and owed map accessor IDs to the tokens in use, and to those to log out.
	held, owed map[string]Token
	started    bool
	sweep      []Place

	keeper *Keeper
	// logins counts the requests whose reply may still bring a token.
	logins int
	// wake is not nil while a goroutine works off the debt.
	wake    chan struct{}
	lastErr error
	// changed is closed and replaced on each change.
	changed chan struct{}
}

type accounts map[string]*account

func (all accounts) open(allocID string) *account {
	if all[allocID] == nil {
		all[allocID] = &account{allocID: allocID, held: map[string]Token{}, owed: map[string]Token{}, changed: make(chan struct{})}
	}
	return all[allocID]
}

func (a *account) inDebt() bool { return len(a.owed) > 0 || len(a.sweep) > 0 }

func (a *account) settled() bool { return !a.inDebt() && a.logins == 0 }

func (a *account) empty() bool { return a.settled() && !a.started && len(a.held) == 0 }

// hold, owe, forget and save change the account, and return the same change for the ledger.

func (a *account) hold(token Token) change {
	a.held[token.AccessorID] = token
	return put(tokenBucket, tokenKey(a.allocID, token.AccessorID), recordOf(a.allocID, token, false))
}

func (a *account) owe(token Token) change {
	delete(a.held, token.AccessorID)
	a.owed[token.AccessorID] = token
	return put(tokenBucket, tokenKey(a.allocID, token.AccessorID), recordOf(a.allocID, token, true))
}

func (a *account) forget(token Token) change {
	delete(a.owed, token.AccessorID)
	return remove(tokenBucket, tokenKey(a.allocID, token.AccessorID))
}

func (a *account) save() change {
	if !a.started && len(a.sweep) == 0 {
		return remove(allocBucket, a.allocID)
	}
	record := allocRecord{Started: a.started}
	for _, place := range a.sweep {
		record.Sweep = append(record.Sweep, placeRecord(place))
	}
	return put(allocBucket, a.allocID, record)
}

// update edits an account and queues the same changes for the ledger in one
// step, so that both see all changes in the same order.
func (m *Manager) update(allocID string, edit func(*account) []change) *commit {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accounts.open(allocID)
	written := m.ledger.queue(edit(a)...)
	if a.inDebt() && a.wake == nil && m.ctx.Err() == nil {
		wake := make(chan struct{}, 1)
		a.wake = wake
		m.background.Go(func() { m.repay(a, wake) })
	}
	if a.empty() && a.wake == nil && a.keeper == nil {
		delete(m.accounts, allocID)
	}
	close(a.changed)
	a.changed = make(chan struct{})
	return written
}

// await waits until done holds for the account, or the account is gone.
func (m *Manager) await(ctx context.Context, allocID string, done func(*account) bool) error {
	for {
		m.mu.Lock()
		a := m.accounts[allocID]
		if a == nil || done(a) {
			m.mu.Unlock()
			return nil
		}
		changed := a.changed
		pending := fmt.Errorf("%w for allocation %s (%d to log out)", ErrOwed, allocID, len(a.owed)+a.logins)
		if a.lastErr != nil {
			pending = fmt.Errorf("%w: %w", pending, a.lastErr)
		}
		m.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return pending
		case <-m.ctx.Done():
			return pending
		}
	}
}
