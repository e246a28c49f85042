package reap

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/clients"
)

// Config says what a [Reaper] looks at, and how far it may go.
type Config struct {
	Consul      *consultoken.Client
	Nomad       *api.Client
	AuthMethods []string
	// Apply removes what is dead. Without it, a pass only reports.
	Apply bool
	// Grace is the time between the two looks.
	Grace time.Duration
	// SoleCluster says that no other Nomad cluster uses this Consul.
	SoleCluster bool
	// MaxDeletes is for one pass, and Rate for one second. Zero lifts either.
	MaxDeletes int
	Rate       float64
	Logger     hclog.Logger
}

// Reaper runs passes, one at a time.
type Reaper struct {
	config  Config
	nomad   nomad
	log     hclog.Logger
	limiter *rate.Limiter
	// asks spares a look from reading again the jobs that have not changed.
	asks map[allocation][]ask
	// removals counts how often each instance was removed, to notice one that keeps coming back.
	removals map[key]removalCount
}

// New returns a reaper. It makes no request.
func New(config Config) *Reaper {
	return &Reaper{
		config:   config,
		nomad:    nomad{client: config.Nomad, timeout: clients.NomadTimeout},
		log:      cmp.Or(config.Logger, hclog.NewNullLogger()),
		limiter:  rate.NewLimiter(cmp.Or(rate.Limit(config.Rate), rate.Inf), 1),
		removals: map[key]removalCount{},
	}
}

// thing is an item, and what it takes to remove it.
type thing struct {
	Item
	namespace, partition string
	onAgent              bool
	// accepted says that Consul took a request of ours to remove it.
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

// Pass looks, waits for the grace if anything seems dead, looks again, and
// removes what was dead both times. The report is valid even with an error.
func (r *Reaper) Pass(ctx context.Context) (Report, error) {
	things, err := r.judge(ctx)
	if err == nil {
		err = r.remove(ctx, things)
	}
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("the pass was cut short: %w", context.Cause(ctx))
	}
	return newReport(r.config.Apply, things, err), err
}

// Watch runs passes with a pause between them, whatever their errors, until ctx ends.
func (r *Reaper) Watch(ctx context.Context, pause time.Duration, done func(Report, error)) {
	for {
		report, err := r.Pass(ctx)
		if ctx.Err() == nil || len(report.Items) > 0 {
			done(report, err)
		}
		if sleep(ctx, pause) != nil {
			return
		}
	}
}

func (r *Reaper) judge(ctx context.Context) ([]*thing, error) {
	if err := r.checkAuthMethods(ctx); err != nil {
		return nil, err
	}
	first, err := r.look(ctx)
	if err != nil || !slices.ContainsFunc(first, (*thing).dead) {
		return first, err
	}
	first = slices.DeleteFunc(first, func(t *thing) bool { return !t.dead() })
	r.log.Info("waiting for the second look", "dead_at_first", len(first), "grace", r.config.Grace)
	if err := sleep(ctx, r.config.Grace); err != nil {
		return nil, err
	}
	second, err := r.look(ctx)
	if err != nil {
		return nil, err
	}
	unmatched := make(map[key]bool, len(first))
	for _, t := range first {
		unmatched[t.key()] = true
	}
	for _, t := range second {
		final := atBothLooks(unmatched[t.key()], verdict{t.Outcome, t.Reason})
		t.Outcome, t.Reason = final.outcome, final.reason
		delete(unmatched, t.key())
	}
	for _, t := range first {
		if unmatched[t.key()] {
			t.settle(Gone, "it went during the grace")
			second = append(second, t)
		}
	}
	return second, nil
}

// checkAuthMethods warns of a misspelt name, for which Consul lists no tokens and no error.
func (r *Reaper) checkAuthMethods(ctx context.Context) error {
	named := slices.DeleteFunc(slices.Clone(r.config.AuthMethods), func(name string) bool { return slices.Contains(DefaultAuthMethods(), name) })
	if len(named) == 0 {
		return nil
	}
	methods, err := read(ctx, r.config.Consul, "listing the auth methods", "acl:read",
		func(c *consulapi.Client, q *consulapi.QueryOptions) ([]*consulapi.ACLAuthMethodListEntry, *consulapi.QueryMeta, error) {
			return c.ACL().AuthMethodList(q)
		})
	for _, name := range named {
		if err == nil && !slices.ContainsFunc(methods, func(method *consulapi.ACLAuthMethodListEntry) bool { return method.Name == name }) {
			r.log.Warn("Consul has no such auth method", "name", name)
		}
	}
	return err
}

// look lists Consul before Nomad, so that Nomad already has the allocation of all that is listed.
func (r *Reaper) look(ctx context.Context) ([]*thing, error) {
	const nothingRemoved = "%w\nnothing was removed"
	if err := checkConsul(ctx, r.config.Consul, r.config.Apply); err != nil {
		return nil, fmt.Errorf(nothingRemoved, err)
	}
	inventory, err := List(ctx, r.config.Consul, r.config.AuthMethods)
	if err != nil {
		return nil, fmt.Errorf(nothingRemoved, err)
	}
	r.log.Debug("listed Consul", "tokens", len(inventory.Tokens), "instances", len(inventory.Instances))
	found := survey{nomad: r.nomad, log: r.log, soleCluster: r.config.SoleCluster, asks: r.asks}
	if err := found.run(ctx, inventory); err != nil {
		return nil, fmt.Errorf(nothingRemoved, err)
	}
	r.asks = found.asks

	things := make([]*thing, 0, len(inventory.Instances)+len(inventory.Tokens))
	for _, i := range inventory.Instances {
		v := found.judgeInstance(i, r.config.SoleCluster)
		item := Item{Kind: KindInstance, ID: i.ID, Name: i.Service, AllocID: i.AllocID, Node: i.Node, Outcome: v.outcome, Reason: v.reason}
		things = append(things, &thing{Item: item, namespace: i.namespace, partition: i.partition, onAgent: i.OnAgent})
	}
	for _, t := range inventory.Tokens {
		v := found.judgeToken(t, r.config.SoleCluster)
		item := Item{Kind: KindToken, ID: t.AccessorID, Name: t.Stamp.RequestedBy, AllocID: t.allocID(), AuthMethod: t.AuthMethod, Outcome: v.outcome, Reason: v.reason}
		things = append(things, &thing{Item: item, namespace: t.namespace, partition: t.partition})
	}
	return things, nil
}

func sleep(ctx context.Context, wait time.Duration) error {
	select {
	case <-time.After(wait):
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
