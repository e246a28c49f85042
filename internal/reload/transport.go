package reload

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"sync"
)

// Transport is an [http.RoundTripper] that starts a new pool of connections
// when its certificate or CAs change. Requests under way finish on the old one.
type Transport struct {
	files    *TLS
	template *http.Transport

	mu          sync.Mutex
	certificate *tls.Certificate
	authorities *x509.CertPool
	pool        *http.Transport
}

// Transport returns a transport like template. Of the template's TLS settings,
// it keeps the server name and whether to verify.
func (t *TLS) Transport(template *http.Transport) *Transport {
	return &Transport{files: t, template: template}
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.current().RoundTrip(r)
}

// CloseIdleConnections is that of [http.Transport].
func (t *Transport) CloseIdleConnections() { t.current().CloseIdleConnections() }

func (t *Transport) current() *http.Transport {
	t.mu.Lock()
	defer t.mu.Unlock()
	certificate, authorities := t.files.certificate.Load(), t.files.authorities.Load()
	if t.pool != nil && certificate == t.certificate && authorities == t.authorities {
		return t.pool
	}
	if t.pool != nil {
		t.pool.CloseIdleConnections()
	}
	t.certificate, t.authorities, t.pool = certificate, authorities, t.template.Clone()
	t.pool.TLSClientConfig = t.files.Client()
	if settings := t.template.TLSClientConfig; settings != nil {
		t.pool.TLSClientConfig.ServerName, t.pool.TLSClientConfig.InsecureSkipVerify = settings.ServerName, settings.InsecureSkipVerify
	}
	return t.pool
}
