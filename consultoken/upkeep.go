package consultoken

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

// passTimeout keeps one stuck login from delaying the others' replacement for long.
const passTimeout = requestTimeout + 5*time.Second

var errStillRegistered = errors.New("a dropped service is still registered")

// passOutcome is what a pass left undone.
type passOutcome struct {
	// lacking is why a wanted key has no published token, and stale why one has
	// only a token that is dead or due.
	lacking, stale error
	// unfinished is true if there is any work left, that included.
	unfinished bool
}

// pass is one try at making the holdings right: check, log in, record, publish,
// and only then let go.
func (k *Keeper) pass(want []Spec) passOutcome {
	var checkErr error
	if !time.Now().Before(k.holdings.checkAt) {
		checkErr = k.check(k.ctx, want)
	}
	ctx, cancel := context.WithTimeout(k.ctx, passTimeout)
	defer cancel()
	held, needed := k.holdings.newest(), k.holdings.needed(want, time.Now())
	tokens, errs := k.obtainEach(ctx, needed)
	k.holdings.tokens = append(k.holdings.tokens, tokens...)
	if k.ctx.Err() != nil {
		return passOutcome{lacking: ErrClosed}
	}
	if err := k.holdings.publishWanted(want); err != nil {
		k.log.Error("could not publish Consul tokens; the old ones stay valid", "error", err)
		return passOutcome{lacking: err, unfinished: true}
	}
	var outcome passOutcome
	for i, err := range errs {
		if _, has := held[needed[i].Key]; has {
			outcome.stale = worse(outcome.stale, err)
		} else {
			outcome.lacking = worse(outcome.lacking, err)
		}
	}
	err := cmp.Or(outcome.lacking, outcome.stale, checkErr, k.retire(want))
	if err != nil && !errors.Is(err, errStillRegistered) && k.ctx.Err() == nil {
		k.log.Warn("Consul token upkeep failed, and will be tried again", "error", err)
	}
	outcome.unfinished = err != nil
	return outcome
}

// worse prefers an error that waiting will not cure.
func worse(a, b error) error {
	if a == nil || b != nil && temporary(a) && !temporary(b) {
		return b
	}
	return a
}

// check marks the tokens that Consul no longer has. Doubt marks nothing.
func (k *Keeper) check(ctx context.Context, want []Spec) error {
	var marking sync.Mutex
	_, err := each(k.holdings.current(want), func(token Token) error {
		client, err := k.manager.client(token.Spec.Cluster)
		if err != nil {
			return err
		}
		gone, err := client.gone(ctx, token)
		if gone {
			k.log.Warn("Consul no longer has a token; replacing it", "workload", token.Spec.Key, "accessor_id", token.AccessorID)
			marking.Lock()
			defer marking.Unlock()
			k.holdings.dead[token.AccessorID] = true
		}
		return err
	})
	if err != nil {
		return err
	}
	// The jitter keeps allocations that were restored together from checking together.
	k.holdings.checkAt = time.Now().Add(time.Duration(float64(k.manager.checkEvery) * (1 - 0.1*rand.Float64())))
	return nil
}

// retire lets go of the tokens that are no longer published.
func (k *Keeper) retire(want []Spec) error {
	replaced, dropped := k.holdings.surplus(want)
	_, _ = each(replaced, k.warnIfRegistered) // Doubt about a warning must not keep a token.
	unused, err := each(dropped, k.confirmUnused)
	if retired := slices.Concat(replaced, unused); len(retired) > 0 {
		k.holdings.release(retired)
		k.manager.owe(k.allocID, retired...)
	}
	return err
}

func (k *Keeper) warnIfRegistered(token Token) error {
	client, err := k.manager.client(token.Spec.Cluster)
	if err != nil || token.Spec.Instance == "" || k.manager.services == nil {
		return err
	}
	registered, err := k.manager.services.Registered(k.ctx, client, token.place(), token.Spec.Instance)
	if registered {
		k.log.Warn("a service is still registered with a token that was replaced; its health in the catalog is frozen until Nomad registers it again",
			"workload", token.Spec.Key, "instance", token.Spec.Instance)
	}
	return err
}

// confirmUnused returns nil once a dropped service's instance has gone. Until
// then the agent needs the token, to keep the catalog in step.
func (k *Keeper) confirmUnused(token Token) error {
	services := k.manager.services
	client, err := k.manager.client(token.Spec.Cluster)
	if err != nil || token.Spec.Instance == "" || services == nil {
		return err
	}
	switch registered, err := services.Registered(k.ctx, client, token.place(), token.Spec.Instance); {
	case err != nil:
		return err
	case registered:
		return errStillRegistered
	}
	return services.RemoveGhost(k.ctx, client, token.place(), token.Spec.Instance)
}
