package doctor

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
)

// gatherer fills in the facts. Reads that run at the same time write to different fields.
type gatherer struct {
	*facts
	consulConfig consulapi.Config
	askConsul    consulServer
	askNomad     nomadServer

	// mu guards the gaps, and the maps that one read fills from many requests.
	mu sync.Mutex
	// nodesMu guards nodes, the ready clients by region.
	nodesMu sync.Mutex
	nodes   map[string][]*api.Node
	// usable says, by datacenter and name, whether Nomad may log in with an auth method.
	usable map[[2]string]bool
}

// server is what both systems can be asked, each in its own way.
type server interface {
	// leader is empty if there is none.
	leader(ctx context.Context) (string, error)
	// isOther reports whether the address serves a public path that only the other system has.
	isOther(ctx context.Context) bool
	// identify fails only if the system gave no verdict on the token.
	identify(ctx context.Context, token redact.Secret) (holder, error)
	accessors(ctx context.Context, token redact.Secret) ([]string, error)
}

func newGatherer(options Options) *gatherer {
	env := environment{}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	g := &gatherer{facts: &facts{options: options, env: env, hidden: secretsIn(env)}, nodes: map[string][]*api.Node{}, usable: map[[2]string]bool{}}
	g.setUpConsul()
	g.setUpNomad()
	return g
}

func (g *gatherer) close() {
	if g.askConsul.Client != nil {
		g.askConsul.Close()
	}
	if g.askNomad.Client != nil {
		g.askNomad.Close()
	}
}

// gather first asks each system about itself alone. Later reads leave out one that
// did not answer, so a system that hangs costs the other nothing but time.
func (g *gatherer) gather(ctx context.Context) {
	settings, endSettings := context.WithTimeout(ctx, g.options.Timeout)
	defer endSettings()
	first, endFirst := context.WithTimeout(ctx, g.options.Timeout*5/9)
	defer endFirst()
	together(first, g.readConsul, g.readNomad)

	together(settings, g.explainUnknownTokens, g.readConsulAccess, g.readNomadAccess, g.readClients,
		func(settings context.Context) {
			if g.options.Live != (Selection{}) {
				settings = ctx
			}
			g.readLeftovers(settings)
		},
		func(settings context.Context) {
			g.readTrust(settings)
			g.readJobs(ctx)
			g.readSelected(ctx)
		})
	g.now = time.Now()
}

// together runs reads at the same time.
func together(ctx context.Context, reads ...func(context.Context)) {
	var running sync.WaitGroup
	for _, read := range reads {
		running.Go(func() { read(ctx) })
	}
	running.Wait()
}

// failed records a gap if there is an error, and reports whether there is.
func (g *gatherer) failed(err error, unchecked gap) bool {
	if unchecked.err = err; err != nil {
		g.locked(func() { g.gaps = append(g.gaps, unchecked) })
	}
	return err != nil
}

func (g *gatherer) locked(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
}

var errNoLeader = errors.New("it does not name one")

// connect asks for the leader, and for a verdict on the token.
func (s *side) connect(ctx context.Context, server server) {
	if s.setupErr != nil || s.endpoint.hasStrays() {
		return
	}
	switch s.leader, s.leaderErr = server.leader(ctx); {
	// A task's API socket wants a token for every path.
	case s.system == Nomad && nomad.Refused(s.leaderErr):
		s.leaderErr = nil
	case s.leaderErr == nil && s.leader == "":
		s.leaderErr = errNoLeader
	}
	if s.leaderErr != nil {
		return
	}
	if s.credential.fileErr == nil {
		s.holder, s.tokenErr = server.identify(ctx, s.credential.secret)
	}
	// Both systems have the paths that were asked so far.
	if s.holder.standing != valid && server.isOther(ctx) {
		s.holder, s.isOther = holder{}, true
	}
}

// explainUnknownTokens finds out what a token is that its own system does not know.
// No other token is ever shown to the other system.
func (g *gatherer) explainUnknownTokens(ctx context.Context) {
	servers := map[System]server{Consul: g.askConsul, Nomad: g.askNomad}
	var reads []func(context.Context)
	for system, own := range servers {
		s, other := g.side(system), g.side(system.other())
		if s.holder.standing != unknown {
			continue
		}
		reads = append(reads, func(ctx context.Context) { s.isAccessor = s.credential.isAccessor(ctx, own) })
		if other.answers() && other.holder.standing != aclsOff {
			reads = append(reads, func(ctx context.Context) {
				h, _ := servers[other.system].identify(ctx, s.credential.secret) // Without a verdict, it stays unknown.
				s.swapped = h.standing == valid || h.standing == expired
			})
		}
	}
	together(ctx, append(reads, g.findLocalToken)...)
}

// isAccessor compares here, because a value that is put in a URL reaches logs,
// and this one may be another cluster's secret.
func (c credential) isAccessor(ctx context.Context, server server) bool {
	value := strings.ToLower(c.secret.Reveal())
	return slices.ContainsFunc(c.others, func(token redact.Secret) bool {
		if h, err := server.identify(ctx, token); err == nil && h.accessor == value {
			return true
		}
		accessors, _ := server.accessors(ctx, token) // That token may be unknown too.
		return slices.Contains(accessors, value)
	})
}
