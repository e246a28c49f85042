// Package doctor says which of Consul and Nomad refuses a token or a login,
// why, and what to do. It only reads.
//
// A run has two steps. The files gather*.go ask both systems, and fill in [facts].
// Then the tables in check.go run small checks over those facts. A check asks
// nobody and changes nothing, so it can be tested without a server.
package doctor

import (
	"context"
	"time"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/request"
)

const (
	// DefaultTimeout is the usual limit for the checks of the two systems.
	DefaultTimeout = 9 * time.Second
	// secondLookAfter gives Nomad and Consul time to catch up with each other.
	secondLookAfter = 2 * time.Second
)

// Use is a purpose that a token may be meant for.
type Use string

// The uses.
const (
	UseNomadClient Use = "nomad-client"
	UseReaper      Use = "reaper"
)

// Uses returns every use.
func Uses() []Use { return []Use{UseNomadClient, UseReaper} }

// Options says what to check besides the two systems that the environment names.
type Options struct {
	// Timeout limits the reading of the two systems' own settings, and Limit the whole run.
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
	// Progress is called, maybe concurrently, as allocations are read.
	Progress func(done, total int)
}

// JobFile is a job to check.
type JobFile struct {
	// Name is put in the job's findings. It is empty for a lone file.
	Name string
	// Plan waits for the file to be read and planned.
	Plan func(context.Context) (jobplan.Result, error)
}

// Run returns the findings: Consul's, Nomad's, then those of jobs and allocations.
// It leaves idle connections open, since the program ends afterwards.
func Run(ctx context.Context, options Options) []Finding {
	ctx, cancel := context.WithTimeout(ctx, options.Limit)
	defer cancel()
	g := newGatherer(options)
	g.gather(ctx)
	findings := checkAll(g.facts)

	suspects := where(findings, func(f Finding) bool { return f.transient != "" })
	if len(suspects) == 0 {
		return findings
	}
	_ = request.Sleep(ctx, secondLookAfter) // If time is up, the next read reports that.
	g.readAgain(ctx, distinct(mapped(suspects, func(f Finding) string { return f.Allocation })))
	fault := func(f Finding) [3]string { return [3]string{f.Allocation, string(f.Code), f.transient} }
	seen := groupBy(suspects, fault)
	return where(checkAll(g.facts), func(f Finding) bool { return f.transient == "" || seen[fault(f)] != nil })
}
