package consultoken_test

import (
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

const (
	// A service's ID is its allocation, a dot and its name.
	webService   = `{"ID":"shop.web","Name":"web"}`
	checkPath    = "/v1/agent/check/register"
	withdrawWeb  = "/v1/agent/service/deregister/shop.web"
	firstSecret  = "secret-web-1"
	secondSecret = "secret-web-2"
)

func specOf(allocID, name string) consultoken.Spec {
	return consultoken.Spec{Key: consultoken.Key{Cluster: "default", Service: true, Identity: name, Name: name}, Instance: allocID + "." + name}
}

// host runs the allocation "shop", with the services "web" and "db", behind the transport.
type host struct {
	*fakeAgent
	t         *testing.T
	guarded   bool
	ledger    string
	manager   *consultoken.Manager
	transport http.RoundTripper
}

func withHost(t *testing.T, guarded bool, run func(*testing.T, *host)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		h := &host{fakeAgent: newFakeAgent(), t: t, guarded: guarded, ledger: filepath.Join(t.TempDir(), "ledger.db")}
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
	h.manager, err = consultoken.Open(consultoken.Config{Clusters: h.clusters(), LedgerPath: h.ledger, Services: h.fakeAgent})
	must.NoError(h.t, err)
	h.transport = h.manager.Transport(consultoken.TransportConfig{Cluster: "default", Next: h.fakeAgent, Guarded: h.guarded, Allocation: func(id string) (string, bool) {
		allocID, _, ok := strings.Cut(id, ".")
		return allocID, ok
	}})
	h.keep("shop", "web", "db")
}

func (h *host) keep(allocID string, names ...string) {
	keeper, err := h.manager.Keep(allocID, h.fakeAgent, func([]consultoken.Token) error { return nil })
	must.NoError(h.t, err)
	var want []consultoken.Spec
	for _, name := range names {
		want = append(want, specOf(allocID, name))
	}
	must.NoError(h.t, keeper.Reconcile(h.t.Context(), want))
}

func (h *host) lend(allocID, name string) string {
	token, err := h.manager.Lend(h.t.Context(), allocID, specOf(allocID, name).Key)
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
	h.send(http.MethodPut, target, token, body)
	for _, call := range h.takeCalls() {
		must.Eq(h.t, body, call.body)
		tokens = append(tokens, call.token)
	}
	return tokens
}

func (h *host) delete(secret string) { h.locked(func() { delete(h.alive, secret) }) }

// replace deletes a token, and returns what the manager sends once it has noticed.
func (h *host) replace(secret string) []call {
	h.delete(secret)
	time.Sleep(2 * consultoken.DefaultCheckEvery)
	return h.takeCalls()
}

func TestARegistrationGoesWithTheTokenForItsName(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		for body, want := range map[string]string{
			webService:                              firstSecret,
			`{"ID":"shop.another","Name":"db"}`:     "secret-db-1",
			`{"ID":"shop.cache","Name":"cache"}`:    agentsToken,
			`{"ID":"unknown.web","Name":"web"}`:     agentsToken,
			`{"ID":"not-of-nomad","Name":"web"}`:    agentsToken,
			`{"ID":"shop.web","Name":"web"`:         agentsToken,
			`{"ID":"shop.web","Checks":"no list"}`:  agentsToken,
			`{"ID":"shop.web","Checks":["no map"]}`: agentsToken,
			`null`:                                  agentsToken,
			``:                                      agentsToken,
		} {
			must.Eq(t, []string{want}, h.put(registerPath, agentsToken, body), must.Sprint(body))
		}
		must.Eq(t, []string{firstSecret}, h.put(registerPath+"?token="+agentsToken, "", webService))
		must.Eq(t, []string{firstSecret}, h.put(checkPath, agentsToken, `{"ID":"c","ServiceID":"shop.web"}`))
		must.Eq(t, []string{firstSecret}, h.put("/v1/agent/check/update/c", agentsToken, `{"Status":"passing"}`))
		must.Eq(t, []string{agentsToken}, h.put("/v1/agent/check/update/unknown", agentsToken, `{"Status":"passing"}`))
		must.Eq(t, []string{agentsToken}, h.put(withdrawWeb, agentsToken, ""), must.Sprint("a service's own token may be dead"))
	})
}

func TestABodyPastTheLimitIsRefused(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		status, answer := h.send(http.MethodPut, registerPath, agentsToken, webService+strings.Repeat(" ", consultoken.MaxBodySize))
		must.Eq(t, http.StatusRequestEntityTooLarge, status)
		must.Eq(t, consultoken.ErrBodyTooLarge.Error(), answer)
		must.SliceEmpty(t, h.takeCalls())
	})
}

func TestARepeatAfterARestartHasEveryFieldAndThePresentChecks(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		h.put(registerPath, agentsToken, `{"ID":"shop.web","Name":"web","Checks":[{"CheckID":"replaced"}]}`)
		h.put(registerPath+"?replace-existing-checks=true", agentsToken, `{"ID":"shop.web","Name":"web","Checks":[{"CheckID":"kept"},{"CheckID":"removed"}]}`)
		h.put(registerPath, agentsToken, `{"ID":"shop.web","Name":"web","Future":{"Big":9007199254740993}}`)
		h.put(checkPath, agentsToken, `{"ID":"added","ServiceID":"shop.web","TTL":"1h"}`)
		h.put("/v1/agent/check/deregister/removed", agentsToken, "")
		synctest.Wait()
		h.restart()
		must.SliceEmpty(t, h.replace("secret-db-1"))

		calls := h.replace(firstSecret)
		must.Len(t, 1, calls)
		must.Eq(t, secondSecret, calls[0].token)
		must.Eq(t, `{"Checks":[{"CheckID":"kept"},{"CheckID":"added","TTL":"1h"}],"Future":{"Big":9007199254740993},"ID":"shop.web","Name":"web"}`+"\n", calls[0].body)
	})
}

func TestAWithdrawnRegistrationIsNeverRepeated(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		h.put(registerPath, agentsToken, webService)
		h.put(withdrawWeb, agentsToken, "")
		// Even if the agent has yet to act on it.
		h.locked(func() { h.instances["shop.web"] = true })
		must.SliceEmpty(t, h.replace(firstSecret))

		// Nor is one that went by another way.
		h.put(registerPath, agentsToken, webService)
		h.locked(func() { clear(h.instances) })
		must.SliceEmpty(t, h.replace(secondSecret))
	})
}

func TestARefusedTokenIsCheckedSoonAndItsRegistrationGoesAsItCame(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		h.delete(firstSecret)
		must.Eq(t, []string{firstSecret, agentsToken}, h.put(registerPath, agentsToken, webService))
		time.Sleep(2 * time.Second)
		calls := h.takeCalls()
		must.Eq(t, secondSecret, calls[len(calls)-1].token)
	})
}

func TestWhatTheAgentRefusedIsLeftOutOfARepeat(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		h.put(registerPath, agentsToken, webService)
		h.put(checkPath, agentsToken, `{"ID":"bad","ServiceID":"shop.web","TTL":"invalid"}`)
		h.put(registerPath, agentsToken, `{"ID":"shop.web","Name":"web","Kind":"invalid"}`)
		h.put(registerPath, agentsToken, `{"ID":"unknown.web","Name":"web","Kind":"invalid"}`)
		must.Eq(t, []call{{registerPath, secondSecret, `{"Checks":null,"ID":"shop.web","Name":"web"}` + "\n"}}, h.replace(firstSecret))
		must.Eq(t, []string{"shop"}, h.manager.Allocations())
	})
}

func TestNeitherARepeatNorARegistrationArrivesAfterTheRemoval(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		h.delete(firstSecret)
		h.put(registerPath, agentsToken, webService)
		h.locked(func() { h.latency = 10 * time.Second })
		time.Sleep(2 * time.Second)
		h.send(http.MethodPut, withdrawWeb, agentsToken, "")
		time.Sleep(time.Minute)
		must.Len(t, 2, h.takeCalls())
		must.MapEmpty(t, h.instances)

		var sending sync.WaitGroup
		sending.Go(func() { h.send(http.MethodPut, registerPath, agentsToken, webService) })
		time.Sleep(time.Second)
		must.NoError(t, h.manager.End(t.Context(), "shop"))
		sending.Wait()
		must.MapEmpty(t, h.instances)

		h.takeCalls()
		status, _ := h.send(http.MethodPut, registerPath, agentsToken, webService)
		must.Eq(t, http.StatusOK, status)
		must.SliceEmpty(t, h.takeCalls())
		must.SliceEmpty(t, h.manager.Allocations())
	})
}

func TestALentTokenStandsForItsReplacementUntilTheAllocationEnds(t *testing.T) {
	withHost(t, true, func(t *testing.T, h *host) {
		lent := h.lend("shop", "web")
		h.replace(lent)
		h.restart()
		must.Eq(t, []string{secondSecret}, h.put("/v1/kv/key", lent, "value"))
		_, answer := h.send(http.MethodGet, "/v1/acl/token/self", lent, "")
		must.StrContains(t, answer, lent)
		must.StrNotContains(t, answer, secondSecret)
		borrower, _ := h.manager.Borrower(redact.NewSecret(lent))
		must.Eq(t, "shop", borrower)

		must.NoError(t, h.manager.End(t.Context(), "shop"))
		must.Eq(t, []string{lent}, h.put("/v1/kv/key", lent, "value"))
	})
}

func TestAGuardedTransportGivesACallerNoMoreThanConsulWould(t *testing.T) {
	withHost(t, true, func(t *testing.T, h *host) {
		h.keep("other", "web")
		web, db, othersWeb := h.lend("shop", "web"), h.lend("shop", "db"), h.lend("other", "web")
		adopted, err := h.manager.Exchange(t.Context(), "shop", specOf("shop", "web"), redact.NewSecret("web"))
		must.NoError(t, err)
		must.Eq(t, []string{web}, h.put(registerPath, agentsToken, `{"ID":"shop.web","Name":"web","Checks":[{"CheckID":"c"}]}`))

		for _, stranger := range []string{"", "made-up", db, othersWeb, adopted.Secret.Reveal()} {
			for target, body := range map[string]string{
				registerPath:                   `{"ID":"shop.web","Name":"web","Tags":["changed"]}`,
				registerPath + "?as=its-own":   `{"ID":"shop.web","Name":"db"}`,
				checkPath:                      `{"ID":"planted","ServiceID":"shop.web"}`,
				"/v1/agent/check/update/c":     `{"Status":"critical"}`,
				"/v1/agent/check/deregister/c": "",
				withdrawWeb:                    "",
			} {
				must.Eq(t, []string{stranger}, h.put(target, stranger, body), must.Sprint(target))
			}
		}

		// None of that was recorded, or the repeat would lend it the service's token.
		h.locked(func() { h.instances["shop.web"] = true })
		calls := h.replace(web)
		must.Len(t, 1, calls)
		must.Eq(t, `{"Checks":[{"CheckID":"c"}],"ID":"shop.web","Name":"web"}`+"\n", calls[0].body)
		must.Eq(t, []string{calls[0].token}, h.put(registerPath, web, webService))
	})
}

func TestARequestWithNoTokenIsNotTakenForAnAgentThatHasNone(t *testing.T) {
	t.Parallel()
	clusters := newFakeAgent().clusters()
	clusters["default"].Token = ""
	client, err := consulhttp.New(clusters["default"], 1)
	must.NoError(t, err)
	must.False(t, client.IsOwnToken(redact.Secret{}))
}
