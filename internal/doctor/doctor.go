// Package doctor says which of Consul and Nomad refuses a token or a login,
// why, and what to do. It only reads.
//
// A run has three rounds. The first asks each system about itself alone. The
// second compares them, and leaves out whichever did not answer the first, so
// that a system which hangs costs the other nothing but time. The third checks
// job files, or what is running.
package doctor

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
)

// DefaultTimeout is the usual limit for the checks of the two systems.
const DefaultTimeout = 9 * time.Second

// Options says what to check besides the two systems that the environment names.
type Options struct {
	// Timeout limits the first two rounds, and Limit the whole run.
	Timeout, Limit time.Duration
	// Uses are what the tokens must be good for.
	Uses []Use
	// The auth methods default to those in the Nomad agent's configuration.
	ServiceAuthMethod, TaskAuthMethod string
	// The lookup files hold tokens that may list all tokens. They serve only to
	// tell an accessor ID from an unknown secret.
	ConsulLookupFile, NomadLookupFile string

	Files []JobFile
	// Live selects the allocations to compare with Consul.
	Live Selection
	// Progress is called, maybe concurrently, as allocations are read. It may be nil.
	Progress func(done, total int)
}

// JobFile is a job to check.
type JobFile struct {
	// Name is put in the job's findings. It is empty for a lone file.
	Name string
	// Plan waits for the file to be read and planned.
	Plan func(context.Context) (jobplan.Result, error)
}

// checker makes the checks that need both systems.
type checker struct {
	consul *consulSide
	nomad  *nomadSide
	trust  trust
	// regions holds the trust in each region that a job names.
	regions memo[string, regionalTrust]
	// usable says, by datacenter and name, whether Nomad may log in with an auth method.
	usable memo[[2]string, bool]
}

// Run returns the findings: Consul's, Nomad's, then those of jobs and allocations.
func Run(ctx context.Context, options Options) []Finding {
	ctx, cancel := context.WithTimeout(ctx, options.Limit)
	defer cancel()
	hidden := secretsInEnvironment()
	c := &checker{consul: newConsulSide(hidden, options.ConsulLookupFile), nomad: newNomadSide(hidden, options.NomadLookupFile)}
	defer c.consul.close()
	defer c.nomad.close()

	bothRounds, endBothRounds := context.WithTimeout(ctx, options.Timeout)
	defer endBothRounds()
	firstRound, endFirstRound := context.WithTimeout(ctx, options.Timeout*5/9)
	defer endFirstRound()
	findings := together(firstRound, c.consul.examine, c.nomad.examine)

	findings = append(findings, together(bothRounds,
		func(ctx context.Context) []Finding { return c.consul.explainUnknown(ctx, &c.nomad.side) },
		func(ctx context.Context) []Finding { return c.nomad.explainUnknown(ctx, &c.consul.side) },
		c.consul.checkReads,
		c.nomad.checkReads,
		func(ctx context.Context) []Finding { return c.consul.checkUses(ctx, options.Uses) },
		func(ctx context.Context) []Finding { return c.nomad.checkUses(ctx, options.Uses) },
		// The third round needs only the trust, so a slow count of leftovers does not delay it.
		func(bothRounds context.Context) []Finding {
			return slices.Concat(c.readTrust(bothRounds, options), c.checkFiles(ctx, options.Files), c.checkLive(ctx, options))
		},
		func(ctx context.Context) []Finding {
			return c.consul.countLeftovers(ctx, methodNames(c.nomad, options))
		},
	)...)

	order := []System{Consul, Nomad, Job}
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return cmp.Compare(slices.Index(order, a.System), slices.Index(order, b.System))
	})
	for i, finding := range findings {
		findings[i].Message, findings[i].Fix = hidden.hide(finding.Message), hidden.hide(finding.Fix)
	}
	return findings
}

// together runs checks at the same time, and returns their findings in order.
func together(ctx context.Context, checks ...func(context.Context) []Finding) []Finding {
	results := make([][]Finding, len(checks))
	var running sync.WaitGroup
	for i, check := range checks {
		running.Go(func() { results[i] = check(ctx) })
	}
	running.Wait()
	return slices.Concat(results...)
}

// memo makes each read once, however many checks need it. The zero value is ready.
type memo[K comparable, V any] struct {
	mu    sync.Mutex
	reads map[K]func() (V, error)
}

func (m *memo[K, V]) get(key K, read func() (V, error)) (V, error) {
	m.mu.Lock()
	if m.reads == nil {
		m.reads = map[K]func() (V, error){}
	}
	if m.reads[key] == nil {
		m.reads[key] = sync.OnceValues(read)
	}
	once := m.reads[key]
	m.mu.Unlock()
	return once()
}
