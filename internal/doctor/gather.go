package doctor

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

// gatherer fills in the facts. Reads that run at the same time write to different fields.
type gatherer struct {
	*facts
	askConsul consulServer
	askNomad  nomadServer

	gapsMu, nodesMu sync.Mutex
	// nodes are the ready clients by region.
	nodes map[string][]*api.Node
}

// server is what both systems can be asked, each in its own way.
type server interface {
	Leader(ctx context.Context) (string, error)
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
	g := &gatherer{facts: &facts{options: options, env: env, hidden: passwordsIn(env)}, nodes: map[string][]*api.Node{}}
	g.setUpConsul()
	g.setUpNomad()
	return g
}

// gather first asks each system about itself alone. Later reads leave out one that
// did not answer, so a system that hangs costs the other nothing but time.
func (g *gatherer) gather(ctx context.Context) {
	settings, endSettings := context.WithTimeout(ctx, g.options.Timeout)
	defer endSettings()
	first, endFirst := context.WithTimeout(ctx, g.options.Timeout*5/9)
	defer endFirst()
	together(first, g.readConsul, g.readNomad)

	// Job files and allocations get the whole time limit. With job files, leftovers are only counted.
	together(settings, g.explainUnknownTokens, g.readConsulAccess, g.readNomadAccess, g.readClients,
		func(settings context.Context) {
			if len(g.options.Files) == 0 {
				settings = ctx
			}
			g.readLeftovers(settings)
		},
		func(settings context.Context) {
			g.readTrust(settings)
			g.readJobs(ctx)
			g.readSelected(ctx)
		})
}

// together runs reads at the same time.
func together(ctx context.Context, reads ...func(context.Context)) {
	var running sync.WaitGroup
	for _, read := range reads {
		running.Go(func() { read(ctx) })
	}
	running.Wait()
}

// readInto adds to a map the keys that it lacks, reading many at a time. It stops at the first error.
func readInto[K comparable, V any](ctx context.Context, known map[K]V, keys []K, read func(context.Context, K) (V, error)) error {
	var mu sync.Mutex
	return request.ForEach(ctx, missingFrom(known, keys), func(ctx context.Context, key K) error {
		value, err := read(ctx, key)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			known[key] = value
		}
		return err
	})
}

// missingFrom returns, once each, the keys that a map lacks.
func missingFrom[K comparable, V any](known map[K]V, keys []K) []K {
	return unique(where(keys, func(key K) bool {
		_, found := known[key]
		return !found
	}))
}

// failed records a gap if there is an error, and reports whether there is.
func (g *gatherer) failed(err error, unchecked gap) bool {
	if err != nil {
		g.gapsMu.Lock()
		defer g.gapsMu.Unlock()
		unchecked.err = err
		g.gaps = append(g.gaps, unchecked)
	}
	return err != nil
}

// tried records why a token is unfit for a use. Any failure but a refusal says nothing about the token.
func (g *gatherer) tried(s *side, use Use, err error, refused bool) {
	if refused || !g.failed(err, gap{system: s.system, what: "whether the token can be used as " + string(use), remote: true}) {
		s.uses[use] = err
	}
}

// connect asks for the leader, and for a verdict on the token.
func (s *side) connect(ctx context.Context, server server) {
	if s.setupErr != nil || s.endpoint.hasStrays() {
		return
	}
	s.leader, s.leaderErr = server.Leader(ctx)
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
	for system, own := range servers {
		s, other := g.side(system), g.side(system.other())
		if s.holder.standing != unknown {
			continue
		}
		s.isAccessor = s.credential.isAccessor(ctx, own)
		if other.answers() && other.holder.standing != aclsOff {
			h, _ := servers[other.system].identify(ctx, s.credential.secret) // Without a verdict, it stays unknown.
			s.swapped = h.standing == valid || h.standing == expired
		}
	}
	g.findLocalToken(ctx)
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
