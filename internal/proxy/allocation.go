package proxy

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/redact"
)

// failureLasts is how long a failed start answers the allocation's other logins.
// Nomad sends them all, even after one has failed.
const failureLasts = 10 * time.Second

// allocation calls one allocation's hook, as a Nomad client would.
type allocation struct {
	*Proxy
	id string
	// changed asks the allocation's goroutine to read it from Nomad.
	changed chan struct{}
	// view is nil until the allocation has a hook.
	view atomic.Pointer[view]
	// gaveUp, once set, is the answer to all of the allocation's logins.
	gaveUp atomic.Pointer[fallback]
	// lacksToken says that one of its services was registered without a token of its own.
	lacksToken atomic.Bool

	mu        sync.Mutex
	hook      *hooks.Hook
	signer    *hookSigner
	nomadNode *api.Node
	// prerun is the latest Prerun. It is nil if a new one may begin.
	prerun *prerun
	// loggedOut holds the lent secrets that have been logged out.
	loggedOut []string
}

type prerun struct {
	// underWay ends once err is set.
	underWay context.Context
	err      error
}

func (p *Proxy) find(id string) *allocation {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.allocations[id]
}

// follow returns the allocation, and watches it from now until it ends.
func (p *Proxy) follow(id string) *allocation {
	p.mu.Lock()
	defer p.mu.Unlock()
	if a := p.allocations[id]; a != nil {
		return a
	}
	a := &allocation{Proxy: p, id: id, changed: make(chan struct{}, 1)}
	if p.closing.Err() == nil {
		p.allocations[id] = a
		p.running.Go(func() {
			defer p.forget(a)
			a.watch()
		})
	}
	return a
}

func (p *Proxy) forget(a *allocation) {
	if a.view.Load() != nil {
		a.hook.Shutdown()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.allocations, a.id)
}

func (p *Proxy) hintAtChange(id string) {
	if a := p.find(id); a != nil {
		a.readSoon()
	}
}

func (a *allocation) readSoon() {
	select {
	case a.changed <- struct{}{}:
	default:
	}
}

func (a *allocation) noteLogout(secret redact.Secret) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.loggedOut, secret.Reveal()) {
		a.loggedOut = append(a.loggedOut, secret.Reveal())
	}
	a.readSoon()
}

// allLoggedOut reports whether Consul, without the proxy, would have no token of the allocation left.
func (a *allocation) allLoggedOut() bool {
	loans := a.tokens.Loans(a.id)
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.loggedOut) > 0 && len(a.loggedOut) >= loans
}

// learn makes the hook, unless there is one.
func (a *allocation) learn(alloc *api.Allocation, node *api.Node) (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.hook != nil {
		return nil
	}
	// Allocations share one copy of the node for as long as it does not change.
	if last := a.lastNode.Swap(node); last != nil && last.ID == node.ID && last.ModifyIndex == node.ModifyIndex {
		node = last
		a.lastNode.Store(last)
	}
	a.nomadNode = node
	a.signer = &hookSigner{Signer: a.options.Nomad.Signer(alloc), wait: a.options.nomadWait(), late: a.stopWaitingForSigner}
	a.hook, err = a.node.NewHook(hooks.HookConfig{
		Alloc: alloc, Node: node, Signer: a.signer,
		// Nomad keeps the first token that it is given, and the transport swaps it.
		Publish: func([]consultoken.Token) error { return nil }, KeepReplaced: true,
	})
	if err == nil {
		a.view.Store(newView(alloc, node))
	}
	return err
}

// lend runs Prerun, which goes on if the caller leaves, and returns one of its tokens
// as soon as that is ready. Its error may be a [*fallback].
func (a *allocation) lend(ctx context.Context, key consultoken.Key) (consultoken.Token, error) {
	run := a.start()
	waiting, cancel := context.WithCancel(run.underWay)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	token, err := a.tokens.Lend(waiting, a.id, key)
	switch {
	case err == nil || run.underWay.Err() == nil:
		return token, err
	case run.err != nil:
		return token, run.err
	}
	// A restart goes on without a token that Consul refuses.
	return token, fallBack(noSuchLogin, err)
}

func (a *allocation) start() *prerun {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.prerun == nil {
		underWay, finish := context.WithCancel(context.Background())
		run := &prerun{underWay: underWay}
		a.prerun = run
		go func() {
			defer finish()
			if run.err = a.sortFailure(a.hook.Prerun()); run.err != nil {
				time.AfterFunc(failureLasts, a.allowNewStart)
			}
		}()
	}
	return a.prerun
}

func (a *allocation) allowNewStart() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.prerun = nil
}

// sortFailure falls back where stock Nomad might do better. It would not where
// the allocation is stopping, or Consul has been failing for the whole budget.
func (a *allocation) sortFailure(err error) error {
	switch cause := consultoken.Classify(err); {
	case err == nil:
		return nil
	case cause == consultoken.CauseSigningRefused || cause == consultoken.CauseSigningFailed:
		a.gaveUp.CompareAndSwap(nil, fallBack(signingFailed, err))
	case !errors.Is(err, hooks.ErrStopped) && !cause.Temporary():
		a.gaveUp.CompareAndSwap(nil, fallBack(loginRefused, err))
	}
	if why := a.gaveUp.Load(); why != nil {
		return why
	}
	return err
}

func (a *allocation) isStarting() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.prerun != nil && a.prerun.underWay.Err() == nil && !a.tokens.Started(a.id)
}

// stopWaitingForSigner ends a first Prerun, which would retry for the whole budget.
func (a *allocation) stopWaitingForSigner(last error) {
	if a.isStarting() {
		a.gaveUp.CompareAndSwap(nil, fallBack(signingFailed, last))
		a.hook.PreKill()
	}
}
