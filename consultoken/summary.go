package consultoken

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// summary is what an owner shows of its state. It is never changed, so reading
// it does not wait for the owner, which may be waiting for the disk.
type summary struct {
	empty, started bool
	held           []*Token
	totals         Totals
	// debt is nil, or an [ErrOwed].
	debt   error
	loans  map[string]loan
	checks map[instanceKey]string
}

// Totals counts a node's tokens.
type Totals struct {
	// Held tokens are in use, or kept because Nomad may use them. Owed ones are to be logged out.
	Held, Owed int
	// OwedSince is the earliest time at which one of the owed tokens was marked
	// for logout.
	OwedSince time.Time
}

func (t *Totals) add(more Totals) {
	if t.Owed == 0 || more.Owed > 0 && more.OwedSince.Before(t.OwedSince) {
		t.OwedSince = more.OwedSince
	}
	t.Held, t.Owed = t.Held+more.Held, t.Owed+more.Owed
}

func (s *state) summarize() *summary {
	toLogOut, settled, reason := s.debt()
	sum := &summary{
		empty:   settled && !s.started && len(s.tokens)+len(s.registrations) == 0,
		started: s.started, loans: s.currentLoans(), checks: s.checkInstances(),
	}
	for _, e := range s.tokens {
		if e.stage == owed {
			sum.totals.add(Totals{Owed: 1, OwedSince: e.since})
			continue
		}
		if sum.totals.Held++; e.stage != adopted {
			sum.held = append(sum.held, e.Token)
		}
	}
	if !settled {
		sum.debt = fmt.Errorf("%w for allocation %s (%d to log out)", ErrOwed, s.allocID, toLogOut)
		if reason != nil {
			sum.debt = fmt.Errorf("%w: %w", sum.debt, reason)
		}
	}
	return sum
}

func (m *Manager) summaryOf(allocID string) *summary {
	m.mu.Lock()
	defer m.mu.Unlock()
	if o := m.owners[allocID]; o != nil {
		return o.summary.Load()
	}
	return &summary{empty: true}
}

// summaries yields each allocation's ID and summary. The loop must not call the manager.
func (m *Manager) summaries(yield func(string, *summary) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for allocID, o := range m.owners {
		if !yield(allocID, o.summary.Load()) {
			return
		}
	}
}

// Allocations returns the IDs of the allocations that have tokens or unfinished
// clean-up, sorted.
func (m *Manager) Allocations() []string {
	all := maps.Collect(m.summaries)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(allocID string) bool { return all[allocID].empty })
}

// Held returns the allocation's recorded tokens that are not marked for logout,
// oldest first.
func (m *Manager) Held(allocID string) (tokens []Token) {
	for _, token := range m.summaryOf(allocID).held {
		tokens = append(tokens, *token)
	}
	return tokens
}

// Started reports whether the allocation has had all its tokens once, in this
// process or an earlier one, and has not ended since.
func (m *Manager) Started(allocID string) bool { return m.summaryOf(allocID).started }

// Totals counts the tokens of all allocations.
func (m *Manager) Totals() (totals Totals) {
	for _, sum := range m.summaries {
		totals.add(sum.totals)
	}
	return totals
}
