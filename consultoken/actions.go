package consultoken

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// action is one thing that [decide] asks for. It either changes the state at
// once, or starts a request and says what its reply changes.
type action interface{ perform(*owner) }

type login struct{ spec Spec }

func (a login) perform(o *owner) {
	keeper := o.keeper
	o.login(o.work, o.logins[a.spec.Key], &entry{Token: &Token{Spec: a.spec}}, func(ctx context.Context, client *Client) (Token, error) {
		return client.loginFrom(ctx, keeper.jwts, a.spec)
	})
}

// login fills e in with the token that exchange gets. A token that arrives
// after ctx has ended is marked for logout.
func (o *owner) login(ctx context.Context, t *task, e *entry, exchange func(context.Context, *Client) (Token, error)) {
	spec := e.Spec
	var token Token
	e.since = time.Now()
	o.loginsOut[spec.Cluster]++
	o.send(ctx, t, spec.Cluster, func(client *Client) (err error) {
		token, err = exchange(ctx, client)
		return err
	}, func(err error) {
		o.loginsOut[spec.Cluster]--
		if err == nil {
			e.Token = &token
			if o.add(e); ctx.Err() != nil {
				o.release([]*entry{e}, time.Now(), e.stage)
			}
			return
		}
		if t.err != nil {
			o.report(EventLogin, e, spec.loginError(err))
		}
		// A retry never sleeps past the expiry of the token that it is to replace.
		if old := o.current()[spec.Key]; old != nil && time.Until(old.Expires) > 0 {
			t.retryAt = time.Now().Add(min(time.Until(t.retryAt), max(time.Until(old.Expires)/2, time.Second)))
		}
	})
}

// confirm waits until a stale read finds a new token, since that is how agents will resolve it.
type confirm struct{ *entry }

func (a confirm) perform(o *owner) {
	ctx, token := o.work, *a.Token
	o.send(ctx, &a.task, token.Spec.Cluster, func(client *Client) error {
		return notReplicated(client.readSelf(ctx, token, false))
	}, func(err error) {
		if err != nil || a.stage != unconfirmed {
			return
		}
		o.report(EventLogin, a.entry, nil)
		if o.holdsOlder(a.entry) {
			o.report(EventReplacement, a.entry, nil)
		}
		a.stage, a.checkAt = held, time.Now().Add(o.limits.checkEvery)
	})
}

func (s *state) holdsOlder(e *entry) bool {
	for _, other := range s.tokens {
		if other.stage == held && other.Spec.Key == e.Spec.Key {
			return true
		}
	}
	return false
}

// discard gives up on a new token, and so makes its login count as failed.
type discard struct {
	*entry
	reason error
}

func (a discard) perform(o *owner) {
	o.report(EventLogin, a.entry, a.Spec.loginError(a.reason))
	if t := o.logins[a.Spec.Key]; t != nil && a.stage == unconfirmed {
		t.fail(a.reason, time.Now())
	}
	release{a.entry}.perform(o)
}

type check struct{ *entry }

func (a check) perform(o *owner) {
	ctx, token, gone := o.work, *a.Token, false
	o.send(ctx, &a.task, token.Spec.Cluster, func(client *Client) (err error) {
		gone, err = client.gone(ctx, token)
		return err
	}, func(err error) {
		switch {
		case gone:
			a.edit().Gone = true
			o.report(EventLoss, a.entry, nil)
		case err == nil:
			a.checkAt = time.Now().Add(o.limits.checkEvery)
		case a.err != nil:
			o.report(EventCheck, a.entry, err)
		}
	})
}

type markStarted struct{}

func (markStarted) perform(o *owner) {
	o.started = true
	o.saveAllocation()
}

// failStart ends a start. If it is a first start, its tokens are logged out, except those that were lent.
type failStart struct{ err error }

func (a failStart) perform(o *owner) {
	o.stopWork()
	if !o.start.restore {
		o.started = false
		for _, e := range o.tokens {
			if e.stage == held && e.lent {
				e.stage = adopted
				o.lend(e)
				o.saveToken(e)
			}
		}
		o.saveAllocation()
		o.release(o.tokens, time.Now(), held)
	}
	o.start.err, o.start = a.err, nil
}

type publish struct{ entries []*entry }

func (a publish) perform(o *owner) {
	tokens, keeper := make([]Token, len(a.entries)), o.keeper
	for i, e := range a.entries {
		tokens[i] = *e.Token
	}
	o.republish = false
	o.spawn(context.Background(), &o.publishing, func() error {
		if err := keeper.publish(tokens); err != nil {
			return WithCause(CausePublish, fmt.Errorf("publishing Consul tokens: %w", err))
		}
		return nil
	}, func(err error) {
		o.emit(Event{Kind: EventPublish, Err: err})
		switch {
		case err == nil:
			o.published, o.start, o.running = a.entries, nil, true
		case o.start != nil:
			failStart{err}.perform(o)
		default:
			// It may have done part of its work, so the next is never skipped.
			o.republish = true
		}
	})
}

var errStillRegistered = errors.New("a dropped service is still registered")

// awaitInstanceGone checks whether a dropped service has gone. Until then the
// agent needs its token, to keep the catalog in step.
type awaitInstanceGone struct{ *entry }

func (a awaitInstanceGone) perform(o *owner) {
	ctx, token, services := o.work, *a.Token, o.manager.services
	o.send(ctx, &a.task, token.Spec.Cluster, func(client *Client) error {
		switch registered, err := services.Registered(ctx, client, token.place(), token.Spec.Instance); {
		case err != nil:
			return err
		case registered:
			return errStillRegistered
		}
		return services.RemoveGhost(ctx, client, token.place(), token.Spec.Instance)
	}, func(err error) {
		if a.unused = err == nil; a.err != nil && !errors.Is(err, errStillRegistered) {
			o.report(EventRemoval, a.entry, err)
		}
	})
}

type release struct{ *entry }

func (a release) perform(o *owner) { o.release([]*entry{a.entry}, time.Now(), a.stage) }

type removeServices struct{ place consulhttp.Tenancy }

func (a removeServices) perform(o *owner) {
	m, hasTokens := o.manager, false
	var known []string
	for _, e := range o.tokens {
		if e.Spec.Instance != "" && e.place() == a.place {
			known = append(known, e.Spec.Instance)
		}
		hasTokens = hasTokens || e.Spec.Cluster == a.place.Cluster
	}
	o.send(m.ctx, o.places[a.place], a.place.Cluster, func(client *Client) error {
		if remover, ok := m.services.(InstanceRemover); ok {
			return remover.RemoveInstances(m.ctx, client, o.allocID, a.place, known)
		}
		return m.services.Remove(m.ctx, client, o.allocID, a.place)
	}, func(err error) {
		if o.places[a.place].err != nil {
			o.emit(Event{Kind: EventRemoval, Err: err})
		}
		// A cluster that has left the settings may come back. It is waited for as long as it has tokens.
		_, final := errors.AsType[permanentError](err)
		if err == nil || final || Classify(err) == CauseUnknownCluster && !hasTokens {
			delete(o.places, a.place)
			o.saveAllocation()
		}
	})
}

type logout struct{ *entry }

func (a logout) perform(o *owner) {
	ctx, token := o.manager.ctx, *a.Token
	o.send(ctx, &a.task, token.Spec.Cluster, func(client *Client) error { return client.logout(ctx, token) }, func(err error) {
		if err == nil {
			forget(a).perform(o)
		} else if a.err != nil {
			o.report(EventLogout, a.entry, err)
		}
	})
}

// forget is for a token that Consul says is gone, or that has expired.
type forget struct{ *entry }

func (a forget) perform(o *owner) {
	o.forgetToken(a.entry)
	o.report(EventLogout, a.entry, nil)
}
