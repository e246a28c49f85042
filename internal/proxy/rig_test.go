package proxy_test

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nodestatus"
	"github.com/consulhook/consulhook/internal/proxy"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/testutil/fake"
	"github.com/consulhook/consulhook/widmgr"
)

// rig is a proxy in fake time. Its node has one allocation, with the service "web" and the task "app".
type rig struct {
	*proxy.Proxy
	t       *testing.T
	consul  *fake.Consul
	nomad   *fake.Nomad
	options proxy.Options
	log     *testutil.Buffer
	alloc   *nomadapi.Allocation
	// web and app are the allocation's logins.
	web, app hooks.Login
}

type upstream struct{ *fake.Consul }

func (upstream) Handler(transport http.RoundTripper) http.Handler {
	return &httputil.ReverseProxy{Transport: transport, Rewrite: func(*httputil.ProxyRequest) {}, ErrorLog: hclog.NewNullLogger().StandardLogger(nil)}
}

func (upstream) IsNodeToken(secret redact.Secret) bool { return secret.Reveal() == fake.NodeToken }

func withRig(t *testing.T, run func(*testing.T, *rig)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, consul: fake.NewConsul(), nomad: fake.NewNomad(t), log: &testutil.Buffer{}}
		r.alloc = testutil.Alloc(t, testutil.Group(testutil.Services("web"), testutil.Task("app")))
		plan, err := hooks.Wanted(r.alloc, testutil.Node())
		must.NoError(t, err)
		r.web, r.app = plan.Logins[0], plan.Logins[1]
		r.nomad.Put(r.alloc, "run", "pending")
		r.options = proxy.Options{
			Upstream: upstream{r.consul}, Nomad: r.nomad, StateDir: t.TempDir(), Budget: consultoken.DefaultBudget, Version: "v1.2.3",
			Consul:   hooks.Cluster{Config: r.consul.Config(), ServiceAuthMethod: hooks.DefaultAuthMethod, TaskAuthMethod: hooks.DefaultAuthMethod},
			Logger:   hclog.New(&hclog.LoggerOptions{Output: r.log, DisableTime: true}),
			Problems: func() []string { return nil },
		}
		r.restart(func() {})
		defer func() { test.NoError(t, r.Close()) }()
		run(t, r)
	})
}

func (r *rig) restart(meanwhile func()) {
	if r.Proxy != nil {
		must.NoError(r.t, r.Close())
	}
	meanwhile()
	var err error
	r.Proxy, err = proxy.Open(r.options)
	must.NoError(r.t, err)
}

func serve(handler http.Handler, method, target, token, body string) (status int, answer string) {
	request, w := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	request.Header.Set("X-Consul-Token", token)
	handler.ServeHTTP(w, request)
	content, _ := io.ReadAll(w.Body)
	return w.Code, string(content)
}

func (r *rig) jwt(login hooks.Login) string {
	signed, err := r.nomad.Servers.Sign(r.t.Context(), widmgr.Request{AllocID: r.alloc.ID, Handles: []widmgr.Handle{login.Handle}})
	must.NoError(r.t, err)
	return signed[0].JWT.Reveal()
}

// loginWith sends a login as Nomad does, and returns the secret or else the error's text.
func (r *rig) loginWith(login hooks.Login, jwt string) (status int, secret string) {
	body, err := json.Marshal(api.ACLLoginParams{AuthMethod: hooks.DefaultAuthMethod, BearerToken: jwt, Meta: map[string]string{"requested_by": login.Key().RequestedBy()}})
	must.NoError(r.t, err)
	status, answer := serve(r, http.MethodPost, "/v1/acl/login", fake.NodeToken, string(body))
	var token api.ACLToken
	if json.Unmarshal([]byte(answer), &token) != nil {
		return status, answer
	}
	return status, token.SecretID
}

func (r *rig) login(login hooks.Login) string {
	r.t.Helper()
	status, secret := r.loginWith(login, r.jwt(login))
	must.Eq(r.t, http.StatusOK, status, must.Sprint(secret))
	return secret
}

// run does what Nomad does when it starts the allocation.
func (r *rig) run() (web, app string) {
	web, app = r.login(r.web), r.login(r.app)
	r.nomad.WriteTaskToken(r.alloc.ID, "app", app)
	r.sync(web)
	r.nomad.Put(r.alloc, "run", "running")
	return web, app
}

// sync registers the service if the agent does not list it, as Nomad does, and reports whether it had to.
func (r *rig) sync(secret string) bool {
	if _, list := serve(r, http.MethodGet, "/v1/agent/services", fake.NodeToken, ""); strings.Contains(list, r.web.Instance) {
		return false
	}
	serve(r, http.MethodPut, "/v1/agent/service/register", secret, `{"ID":"`+r.web.Instance+`","Name":"web"}`)
	return true
}

func (r *rig) works(secret string) bool {
	status, _ := serve(r, http.MethodGet, "/v1/kv/key", secret, "")
	return status == http.StatusOK
}

func (r *rig) page(path string) (status int, body string) {
	return serve(r.Metrics(), http.MethodGet, path, "", "")
}

func (r *rig) report() nodestatus.Allocation {
	r.t.Helper()
	synctest.Wait()
	allocations := r.Report().Allocations
	must.Len(r.t, 1, allocations)
	return allocations[0]
}
