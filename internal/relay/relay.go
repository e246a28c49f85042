// Package relay is the network side of `consulhook proxy`. It listens, passes
// requests on to Consul, and stops gracefully. What happens to tokens is up to
// the handler that it serves.
package relay

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
)

// warnEvery keeps a fault that lasts from filling the log.
const warnEvery = time.Minute

// Options configure a [Relay]. All but TLS are required.
type Options struct {
	// Listen is host:port.
	Listen string
	TLS    TLSFiles
	Consul *api.Config
	// LoginBudget is how long the handler may take over a login.
	LoginBudget time.Duration
	Logger      hclog.Logger
}

// Relay stands between callers and one Consul agent.
type Relay struct {
	*upstream
	options  Options
	listener net.Listener
	traffic  traffic
	stopping atomic.Bool
}

// Open binds the address. It does not need Consul to be up.
func Open(options Options) (_ *Relay, err error) {
	r := &Relay{options: options}
	if r.upstream, err = newUpstream(options.Consul, options.Logger); err != nil {
		return nil, err
	}
	if r.listener, err = listen(options.Listen, options.TLS, r.upstream); err != nil {
		return nil, err
	}
	if r.socket && options.TLS.ClientCA == "" {
		r.log.Warn("Consul is on a Unix socket, but any local user can reach it through the proxy; add --tls-client-ca if the socket's permissions guard it")
	}
	return r, nil
}

// Problems says what keeps the relay from doing its job, in one sentence each.
func (r *Relay) Problems() []string {
	if r.stopping.Load() {
		return []string{"the proxy is stopping"}
	}
	return nil
}

// Serve answers requests until ctx ends, and then finishes those that are under way.
func (r *Relay) Serve(ctx context.Context, handler http.Handler) error {
	watches, endWatches := context.WithCancel(context.Background())
	defer endWatches()
	server := &http.Server{
		Handler:           r.traffic.count(watches, handler),
		ReadHeaderTimeout: 30 * time.Second,
		ErrorLog:          r.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(r.listener) }()
	r.log.Info("listening for Nomad", "address", r.listener.Addr().String(), "consul", r.url.String())
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	r.log.Info("stopping; the tokens are kept for the next start")
	r.stopping.Store(true)
	r.traffic.awaitLull(r.options.LoginBudget)
	endWatches()
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestWait)
	defer cancel()
	if server.Shutdown(last) != nil {
		r.log.Warn("cut off requests that had not finished", "after", requestWait)
	}
	return nil
}

// Close releases the address, if Serve has not.
func (r *Relay) Close() { _ = r.listener.Close() }
