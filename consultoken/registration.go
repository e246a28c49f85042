package consultoken

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/internal/redact"
)

// instanceKey is the ID of a service instance, or the like, in one cluster.
type instanceKey struct{ cluster, id string }

func (s Spec) instanceKey() instanceKey { return instanceKey{s.Cluster, s.Instance} }

// registration is what Nomad last sent for an instance, and has not withdrawn.
type registration struct {
	ledger.Registration
	// task sends the registration again with a new token.
	task
}

func (r *registration) isIn(place consulhttp.Tenancy) bool {
	return place.Cluster == r.Place.Cluster && place.Namespace == r.Place.Namespace
}

func (s *state) saveRegistration(r ledger.Registration) {
	s.registrations[instanceKey{r.Place.Cluster, r.Instance}] = &registration{Registration: r}
	s.batch().PutRegistration(r)
}

func (s *state) forgetRegistration(key instanceKey) {
	if r := s.registrations[key]; r != nil {
		delete(s.registrations, key)
		s.batch().DeleteRegistration(r.Registration)
	}
}

// markRegistered notes the token that the agent now holds an instance with.
func (s *state) markRegistered(key instanceKey, accessorID string) {
	if r := s.registrations[key]; r != nil {
		r.AccessorID = accessorID
		s.saveRegistration(r.Registration)
	}
}

// checkInstances maps each check to its instance, since a check's ID does not say whose it is.
func (s *state) checkInstances() map[instanceKey]string {
	instances := map[instanceKey]string{}
	for key, r := range s.registrations {
		for _, check := range r.Checks {
			instances[instanceKey{key.cluster, check.ID}] = key.id
		}
	}
	return instances
}

// serviceTokens finds the current token of a service.
type serviceTokens struct{ byInstance, byName map[instanceKey]*entry }

func (s *state) serviceTokens() serviceTokens {
	tokens := serviceTokens{map[instanceKey]*entry{}, map[instanceKey]*entry{}}
	for _, e := range s.tokens {
		// Until a keeper says what is wanted, the ledger is the best guess.
		if e.stage == held && e.Spec.Service && (s.want == nil || s.logins[e.Spec.Key] != nil) {
			tokens.byInstance[e.Spec.instanceKey()], tokens.byName[instanceKey{e.Spec.Cluster, e.Spec.Name}] = e, e
		}
	}
	return tokens
}

// of returns a token for the name, and the instance's own if it has one.
func (t serviceTokens) of(instance instanceKey, name string) *entry {
	if e := t.byInstance[instance]; e != nil && e.Spec.Name == name {
		return e
	}
	return t.byName[instanceKey{instance.cluster, name}]
}

// repeat registers an instance again. The agent keeps the catalog in step with the
// token that an instance was registered with, and stops once that token is gone.
type repeat struct {
	key   instanceKey
	saved *registration
	token *entry
}

func (a repeat) perform(o *owner) {
	m, record, token, withdrawn := o.manager, a.saved.Registration, *a.token.Token, false
	o.sending[a.key] = true
	// Only closing the manager cancels this request, since teardown has to know
	// when it has arrived.
	o.send(m.ctx, &a.saved.task, a.key.cluster, func(client *Client) error {
		// Nomad may have removed the instance by a way that did not lead through the transport.
		registered, err := m.services.Registered(m.ctx, client, consulhttp.Tenancy(record.Place), record.Instance)
		if withdrawn = err == nil && !registered; err != nil || withdrawn {
			return err
		}
		return client.register(m.ctx, record, token.Secret)
	}, func(err error) {
		delete(o.sending, a.key)
		switch {
		case withdrawn:
			o.forgetRegistration(a.key)
		case err == nil:
			o.markRegistered(a.key, token.AccessorID)
			o.report(EventRepeat, a.token, nil)
		case a.saved.err != nil:
			o.report(EventRepeat, a.token, err)
		}
	})
}

// register sends a service with all its checks. The agent keeps their status.
func (c *Client) register(ctx context.Context, r ledger.Registration, secret redact.Secret) error {
	var checks []json.RawMessage
	for _, check := range r.Checks {
		checks = append(checks, check.Body)
	}
	body := maps.Clone(r.Service)
	err := c.do(ctx, secret, func(ctx context.Context, client *api.Client) (err error) {
		if body[checksField], err = json.Marshal(checks); err != nil {
			return err
		}
		options := &api.WriteOptions{Token: secret.Reveal(), Namespace: r.Place.Namespace, Partition: r.Place.Partition}
		_, err = client.Raw().Write(registerServicePath, body, nil, options.WithContext(ctx))
		return err
	})
	if err != nil {
		return fmt.Errorf("registering %q again: %w", r.Instance, err)
	}
	return nil
}
