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
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/follow"
	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/transport"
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

// Nomad is the client on this machine, as package nomad's Local reads it.
type Nomad interface {
	follow.Nomad
	NodeID() (string, error)
	Keys(context.Context) (jwks.Keys, error)
	Folders() []string
	TaskToken(allocID, task string) (redact.Secret, error)
}

// Options configure a [Proxy]. All but SwapDeleted, Collectors and GRPCAddress are required.
type Options struct {
	// Upstream is for callers' requests, and Consul for the hook's own.
	Upstream Upstream
	Consul   hooks.Cluster
	Nomad    Nomad
	// StateDir holds the ledger.
	StateDir string
	// These three are those of [hooks.Config].
	Budget, CheckEvery time.Duration
	SwapDeleted        bool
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
	options  Options
	log      hclog.Logger
	forward  http.Handler
	node     *hooks.Node
	tokens   *consultoken.Manager
	follower *follow.Follower
	keys     *keyring
	metrics  *metrics
	// unread holds the tokens that were just handed to Nomad, until it reads them back.
	unread unreadTokens
	// signing is nil unless Nomad's servers cannot be asked to sign.
	signing atomic.Pointer[follow.Failure]
	callers callers
	// searches limits how often the proxy looks for something to adopt, unless it is adopting.
	searches    *rate.Limiter
	adopting    atomic.Bool
	warnOfToken rate.Sometimes

	// closing ends the proxy's goroutines.
	closing context.Context
	close   context.CancelFunc
	running sync.WaitGroup

	mu          sync.Mutex
	allocations map[string]*allocation
	// finished holds the allocations that need no following, though they may have a folder.
	finished map[string]bool
}

// Open restores the ledger. It needs neither Consul nor Nomad to be up.
func Open(options Options) (_ *Proxy, err error) {
	p := &Proxy{
		options: options, log: options.Logger, keys: &keyring{fetch: options.Nomad.Keys, wait: options.nomadWait()},
		searches: rate.NewLimiter(rate.Every(searchEvery), 1), warnOfToken: rate.Sometimes{Interval: time.Minute},
		allocations: map[string]*allocation{}, finished: map[string]bool{},
	}
	p.metrics = newMetrics(p)
	p.node, err = hooks.Open(hooks.Config{
		Clusters:   map[string]hooks.Cluster{consultoken.DefaultCluster: options.Consul},
		LedgerPath: filepath.Join(options.StateDir, ledger.Name), KeepUnclaimed: true, MaxInFlight: maxInFlight,
		Budget: options.Budget, CheckEvery: options.CheckEvery, SwapDeleted: options.SwapDeleted, OnEvent: p.onEvent, Logger: p.log,
	})
	if err != nil {
		return nil, err
	}
	p.closing, p.close = context.WithCancel(context.Background())
	p.tokens, p.follower = p.node.Manager(), follow.New(p.node, options.Nomad, p.log)
	p.forward = options.Upstream.Handler(adopter{p, p.Transport(options.Upstream)})
	for _, id := range p.node.Allocations() {
		p.callers.nomad = true
		p.follow(id).Hint()
	}
	return p, nil
}

// Transport applies the proxy's rules for tokens to each request, and sends it on through next.
func (p *Proxy) Transport(next http.RoundTripper) http.RoundTripper {
	return &transport.Transport{Tokens: p.tokens, Cluster: consultoken.DefaultCluster, Next: next, Guard: guard{p}}
}

// guard is the proxy as a [transport.Guard].
type guard struct{ *Proxy }

func (g guard) IsNodeToken(secret redact.Secret) bool { return g.options.Upstream.IsNodeToken(secret) }
func (g guard) Swapped()                              { g.metrics.swapped.Inc() }
func (g guard) Revoked()                              { g.metrics.refused.Inc() }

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
		p.follow(event.AllocID).Hint()
	case event.Kind == consultoken.EventDeregistration:
		p.hint(event.AllocID)
	}
}
