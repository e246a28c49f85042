package relay

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

// upstream is the real Consul agent.
type upstream struct {
	url *url.URL
	// prefix is the path in Consul's address, if that has one.
	prefix string
	// transport is for requests that are passed on. The hook has connections and limits of its own.
	transport *http.Transport
	// client knows the node's token.
	client *consulhttp.Client
	log    hclog.Logger
	socket bool
	// showsCertificate says that the proxy has a client certificate for Consul.
	showsCertificate bool
}

func newUpstream(config *api.Config, log hclog.Logger) (*upstream, error) {
	client, err := consulhttp.New(config, 1)
	if err != nil {
		return nil, err
	}
	// NewClient fills in its argument: the scheme, TLS, a Unix socket.
	resolved := *config
	if _, err := api.NewClient(&resolved); err != nil {
		return nil, fmt.Errorf("configuring the Consul client: %w", err)
	}
	shared, ok := resolved.HttpClient.Transport.(*http.Transport)
	if !ok {
		return nil, fmt.Errorf("the Consul client has a transport of type %T", resolved.HttpClient.Transport)
	}
	u := &upstream{
		url: &url.URL{Scheme: resolved.Scheme, Host: resolved.Address}, prefix: resolved.PathPrefix,
		transport: shared.Clone(), client: client, log: log, socket: strings.HasPrefix(config.Address, "unix://"),
		showsCertificate: resolved.Scheme == "https" && resolved.TLSConfig.CertFile != "",
	}
	if u.socket {
		u.url.Host = "localhost"
	}
	u.transport.DisableCompression, u.transport.DisableKeepAlives = true, false
	u.transport.MaxIdleConnsPerHost = consultoken.DefaultMaxInFlight
	// Each blocking read holds both buffers for minutes. Large bodies bypass them.
	u.transport.ReadBufferSize, u.transport.WriteBufferSize = 1024, 512
	return u, nil
}

// RoundTrip adds the prefix last, since the hook's transport knows Consul's paths without it.
func (u *upstream) RoundTrip(r *http.Request) (*http.Response, error) {
	if u.prefix != "" {
		r = r.Clone(r.Context())
		r.URL.Path, r.URL.RawPath = u.prefix+r.URL.Path, u.prefix+r.URL.EscapedPath()
	}
	return u.transport.RoundTrip(r)
}

// port returns the port that the proxy dials.
func (u *upstream) port() string {
	return cmp.Or(u.url.Port(), map[string]string{"http": "80", "https": "443"}[u.url.Scheme])
}

// IsNodeToken reports whether a secret is the token in Nomad's consul block.
func (u *upstream) IsNodeToken(secret redact.Secret) bool { return u.client.IsOwnToken(secret) }

// Handler passes requests on through a transport, which should end in RoundTrip.
func (u *upstream) Handler(transport http.RoundTripper) http.Handler {
	warn := rate.Sometimes{Interval: warnEvery}
	return &httputil.ReverseProxy{
		Transport:  transport,
		BufferPool: new(bufferPool),
		ErrorLog:   u.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(u.url)
			// ReverseProxy drops these, and the parts of a query that it cannot parse.
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				if values, sent := r.In.Header[name]; sent {
					r.Out.Header[name] = values
				}
			}
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() != nil {
				http.Error(w, "consulhook: the proxy is stopping", http.StatusServiceUnavailable)
				return
			}
			message := fmt.Sprintf("no answer from Consul at %s: %v; %s", u.url, err, consultoken.Classify(err).Explain())
			warn.Do(func() { u.log.Warn(message) })
			http.Error(w, "consulhook: "+message, http.StatusBadGateway)
		},
	}
}

const copyBufferSize = 32 << 10

// bufferPool spares each answer a new copy buffer, which would cost more than the copying.
type bufferPool struct{ pool sync.Pool }

func (b *bufferPool) Get() []byte {
	if buffer, ok := b.pool.Get().(*[copyBufferSize]byte); ok {
		return buffer[:]
	}
	return make([]byte, copyBufferSize)
}

func (b *bufferPool) Put(buffer []byte) { b.pool.Put((*[copyBufferSize]byte)(buffer)) }
