package transport

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/consulhook/consulhook/internal/redact"
)

// MaxBodySize limits, in bytes, each request body that has to be read on its way to Consul.
const MaxBodySize = 1 << 20

const tokenHeader = "X-Consul-Token"

// ErrBodyTooLarge reports a request body past [MaxBodySize].
var ErrBodyTooLarge = fmt.Errorf("the request's body is larger than consulhook's limit of %d bytes", MaxBodySize)

// RequestToken returns the token that Consul will find in a request. It is empty if there is none.
func RequestToken(r *http.Request) redact.Secret {
	if token := r.URL.Query().Get("token"); token != "" {
		return redact.NewSecret(token)
	}
	if token := r.Header.Get(tokenHeader); token != "" {
		return redact.NewSecret(token)
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return redact.NewSecret(strings.TrimSpace(token))
	}
	return redact.Secret{}
}

// ReadBody reads and closes the body of a request to Consul; see [ErrBodyTooLarge].
func ReadBody(r *http.Request) ([]byte, error) {
	if r.Body == nil {
		return nil, nil
	}
	defer r.Body.Close()
	if r.ContentLength > MaxBodySize {
		return nil, ErrBodyTooLarge
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, MaxBodySize+1))
	if len(body) > MaxBodySize {
		return nil, ErrBodyTooLarge
	}
	return body, err
}

// withToken returns a copy of the request in which Consul will find this token.
func withToken(r *http.Request, token redact.Secret) *http.Request {
	r = r.Clone(r.Context())
	if query := r.URL.Query(); query.Has("token") {
		query.Del("token")
		r.URL.RawQuery = query.Encode()
	}
	r.Header.Set(tokenHeader, token.Reveal())
	return r
}

// withBody returns a copy of a request whose body has been read.
func withBody(r *http.Request, body []byte) *http.Request {
	r = r.Clone(r.Context())
	r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	r.Body, r.ContentLength, r.TransferEncoding = http.NoBody, int64(len(body)), nil
	if len(body) > 0 {
		r.Body = io.NopCloser(bytes.NewReader(body))
	}
	return r
}

// Rewrite sends a request, and changes the body of its answer.
func Rewrite(next http.RoundTripper, r *http.Request, change func([]byte) []byte) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Accept-Encoding", "identity")
	response, err := next.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, err
	}
	changed := answer(r, response.StatusCode, string(change(body)))
	changed.Header = response.Header
	changed.Header.Del("Content-Length")
	return changed, nil
}

func answer(r *http.Request, status int, body string) *http.Response {
	return &http.Response{
		StatusCode: status, Status: fmt.Sprintf("%d %s", status, http.StatusText(status)), Request: r,
		Header: http.Header{}, Body: io.NopCloser(strings.NewReader(body)), ContentLength: int64(len(body)),
	}
}
