package relay

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"
)

// stockTimeout is the default of timeout in Nomad's consul block.
const stockTimeout = 5 * time.Second

var errStockTimeout = errors.New("it did not answer within " + stockTimeout.String())

func isLogin(r *http.Request) bool {
	return r.Method == http.MethodPost && r.URL.Path == "/v1/acl/login"
}

// isBlockingRead reports whether Consul may hold the request until something changes.
func isBlockingRead(r *http.Request) bool {
	if r.Method != http.MethodGet || r.URL.RawQuery == "" {
		return false
	}
	query := r.URL.Query()
	return query.Get("index") != "" && query.Get("index") != "0" || query.Get("hash") != ""
}

// isStream reports whether the answer has no end.
func isStream(r *http.Request) bool {
	return r.URL.Path == "/v1/agent/monitor" || r.URL.Path == "/v1/agent/metrics/stream"
}

// limitWait ends Nomad's own calls when stock Nomad would. The long timeout that
// logins need applies to all of them, and at Nomad's start its heartbeats wait
// for one. Templates and tasks have no such limit on stock, so they get none.
func limitWait(fromNode func(*http.Request) bool, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if (isNomadsPath(r.URL.Path) || fromNode(r) && !isTemplatesPath(r.URL.Path)) && !isLogin(r) && !isBlockingRead(r) && !isStream(r) {
			ctx, cancel := context.WithTimeoutCause(r.Context(), stockTimeout, errStockTimeout)
			defer cancel()
			r = r.WithContext(ctx)
		}
		next.ServeHTTP(w, r)
	})
}

// isNomadsPath knows the calls that Nomad makes with a workload's token, and those
// that must be limited even if the proxy has the wrong node token.
func isNomadsPath(path string) bool {
	switch path {
	case "/v1/acl/token/self", "/v1/acl/logout", "/v1/agent/self", "/v1/agent/services", "/v1/agent/checks":
		return true
	}
	return strings.HasPrefix(path, "/v1/agent/service/") || strings.HasPrefix(path, "/v1/agent/check/")
}

// isTemplatesPath knows the usual reads of a template, which may have the node's token.
func isTemplatesPath(path string) bool {
	return strings.HasPrefix(path, "/v1/kv/") || strings.HasPrefix(path, "/v1/health/")
}
