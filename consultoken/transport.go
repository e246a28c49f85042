package consultoken

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// TransportConfig configures [Manager.Transport]. All fields but Guarded are required.
type TransportConfig struct {
	// Cluster is the Consul cluster that Next leads to.
	Cluster string
	Next    http.RoundTripper
	// Allocation returns the allocation that a service ID names, if any.
	Allocation func(serviceID string) (allocID string, ok bool)
	// Guarded is for a transport that callers other than Nomad can reach. It
	// then treats a request as Nomad's only if it carries the agent's token, or
	// a token that was lent to the same allocation for the same service name.
	Guarded bool
}

// Transport returns what to put under Nomad's Consul client.
//
// It sends each service and check registration with the current token for that
// name, and records it, so that it can be repeated when the token is replaced.
// In any request, it puts the current token in the place of one that was lent.
func (m *Manager) Transport(config TransportConfig) http.RoundTripper { return &transport{config, m} }

type transport struct {
	TransportConfig
	manager *Manager
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	client := t.manager.clients[t.Cluster]
	// The manager's own requests come here if its client was given this transport too.
	if client == nil || consulhttp.Sent(r) {
		return t.Next.RoundTrip(r)
	}
	shown := RequestToken(r)
	call := agentCallOf(r, t.Cluster)
	l, lent := t.manager.loanOf(shown)
	if l.Adopted && l.ended && call != nil && call.registers() {
		return answer(r, http.StatusOK, ""), nil // As for the allocation's other tokens, in follow.
	}
	if lent = lent && l.Cluster == t.Cluster && !l.Adopted; !lent {
		l = loan{}
	}
	trusted := !t.Guarded || client.IsOwnToken(shown)
	if call != nil && (trusted || lent && l.Service) {
		return t.follow(r, call, l, trusted)
	}
	return t.forward(r, l)
}

// forward sends a request on unchanged, except that it swaps a lent token for
// its replacement.
func (t *transport) forward(r *http.Request, l loan) (*http.Response, error) {
	shown, current := RequestToken(r).Reveal(), l.current.Reveal()
	if current == "" {
		return t.Next.RoundTrip(r)
	}
	// The answer can hold the token's own secret, which would work without this transport.
	hide := shown != current && strings.HasPrefix(r.URL.Path, "/v1/acl/")
	if r = withToken(r, l.current); hide {
		r.Header.Set("Accept-Encoding", "identity")
	}
	response, err := t.Next.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusForbidden {
		t.manager.checkSoon(l.allocID, l.current)
	}
	if hide {
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil {
			return nil, err
		}
		hidden := answer(r, response.StatusCode, strings.ReplaceAll(string(body), current, shown))
		hidden.Header = response.Header
		hidden.Header.Del("Content-Length")
		return hidden, nil
	}
	return response, nil
}

// follow records a call about one of an allocation's instances, and sends it with that instance's token.
func (t *transport) follow(r *http.Request, call *agentCall, l loan, trusted bool) (response *http.Response, err error) {
	body, err := ReadBody(r)
	if errors.Is(err, ErrBodyTooLarge) {
		return answer(r, http.StatusRequestEntityTooLarge, err.Error()), nil
	} else if err != nil {
		return nil, err
	}
	asSent := func() (*http.Response, error) { return t.forward(withBody(r, body), l) }
	if call.registers() && call.read(body) != nil {
		return asSent() // Forward it, since Consul gives the best error for a bad request.
	}
	if call.checkID != "" {
		call.instance = t.manager.instanceOfCheck(instanceKey{t.Cluster, call.checkID})
	}
	allocID, ok := t.Allocation(call.instance)
	if !ok || !trusted && allocID != l.allocID {
		return asSent()
	}

	key := instanceKey{t.Cluster, call.instance}
	var admitted admission
	if t.manager.await(r.Context(), allocID, func(o *owner) bool {
		if o.sending[key] {
			return false
		}
		admitted = o.admit(call, l, trusted)
		return true
	}) != nil || !admitted.followed {
		return asSent()
	}
	event := Event{Kind: EventRegistration, Instance: call.instance}
	defer func() {
		// A status above 500 comes from a proxy, and the agent may have taken
		// the call.
		refused := response != nil && response.StatusCode >= http.StatusBadRequest && response.StatusCode <= http.StatusInternalServerError
		t.manager.post(allocID, func(o *owner) { o.sent(call, admitted, refused, event) })
	}()
	switch token := admitted.token; {
	case admitted.ended:
		// Nomad wants a finished batch job's services a moment longer, and would bring them back.
		return answer(r, http.StatusOK, ""), nil
	case token.AccessorID != "":
		response, err := t.Next.RoundTrip(withToken(withBody(r, body), token.Secret))
		if err != nil || response.StatusCode != http.StatusForbidden {
			if err == nil && response.StatusCode == http.StatusOK {
				event.Key, event.AccessorID = token.Spec.Key, token.AccessorID
			}
			return response, err
		}
		defer response.Body.Close()
		reason, _ := io.ReadAll(io.LimitReader(response.Body, MaxBodySize))
		event.Key, event.Err = token.Spec.Key, consulhttp.NewError(api.StatusError{Code: response.StatusCode, Body: string(reason)}, token.Secret)
		t.manager.checkSoon(allocID, token.Secret)
	}
	return asSent()
}

// admission is the owner's answer to a call.
type admission struct {
	// followed says that the owner waits to hear that the call was sent.
	followed, ended bool
	// token is zero if the call keeps the one that it came with.
	token Token
	// before is what was recorded for the instance until this call, if anything.
	before *registration
}

func (o *owner) admit(call *agentCall, l loan, trusted bool) (a admission) {
	key, tokens := instanceKey{call.place.Cluster, call.instance}, o.serviceTokens()
	var knownAs string
	if r := o.registrations[key]; r != nil {
		knownAs = r.Name
	} else if e := tokens.byInstance[key]; e != nil {
		knownAs = e.Spec.Name
	}
	name := cmp.Or(call.name, knownAs)
	e := tokens.of(key, name)
	if !trusted && (name != l.Name || cmp.Or(knownAs, name) != l.Name || e != nil && e.Namespace != l.Namespace) {
		return a
	}
	a.followed, a.before, o.sending[key] = true, o.registrations[key], true
	if !o.endedAt.IsZero() {
		a.ended = call.registers()
		return a
	}
	// A first start that fails logs out the tokens that it has not lent.
	if call.record(&o.state); e != nil && !call.withdraws() && (o.started || e.lent) {
		a.token = *e.Token
	}
	return a
}

func (o *owner) sent(call *agentCall, admitted admission, refused bool, event Event) {
	key := instanceKey{call.place.Cluster, call.instance}
	delete(o.sending, key)
	switch {
	case call.path == deregisterServicePath:
		o.emit(Event{Kind: EventDeregistration, Instance: call.instance})
	case !call.registers() || !o.endedAt.IsZero():
	case refused && admitted.before != nil:
		// Nomad never withdraws what the agent did not take, and sending it
		// again would fail every time.
		o.saveRegistration(admitted.before.Registration)
	case refused:
		o.forgetRegistration(key)
	case call.path == registerServicePath:
		o.markRegistered(key, event.AccessorID)
	}
	if event.Err != nil || call.path == registerServicePath && o.endedAt.IsZero() {
		o.emit(event)
	}
}

func (m *Manager) instanceOfCheck(check instanceKey) string {
	for _, sum := range m.summaries {
		if instance, ok := sum.checks[check]; ok {
			return instance
		}
	}
	return ""
}

func answer(r *http.Request, status int, body string) *http.Response {
	return &http.Response{
		StatusCode: status, Status: fmt.Sprintf("%d %s", status, http.StatusText(status)), Request: r,
		Header: http.Header{}, Body: io.NopCloser(bytes.NewBufferString(body)), ContentLength: int64(len(body)),
	}
}
