package reap

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/request"
)

const (
	// maxTries bounds how often one token is removed in a pass, and how often one
	// instance is removed until it has been left alone for forgetAfter.
	maxTries    = 3
	forgetAfter = time.Hour
	// settleTime lets a client register an instance again.
	settleTime = time.Second
	// maxFailuresInARow ends a round against a Consul that is down or overloaded.
	maxFailuresInARow = request.MaxInFlight
	// confirmTime is how long an interrupted pass still waits to learn what it did.
	confirmTime = 3 * time.Second
)

type removalCount struct {
	times  int
	latest time.Time
}

// remover removes items of one kind: tokens or instances.
type remover interface {
	remove(ctx context.Context, t *thing) error
	// remaining reads Consul's list again, and reports which items are still in it.
	remaining(ctx context.Context, things []*thing) (map[*thing]bool, error)
}

// remove settles the outcome of every dead item.
func (r *Reaper) remove(ctx context.Context, things []*thing) error {
	instances, tokens := r.choose(things)
	if !r.config.Apply {
		return nil
	}
	err := r.sweep(ctx, instances, instanceRemover{r.config.Consul})
	if err == nil {
		err = r.sweep(ctx, withoutInstances(tokens, instances), tokenRemover{r.config.Consul, r.authMethods()})
	}
	var failed []*thing
	for _, t := range things {
		if t.dead() {
			t.settle(Deferred, "the pass ended before it could be removed")
		}
		if t.Outcome == Failed {
			failed = append(failed, t)
		}
	}
	if err == nil && len(failed) > 0 {
		return fmt.Errorf("%d could not be removed from Consul; the first is %s %q: %s", len(failed), failed[0].Kind, failed[0].ID, failed[0].Reason)
	}
	return err
}

// choose returns the dead items that are within the limits. Its argument lists
// instances first.
func (r *Reaper) choose(things []*thing) (instances, tokens []*thing) {
	maps.DeleteFunc(r.removals, func(_ key, count removalCount) bool { return time.Since(count.latest) > forgetAfter })
	for _, t := range things {
		switch {
		case !t.dead():
		case r.removals[t.key()].times >= maxTries:
			t.settle(Failed, keepsComingBack(t))
		case r.config.MaxDeletes > 0 && len(instances)+len(tokens) >= r.config.MaxDeletes:
			t.settle(Deferred, fmt.Sprintf("it is past --max-deletes %d", r.config.MaxDeletes))
		case t.Kind == KindInstance:
			instances = append(instances, t)
		default:
			tokens = append(tokens, t)
		}
	}
	return instances, tokens
}

// withoutInstances defers the tokens of the instances that Consul would not
// remove. With its token gone, such an instance's checks would freeze as passing.
func withoutInstances(tokens, instances []*thing) []*thing {
	allocs, names := map[string]bool{}, map[string]bool{}
	for _, instance := range instances {
		if instance.Outcome == Failed && instance.err != nil {
			allocs[instance.AllocID], names[servicePrefix+instance.Name] = true, true
		}
	}
	return slices.DeleteFunc(tokens, func(token *thing) bool {
		waits := allocs[token.AllocID] || token.AllocID == "" && names[token.Name]
		if waits {
			token.settle(Deferred, "its service's instance must be removed first")
		}
		return waits
	})
}

func keepsComingBack(t *thing) string {
	if t.Kind == KindToken {
		return "Consul accepts its deletion, yet still lists it"
	}
	where := "the local agent"
	if t.Node != "" {
		where = fmt.Sprintf("node %q", t.Node)
	}
	return fmt.Sprintf("it keeps coming back on %s: stop the Nomad client there that registers it, or run reap against that node's Consul agent", where)
}

// sweep removes items in rounds. Only a list can confirm a removal: Consul's
// answer to a deletion may be the same whether or not it did anything.
func (r *Reaper) sweep(ctx context.Context, things []*thing, how remover) error {
	if len(things) == 0 {
		return nil
	}
	pending := slices.Clone(things)
	r.log.Info("removing", "kind", pending[0].Kind, "count", len(pending))
	for try := 1; len(pending) > 0; try++ {
		stopped := r.round(ctx, pending, how)
		if pending[0].Kind == KindInstance {
			_ = request.Sleep(ctx, settleTime)
		}
		remaining, err := confirm(ctx, pending, how)
		if err != nil {
			for _, t := range pending {
				if t.accepted || t.err != nil {
					t.settle(Failed, "its removal could not be confirmed")
				}
			}
			return fmt.Errorf("confirming the removals: %w", err)
		}
		last := try == maxTries || ctx.Err() != nil || stopped != nil
		pending = slices.DeleteFunc(pending, func(t *thing) bool { return r.conclude(t, remaining[t], last) })
		if last {
			return stopped
		}
	}
	return nil
}

func confirm(ctx context.Context, things []*thing, how remover) (map[*thing]bool, error) {
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = request.Sleep(lingering, confirmTime)
		cancel()
	})()
	return how.remaining(lingering, things)
}

// conclude reports whether the item's outcome is final, be it success or failure.
func (r *Reaper) conclude(t *thing, remains, lastRound bool) bool {
	if t.Kind == KindInstance && t.accepted && t.err == nil {
		r.removals[t.key()] = removalCount{r.removals[t.key()].times + 1, time.Now()}
	}
	switch {
	case !remains && t.accepted:
		t.settle(Removed, "")
	case !remains:
		t.settle(Gone, "")
	case t.err != nil:
		t.settle(Failed, t.err.Error())
	case t.accepted && (lastRound || r.removals[t.key()].times >= maxTries):
		t.settle(Failed, keepsComingBack(t))
	default:
		t.accepted = false
		return false
	}
	return true
}

// round asks Consul to remove each item. It returns the error that made it give
// up early.
func (r *Reaper) round(ctx context.Context, things []*thing, how remover) error {
	progress := newProgress(r.log, "removing "+string(things[0].Kind)+"s", len(things))
	var failuresInARow atomic.Int64
	// Giving up lets the requests under way finish, so that their answers are known.
	return request.ForEach(ctx, things, func(running context.Context, t *thing) error {
		if r.limiter.Wait(running) != nil {
			return nil
		}
		defer progress.step()
		t.err = how.remove(ctx, t)
		t.accepted = t.err == nil
		fatal, isFatal := errors.AsType[fatalError](t.err)
		switch {
		case isFatal:
			return fatal
		case !consultoken.Classify(t.err).Temporary():
			failuresInARow.Store(0)
		case failuresInARow.Add(1) >= maxFailuresInARow:
			return t.err
		}
		return nil
	})
}

// fatalError is an error that every other removal of the kind would get too.
type fatalError struct{ error }

func (e fatalError) Unwrap() error { return e.error }
