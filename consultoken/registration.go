package consultoken

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

// Services asks a Consul agent and the catalog about the instances that depend on tokens.
type Services interface {
	// Repeat registers an instance again with another token, unless the agent no longer
	// holds it. With resync, the agent must also send its checks to the catalog again.
	Repeat(ctx context.Context, client *consulhttp.Client, r Registration, token redact.Secret, resync bool) (held bool, err error)
	// Health returns, for each instance, the statuses of its checks, joined.
	Health(ctx context.Context, client *consulhttp.Client, tenancy consulhttp.Tenancy) (map[string]string, error)
	// RemoveDropped takes an instance out of the catalog, once the agent no longer holds it; see [ErrStillRegistered].
	RemoveDropped(ctx context.Context, client *consulhttp.Client, tenancy consulhttp.Tenancy, instance string) (removed []string, err error)
	// Remove takes all of an allocation's instances away, of which some are known.
	// An error makes the [Manager] try again, unless it is [Permanent].
	Remove(ctx context.Context, client *consulhttp.Client, tenancy consulhttp.Tenancy, allocID string, known []string) (removed []string, err error)
}

// ErrStillRegistered is how [Services] says that the agent holds a dropped service.
var ErrStillRegistered = errors.New("a dropped service is still registered")

// Registration is what Nomad last sent for an instance, and has not withdrawn. It is never changed in place.
type Registration struct {
	Instance string             `json:"instance"`
	Name     string             `json:"name"`
	Tenancy  consulhttp.Tenancy `json:"tenancy"`
	// Service is the body of the request, less its list of checks.
	Service map[string]json.RawMessage `json:"service"`
	Checks  []Check                    `json:"checks,omitempty"`
	// AccessorID names the token with which the agent took it, if that was one of ours.
	AccessorID string `json:"accessor_id,omitempty"`
}

// Check is one element of a registration's list of checks.
type Check struct {
	ID   string          `json:"id,omitempty"`
	Body json.RawMessage `json:"body"`
}

// instanceKey is the ID or the name of a service instance, in one cluster.
type instanceKey struct{ cluster, id string }

func (s Spec) instanceKey() instanceKey { return instanceKey{s.Cluster, s.ID} }

func (r Registration) key() instanceKey { return instanceKey{r.Tenancy.Cluster, r.Instance} }

type registration struct {
	Registration
	// task sends the registration again with a new token.
	task
	// health is what [Services.Health] last said of it.
	health string
}

func (r *registration) isIn(tenancy consulhttp.Tenancy) bool {
	return tenancy.Cluster == r.Tenancy.Cluster && tenancy.Namespace == r.Tenancy.Namespace
}

// setRegistration records a registration, or with nil that there is none.
func (s *state) setRegistration(key instanceKey, r *Registration) {
	if r == nil && s.registrations[key] == nil {
		return
	}
	delete(s.registrations, key)
	if r != nil && s.phase != ended {
		s.registrations[key] = &registration{Registration: *r}
	}
	s.version++
}

// serviceTokens finds the current token of a service.
type serviceTokens struct{ byInstance, byName map[instanceKey]*entry }

func (s *state) serviceTokens() serviceTokens {
	tokens := serviceTokens{map[instanceKey]*entry{}, map[instanceKey]*entry{}}
	for _, e := range s.tokens {
		// Until a host says what is wanted, the ledger is the best guess.
		if e.stage == held && e.Spec.Service && (s.logins == nil || s.logins[e.Spec.Key] != nil) {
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

// Call is a request to a Consul agent about one instance of an allocation, or about one of its checks.
type Call struct {
	AllocID, Cluster, Instance string
	// Name is the service's, if the request gives it.
	Name string
	// Caller is nil if the request is known to be Nomad's.
	Caller *Holder
	// Edit returns what is registered after the call. Its argument and its result are nil for nothing.
	Edit func(*Registration) *Registration
	// Send makes the call, given the service's current token or nil. It
	// reports whether the agent may have taken it, and what to emit.
	Send func(*Token) (taken bool, event Event)
}

// ErrNotHolder says that a [Call] is about another service than its caller's.
var ErrNotHolder = errors.New("the caller's token is not that service's")

// Pass records and sends a call. Calls about one instance go one at a time, so that
// a repeated registration never undoes one. If it returns an error, such as
// [ErrStopped] for an allocation that has ended, it has sent nothing.
func (m *Manager) Pass(ctx context.Context, call Call) error {
	key := instanceKey{call.Cluster, call.Instance}
	var a *allocation
	var before, after *Registration
	var token *Token
	admit := func() (bool, error) {
		if a.sending[key] {
			return false, nil
		}
		tokens, knownAs := a.serviceTokens(), ""
		if r := a.registrations[key]; r != nil {
			before, knownAs = new(r.Registration), r.Name
		} else if e := tokens.byInstance[key]; e != nil {
			knownAs = e.Spec.Name
		}
		name := cmp.Or(call.Name, knownAs)
		e := tokens.of(key, name)
		if c := call.Caller; c != nil && (name != c.Key.Name || cmp.Or(knownAs, name) != name || e != nil && e.Namespace != c.Token.Namespace) {
			return true, ErrNotHolder
		}
		if a.phase == ended {
			return true, ErrStopped
		}
		// A first start that fails logs out the tokens that it has not handed out.
		if e != nil && !e.Gone && (a.started || e.handedOut) {
			token = new(e.Token)
		}
		a.sending[key] = true
		if after = call.Edit(before); after != before {
			a.setRegistration(key, after)
			a.signal()
		}
		return true, nil
	}
	// The first try comes at once, since a new allocation with nothing to do would finish.
	if err := m.change(call.AllocID, func(locked *allocation) condition {
		a = locked
		if over, err := admit(); over {
			return met(err)
		}
		return admit
	})(ctx); err != nil {
		return err
	}

	taken, event := call.Send(token)
	a.mu.Lock()
	defer a.unlock()
	delete(a.sending, key)
	switch {
	case !taken && after != before:
		// Nomad never withdraws what the agent did not take, and repeating it would fail every time.
		a.setRegistration(key, before)
	case taken && after != nil && after != before && event.Kind == EventRegistration && after.AccessorID != event.AccessorID:
		// The agent keeps a token for each check. If one differs from its service's, all is to be repeated.
		after.AccessorID = ""
		if call.Name != "" {
			after.AccessorID = event.AccessorID
		}
		a.setRegistration(key, after)
	}
	if event.Kind != "" {
		a.emit(event)
	}
	return nil
}

// InstanceOfCheck returns the instance that a recorded check belongs to, which its ID does not say.
func (m *Manager) InstanceOfCheck(cluster, checkID string) (instance string) {
	m.read(func(s *state) {
		for key, r := range s.registrations {
			for _, check := range r.Checks {
				if check.ID == checkID && key.cluster == cluster {
					instance = key.id
				}
			}
		}
	})
	return instance
}

// repeat registers an instance again. The agent keeps the catalog in step with the
// token that an instance was registered with, and stops once that token is gone.
type repeat struct {
	saved *registration
	token *entry
}

func (r repeat) perform(a *allocation) {
	ctx, record, token, held := a.manager.ctx, r.saved.Registration, r.token.Token, false
	// If the last token has gone, the catalog may have missed a change.
	last := a.newest(func(e *entry) bool { return e.AccessorID == record.AccessorID && !e.Gone && !e.isExpiring() })
	resync := record.AccessorID != "" && last == nil
	a.sending[record.key()] = true
	// Only closing the manager cancels this request, since teardown has to know when it has arrived.
	a.send(ctx, &r.saved.task, record.Tenancy.Cluster, func(client *acl) (err error) {
		held, err = a.manager.config.Services.Repeat(ctx, client.Client, record, token.Secret, resync)
		return err
	}, func(err error) {
		delete(a.sending, record.key())
		switch {
		case err == nil && !held:
			// Nomad removed the instance by a way that did not lead through the transport.
			a.setRegistration(record.key(), nil)
		case err == nil:
			r.saved.AccessorID = token.AccessorID
			a.version++
			a.report(EventRepeat, r.token, nil)
		case r.saved.err != nil:
			a.report(EventRepeat, r.token, err)
			a.checkSoon(r.token)
		}
	})
}
