package proxy

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/follow"
)

// failureLasts is how long a failed start answers the allocation's other logins.
// Nomad sends them all, even after one has failed.
const failureLasts = 10 * time.Second

// allocation is the [follow.Host] of one allocation.
type allocation struct {
	*follow.Allocation
	proxy  *Proxy
	signer hookSigner
	// identities is nil until the allocation has a hook.
	identities atomic.Pointer[identities]
	// fallback, once set, is the answer to all of the allocation's logins.
	fallback atomic.Pointer[fallback]
	adoption
}

func (p *Proxy) find(id string) *allocation {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.allocations[id]
}

// follow returns the allocation, and follows it from now until it ends.
func (p *Proxy) follow(id string) *allocation {
	p.mu.Lock()
	defer p.mu.Unlock()
	if a := p.allocations[id]; a != nil {
		return a
	}
	a := &allocation{proxy: p}
	a.Allocation = p.follower.Allocation(id, a)
	if p.closing.Err() == nil {
		p.allocations[id] = a
		p.running.Go(func() { p.forget(a, a.Poll(p.closing)) })
	}
	return a
}

func (p *Proxy) forget(a *allocation, last follow.Phase) {
	if hook := a.Hook(); hook != nil {
		hook.Shutdown()
	}
	p.mu.Lock()
	delete(p.allocations, a.ID)
	if last == follow.Ended || last == follow.Elsewhere {
		p.finished[a.ID] = true
	}
	p.mu.Unlock()
	// A fallback may have recorded a token just as the follower found nothing to follow.
	if _, recorded := p.tokens.Status(a.ID); recorded && last != follow.Ended {
		p.follow(a.ID)
	}
}

func (p *Proxy) hint(id string) {
	if a := p.find(id); a != nil {
		a.Hint()
	}
}

// Configure implements [follow.Host]. Nomad keeps the first token that it is given, and the transport swaps it.
func (a *allocation) Configure(config *hooks.HookConfig) {
	a.signer.init(a.proxy, config)
	config.Signer, config.KeepReplaced, config.OnDemand = &a.signer, true, true
}

// Saw implements [follow.Host].
func (a *allocation) Saw(seen follow.Sighting) {
	if seen.Phase != follow.Running && seen.Phase != follow.Stopping {
		return
	}
	known := a.identities.Load()
	if known == nil || seen.Alloc.AllocModifyIndex > known.index && seen.Phase == follow.Running {
		known = identitiesOf(seen.Alloc, seen.Node)
		a.identities.Store(known)
	}
	// Nomad logs in neither after a restart of the proxy, nor for what ran before the proxy came.
	status, _ := a.proxy.tokens.Status(a.ID)
	ranBefore := seen.Alloc.ClientStatus == api.AllocClientStatusRunning && len(known.logins) > 0 &&
		!status.Starting && a.fallback.Load() == nil && !hasFallback(status)
	if status.Started || ranBefore {
		a.proxy.tokens.Want(a.ID, consultoken.Start{Running: true})
		a.adoptTasks(known, status)
	}
}

func hasFallback(status consultoken.Status) bool {
	for _, token := range status.Tokens {
		if token.Fallback {
			return true
		}
	}
	return false
}

// token starts the allocation, which goes on if the caller leaves, and returns one of
// its tokens as soon as that is ready. Its error may be a [*fallback].
func (a *allocation) token(ctx context.Context, key consultoken.Key, status consultoken.Status) (token consultoken.Token, err error) {
	if err = status.StartErr; err == nil || time.Since(status.FailedAt) > failureLasts {
		a.proxy.tokens.Want(a.ID, consultoken.Start{})
		token, err = a.proxy.tokens.Token(ctx, a.ID, key)
	}
	var why *fallback
	switch cause := consultoken.Classify(err); {
	case cause == consultoken.CauseSigningRefused || cause == consultoken.CauseSigningFailed:
		why = fallBack(signingFailed, err)
	case err == nil || cause.Temporary() || errors.Is(err, consultoken.ErrStopped):
		// Stock Nomad would do no better where the allocation is stopping, or Consul has failed for the whole budget.
		return token, err
	default:
		why = fallBack(loginRefused, err)
	}
	if status.Started {
		return token, why
	}
	a.fallback.CompareAndSwap(nil, why)
	return token, a.fallback.Load()
}
