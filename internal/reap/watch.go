package reap

import (
	"context"
	"fmt"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

// Watch waits for the servers, and then runs passes with a pause between them,
// whatever their errors, until ctx ends.
func (r *Reaper) Watch(ctx context.Context, pause time.Duration, done func(Report, error)) {
	r.awaitServers(ctx, pause, done)
	for ctx.Err() == nil {
		report, err := r.Pass(ctx)
		if ctx.Err() == nil || len(report.Items) > 0 {
			done(report, err)
		}
		_ = request.Sleep(ctx, pause)
	}
}

// awaitServers keeps a first pass at boot from failing and costing a whole pause.
// Once the clients' own patience has run out, the wait counts as a failed pass for
// each pause, so that it never looks healthy.
func (r *Reaper) awaitServers(ctx context.Context, pause time.Duration, done func(Report, error)) {
	var reported time.Time
	for {
		began, err := time.Now(), r.serversAreAway(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		if time.Since(reported) >= pause {
			err = fmt.Errorf("%w\nthe first pass starts as soon as Consul and Nomad each have a leader", err)
			done(newReport(began, r.config.Apply, findings{}, err), err)
			reported = time.Now()
		}
		_ = request.Sleep(ctx, min(pause, time.Second))
	}
}

// serversAreAway returns only an error that waiting can cure. A pass explains the others.
func (r *Reaper) serversAreAway(ctx context.Context) error {
	if _, err := r.config.Consul.Leader(ctx); consultoken.Classify(err).Temporary() {
		return r.config.Consul.Explain("waiting for Consul", "", err)
	}
	if _, err := nomad.Get[string](ctx, r.config.Nomad, "/v1/status/leader", api.QueryOptions{}); nomad.Classify(err).Temporary() {
		return r.config.Nomad.Explain("waiting for Nomad", "", err)
	}
	return nil
}

// checkAddresses fails at once if nothing listens at an address, where a scan
// would keep trying.
func (r *Reaper) checkAddresses(ctx context.Context) error {
	if _, err := r.config.Consul.Once().Leader(ctx); request.NoConnection(err) {
		return r.config.Consul.Explain("connecting to Consul", "", err)
	}
	if _, err := r.config.Nomad.Once().Keys(ctx); request.NoConnection(err) {
		return r.config.Nomad.Explain("connecting to Nomad", "", err)
	}
	return nil
}
