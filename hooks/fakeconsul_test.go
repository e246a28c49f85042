package hooks_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
)

// fakeConsul answers without a socket, which would stall fake time.
type fakeConsul struct {
	ttl time.Duration

	mu        sync.Mutex
	fault     fault
	index     uint64
	tokens    map[string]*consulapi.ACLToken
	instances map[string]*consulapi.AgentService
}

func newFakeConsul(ttl time.Duration) *fakeConsul {
	return &fakeConsul{ttl: ttl, tokens: map[string]*consulapi.ACLToken{}, instances: map[string]*consulapi.AgentService{}}
}

func (f *fakeConsul) config() *consulapi.Config {
	return &consulapi.Config{Address: "consul.invalid", Token: "the-agents", HttpClient: &http.Client{Transport: f}}
}

func (f *fakeConsul) inject(fault fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fault = fault
}

func (f *fakeConsul) RoundTrip(r *http.Request) (*http.Response, error) {
	f.mu.Lock()
	fault := f.fault
	f.mu.Unlock()
	latency := 10 * time.Millisecond
	if fault == slow {
		latency = 15 * time.Second
	}
	select {
	case <-time.After(latency):
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
	w := httptest.NewRecorder()
	switch {
	case fault == down:
		return nil, errors.New("connection refused")
	case fault == noLeader:
		http.Error(w, "No cluster leader", http.StatusInternalServerError)
	case fault == loginsRefused && r.URL.Path == logins.Path:
		http.Error(w, "Permission denied", http.StatusForbidden)
	case fault == followerLags && r.URL.Query().Has("stale"):
		http.Error(w, "ACL not found", http.StatusForbidden)
	default:
		f.serve(w, r)
	}
	if fault == repliesLost && r.Method != http.MethodGet {
		return nil, errors.New("connection reset by peer")
	}
	return w.Result(), nil
}

func (f *fakeConsul) serve(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expire()
	reply, token := json.NewEncoder(w), f.tokens[r.Header.Get("X-Consul-Token")]
	switch route := r.URL.Path; {
	case route == logins.Path:
		var params consulapi.ACLLoginParams
		_ = json.NewDecoder(r.Body).Decode(&params)
		_ = reply.Encode(f.mint(params.Meta))
	case strings.HasPrefix(route, "/v1/acl/") && token == nil:
		http.Error(w, "ACL not found", http.StatusForbidden)
	case route == reads.Path:
		_ = reply.Encode(token)
	case route == logouts.Path:
		delete(f.tokens, token.SecretID)
	case route == "/v1/agent/services":
		_ = reply.Encode(f.instances)
	case strings.HasPrefix(route, agentRemovals.Path):
		delete(f.instances, path.Base(route))
	case strings.HasPrefix(route, "/v1/agent/service/") && f.instances[path.Base(route)] == nil:
		http.Error(w, "unknown service ID", http.StatusNotFound)
	case route == "/v1/agent/self":
		fmt.Fprint(w, `{"Config": {"NodeName": "consul1"}}`)
	default:
		fmt.Fprint(w, `{"Node": {}}`)
	}
}

func (f *fakeConsul) mint(meta map[string]string) *consulapi.ACLToken {
	f.index++
	stamp, _ := json.Marshal(meta)
	token := &consulapi.ACLToken{
		AccessorID: fmt.Sprintf("accessor-%d-", f.index), SecretID: fmt.Sprintf("secret-%d-", f.index),
		Description: "token created via login: " + string(stamp), CreateIndex: f.index, CreateTime: time.Now(),
	}
	if f.ttl > 0 {
		token.ExpirationTime = new(time.Now().Add(f.ttl))
	}
	f.tokens[token.SecretID] = token
	return token
}

func (f *fakeConsul) expire() {
	for secret, token := range f.tokens {
		if token.ExpirationTime != nil && !token.ExpirationTime.After(time.Now()) {
			delete(f.tokens, secret)
		}
	}
}

func (f *fakeConsul) descriptions() map[string]string {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expire()
	byAccessor := map[string]string{}
	for _, token := range f.tokens {
		byAccessor[token.AccessorID] = token.Description
	}
	return byAccessor
}

func (f *fakeConsul) deleteToken(token consultoken.Token) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.tokens, token.Secret.Reveal())
}

func (f *fakeConsul) register(token consultoken.Token) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.instances[token.Spec.Instance] = &consulapi.AgentService{ID: token.Spec.Instance}
}

func (f *fakeConsul) instanceCount(allocID string) (count int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for id := range f.instances {
		if strings.Contains(id, allocID) {
			count++
		}
	}
	return count
}

// paperSigner's JWTs are good enough for a fakeConsul, and cost nothing.
type paperSigner struct{}

func (paperSigner) Sign(_ context.Context, req widmgr.Request) (identities []widmgr.Identity, _ error) {
	for _, handle := range req.Handles {
		identities = append(identities, widmgr.Identity{Handle: handle, JWT: widmgr.NewJWT("paper"), Expiration: time.Now().Add(time.Hour)})
	}
	return identities, nil
}
