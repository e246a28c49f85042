// Package transport is the [http.RoundTripper] through which Nomad's requests
// reach Consul. It records each registration, so that it can be repeated when its token
// is replaced, and puts a replacement in the place of a secret that has expired.
package transport

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/services"
)

// Transport goes between a Consul client and one cluster.
type Transport struct {
	Tokens  *consultoken.Manager
	Cluster string
	Next    http.RoundTripper
	// Guard is nil if no caller but Nomad can reach the transport.
	Guard Guard
}

// Guard is the host of a transport that tasks can reach too.
type Guard interface {
	// IsNodeToken reports whether a secret is Nomad's own.
	IsNodeToken(redact.Secret) bool
	// Registering comes before a service's registration is looked at, whoever has sent it.
	Registering(ctx context.Context, allocID, instance string, shown redact.Secret)
	// Swapped and Revoked count the requests whose secret was swapped, or is dead for good.
	Swapped()
	Revoked()
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	// The manager's own requests come here if its client was given this transport too.
	if consulhttp.Sent(r) {
		return t.Next.RoundTrip(r)
	}
	if call := agentCallOf(r, t.Cluster); call != nil {
		return t.follow(r, call)
	}
	response, _, err := t.forward(r)
	return response, err
}

// forward sends a request on with the token that its secret stands for, and returns that if it is one of ours.
func (t *Transport) forward(r *http.Request) (*http.Response, *consultoken.Token, error) {
	shown := RequestToken(r)
	var holder consultoken.Holder
	if t.Guard != nil && shown.Reveal() != "" {
		holder, _ = t.Tokens.Resolve(shown)
	}
	if holder.Revoked {
		t.Guard.Revoked()
	}
	if holder.LogoutPending {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return answer(r, http.StatusForbidden, "ACL not found"), nil, nil
	}
	for {
		token := holder.Token
		response, err := t.sendWith(r, shown, token)
		if err != nil || response.StatusCode != http.StatusForbidden || token == nil {
			return response, token, err
		}
		t.Tokens.Refused(holder.AllocID, token.AccessorID)
		// A blocking read can outlast the token that it began with.
		holder, _ = t.Tokens.Resolve(shown)
		if r.Method != http.MethodGet || r.ContentLength != 0 || holder.Token == nil || holder.Token.AccessorID == token.AccessorID {
			return response, token, nil
		}
		_ = response.Body.Close()
	}
}

func (t *Transport) sendWith(r *http.Request, shown redact.Secret, token *consultoken.Token) (*http.Response, error) {
	if token == nil || token.Secret.Reveal() == shown.Reveal() {
		return t.Next.RoundTrip(r)
	}
	t.Guard.Swapped()
	if !strings.HasPrefix(r.URL.Path, "/v1/acl/") {
		return t.Next.RoundTrip(withToken(r, token.Secret))
	}
	// The answer can hold the token's own secret, which would work without this transport.
	return Rewrite(t.Next, withToken(r, token.Secret), func(body []byte) []byte {
		return bytes.ReplaceAll(body, []byte(token.Secret.Reveal()), []byte(shown.Reveal()))
	})
}

// follow records a call about one of an allocation's instances. Nomad's own gets that
// instance's token. Any other caller must hold a live secret for that service, which Consul then judges.
func (t *Transport) follow(r *http.Request, c *agentCall) (response *http.Response, err error) {
	shown := RequestToken(r)
	fromNomad := t.Guard == nil || t.Guard.IsNodeToken(shown)
	if !fromNomad && (shown.Reveal() == "" || c.path == updateCheckPath) {
		response, _, err = t.forward(r)
		return response, err
	}
	body, err := ReadBody(r)
	if errors.Is(err, ErrBodyTooLarge) {
		return answer(r, http.StatusRequestEntityTooLarge, err.Error()), nil
	} else if err != nil {
		return nil, err
	}
	asSent := func() (*http.Response, error) {
		response, _, err := t.forward(withBody(r, body))
		return response, err
	}
	if c.registers() && c.read(body) != nil {
		return asSent() // Consul gives the best error for a bad request.
	}
	if c.checkID != "" {
		c.instance = t.Tokens.InstanceOfCheck(t.Cluster, c.checkID)
	}
	allocID, ok := services.AllocationOf(c.instance)
	if !ok {
		return asSent()
	}
	if t.Guard != nil && c.path == registerServicePath {
		t.Guard.Registering(r.Context(), allocID, c.instance, shown)
	}

	call := consultoken.Call{AllocID: allocID, Cluster: t.Cluster, Instance: c.instance, Name: c.name, Edit: c.edit}
	call.Send = func(own *consultoken.Token) (taken bool, event consultoken.Event) {
		var used *consultoken.Token
		if fromNomad && own != nil && !c.withdraws() {
			response, err = t.Next.RoundTrip(withToken(withBody(r, body), own.Secret)) //nolint:bodyclose // refusal or the caller closes it.
			used, event.Err = own, refusal(response, own.Secret)
		}
		if event.Err != nil {
			t.Tokens.Refused(allocID, own.AccessorID)
		}
		if used == nil || event.Err != nil {
			response, used, err = t.forward(withBody(r, body)) //nolint:bodyclose // The caller closes it.
		}
		return c.outcome(response, used, fromNomad, event)
	}
	var failure error
	if fromNomad {
		failure = t.Tokens.Pass(r.Context(), call)
	} else {
		failure = t.passForHolder(r.Context(), call, shown)
	}
	switch {
	case failure == nil:
		return response, err
	case errors.Is(failure, consultoken.ErrStopped) && c.registers():
		// Nomad wants a finished batch job's services a moment longer, and would bring them back.
		return answer(r, http.StatusOK, ""), nil
	}
	return asSent()
}

func (t *Transport) passForHolder(ctx context.Context, call consultoken.Call, shown redact.Secret) error {
	switch holder, _ := t.Tokens.Resolve(shown); {
	case holder.AllocID != call.AllocID || !holder.Key.Service:
	case holder.Ended:
		return consultoken.ErrStopped
	case holder.Token != nil:
		call.Caller = &holder
		return t.Tokens.Pass(ctx, call)
	}
	return consultoken.ErrNotHolder
}

// refusal returns Consul's reason if it has refused a token, and then closes the response.
func refusal(response *http.Response, secret redact.Secret) error {
	if response == nil || response.StatusCode != http.StatusForbidden {
		return nil
	}
	defer response.Body.Close()
	reason, _ := io.ReadAll(io.LimitReader(response.Body, MaxBodySize))
	return consulhttp.NewError(api.StatusError{Code: response.StatusCode, Body: string(reason)}, secret)
}
