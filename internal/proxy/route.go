package proxy

import (
	"encoding/json"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
)

const (
	loginPath  = "/v1/acl/login"
	logoutPath = "/v1/acl/logout"
	selfPath   = "/v1/acl/token/self"
	// readBackWithin is how long Nomad tries to read a new token back.
	readBackWithin = 10 * time.Second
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
	case "GET " + consul.ProxyInfoPath:
		writeJSON(w, consul.ProxyInfo{BudgetSeconds: p.options.Budget.Seconds(), GRPCAddress: p.options.GRPCAddress})
	default:
		p.forward.ServeHTTP(w, r)
	}
}

// serveLogout only acknowledges a token that the proxy handed out. Nomad logs out
// before it has deregistered the services, which Consul cannot remove without the token.
func (p *Proxy) serveLogout(w http.ResponseWriter, r *http.Request) {
	secret := consultoken.RequestToken(r)
	allocID, lent := p.tokens.Borrower(secret)
	if !lent {
		p.forward.ServeHTTP(w, r)
		return
	}
	if a := p.find(allocID); a != nil {
		a.noteLogout(secret)
	}
	writeJSON(w, true)
}

// serveSelf answers Nomad's check that a new token can be read, which the hook has made already.
func (p *Proxy) serveSelf(w http.ResponseWriter, r *http.Request) {
	if token := p.unread.take(consultoken.RequestToken(r)); token != nil && r.URL.Query().Has("stale") {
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
