package testutil

import (
	"net/http"
	"net/http/httptest"
	"strings"
)

// NewerConsul rewrites those errors of Consul 1.8 that consulhook tells apart into
// the wording of 1.15 and later. It changes no behaviour, so it does not stand in
// for a run on a newer Consul.
func NewerConsul() Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method == http.MethodDelete && strings.HasPrefix(r.URL.Path, "/v1/acl/token/") && tokenUnknown(r, next) {
			// It answers the same whether the token or the caller's own is gone.
			Answer(http.StatusNotFound, "Cannot find token to delete")(w, r, next)
			return
		}
		Rewrite(func(r *http.Request, reply *Reply) {
			for _, newer := range newerAnswers {
				if reply.Status >= http.StatusBadRequest && strings.HasPrefix(r.URL.Path, newer.path) && strings.Contains(reply.Body, newer.was) {
					reply.Status, reply.Body = newer.status, newer.body
					return
				}
			}
		})(w, r, next)
	}
}

// NewerBeforeBootstrap makes a Consul 1.8 whose ACLs are not bootstrapped say so,
// as 1.15 and later do when they look up a token to authorize a request. Reading
// one's own token and logging in involve no such look-up.
func NewerBeforeBootstrap() Fault {
	return Rewrite(func(r *http.Request, reply *Reply) {
		token := r.Header.Get("X-Consul-Token")
		lookedUp := token != "" && token != "anonymous" && r.URL.Path != "/v1/acl/token/self" && r.URL.Path != "/v1/acl/login"
		if lookedUp && strings.Contains(reply.Body, "ACL not found") {
			reply.Body = "ACL system must be bootstrapped before making any requests that require authorization: ACL not found"
		}
	})
}

var newerAnswers = []struct {
	path, was string
	status    int
	body      string
}{
	{"/v1/acl/login", "ACL not found", 403, `rpc error making call: ACL not found: auth method "unknown" not found`},
	{"/v1/acl/login", "bind name for bind target is invalid", 500, `rpc error making call: invalid bind name: "unknown"`},
	{"/v1/acl/logout", "Permission denied", 403, "Permission denied: token wasn't created via login"},
	{"/v1/acl/token/", "ACL not found", 403, "token does not exist: ACL not found"},
	{"/v1/acl/policy/name/", "ACL not found", 404, "Requested policy does not exist: ACL not found"},
	{"/v1/agent/service/deregister/", "Unknown service", 404, `Unknown service ID "unknown". Ensure that the service ID is passed, not the service name.`},
}

func tokenUnknown(deletion *http.Request, server http.Handler) bool {
	read := deletion.Clone(deletion.Context())
	read.Method = http.MethodGet
	answer := httptest.NewRecorder()
	server.ServeHTTP(answer, read)
	return answer.Code != http.StatusOK && strings.Contains(answer.Body.String(), "ACL not found")
}
