// Package doctor says which of Consul and Nomad refuses a token or a login,
// why, and what to do. It only reads.
//
// A run has two rounds. The first asks each system about itself alone. The
// second compares them, and leaves out whichever did not answer the first, so
// that a system which hangs costs the other nothing but time.
package doctor

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/consulhook/consulhook/internal/jobplan"
)

// DefaultTimeout is the usual limit for a whole run.
const DefaultTimeout = 9 * time.Second

// Options says what to check besides the two systems that the environment names.
type Options struct {
	Timeout time.Duration
	// Uses are what the tokens must be good for.
	Uses []Use
	// The auth methods default to those in the Nomad agent's configuration.
	ServiceAuthMethod, TaskAuthMethod string
	// The lookup files hold tokens that may list all tokens. They serve only to
	// tell an accessor ID from an unknown secret.
	ConsulLookupFile, NomadLookupFile string
	// PlanJob is nil if there is no job to check.
	PlanJob func(context.Context) (jobplan.Result, error)
}

// Run returns the findings: Consul's, Nomad's, then the job's.
func Run(ctx context.Context, options Options) []Finding {
	ctx, cancel := context.WithTimeout(ctx, options.Timeout)
	defer cancel()

	planned := sync.OnceValues(func() (jobplan.Result, error) { return options.PlanJob(ctx) })
	hidden := secretsInEnvironment()
	consul, nomad := newConsulSide(hidden, options.ConsulLookupFile), newNomadSide(hidden, options.NomadLookupFile)
	defer consul.close()
	defer nomad.close()
	if options.PlanJob != nil {
		go planned() //nolint:errcheck // checkJob takes the result.
	}

	firstRound, endFirstRound := context.WithTimeout(ctx, options.Timeout*5/9)
	defer endFirstRound()
	findings := together(firstRound, consul.examine, nomad.examine)

	findings = append(findings, together(ctx,
		func(ctx context.Context) []Finding { return consul.explainUnknown(ctx, &nomad.side) },
		func(ctx context.Context) []Finding { return nomad.explainUnknown(ctx, &consul.side) },
		consul.checkReads,
		nomad.checkReads,
		func(ctx context.Context) []Finding { return consul.checkUses(ctx, options.Uses) },
		func(ctx context.Context) []Finding { return nomad.checkUses(ctx, options.Uses) },
		func(ctx context.Context) []Finding {
			trust, findings := readTrust(ctx, consul, nomad, options)
			if options.PlanJob != nil {
				findings = append(findings, trust.checkJob(planned())...)
			}
			return findings
		},
		func(ctx context.Context) []Finding { return consul.countLeftovers(ctx, methodNames(nomad, options)) },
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
