// Package fake has a Consul agent and a Nomad client for tests in fake time,
// which a socket would stall.
package fake

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

// NodeToken is the token in Nomad's consul block.
const NodeToken = "the-nodes"

const registerPath = "/v1/agent/service/register"

// Consul is an agent and its servers. The secrets of its tokens are "secret-NAME-N", with the
// accessor "NAME-N", and such a token can register only NAME. It refuses any body with the word "invalid".
type Consul struct {
	mu     sync.Mutex
	calls  []Call
	logins map[string]int
	tokens map[string]*api.ACLToken
	State
}

// State is what a test may read and change, within [Consul.With].
type State struct {
	// Instances holds the status of each registered instance's check.
	Instances map[string]string
	// TTL is that of new tokens.
	TTL time.Duration
	// Latency is how long a request to each path takes to arrive.
	Latency map[string]time.Duration
	// Down refuses all connections, and RefuseLogins all logins.
	Down, RefuseLogins bool
	// Reads counts the reads of tokens, which are what reaches the servers of an idle node.
	Reads int
}

// Call is a request that came through the transport, or a repeated registration.
type Call struct{ Path, Token, Body string }

// NewConsul returns an agent that knows only the node's token.
func NewConsul() *Consul {
	return &Consul{
		logins: map[string]int{}, tokens: map[string]*api.ACLToken{NodeToken: {}},
		State: State{Instances: map[string]string{}, Latency: map[string]time.Duration{}},
	}
}

// Config returns the settings of a client with the node's token.
func (c *Consul) Config() *api.Config {
	return &api.Config{Address: "consul.invalid", Token: NodeToken, HttpClient: &http.Client{Transport: c}}
}

// With calls a function while the agent answers nothing.
func (c *Consul) With(do func(*State)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do(&c.State)
}

// TakeCalls returns the calls since it was last asked.
func (c *Consul) TakeCalls() (calls []Call) {
	c.With(func(*State) { calls, c.calls = c.calls, nil })
	return calls
}

// Delete deletes a token.
func (c *Consul) Delete(secret string) { c.With(func(*State) { delete(c.tokens, secret) }) }

// Alive reports whether a token exists and has not expired.
func (c *Consul) Alive(secret string) (alive bool) {
	c.With(func(*State) { alive = c.token(secret) != nil })
	return alive
}

// Login makes a token as unmodified Nomad's login does, and returns its secret.
func (c *Consul) Login(requestedBy string) (secret string) {
	c.With(func(*State) {
		secret = c.login(api.ACLLoginParams{AuthMethod: "nomad-workloads", Meta: map[string]string{"requested_by": requestedBy}}).SecretID
	})
	return secret
}

func (c *Consul) login(params api.ACLLoginParams) *api.ACLToken {
	name := strings.SplitN(params.Meta["requested_by"]+"__", "_", 4)[2]
	c.logins[name]++
	stamp, _ := json.Marshal(params.Meta)
	id := fmt.Sprint(name, "-", c.logins[name])
	token := &api.ACLToken{AccessorID: id, SecretID: "secret-" + id, AuthMethod: params.AuthMethod, Description: "token created via login: " + string(stamp), CreateTime: time.Now()}
	if c.TTL > 0 {
		token.ExpirationTime = new(time.Now().Add(c.TTL))
	}
	c.tokens[token.SecretID] = token
	return token
}

func (c *Consul) token(secret string) *api.ACLToken {
	if token := c.tokens[secret]; token != nil && (token.ExpirationTime == nil || time.Now().Before(*token.ExpirationTime)) {
		return token
	}
	return nil
}

// RoundTrip implements [http.RoundTripper].
func (c *Consul) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
	}
	var latency time.Duration
	var down bool
	c.With(func(s *State) { latency, down = s.Latency[r.URL.Path], s.Down })
	if down {
		return nil, errors.New("connection refused")
	}
	time.Sleep(latency)
	w, secret := httptest.NewRecorder(), r.URL.Query().Get("token")+r.Header.Get("X-Consul-Token")
	c.With(func(*State) {
		if !consulhttp.Sent(r) || r.URL.Path == registerPath {
			c.calls = append(c.calls, Call{r.URL.Path, secret, string(body)})
		}
		c.serve(w, r.URL.Path, secret, body)
	})
	return w.Result(), nil
}

func (c *Consul) serve(w http.ResponseWriter, route, secret string, body []byte) {
	var fields struct {
		api.ACLLoginParams
		ID, Name string
	}
	malformed, reply := json.Unmarshal(body, &fields) != nil, json.NewEncoder(w)
	if route == "/v1/acl/token/self" {
		c.Reads++
	}
	_, held := c.Instances[path.Base(route)]
	switch {
	case route == "/v1/acl/login" && c.RefuseLogins:
		http.Error(w, "Permission denied", http.StatusForbidden)
	case route == "/v1/acl/login":
		_ = reply.Encode(c.login(fields.ACLLoginParams))
	case c.token(secret) == nil:
		http.Error(w, "ACL not found", http.StatusForbidden)
	case route == "/v1/acl/token/self":
		_ = reply.Encode(c.token(secret))
	case route == "/v1/acl/logout":
		delete(c.tokens, secret)
	case route == registerPath && malformed, strings.Contains(string(body), "invalid"):
		http.Error(w, "Request decode failed", http.StatusBadRequest)
	case route == registerPath && secret != NodeToken && !strings.HasPrefix(secret, "secret-"+fields.Name+"-"):
		http.Error(w, "Permission denied", http.StatusForbidden)
	case route == registerPath:
		c.Instances[fields.ID] += ""
	case strings.HasPrefix(route, "/v1/agent/service/") && !held:
		http.Error(w, "unknown service ID", http.StatusNotFound)
	case strings.HasPrefix(route, "/v1/agent/service/deregister/"):
		delete(c.Instances, path.Base(route))
	case route == "/v1/agent/services" || route == "/v1/agent/checks":
		listed := map[string]struct{ ServiceID, Status string }{}
		for id, status := range c.Instances {
			listed[id] = struct{ ServiceID, Status string }{id, status}
		}
		_ = reply.Encode(listed)
	default:
		fmt.Fprint(w, `{"Config": {"NodeName": "consul1"}, "Node": {}}`)
	}
}

// JWTs is a [consultoken.JWTSource] for a [Consul], which does not read them.
type JWTs struct{}

// JWT implements [consultoken.JWTSource].
func (JWTs) JWT(context.Context, consultoken.Key) (redact.Secret, error) {
	return redact.NewSecret("a JWT"), nil
}

// Expired implements [consultoken.JWTSource].
func (JWTs) Expired(consultoken.Key, redact.Secret) {}
