package services

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
)

// RemoveDropped implements [consultoken.Services]. Before Consul 1.15, an agent
// cannot take an instance out of the catalog once the token that registered it is gone.
func (Agent) RemoveDropped(ctx context.Context, client *consulhttp.Client, tenancy consulhttp.Tenancy, id string) ([]string, error) {
	r := &registry{client: client, tenancy: tenancy, prefix: id}
	if held, err := r.holds(ctx, id); held || err != nil {
		return nil, cmp.Or(err, consultoken.ErrStillRegistered)
	}
	var result removal
	listed, err := r.inCatalog(ctx)
	for _, stale := range []string{id, id + sidecarSuffix} {
		if slices.Contains(listed, stale) {
			result.note(stale, client.DeregisterFromCatalog(ctx, r.tenancy, stale))
		}
	}
	return result.removed, cmp.Or(err, result.failure, result.refusal)
}

// Remove implements [consultoken.Services]. It goes on past what Consul refuses, so that one
// instance holds up neither the others nor the tokens, and reports a refusal once nothing else is left to try.
//
// An agent that cannot resolve the token lists nothing and denies everything, until it can
// again. It would then put its instances back, so an instance counts as gone
// only if the agent explicitly says that it does not hold it.
func (Agent) Remove(ctx context.Context, client *consulhttp.Client, tenancy consulhttp.Tenancy, allocID string, known []string) ([]string, error) {
	r := &registry{client: client, tenancy: tenancy, prefix: Prefix(allocID)}
	var result removal
	onAgent, err := r.onAgent(ctx)
	if result.note("", err); result.failure != nil {
		return nil, result.failure
	}
	forEach(onAgent, func(id string) { result.note(id, client.DeregisterFromAgent(ctx, r.tenancy, id)) })
	inCatalog, err := r.inCatalog(ctx)
	result.note("", err)
	// The catalog is no guide to what the agent holds: a server that restarts can drop the whole node from it.
	forEach(known, func(id string) {
		if slices.Contains(onAgent, id) || slices.Contains(inCatalog, id) {
			return
		}
		switch held, err := r.holds(ctx, id); {
		case held:
			result.fail(fmt.Errorf("the agent holds %q, but did not list it", id))
		case err != nil && len(onAgent) == 0:
			result.fail(err)
		default:
			result.note("", err)
		}
	})
	forEach(inCatalog, func(id string) {
		if !slices.Contains(onAgent, id) {
			err := client.DeregisterFromAgent(ctx, r.tenancy, id)
			if err != nil && consultoken.Classify(err) != consultoken.CauseUnknownService {
				result.fail(err)
				return
			}
		}
		result.note(id, client.DeregisterFromCatalog(ctx, r.tenancy, id))
	})
	if result.failure == nil && result.refusal != nil {
		return result.removed, consultoken.Permanent(fmt.Errorf("%w; the agent's token needs service:write and node:read, and an instance may be left for `consulhook reap`", result.refusal))
	}
	return result.removed, result.failure
}

func forEach(ids []string, do func(id string)) {
	var running sync.WaitGroup
	for _, id := range ids {
		running.Go(func() { do(id) })
	}
	running.Wait()
}

// removal keeps what was removed, one temporary error, and one that says the agent's token is not enough.
type removal struct {
	mu               sync.Mutex
	removed          []string
	failure, refusal error
}

// note takes the result of an instance's removal, or with no ID that of a read.
func (r *removal) note(id string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch cause := consultoken.Classify(err); {
	case err == nil && id != "":
		r.removed = append(r.removed, id)
	case err == nil || cause == consultoken.CauseUnknownService:
	case cause == consultoken.CausePermissionDenied || errors.Is(err, errCatalogHidden):
		r.refusal = err
	default:
		r.failure = err
	}
}

func (r *removal) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = err
}
