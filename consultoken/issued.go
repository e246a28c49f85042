package consultoken

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/redact"
)

// freshFor is how long after Consul has confirmed a token it is handed out without another check.
const freshFor = 10 * time.Second

// issued is a secret that a Nomad client was handed in the answer to a login.
// That client cannot be handed a replacement, so the secret is recognized for
// as long as the allocation runs. It outlasts its token.
type issued struct {
	Key
	AccessorID string `json:"accessor_id,omitempty"`
	Namespace  string `json:"namespace,omitempty"`
	Fallback   bool   `json:"fallback,omitempty"`
	// Adopted says that Nomad got it before this host looked after the allocation.
	Adopted bool `json:"adopted,omitempty"`
	// Deleted and LoggedOut each make the secret dead for good.
	Deleted   bool `json:"deleted,omitempty"`
	LoggedOut bool `json:"logged_out,omitempty"`
}

func (i *issued) isRevoked() bool   { return i.Deleted || i.LoggedOut }
func (i *issued) isSwappable() bool { return !i.Fallback && !i.isRevoked() }

func digest(s redact.Secret) string {
	sum := sha256.Sum256([]byte(s.Reveal()))
	return hex.EncodeToString(sum[:])
}

func (a *allocation) issue(e *entry) *issued {
	d := digest(e.Secret)
	secret := a.issued[d]
	if secret == nil || secret.Fallback != (e.stage == fallback) {
		secret = cmp.Or(secret, &issued{Key: e.Spec.Key, AccessorID: e.AccessorID, Namespace: e.Namespace})
		secret.Fallback, a.issued[d] = e.stage == fallback, secret
		a.version++
		a.manager.mu.Lock()
		defer a.manager.mu.Unlock()
		a.manager.issuedTo[d] = a
	}
	return secret
}

// Token returns the current token of a key, for a host that can hand Nomad a token
// only once; see [Manager.Resolve]. It waits until Consul has confirmed that token,
// but not for the rest of a [Start], which the caller must have asked for.
func (m *Manager) Token(ctx context.Context, allocID string, key Key) (token Token, err error) {
	a := m.lock(allocID)
	if a == nil {
		return token, ErrClosed
	}
	a.asked[key]++
	since := time.Now().Add(-freshFor)
	if e := a.newestOf(key); e != nil && !e.logoutAt.IsZero() {
		a.release(e)
	} else if e != nil && (e.handedOut || e.checked.Before(since)) {
		since, e.checked, e.checkAt = time.Now(), time.Time{}, time.Now()
	}
	if t := a.logins[key]; t != nil && a.phase != starting {
		t.reset()
	}
	a.unlock()
	defer func() {
		a.mu.Lock()
		defer a.unlock()
		a.asked[key]--
	}()

	// A first start gives up by itself, and says more.
	ctx, cancel := context.WithTimeout(ctx, m.config.Budget+time.Second)
	defer cancel()
	var recordedBy uint64
	err = a.await(ctx, func() (bool, error) {
		switch e := a.newestOf(key); {
		case a.phase == idle || a.phase == ended:
			return true, cmp.Or(a.startErr, ErrStopped)
		case a.logins[key] == nil:
			return true, WithCause(CauseRejected, fmt.Errorf("allocation %s wants no token for %s", allocID, key))
		case e != nil && !e.Gone && !e.checked.Before(since):
			token, e.handedOut = e.Token, true
			if a.issued[digest(e.Secret)] == nil {
				a.issue(e)
				recordedBy = a.version
			}
			return true, nil
		}
		passing, lasting := a.missing(func(other Key) bool { return other != key })
		return lasting != nil, cmp.Or(lasting, passing)
	})
	if err == nil && recordedBy > 0 {
		a.signal()
		err = a.await(ctx, func() (bool, error) { return a.saved >= recordedBy || a.saving.err != nil, a.saving.err })
	}
	return token, err
}

// Exchange logs in once with a JWT that a caller presented, for a host that has to fall
// back on that. The token gets a [Stamp] and is recorded, and is logged out when the
// allocation ends. It is not replaced, and never stands in for another.
func (m *Manager) Exchange(ctx context.Context, allocID string, spec Spec, jwt redact.Secret) (token Token, err error) {
	var attempt task
	e := &entry{Token: Token{Spec: spec}, stage: fallback}
	err = m.change(allocID, func(a *allocation) condition {
		a.login(ctx, &attempt, e, func(client *acl) (Token, error) { return client.login(ctx, spec, jwt) })
		return func() (bool, error) {
			switch {
			case attempt.err != nil || e.stage == fallback && !e.recorded:
				return attempt.err != nil, attempt.err
			case a.phase == ended:
				return true, ErrStopped
			case e.stage != fallback:
				return true, WithCause(CauseLedger, errors.New("the token could not be recorded"))
			}
			token, e.handedOut = e.Token, true
			a.report(EventLogin, e, nil)
			a.signal()
			return true, nil
		}
	})(ctx)
	if err != nil {
		return Token{}, spec.loginError(err)
	}
	return token, nil
}

// Adopt takes over a token that Nomad got for a wanted key before this host looked
// after the allocation. It does so only if Consul says that the token is alive,
// and that it came from a login for that workload.
func (m *Manager) Adopt(ctx context.Context, allocID string, key Key, secret redact.Secret) error {
	var attempt task
	return m.change(allocID, func(a *allocation) condition {
		i := slices.IndexFunc(a.want, func(spec Spec) bool { return spec.Key == key })
		if i < 0 || a.phase == idle {
			return met(ErrStopped)
		}
		ctx, spec, e := a.work, a.want[i], &entry{stage: held, handedOut: true}
		a.send(ctx, &attempt, key.Cluster, func(client *acl) (err error) {
			e.Token, err = client.verify(ctx, spec, secret)
			return err
		}, func(err error) {
			m.mu.Lock()
			taken := m.issuedTo[digest(secret)] != nil
			m.mu.Unlock()
			switch {
			case ctx.Err() != nil:
				attempt.err = ErrStopped
			case err == nil && taken:
				attempt.err = WithCause(CauseRejected, errors.New("another workload on this node has that token"))
			case err == nil:
				// Any token that the key has already is newer.
				a.add(e, 0)
				a.issue(e).Adopted = true
				e.checked = time.Now()
				a.planCheck(e)
				a.report(EventAdoption, e, nil)
			}
		})
		return func() (bool, error) { return !attempt.busy, attempt.err }
	})(ctx)
}
