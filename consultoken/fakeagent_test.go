package consultoken_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

const (
	agentsToken  = "the-agents"
	registerPath = "/v1/agent/service/register"
)

// fakeAgent answers without a socket, which would stall fake time. The secrets
// of its tokens are "secret-NAME-N", and such a token can register only NAME.
// It refuses any body with the word "invalid".
type fakeAgent struct {
	mu sync.Mutex
	// calls leaves out the manager's own calls about tokens.
	calls     []call
	logins    map[string]int
	alive     map[string]bool
	instances map[string]bool
	// latency is how long a registration takes to arrive.
	latency time.Duration
}

type call struct{ path, token, body string }

func newFakeAgent() *fakeAgent {
	return &fakeAgent{logins: map[string]int{}, alive: map[string]bool{agentsToken: true}, instances: map[string]bool{}}
}

func (f *fakeAgent) clusters() map[string]*consulapi.Config {
	return map[string]*consulapi.Config{"default": {Address: "consul.invalid", Token: agentsToken, HttpClient: &http.Client{Transport: f}}}
}

func (f *fakeAgent) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

// takeCalls returns the calls since it was last asked.
func (f *fakeAgent) takeCalls() (calls []call) {
	f.locked(func() { calls, f.calls = f.calls, nil })
	return calls
}

func (f *fakeAgent) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
	}
	var latency time.Duration
	if f.locked(func() { latency = f.latency }); r.URL.Path == registerPath {
		time.Sleep(latency)
	}
	w := httptest.NewRecorder()
	f.locked(func() { f.serve(w, r.URL.Path, consultoken.RequestToken(r).Reveal(), body) })
	return w.Result(), nil
}

func (f *fakeAgent) serve(w http.ResponseWriter, route, token string, body []byte) {
	if !strings.HasPrefix(route, "/v1/acl/") {
		f.calls = append(f.calls, call{route, token, string(body)})
	}
	var fields struct{ BearerToken, ID, Name string }
	err := json.Unmarshal(body, &fields)
	switch {
	case route == "/v1/acl/login":
		f.logins[fields.BearerToken]++
		id := fmt.Sprint(fields.BearerToken, "-", f.logins[fields.BearerToken])
		f.alive["secret-"+id] = true
		_ = json.NewEncoder(w).Encode(consulapi.ACLToken{AccessorID: id, SecretID: "secret-" + id})
	case !f.alive[token]:
		http.Error(w, "ACL not found", http.StatusForbidden)
	case route == "/v1/acl/token/self":
		_ = json.NewEncoder(w).Encode(consulapi.ACLToken{SecretID: token})
	case route == "/v1/acl/logout":
		delete(f.alive, token)
	case route == registerPath && err != nil, strings.Contains(string(body), "invalid"):
		http.Error(w, "Request decode failed", http.StatusBadRequest)
	case route == registerPath && token != agentsToken && !strings.HasPrefix(token, "secret-"+fields.Name+"-"):
		http.Error(w, "Permission denied", http.StatusForbidden)
	case route == registerPath:
		f.instances[fields.ID] = true
	case strings.HasPrefix(route, "/v1/agent/service/deregister/"):
		delete(f.instances, path.Base(route))
	}
}

// The agent is also the manager's Services and JWTSource. A JWT is just the workload's name.

func (f *fakeAgent) Registered(_ context.Context, _ *consultoken.Client, _ consulhttp.Tenancy, instance string) (held bool, _ error) {
	f.locked(func() { held = f.instances[instance] })
	return held, nil
}

func (*fakeAgent) RemoveGhost(context.Context, *consultoken.Client, consulhttp.Tenancy, string) error {
	return nil
}

func (f *fakeAgent) Remove(context.Context, *consultoken.Client, string, consulhttp.Tenancy) error {
	f.locked(func() { clear(f.instances) })
	return nil
}

func (*fakeAgent) JWT(_ context.Context, key consultoken.Key) (redact.Secret, error) {
	return redact.NewSecret(key.Name), nil
}

func (*fakeAgent) Expired(consultoken.Key, redact.Secret) {}
