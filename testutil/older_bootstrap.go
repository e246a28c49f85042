package testutil

import "net/http"

// OlderBootstrap makes any Consul ignore the BootstrapSecret of a bootstrap
// request and choose a secret of its own, as those before 1.15 do.
func OlderBootstrap() Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Path == "/v1/acl/bootstrap" {
			r = r.Clone(r.Context())
			r.Body, r.ContentLength = http.NoBody, 0
		}
		next.ServeHTTP(w, r)
	}
}
