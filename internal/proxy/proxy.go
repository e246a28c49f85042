// Package proxy runs the hook beside a stock Nomad client. It stands between
// that client and Consul, turns the client's logins and logouts into the hook's
// life cycle, and passes all other requests on through the hook's transport.
//
// Tasks can reach the proxy too, so a caller never gets more than Consul would
// give it. Where the hook cannot serve a login, Consul gets the caller's own JWT.
package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
)

// maxInFlight lets one allocation make 32 logins at once, and leaves most of Consul's 200 connections to templates.
const maxInFlight = 40

// Options configure a [Proxy]. All but TLS are required.
type Options struct {
	// Listen is host:port.
	Listen string
	TLS    TLSFiles
	Consul hooks.Cluster
	Nomad  *nomad.Local
	// StateDir holds the ledger.
	StateDir string
	// Budget and CheckEvery are those of [hooks.Config].
	Budget, CheckEvery time.Duration
	Logger             hclog.Logger
}

// nomadWait is how long a login waits for a Nomad that is slow, before it falls back.
// Three such waits, for the keys, the allocation and the signing, fit in the budget.
func (o Options) nomadWait() time.Duration { return o.Budget / 4 }

// Proxy serves one Nomad client and one Consul cluster.
type Proxy struct {
	options  Options
	log      hclog.Logger
	listener net.Listener
	upstream *upstream
	forward  http.Handler
	node     *hooks.Node
	tokens   *consultoken.Manager
	keys     *keyring
	metrics  *metrics
	traffic  traffic
	// unread holds the tokens that were just handed to Nomad, until it reads them back.
	unread   unreadTokens
	lastNode atomic.Pointer[api.Node]
	// pollRate and polling limit the reads of Nomad that no login waits for.
	pollRate *rate.Limiter
	polling  chan struct{}
	// These keep a fault that lasts from filling the log.
	warnOfToken, warnOfNomad rate.Sometimes

	// closing ends the allocations' goroutines.
	closing context.Context
	close   context.CancelFunc
	running sync.WaitGroup

	mu          sync.Mutex
	allocations map[string]*allocation
}

// Open binds the address and restores the ledger. It needs neither Consul nor Nomad to be up.
func Open(options Options) (_ *Proxy, err error) {
	p := &Proxy{
		options: options, log: options.Logger, keys: &keyring{fetch: options.Nomad.Keys, wait: options.nomadWait()},
		pollRate: rate.NewLimiter(pollsPerSecond, pollsPerSecond), polling: make(chan struct{}, pollsAtOnce),
		allocations: map[string]*allocation{},
		warnOfToken: rate.Sometimes{Interval: warnEvery}, warnOfNomad: rate.Sometimes{Interval: warnEvery},
	}
	p.metrics = newMetrics(func() consultoken.Totals { return p.tokens.Totals() })
	if p.upstream, err = newUpstream(options.Consul.Config); err != nil {
		return nil, err
	}
	if p.listener, err = listen(options.Listen, options.TLS, p.upstream); err != nil {
		return nil, err
	}
	if p.upstream.socket && options.TLS.ClientCA == "" {
		p.log.Warn("Consul is on a Unix socket, but any local user can reach it through the proxy; add --tls-client-ca if the socket's permissions guard it")
	}
	p.closing, p.close = context.WithCancel(context.Background())
	p.node, err = hooks.Open(hooks.Config{
		Clusters:    map[string]hooks.Cluster{consultoken.DefaultCluster: options.Consul},
		LedgerPath:  filepath.Join(options.StateDir, "ledger.db"),
		MaxInFlight: maxInFlight,
		Budget:      options.Budget, CheckEvery: options.CheckEvery, OnEvent: p.onEvent, Logger: p.log,
	})
	if err != nil {
		p.close()
		return nil, errors.Join(err, p.listener.Close())
	}
	p.tokens = p.node.Manager()
	p.forward = p.upstream.handler(p.log, p.tokens.Transport(consultoken.TransportConfig{
		Cluster: consultoken.DefaultCluster, Next: p.upstream, Allocation: hooks.InstanceAllocation, Guarded: true,
	}))
	for _, id := range p.node.Allocations() {
		p.follow(id).readSoon()
	}
	return p, nil
}

// Metrics returns the handler for /metrics and /health.
func (p *Proxy) Metrics() http.Handler { return p.metrics.handler }

// Serve answers requests until ctx ends, and then finishes those that are under way.
func (p *Proxy) Serve(ctx context.Context) error {
	watches, endWatches := context.WithCancel(context.Background())
	defer endWatches()
	server := &http.Server{
		Handler:           p.traffic.count(watches, http.HandlerFunc(p.route)),
		ReadHeaderTimeout: 30 * time.Second,
		ErrorLog:          p.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(p.listener) }()
	p.log.Info("listening for Nomad", "address", p.listener.Addr().String(), "consul", p.upstream.url.String(), "allocations", len(p.node.Allocations()))
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	p.log.Info("stopping; the tokens are kept for the next start")
	p.metrics.stopping.Store(true)
	p.traffic.awaitLull(p.options.Budget)
	endWatches()
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestWait)
	defer cancel()
	if server.Shutdown(last) != nil {
		p.log.Warn("cut off requests that had not finished", "after", requestWait)
	}
	return nil
}

// Close stops all work and keeps all tokens.
func (p *Proxy) Close() error {
	_ = p.listener.Close() // Serve has closed it, unless it was never called.
	p.mu.Lock()
	p.close()
	p.mu.Unlock()
	p.running.Wait()
	return p.node.Close()
}

// onEvent notices, from Nomad's registrations, that an allocation has changed.
func (p *Proxy) onEvent(event consultoken.Event) {
	p.metrics.record(event)
	switch {
	case event.Kind == consultoken.EventRegistration && event.AccessorID == "" && event.Err == nil:
		a := p.follow(event.AllocID)
		a.lacksToken.Store(true)
		a.readSoon()
	case event.Kind == consultoken.EventDeregistration:
		p.hintAtChange(event.AllocID)
	}
}
