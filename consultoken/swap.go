package consultoken

import (
	"context"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/redact"
)

// Expiry does not revoke a secret that Nomad holds, but deletion does. So a secret
// is sent as it is for as long as its own token should be alive, and stands for the
// replacement only from then on. Each token in between is checked when it is replaced,
// and once more just before it expires, when a deletion can still be told from expiry.
const (
	lastCheckBefore = 5 * time.Second
	swapBefore      = 2 * time.Second
	// checkGap joins many reasons to check a token into one check.
	checkGap = time.Second
	// serviceLogoutDelay lets an allocation's end show first. Nomad logs out before it has
	// deregistered the services, and Consul needs the token to take them out of the catalog.
	serviceLogoutDelay = 5 * time.Second
)

// Holder is the workload whose secret a caller has shown.
type Holder struct {
	AllocID string
	Key     Key
	// Token is what to send to Consul: the secret's own token, or its replacement. It is nil if there is neither.
	Token *Token
	// Revoked says that the secret is dead for good. LogoutPending says that Consul may not know that yet.
	Revoked, LogoutPending bool
	// Ended says that the allocation has.
	Ended bool
}

// Resolve says whose a secret is that was handed to Nomad, and which token it stands for now.
func (m *Manager) Resolve(secret redact.Secret) (holder Holder, ok bool) {
	a, i := m.lockHolder(secret)
	if a == nil {
		return holder, false
	}
	defer a.mu.Unlock()
	holder = Holder{AllocID: a.id, Key: i.Key, Revoked: i.isRevoked(), Ended: a.phase == ended}
	if i.isRevoked() {
		holder.LogoutPending = slices.ContainsFunc(a.tokens, func(e *entry) bool { return e.AccessorID == i.AccessorID && !e.Gone })
	}
	if !i.isSwappable() {
		return holder, true
	}
	e := a.newest(func(e *entry) bool { return e.AccessorID == i.AccessorID && !e.Gone && !e.isExpiring() })
	if e == nil {
		e = a.successor(i)
	}
	if e == nil {
		return holder, true
	}
	holder.Token = new(e.Token)
	// Consul judges this token with the request. The deletion of any other of the workload's counts too.
	for _, other := range a.tokens {
		if other != e && other.stage == held && other.Spec.Key == e.Spec.Key && !other.isExpiring() {
			a.checkSoon(other)
		}
	}
	return holder, true
}

// lockHolder returns the allocation of an issued secret with its lock held, or nil.
func (m *Manager) lockHolder(secret redact.Secret) (*allocation, *issued) {
	d := digest(secret)
	m.mu.Lock()
	a := m.issuedTo[d]
	m.mu.Unlock()
	if a == nil {
		return nil, nil
	}
	a.mu.Lock()
	if a.issued[d] == nil {
		a.mu.Unlock()
		return nil, nil
	}
	return a, a.issued[d]
}

// successor returns the token that a secret stands for once its own has expired, or nil.
func (s *state) successor(i *issued) *entry {
	e := s.newestOf(i.Key)
	if e == nil && i.Service {
		// Nomad uses one token for all services of a name, and that one's service was dropped.
		e = s.serviceTokens().of(instanceKey{cluster: i.Cluster}, i.Name)
	}
	if e == nil || e.Namespace != i.Namespace {
		return nil
	}
	return e
}

func (s *state) hasSwappable(key Key) bool {
	for _, i := range s.issued {
		if i.isSwappable() && (i.Key == key || i.Service && key.Service && i.Name == key.Name) {
			return true
		}
	}
	return false
}

// isExpiring asks both clocks, since the monotonic one stands still while the machine sleeps.
func (e *entry) isExpiring() bool {
	at, now := e.Expires.Add(-swapBefore), time.Now()
	return !e.Expires.IsZero() && (!now.Before(at) || !now.Round(0).Before(at))
}

// planCheck sets a token's next check. The current token gets routine ones, and so does
// an older one whose own secret Nomad holds. Any that a secret depends on gets a last one.
func (s *state) planCheck(e *entry) {
	e.checkAt = time.Time{}
	current, watched := s.newestOf(e.Spec.Key) == e, s.hasSwappable(e.Spec.Key) && !e.isExpiring()
	if current && s.logins[e.Spec.Key] != nil || watched && (current || e.handedOut) {
		e.checkAt = time.Now().Add(s.limits.checkEvery)
	}
	last := e.Expires.Add(-lastCheckBefore)
	if watched && last.After(time.Now()) && (e.checkAt.IsZero() || last.Before(e.checkAt)) {
		e.checkAt = last
	}
}

func (a *allocation) checkSoon(e *entry) {
	soon := e.checked.Add(checkGap)
	if !e.Gone && (e.checkAt.IsZero() || soon.Before(e.checkAt)) {
		e.checkAt = soon
		a.signal()
	}
}

// Refused says that Consul has refused a request with one of an allocation's tokens, which may be gone.
func (m *Manager) Refused(allocID, accessorID string) {
	m.change(allocID, func(a *allocation) condition {
		if e := a.newest(func(e *entry) bool { return e.AccessorID == accessorID }); e != nil {
			a.checkSoon(e)
		}
		return nil
	})
}

// lose is for a token that Consul no longer has. If it was deleted, the workload's
// secrets are dead for good, and its other tokens that Nomad may hold are logged out.
func (a *allocation) lose(e *entry) {
	if e.stage != held || e.Gone {
		return
	}
	e.Gone = true
	a.version++
	event := e.event(EventLoss)
	if event.expired && e != a.newestOf(e.Spec.Key) {
		return
	}
	a.emit(event)
	if event.expired || a.manager.config.SwapDeleted {
		return
	}
	for _, i := range a.issued {
		if i.isSwappable() && (i.Key == e.Spec.Key || a.successor(i) == e) {
			i.Deleted = true
		}
	}
	at := slices.Index(a.tokens, e)
	for i, other := range a.tokens {
		if other.stage == held && other.Spec.Key == e.Spec.Key && (i < at || i > at && other.handedOut) {
			a.release(other)
		}
	}
}

// Logout revokes a secret that was handed to Nomad, and with it the workload's other
// secrets and tokens. It waits for the ledger, and for one try to log out a task's
// token, until ctx ends. It reports false for a secret that it does not know.
func (m *Manager) Logout(ctx context.Context, secret redact.Secret) (allocID string, ok bool) {
	a, shown := m.lockHolder(secret)
	if a == nil {
		return "", false
	}
	// A secret that is dead already has no power over the tokens that came after it.
	all := shown.isSwappable()
	for _, i := range a.issued {
		i.LoggedOut = i.LoggedOut || i == shown || all && i.Key == shown.Key && !i.Fallback
	}
	at := time.Now()
	if shown.Service {
		at = at.Add(serviceLogoutDelay)
	}
	var ending []*entry
	for _, e := range a.tokens {
		if e.logoutAt.IsZero() && (e.AccessorID == shown.AccessorID || all && e.stage == held && e.Spec.Key == shown.Key) {
			e.logoutAt, ending = at, append(ending, e)
		}
	}
	a.version++
	version := a.version
	a.unlock()
	_ = a.await(ctx, func() (bool, error) { // The rest goes on in the background.
		underWay := !shown.Service && slices.ContainsFunc(ending, func(e *entry) bool { return e.err == nil && slices.Contains(a.tokens, e) })
		return (a.saved >= version || a.saving.err != nil) && (!underWay || a.phase == ended), nil
	})
	return a.id, true
}
