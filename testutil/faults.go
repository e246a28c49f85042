package testutil

import (
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/hashicorp/consul/api"
)

// Delay passes a request on after a wait.
func Delay(wait time.Duration) Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		select {
		case <-time.After(wait):
			next.ServeHTTP(w, r)
		case <-r.Context().Done():
			hangUp(w)
		}
	}
}

// Hold passes a request on once release is closed. With nil, it hangs for good.
func Hold(release <-chan struct{}) Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		select {
		case <-release:
			next.ServeHTTP(w, r)
		case <-r.Context().Done():
			hangUp(w)
		}
	}
}

// DropReply lets the server act on a request, and loses its answer.
func DropReply() Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		next.ServeHTTP(httptest.NewRecorder(), r)
		hangUp(w)
	}
}

// Reset drops the connection before the server sees the request.
func Reset() Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { hangUp(w) }
}

// Answer replies in the server's place.
func Answer(status int, body string) Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// Reply is a server's answer, as [Rewrite] sees it.
type Reply struct {
	Status int
	Header http.Header
	Body   string
}

// Rewrite lets edit change the server's real answer.
func Rewrite(edit func(r *http.Request, reply *Reply)) Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, r)
		reply := Reply{Status: recorder.Code, Header: recorder.Header(), Body: recorder.Body.String()}
		edit(r, &reply)
		maps.Copy(w.Header(), reply.Header)
		w.Header().Del("Content-Length")
		Answer(reply.Status, reply.Body)(w, r, next)
	}
}

// ShortLived makes a login's token claim a life that can be shorter than any that
// Consul allows. The token really ends only when it is logged out.
func ShortLived(ttl time.Duration) Fault {
	return Rewrite(func(_ *http.Request, reply *Reply) {
		var token api.ACLToken
		if json.Unmarshal([]byte(reply.Body), &token) == nil {
			token.ExpirationTime = new(token.CreateTime.Add(ttl))
			body, _ := json.Marshal(token) // It came from JSON.
			reply.Body = string(body)
		}
	})
}

func hangUp(w http.ResponseWriter) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		// An earlier fault is recording the answer, so there is no connection to take.
		panic(http.ErrAbortHandler)
	}
	reset(conn)
}
