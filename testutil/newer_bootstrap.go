package testutil

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/hashicorp/consul/api"
)

// NewerBootstrap makes Consul 1.8 honour the BootstrapSecret of a bootstrap
// request, as 1.15 and later do. The management token that Consul chose is
// exchanged for a real one with that secret, so it works without the proxy.
func NewerBootstrap() Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Path != "/v1/acl/bootstrap" {
			next.ServeHTTP(w, r)
			return
		}
		send := func(method, path, token string, body []byte) *httptest.ResponseRecorder {
			request := r.Clone(r.Context())
			request.Method, request.URL.Path = method, path
			request.Body, request.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
			request.Header.Set("X-Consul-Token", token)
			answer := httptest.NewRecorder()
			next.ServeHTTP(answer, request)
			return answer
		}
		var offer api.BootstrapRequest
		if r.ContentLength > 0 && json.NewDecoder(r.Body).Decode(&offer) != nil {
			Answer(http.StatusBadRequest, "Request decode failed")(w, r, next)
			return
		}
		answer := send(r.Method, r.URL.Path, "", nil)
		var chosen api.ACLToken
		if json.Unmarshal(answer.Body.Bytes(), &chosen) == nil && offer.BootstrapSecret != "" && offer.BootstrapSecret != chosen.SecretID {
			offered, _ := json.Marshal(api.ACLToken{SecretID: offer.BootstrapSecret, Description: chosen.Description, Policies: chosen.Policies})
			answer = send(http.MethodPut, "/v1/acl/token", chosen.SecretID, offered)
			send(http.MethodDelete, "/v1/acl/token/"+chosen.AccessorID, offer.BootstrapSecret, nil)
		}
		Answer(answer.Code, answer.Body.String())(w, r, next)
	}
}
