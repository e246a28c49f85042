// Package reap removes the Consul tokens and service instances that dead Nomad
// allocations left behind.
//
// A pass scans both systems twice; the code calls a scan a look. Each scan
// lists Consul's tokens and instances, asks Nomad for its allocations, and
// proves that this Nomad uses this Consul. Pure functions then judge each token
// and instance, partly by its stamp: the record in a token's description of who
// logged in. Only what is dead in both scans is removed, and a scan that fails
// judges nothing.
package reap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

// Config says what a [Reaper] examines, and how much it may remove.
type Config struct {
	Consul *consul.Client
	Nomad  *nomad.Client
	// AuthMethods must all exist. Nil means those of [consul.DefaultAuthMethods] that do.
	AuthMethods []string
	// Apply removes what is dead. Without it, a pass only reports.
	Apply bool
	// Grace is the time between the two scans.
	Grace time.Duration
	// ClockMargin is how far Consul's clock may be behind Nomad's.
	ClockMargin time.Duration
	// LostAfter is how long a Nomad client may be silent before its tasks count
	// as dead, although the Consul agent beside it is alive.
	LostAfter time.Duration
	// SoleCluster says that no other Nomad cluster uses this Consul.
	SoleCluster bool
	// MaxDeletes limits the removals in one pass, and Rate those in one second.
	// Zero means no limit.
	MaxDeletes int
	Rate       float64
	Logger     hclog.Logger
}

// Reaper runs passes, one at a time.
type Reaper struct {
	config  Config
	log     hclog.Logger
	limiter *rate.Limiter
	// asks caches the names that each allocation could have asked for, so that
	// a scan does not read unchanged jobs again.
	asks map[allocation][]ask
	// machines is from the latest scan, and remembers the clients that Nomad has forgotten since.
	machines machines
	// removals counts how often each instance was removed, to notice one that keeps coming back.
	removals map[key]removalCount
}

// New returns a reaper. It makes no request.
func New(config Config) *Reaper {
	return &Reaper{
		config:   config,
		log:      cmp.Or(config.Logger, hclog.NewNullLogger()),
		limiter:  rate.NewLimiter(cmp.Or(rate.Limit(config.Rate), rate.Inf), 1),
		removals: map[key]removalCount{},
	}
}

func (r *Reaper) authMethods() []string {
	if r.config.AuthMethods == nil {
		return consul.DefaultAuthMethods()
	}
	return r.config.AuthMethods
}

// thing is a token or an instance: its [Item] in the report, and the details
// needed to remove it.
type thing struct {
	Item
	// created is zero if it is not known.
	created time.Time
	place   consulhttp.Tenancy
	onAgent bool
	// accepted says that Consul accepted one of our requests to remove it.
	accepted bool
	// err is from the latest such request.
	err error
}

type key struct{ id, node string }

func (t *thing) key() key { return key{t.ID, t.Node} }

func (t *thing) settle(outcome Outcome, remark string) {
	if t.Outcome = outcome; remark != "" {
		t.Reason += "; " + remark
	}
}

func (t *thing) dead() bool { return t.Outcome == Dead }

// findings is the result of a scan.
type findings struct {
	things    []*thing
	undecided []NameCount
	warnings  []string
	// unseen is [listing.unseen]. The items that were seen can still be removed.
	unseen error
}

// Pass scans, waits for [Config.Grace] if anything seems dead, scans again, and
// removes what was dead both times. The report is valid even with an error.
func (r *Reaper) Pass(ctx context.Context) (Report, error) {
	began := time.Now()
	found, err := r.lookTwice(ctx)
	if err == nil {
		err = errors.Join(r.remove(ctx, found.things), found.unseen)
	} else {
		err = fmt.Errorf("%w%s\nnothing was removed", err, policyHint(err))
	}
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("the pass was cut short: %w", context.Cause(ctx))
	}
	return newReport(began, r.config.Apply, found, err), err
}

func policyHint(err error) string {
	_, lacksInConsul := errors.AsType[consul.LacksError](err)
	_, lacksInNomad := errors.AsType[nomad.LacksError](err)
	switch {
	case lacksInConsul:
		return "; give it the policy in examples/reap/consul-policy.hcl, and no rule that denies"
	case lacksInNomad, nomad.Refused(err) && nomad.Status(err) != 0:
		return "; give it the policy in examples/reap/nomad-policy.hcl, and no narrower namespace rule"
	}
	return ""
}

func (r *Reaper) lookTwice(ctx context.Context) (findings, error) {
	if err := r.checkAddresses(ctx); err != nil {
		return findings{}, err
	}
	first, err := r.look(ctx)
	if err != nil || !slices.ContainsFunc(first.things, (*thing).dead) {
		return first, err
	}
	dead := slices.DeleteFunc(first.things, func(t *thing) bool { return !t.dead() })
	r.log.Info("waiting for the second scan", "dead_at_first", len(dead), "grace", r.config.Grace)
	if err := request.Sleep(ctx, r.config.Grace); err != nil {
		return findings{}, err
	}
	second, err := r.look(ctx)
	if err == nil {
		second.things = atBothLooks(dead, second.things)
	}
	return second, err
}

// look makes one scan. It reads Consul before Nomad, so that Nomad already
// knows the allocation behind each listed item, however new it is.
func (r *Reaper) look(ctx context.Context) (findings, error) {
	listed, err := r.listConsul(ctx)
	if err != nil {
		return findings{}, err
	}
	r.log.Debug("listed Consul", "tokens", len(listed.Tokens), "instances", len(listed.Instances))
	s := survey{consul: r.config.Consul, nomad: r.config.Nomad, log: r.log, asks: r.asks, earlier: r.machines}
	s.soleCluster, s.margin, s.lostAfter = r.config.SoleCluster, r.config.ClockMargin, r.config.LostAfter
	if err := s.run(ctx, listed); err != nil {
		return findings{}, err
	}
	r.asks, r.machines = s.asks, s.machines
	found := findings{warnings: append(listed.warnings, s.warnings...), unseen: listed.unseen}
	found.things, found.undecided = s.judge(listed.Inventory)
	return found, nil
}
