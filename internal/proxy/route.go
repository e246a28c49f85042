package proxy

import (
	"context"
	"encoding/json"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/transport"
)

const (
	loginPath  = "/v1/acl/login"
	logoutPath = "/v1/acl/logout"
	selfPath   = "/v1/acl/token/self"
	agentPath  = "/v1/agent/self"
	// readBackWithin is how long Nomad tries to read a new token back.
	readBackWithin = 10 * time.Second
	// logoutWait is how long a logout is held for its effect. The rest goes on behind.
	logoutWait = 2 * time.Second
)

// ServeHTTP does not use a ServeMux, which would redirect KV paths that it finds unclean.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.Method + " " + r.URL.Path {
	case "POST " + loginPath:
		p.serveLogin(w, r)
	case "POST " + logoutPath:
		p.serveLogout(w, r)
	case "GET " + selfPath:
		p.serveSelf(w, r)
	case "GET " + agentPath, "GET " + servicesPath:
		p.noteCaller(r)
		p.forward.ServeHTTP(w, r)
	case "GET " + consul.ProxyInfoPath:
		writeJSON(w, consul.ProxyInfo{
			BudgetSeconds: p.options.Budget.Seconds(), Version: p.options.Version, Problems: p.Problems(),
			GRPCAddress: p.options.GRPCAddress, SwapsDeleted: p.options.SwapDeleted,
		})
	default:
		p.forward.ServeHTTP(w, r)
	}
}

// serveLogout takes the logout of a secret that the proxy handed out. That secret is dead from
// then on, and the node logs its token out, after any service that still needs it has gone.
func (p *Proxy) serveLogout(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), logoutWait)
	defer cancel()
	allocID, ours := p.tokens.Logout(ctx, transport.RequestToken(r))
	if !ours {
		p.forward.ServeHTTP(w, r)
		return
	}
	p.hint(allocID)
	writeJSON(w, true)
}

// serveSelf answers Nomad's check that a new token can be read, which the hook has made already.
func (p *Proxy) serveSelf(w http.ResponseWriter, r *http.Request) {
	if token := p.unread.take(transport.RequestToken(r)); token != nil && r.URL.Query().Has("stale") {
		writeJSON(w, token)
		return
	}
	p.forward.ServeHTTP(w, r)
}

// unreadTokens gives each token out once, so that a task's later reads reach Consul.
type unreadTokens struct{ bySecret sync.Map }

func (u *unreadTokens) add(token *api.ACLToken) {
	u.bySecret.Store(token.SecretID, token)
	time.AfterFunc(readBackWithin, func() { u.bySecret.CompareAndDelete(token.SecretID, token) })
}

func (u *unreadTokens) take(secret redact.Secret) *api.ACLToken {
	value, _ := u.bySecret.LoadAndDelete(secret.Reveal())
	token, _ := value.(*api.ACLToken)
	return token
}

func writeJSON[T bool | *api.ACLToken | consul.ProxyInfo](w http.ResponseWriter, answer T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer) // The caller has left.
}
