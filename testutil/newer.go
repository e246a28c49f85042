package testutil

import (
	"net/http"
	"net/http/httptest"
	"strings"
)

// NewerConsul rewrites the errors of Consul 1.8 to those that the changelog and
// source of 1.15 and later give.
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

var newerAnswers = []struct {
	path, was string
	status    int
	body      string
}{
	{"/v1/acl/login", "ACL not found", 403, `rpc error making call: ACL not found: auth method "unknown" not found`},
	{"/v1/acl/login", "bind name for bind target is invalid", 500, "rpc error making call: invalid bind name"},
	{"/v1/acl/logout", "ACL not found", 401, "Supplied token does not exist"},
	{"/v1/acl/logout", "Permission denied", 403, "Permission denied: token wasn't created via login"},
	{"/v1/acl/token/self", "ACL not found", 404, "Supplied token does not exist"},
	{"/v1/acl/token/", "ACL not found", 404, "Requested token does not exist: ACL not found"},
	{"/v1/acl/policy/name/", "ACL not found", 404, "Requested policy does not exist: ACL not found"},
	{"/v1/agent/service/deregister/", "Unknown service", 404, `Unknown service ID "unknown". Ensure that the service ID is passed, not the service name.`},
	{"/v1/agent/check/deregister/", "Unknown check", 404, `Unknown check ID "unknown". Ensure that the check ID is passed, not the check name.`},
}

func tokenUnknown(deletion *http.Request, server http.Handler) bool {
	read := deletion.Clone(deletion.Context())
	read.Method = http.MethodGet
	answer := httptest.NewRecorder()
	server.ServeHTTP(answer, read)
	return answer.Code != http.StatusOK && strings.Contains(answer.Body.String(), "ACL not found")
}
