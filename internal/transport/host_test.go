package transport_test

import (
	"context"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/services"
	"github.com/consulhook/consulhook/internal/transport"
	"github.com/consulhook/consulhook/testutil/fake"
)

const (
	shop, other = "11111111-1111-1111-1111-111111111111", "22222222-2222-2222-2222-222222222222"
	// shopID starts the IDs of the instances of the allocation shop, which end in their names.
	shopID      = "_nomad-task-" + shop + "-"
	webID       = shopID + "web"
	webService  = `{"ID":"` + webID + `","Name":"web"}`
	webChecked  = `{"ID":"` + webID + `","Name":"web","Checks":[{"CheckID":"c"}]}`
	registerURL = "/v1/agent/service/register"
	checkURL    = "/v1/agent/check/register"
	updateURL   = "/v1/agent/check/update/c"
	withdrawWeb = "/v1/agent/service/deregister/" + webID

	nodeToken                 = fake.NodeToken
	firstSecret, secondSecret = "secret-web-1", "secret-web-2"
)

// specOf describes a service, or the task "app".
func specOf(allocID, name string) consultoken.Spec {
	spec := consultoken.Spec{Key: consultoken.Key{Cluster: "default", Service: name != "app", Identity: name, Name: name}}
	if spec.Service {
		spec.ID = services.Prefix(allocID) + name
	}
	return spec
}

type hostOptions struct {
	// guarded makes the host a proxy. Otherwise it is a linked client.
	guarded, swapDeleted bool
	ttl                  time.Duration
}

// host runs the allocation shop, with the services "web" and "db" and the task "app", behind the transport.
type host struct {
	*fake.Consul
	hostOptions
	t                *testing.T
	ledger           string
	manager          *consultoken.Manager
	transport        *transport.Transport
	swapped, revoked atomic.Int32
}

func (*host) IsNodeToken(secret redact.Secret) bool                      { return secret.Reveal() == nodeToken }
func (*host) Registering(context.Context, string, string, redact.Secret) {}
func (h *host) Swapped()                                                 { h.swapped.Add(1) }
func (h *host) Revoked()                                                 { h.revoked.Add(1) }

func withHost(t *testing.T, options hostOptions, run func(*testing.T, *host)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := &host{Consul: fake.NewConsul(), hostOptions: options, t: t, ledger: filepath.Join(t.TempDir(), "ledger.db")}
		h.With(func(s *fake.State) { s.TTL = options.ttl })
		h.restart()
		defer func() { test.NoError(t, h.manager.Close()) }()
		run(t, h)
	})
}

func (h *host) restart() {
	if h.manager != nil {
		must.NoError(h.t, h.manager.Close())
	}
	var err error
	h.manager, err = consultoken.Open(consultoken.Config{LedgerPath: h.ledger, Services: services.Agent{}, SwapDeleted: h.swapDeleted})
	must.NoError(h.t, err)
	must.NoError(h.t, h.manager.AddCluster("default", h.Config()))
	h.transport = &transport.Transport{Tokens: h.manager, Cluster: "default", Next: h.Consul}
	if h.guarded {
		h.transport.Guard = h
	}
	must.NoError(h.t, h.start(shop, fake.JWTs{}, "web", "db", "app")(h.t.Context()))
}

func (h *host) start(allocID string, jwts consultoken.JWTSource, names ...string) consultoken.Wait {
	var specs []consultoken.Spec
	for _, name := range names {
		specs = append(specs, specOf(allocID, name))
	}
	h.manager.Want(allocID, consultoken.Claim{JWTs: jwts, KeepReplaced: true, OnDemand: h.guarded})
	h.manager.Want(allocID, consultoken.Update{Specs: specs})
	return h.manager.Want(allocID, consultoken.Start{})
}

func (h *host) end(allocID string) {
	must.NoError(h.t, h.manager.Want(allocID, consultoken.End{})(h.t.Context()))
}

// handOut answers one of Nomad's logins.
func (h *host) handOut(allocID, name string) string {
	token, err := h.manager.Token(h.t.Context(), allocID, specOf(allocID, name).Key)
	must.NoError(h.t, err)
	return token.Secret.Reveal()
}

func (h *host) send(method, target, token, body string) (status int, answer string) {
	request, err := http.NewRequest(method, "http://consul.invalid"+target, strings.NewReader(body))
	must.NoError(h.t, err)
	if token != "" {
		request.Header.Set("X-Consul-Token", token)
	}
	response, err := h.transport.RoundTrip(request)
	must.NoError(h.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	must.NoError(h.t, err)
	return response.StatusCode, string(content)
}

// put returns the tokens with which the agent got the request, which must not be changed otherwise.
func (h *host) put(target, token, body string) (tokens []string) {
	h.t.Helper()
	h.TakeCalls()
	h.send(http.MethodPut, target, token, body)
	for _, call := range h.TakeCalls() {
		must.Eq(h.t, body, call.Body)
		tokens = append(tokens, call.Token)
	}
	return tokens
}

// replace deletes a token, and returns what the manager sends once it has noticed.
func (h *host) replace(secret string) []fake.Call {
	h.Delete(secret)
	time.Sleep(2 * consultoken.DefaultCheckEvery)
	return h.TakeCalls()
}

func (h *host) states(name string) (states []consultoken.TokenState) {
	status, _ := h.manager.Status(shop)
	for _, token := range status.Tokens {
		if token.Key.Name == name {
			states = append(states, token.State)
		}
	}
	return states
}
