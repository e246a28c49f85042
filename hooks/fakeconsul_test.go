package hooks_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
)

// fakeConsul answers without a socket, which would stall fake time.
type fakeConsul struct {
	ttl, latency time.Duration

	mu        sync.Mutex
	fault     fault
	restarted time.Time
	index     uint64
	tokens    map[string]*consulapi.ACLToken
	instances map[string]*consulapi.AgentService
}

const (
	agentsToken = "the-agents"
	// A server that restarts is down, and then replays its log.
	downTime, replayTime = 2 * time.Second, 10 * time.Second
)

func newFakeConsul(ttl time.Duration) *fakeConsul {
	return &fakeConsul{ttl: ttl, latency: 10 * time.Millisecond, tokens: map[string]*consulapi.ACLToken{}, instances: map[string]*consulapi.AgentService{}}
}

func (f *fakeConsul) config() *consulapi.Config {
	return &consulapi.Config{Address: "consul.invalid", Token: agentsToken, HttpClient: &http.Client{Transport: f}}
}

func (f *fakeConsul) inject(fault fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fault = fault
}

func (f *fakeConsul) restartServer() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.restarted = time.Now()
}

func (f *fakeConsul) RoundTrip(r *http.Request) (*http.Response, error) {
	f.mu.Lock()
	fault, latency, sinceRestart := f.fault, f.latency, time.Since(f.restarted)
	f.mu.Unlock()
	isLogin, consistent := r.URL.Path == logins.Path, r.URL.Query().Has("consistent")
	switch {
	case sinceRestart < downTime:
		fault = down
	case sinceRestart < replayTime && consistent:
		latency = replayTime - sinceRestart
	case sinceRestart < replayTime:
		fault = replaying
	case fault == slow:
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
	case fault == loginsRefused && isLogin:
		http.Error(w, "Permission denied", http.StatusForbidden)
	case (fault == followerLags || fault == replaying) && r.URL.Query().Has("stale"), fault == replaying && (isLogin || r.URL.Path == logouts.Path):
		http.Error(w, "ACL not found", http.StatusForbidden)
	default:
		f.serve(w, r, fault == replaying || sinceRestart < replayTime+downTime)
	}
	if fault == repliesLost && r.Method != http.MethodGet {
		return nil, errors.New("connection reset by peer")
	}
	return w.Result(), nil
}

// serve has the agent and the catalog hold the same instances, unless they are blind. Then
// the agent cannot resolve any token, and the catalog has yet to hear of its instances again.
func (f *fakeConsul) serve(w http.ResponseWriter, r *http.Request, blind bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expire()
	secret := r.Header.Get("X-Consul-Token")
	reply, token, instance := json.NewEncoder(w), f.tokens[secret], f.instances[path.Base(r.URL.Path)]
	listed := f.instances
	if blind {
		listed = nil
	}
	switch route := r.URL.Path; {
	case route == logins.Path:
		var params consulapi.ACLLoginParams
		_ = json.NewDecoder(r.Body).Decode(&params)
		_ = reply.Encode(f.mint(params.Meta))
	case token == nil && secret != agentsToken:
		http.Error(w, "ACL not found", http.StatusForbidden)
	case route == reads.Path:
		_ = reply.Encode(token)
	case route == logouts.Path:
		delete(f.tokens, secret)
	case route == "/v1/agent/services":
		_ = reply.Encode(listed)
	case strings.HasPrefix(route, "/v1/agent/service/") && route != registrations.Path && instance == nil:
		http.Error(w, "unknown service ID", http.StatusNotFound)
	case strings.HasPrefix(route, "/v1/agent/service/") && blind:
		http.Error(w, "Permission denied", http.StatusForbidden)
	case route == registrations.Path:
		var service consulapi.AgentService
		_ = json.NewDecoder(r.Body).Decode(&service)
		f.instances[service.ID] = &service
	case strings.HasPrefix(route, agentRemovals.Path):
		delete(f.instances, instance.ID)
	case route == "/v1/agent/self":
		fmt.Fprint(w, `{"Config": {"NodeName": "consul1"}}`)
	default:
		_ = reply.Encode(consulapi.CatalogNodeServiceList{Node: &consulapi.Node{}, Services: slices.Collect(maps.Values(listed))})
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
