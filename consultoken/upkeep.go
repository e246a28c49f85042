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

// pass is one try at making the holdings right: check, log in, record, publish,
// and only then let go. It returns why a wanted token is missing, if one is,
// and whether any work is left.
func (k *Keeper) pass(want []Spec) (unfinished bool, missing error) {
	var checkErr error
	if !time.Now().Before(k.holdings.checkAt) {
		checkErr = k.check(k.ctx, want)
	}
	ctx, cancel := context.WithTimeout(k.ctx, passTimeout)
	defer cancel()
	tokens, errs := k.obtainEach(ctx, k.holdings.needed(want, time.Now()))
	k.holdings.tokens = append(k.holdings.tokens, tokens...)
	if k.ctx.Err() != nil {
		return false, ErrClosed
	}
	if err := k.holdings.publishWanted(want); err != nil {
		k.log.Error("could not publish Consul tokens; the old ones stay valid", "error", err)
		return true, err
	}
	retireErr := k.retire(want)
	missing = worst(errs)
	if err := cmp.Or(missing, checkErr, retireErr); err != nil && !errors.Is(err, errStillRegistered) && k.ctx.Err() == nil {
		k.log.Warn("Consul token upkeep failed, and will be tried again", "error", err)
	}
	return cmp.Or(missing, checkErr, retireErr) != nil, missing
}

// worst prefers an error that waiting will not cure.
func worst(errs []error) error {
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil && !temporary(err) }); i >= 0 {
		return errs[i]
	}
	return cmp.Or(errs...)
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

// retire lets go of the tokens that are no longer published. A dropped
// service's token stays until its instance has gone, because the agent needs it
// to take the instance out of the catalog.
func (k *Keeper) retire(want []Spec) (err error) {
	replaced, dropped := k.holdings.surplus(want)
	inUse := k.instanceLookup()
	for _, token := range replaced {
		if registered, _ := inUse(token); registered {
			k.log.Warn("a service is still registered with a token that was replaced; its health in the catalog is frozen until Nomad registers it again",
				"workload", token.Spec.Key, "instance", token.Spec.Instance)
		}
	}
	retired := replaced
	for _, token := range dropped {
		switch registered, doubt := inUse(token); {
		case doubt != nil:
			err = doubt
		case registered:
			err = cmp.Or(err, errStillRegistered)
		default:
			retired = append(retired, token)
		}
	}
	if len(retired) > 0 {
		k.holdings.release(retired)
		k.manager.owe(k.allocID, retired...)
	}
	return err
}

// instanceLookup reports whether a token's instance is registered, and asks
// Consul once for each place.
func (k *Keeper) instanceLookup() func(Token) (bool, error) {
	type listing struct {
		ids []string
		err error
	}
	listings := map[Place]listing{}
	return func(token Token) (bool, error) {
		if token.Spec.Instance == "" || k.manager.services == nil {
			return false, nil
		}
		l, listed := listings[token.place()]
		if !listed {
			var client *Client
			if client, l.err = k.manager.client(token.Spec.Cluster); l.err == nil {
				l.ids, l.err = k.manager.services.Registered(k.ctx, client, k.allocID, token.place())
			}
			listings[token.place()] = l
		}
		return slices.Contains(l.ids, token.Spec.Instance), l.err
	}
}
