package relay

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/internal/reload"
)

const (
	maxIdle = 64
	// plainIdleLimit is short because Consul allows one address 200 connections, which
	// tasks need too. With TLS, HTTP/2 carries all requests on one or two.
	plainIdleLimit = time.Second
	// streamWindow is what one slow caller can make the proxy hold of an HTTP/2 answer.
	streamWindow = 256 << 10
)

// upstream is the real Consul agent's HTTP API.
type upstream struct {
	consul *reload.Consul
	agent  agent
	// transport carries the hook's own requests too, so that no request dials while another's connection is idle.
	transport http.RoundTripper
	config    *api.Config
	traffic   *traffic
	log       hclog.Logger
}

func newUpstream(consul *reload.Consul, log hclog.Logger) *upstream {
	settings := consul.Config(0)
	u := &upstream{consul: consul, traffic: newTraffic(), log: log}
	u.agent = agent{url: &url.URL{Scheme: settings.Scheme, Host: settings.Address}, variable: api.HTTPAddrEnvName}
	if consul.Socket {
		u.agent.url.Host, u.agent.socket = "localhost", settings.Address
	}
	template := consul.Template()
	template.DisableCompression, template.MaxIdleConns, template.MaxIdleConnsPerHost = true, maxIdle, maxIdle
	// Each blocking read holds both buffers for minutes. Large bodies bypass them.
	template.ReadBufferSize, template.WriteBufferSize = 1024, 512
	template.ForceAttemptHTTP2, template.HTTP2 = true, &http.HTTP2Config{MaxReceiveBufferPerStream: streamWindow}
	if settings.Scheme != "https" {
		template.IdleConnTimeout, template.DialContext = plainIdleLimit, keepRefusals(template.DialContext)
	}
	u.transport = consul.TLS.Transport(template)
	u.config = consul.ConfigThrough(u.transport)
	return u
}

// ConsulConfig returns the settings for the proxy's own calls. They follow the node's token and the certificates.
func (u *upstream) ConsulConfig() *api.Config {
	config := *u.config
	return &config
}

// refuseUnsafe keeps the proxy from letting in a caller that Consul would not.
func (u *upstream) refuseUnsafe(serving reload.TLSFiles) error {
	switch {
	case serving.CA != "":
	case u.agent.url.Scheme == "https" && u.config.TLSConfig.CertFile != "":
		return errors.New("the proxy shows Consul a client certificate (CONSUL_CLIENT_CERT), so its callers must show one too; add --tls-cert, --tls-key and --tls-client-ca")
	case u.agent.socket != "":
		u.log.Warn("Consul is on a Unix socket, but any local user can reach it through the proxy; add --tls-client-ca if the socket's permissions guard it")
	}
	return nil
}

// RoundTrip adds the path in Consul's address last, since the rules know Consul's paths without it.
func (u *upstream) RoundTrip(r *http.Request) (*http.Response, error) {
	if prefix := u.config.PathPrefix; prefix != "" {
		r = r.Clone(r.Context())
		r.URL.Path, r.URL.RawPath = prefix+r.URL.Path, prefix+r.URL.EscapedPath()
	}
	if isBlockingRead(r) {
		return u.traffic.blockingRead(r, u.transport)
	}
	return u.transport.RoundTrip(r)
}

// Handler passes requests on through a transport, which should end in RoundTrip.
func (u *upstream) Handler(transport http.RoundTripper) http.Handler {
	return reverseProxy(u.agent, u.agent.url.Scheme, transport, 32<<10, u.log, func(w http.ResponseWriter, message string, timedOut bool) {
		status := http.StatusBadGateway
		if timedOut {
			status = http.StatusGatewayTimeout
		}
		http.Error(w, message, status)
	})
}

// failFunc answers a request to which Consul gave no answer.
type failFunc func(w http.ResponseWriter, message string, timedOut bool)

// reverseProxy changes nothing in a request but its destination.
func reverseProxy(to agent, scheme string, transport http.RoundTripper, bufferSize int, log hclog.Logger, fail failFunc) http.Handler {
	warn := rate.Sometimes{Interval: warnEvery}
	return &httputil.ReverseProxy{
		Transport:  transport,
		BufferPool: &bufferPool{size: bufferSize},
		ErrorLog:   log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.Host = scheme, to.url.Host, ""
			// ReverseProxy drops these, and the parts of a query that it cannot parse.
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				if values, sent := r.In.Header[name]; sent {
					r.Out.Header[name] = values
				}
			}
			// ReverseProxy hides the body's Close. Without it, the end of a gRPC stream
			// would reach the caller only after the caller's next message.
			if r.Out.Body != nil && r.In.ProtoMajor == 2 {
				r.Out.Body = r.In.Body
			}
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			timedOut := errors.Is(context.Cause(r.Context()), errStockTimeout)
			if timedOut {
				err = errStockTimeout
			}
			message := fmt.Sprintf("no answer from Consul at %s: %v; check that its agent runs, and that %s is right", to, err, to.variable)
			// Otherwise the caller has left.
			if timedOut || r.Context().Err() == nil {
				warn.Do(func() { log.Warn(message) })
			}
			fail(w, "consulhook: "+message, timedOut)
		},
	}
}

// bufferPool spares each answer a new copy buffer, which would cost more than the copying.
type bufferPool struct {
	size int
	pool sync.Pool
}

func (b *bufferPool) Get() []byte {
	if buffer, ok := b.pool.Get().(*[]byte); ok {
		return *buffer
	}
	return make([]byte, b.size)
}

func (b *bufferPool) Put(buffer []byte) { b.pool.Put(&buffer) }
