// Package proxy runs the hook beside a stock Nomad client. It stands between
// that client and Consul, turns the client's logins and logouts into the hook's
// life cycle, and passes all other requests on through the hook's transport.
//
// Tasks can reach the proxy too, so a caller never gets more than Consul would
// give it. Where the hook cannot serve a login, Consul gets the caller's own JWT.
package proxy

import (
	"context"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
)

// maxInFlight lets one allocation make 32 logins at once, and leaves most of Consul's 200 connections to templates.
const maxInFlight = 40

// Upstream is the way to the real Consul agent.
type Upstream interface {
	http.RoundTripper
	// Handler passes requests on through a transport, which should end in the Upstream.
	Handler(http.RoundTripper) http.Handler
	// IsNodeToken reports whether a secret is the token in Nomad's consul block.
	IsNodeToken(redact.Secret) bool
}

// Options configure a [Proxy]. All but Collectors are required.
type Options struct {
	// Upstream is for callers' requests, and Consul for the hook's own.
	Upstream Upstream
	Consul   hooks.Cluster
	Nomad    *nomad.Local
	// StateDir holds the ledger.
	StateDir string
	// Budget and CheckEvery are those of [hooks.Config].
	Budget, CheckEvery time.Duration
	Logger             hclog.Logger
	// Problems and Collectors add to /health and /metrics.
	Problems   func() []string
	Collectors []prometheus.Collector
	Version    string
	// GRPCAddress is where gRPC is passed on, or empty.
	GRPCAddress string
}

// nomadWait is how long a login waits for a Nomad that is slow, before it falls back.
// Three such waits, for the keys, the allocation and the signing, fit in the budget.
func (o Options) nomadWait() time.Duration { return o.Budget / 4 }

// Proxy is the [http.Handler] for one Nomad client and one Consul cluster.
type Proxy struct {
	options Options
	log     hclog.Logger
	forward http.Handler
	node    *hooks.Node
	tokens  *consultoken.Manager
	keys    *keyring
	metrics *metrics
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

// Open restores the ledger. It needs neither Consul nor Nomad to be up.
func Open(options Options) (_ *Proxy, err error) {
	p := &Proxy{
		options: options, log: options.Logger, keys: &keyring{fetch: options.Nomad.Keys, wait: options.nomadWait()},
		pollRate: rate.NewLimiter(pollsPerSecond, pollsPerSecond), polling: make(chan struct{}, pollsAtOnce),
		allocations: map[string]*allocation{},
		warnOfToken: rate.Sometimes{Interval: warnEvery}, warnOfNomad: rate.Sometimes{Interval: warnEvery},
	}
	p.metrics = newMetrics(options, func() consultoken.Totals { return p.tokens.Totals() })
	p.closing, p.close = context.WithCancel(context.Background())
	p.node, err = hooks.Open(hooks.Config{
		Clusters:    map[string]hooks.Cluster{consultoken.DefaultCluster: options.Consul},
		LedgerPath:  filepath.Join(options.StateDir, "ledger.db"),
		MaxInFlight: maxInFlight,
		Budget:      options.Budget, CheckEvery: options.CheckEvery, OnEvent: p.onEvent, Logger: p.log,
	})
	if err != nil {
		p.close()
		return nil, err
	}
	p.tokens = p.node.Manager()
	p.forward = options.Upstream.Handler(p.Transport(options.Upstream))
	for _, id := range p.node.Allocations() {
		p.follow(id).readSoon()
	}
	return p, nil
}

// Transport applies the proxy's rules for tokens to each request, and sends it on through next.
func (p *Proxy) Transport(next http.RoundTripper) http.RoundTripper {
	return p.tokens.Transport(consultoken.TransportConfig{
		Cluster: consultoken.DefaultCluster, Next: next, Allocation: hooks.InstanceAllocation, Guarded: true,
	})
}

// Problems says what keeps the proxy from doing its job, in one sentence each.
func (p *Proxy) Problems() []string { return p.options.Problems() }

// Metrics returns the handler for /metrics and /health.
func (p *Proxy) Metrics() http.Handler { return p.metrics.handler }

// Close stops all work and keeps all tokens.
func (p *Proxy) Close() error {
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
