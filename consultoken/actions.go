package consultoken

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// action is one thing that [decide] asks for. It either changes the state at
// once, or starts a request and says what its reply changes.
type action interface{ perform(*allocation) }

type login struct{ spec Spec }

func (l login) perform(a *allocation) {
	ctx, jwts := a.work, a.host.JWTs
	a.login(ctx, a.logins[l.spec.Key], &entry{Token: Token{Spec: l.spec}}, func(client *acl) (Token, error) {
		return client.loginFrom(ctx, jwts, l.spec)
	})
}

// login fills e in with the token that exchange gets. A token that arrives
// after ctx has ended is marked for logout.
func (a *allocation) login(ctx context.Context, t *task, e *entry, exchange func(*acl) (Token, error)) {
	spec, token := e.Spec, Token{}
	e.loginBegan = time.Now()
	a.loginsOut[spec.Cluster]++
	a.send(ctx, t, spec.Cluster, func(client *acl) (err error) {
		token, err = exchange(client)
		return err
	}, func(err error) {
		a.loginsOut[spec.Cluster]--
		if err == nil {
			e.Token = token
			a.add(e, len(a.tokens))
			if ctx.Err() != nil || a.phase == ended {
				a.release(e)
			}
			return
		}
		if t.err != nil {
			a.report(EventLogin, e, spec.loginError(err))
		}
		// A retry never sleeps past the expiry of the token that it is to replace.
		if old := a.newestOf(spec.Key); old != nil && time.Until(old.Expires) > 0 {
			t.retryAt = time.Now().Add(min(time.Until(t.retryAt), max(time.Until(old.Expires)/2, time.Second)))
		}
	})
}

func (a *allocation) add(e *entry, at int) {
	a.tokens = slices.Insert(a.tokens, at, e)
	a.version++
	a.saving.retryAt = time.Time{}
	// Nomad is about to ask for each token of a first start, so one write serves both ends.
	if e.stage != unconfirmed || a.phase == starting && a.host.OnDemand {
		a.issue(e)
	}
}

// confirm waits until a stale read finds a new token, since that is how agents will
// resolve it. If a secret may come to stand for it, confirm also makes sure that
// the token which it replaces was not deleted in the meantime.
type confirm struct{ *entry }

func (c confirm) perform(a *allocation) {
	ctx, token, old := a.work, c.Token, a.newestOf(c.Spec.Key)
	var oldToken Token
	if old != nil && !old.Gone && a.hasSwappable(c.Spec.Key) {
		oldToken = old.Token
	}
	a.send(ctx, &c.task, token.Spec.Cluster, func(client *acl) (err error) {
		if _, err := client.readSelf(ctx, token, false); err != nil || oldToken.AccessorID == "" {
			return notReplicated(err)
		}
		oldToken.Gone, err = client.gone(ctx, oldToken)
		return err
	}, func(err error) {
		if oldToken.Gone {
			a.lose(old)
		}
		if err == nil {
			c.checked = time.Now()
		}
	})
}

// accept takes a new token into use.
type accept struct{ *entry }

func (c accept) perform(a *allocation) {
	old := a.newestOf(c.Spec.Key)
	c.stage = held
	a.planCheck(c.entry)
	event := c.event(EventLogin)
	if old == nil {
		a.emit(event)
		return
	}
	a.planCheck(old)
	event.PreviousAccessorID = old.AccessorID
	a.emit(event)
	event.Kind = EventReplacement
	a.emit(event)
}

// discard gives up on a new token, and so makes its login count as failed.
type discard struct {
	*entry
	reason error
}

func (d discard) perform(a *allocation) {
	a.report(EventLogin, d.entry, d.Spec.loginError(d.reason))
	if t := a.logins[d.Spec.Key]; t != nil && d.stage == unconfirmed {
		t.fail(d.reason, time.Now())
	}
	a.release(d.entry)
}

type check struct{ *entry }

func (c check) perform(a *allocation) {
	ctx, token, began := a.work, c.Token, time.Now()
	if a.phase == idle {
		ctx = a.manager.ctx
	}
	// A reason to check that comes up from here on needs a check of its own.
	c.checkAt = time.Time{}
	a.send(ctx, &c.task, token.Spec.Cluster, func(client *acl) (err error) {
		token.Gone, err = client.gone(ctx, token)
		return err
	}, func(err error) {
		switch {
		case token.Gone:
			a.lose(c.entry)
		case err != nil:
			c.checkAt = began
			if c.err != nil {
				a.report(EventCheck, c.entry, err)
			}
		default:
			c.checked = began
			if c.checkAt.IsZero() {
				a.planCheck(c.entry)
			}
		}
	})
}

type markStarted struct{}

func (markStarted) perform(a *allocation) {
	a.started = true
	a.version++
}

// failStart ends a start. A first start's tokens are logged out, except those that Nomad has.
type failStart struct{ err error }

func (f failStart) perform(a *allocation) {
	a.cancelWork()
	for _, e := range a.tokens {
		switch first := a.phase == starting; {
		case first && e.stage == held && e.handedOut:
			e.stage = fallback
			a.issue(e)
		case first && e.stage == held || e.stage == unconfirmed:
			a.release(e)
		}
	}
	if a.phase == starting {
		a.started = false
		a.version++
	}
	a.startErr = f.err
	a.enter(idle)
}

type publish struct{ entries []*entry }

func (p publish) perform(a *allocation) {
	ctx, host, tokens := a.work, a.host, make([]Token, len(p.entries))
	for i, e := range p.entries {
		tokens[i] = e.Token
	}
	a.republish = false
	a.spawn(ctx, &a.publishing, func() error {
		if host.Publish == nil {
			return nil
		}
		if err := host.Publish(tokens); err != nil {
			return WithCause(CausePublish, fmt.Errorf("publishing Consul tokens: %w", err))
		}
		return nil
	}, func(err error) {
		a.emit(Event{Kind: EventPublish, Err: err})
		switch {
		case ctx.Err() != nil:
		case err == nil:
			a.published = p.entries
			a.enter(running)
		case a.phase != running:
			failStart{err}.perform(a)
		default:
			// It may have done part of its work, so the next is never skipped.
			a.republish = true
		}
	})
}

// awaitInstanceGone checks whether a dropped service has gone. Until then the
// agent needs its token, to keep the catalog in step.
type awaitInstanceGone struct{ *entry }

func (w awaitInstanceGone) perform(a *allocation) {
	ctx, token := a.work, w.Token
	var removed []string
	a.send(ctx, &w.task, token.Spec.Cluster, func(client *acl) (err error) {
		removed, err = a.manager.config.Services.RemoveDropped(ctx, client.Client, token.tenancy(), token.Spec.ID)
		return err
	}, func(err error) {
		a.reportRemovals(removed)
		w.unused = err == nil
		if errors.Is(w.err, ErrStillRegistered) {
			w.err = nil
		} else if w.err != nil {
			a.report(EventRemoval, w.entry, err)
		}
	})
}

type release struct{ *entry }

func (r release) perform(a *allocation) { a.release(r.entry) }

// release marks a token for logout.
func (s *state) release(e *entry) {
	if e.stage == logoutPending {
		return
	}
	if !e.handedOut {
		delete(s.issued, digest(e.Secret))
	}
	e.stage, e.logoutAt = logoutPending, time.Now()
	e.reset()
	s.version++
}

type removeServices struct{ tenancy consulhttp.Tenancy }

func (r removeServices) perform(a *allocation) {
	ctx, t, hasTokens := a.manager.ctx, a.removals[r.tenancy], false
	var known, removed []string
	for _, e := range a.tokens {
		if e.Spec.ID != "" && e.tenancy() == r.tenancy {
			known = append(known, e.Spec.ID)
		}
		hasTokens = hasTokens || e.Spec.Cluster == r.tenancy.Cluster
	}
	a.send(ctx, t, r.tenancy.Cluster, func(client *acl) (err error) {
		removed, err = a.manager.config.Services.Remove(ctx, client.Client, r.tenancy, a.id, known)
		return err
	}, func(err error) {
		a.reportRemovals(removed)
		if t.err != nil {
			a.emit(Event{Kind: EventRemoval, Err: err})
		}
		// A cluster that has left the settings may come back. It is waited for as long as it has tokens.
		if err == nil || isPermanent(err) || a.phase != ended || Classify(err) == CauseUnknownCluster && !hasTokens {
			delete(a.removals, r.tenancy)
			a.version++
		}
	})
}

type logout struct{ *entry }

func (l logout) perform(a *allocation) {
	ctx, token := a.manager.ctx, l.Token
	a.send(ctx, &l.task, token.Spec.Cluster, func(client *acl) error { return client.logout(ctx, token) }, func(err error) {
		if err == nil {
			forget(l).perform(a)
		} else if l.err != nil {
			a.report(EventLogout, l.entry, err)
		}
	})
}

// forget is for a token that Consul says is gone, or that has expired.
type forget struct{ *entry }

func (f forget) perform(a *allocation) {
	a.tokens = slices.DeleteFunc(a.tokens, func(e *entry) bool { return e == f.entry })
	a.version++
	a.report(EventLogout, f.entry, nil)
}

// save writes the ledger. If that fails, nobody gets a token that it lacks. All
// else goes on, and the write is tried until it works.
type save struct{}

func (save) perform(a *allocation) {
	version, tokens, r := a.version, slices.Clone(a.tokens), a.record()
	a.spawn(context.Background(), &a.saving, func() error {
		if err := r.save(a.manager.ledger, a.id); err != nil {
			return Permanent(WithCause(CauseLedger, fmt.Errorf("writing the token ledger: %w", err)))
		}
		return nil
	}, func(err error) {
		if err == nil {
			a.saved = version
			for _, e := range tokens {
				e.recorded = true
			}
			return
		}
		a.emit(Event{Kind: EventRecord, Err: err})
		for _, e := range a.tokens {
			if !e.recorded && (e.stage == unconfirmed || e.stage == fallback) {
				discard{e, err}.perform(a)
			}
		}
	})
}
