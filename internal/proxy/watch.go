package proxy

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/nomad"
)

// Nomad allows too few connections for a blocking read of each allocation. So the
// proxy reads one when Nomad's calls hint at a change, and then ever more rarely.
const (
	firstPause     = 200 * time.Millisecond
	startingPause  = 400 * time.Millisecond
	failingPause   = 10 * time.Second
	longestPause   = 2 * time.Minute
	pollsPerSecond = 100
	// pollsAtOnce leaves connections to Nomad free for the reads that logins wait for.
	pollsAtOnce = 4
	warnEvery   = time.Minute
)

// watch follows the allocation until it ends, or the proxy closes.
func (a *allocation) watch() {
	for pause, hinted := startingPause, false; ; {
		select {
		case <-a.changed:
			pause, hinted = firstPause, true
		case <-time.After(pause - rand.N(pause/4)):
			pause = min(2*pause, longestPause)
		case <-a.closing.Done():
		}
		if a.pollRate.Wait(a.closing) != nil {
			return
		}
		switch over, err := a.refresh(); {
		case over:
			return
		case err != nil && a.closing.Err() == nil:
			a.warnOfNomad.Do(func() { a.log.Warn("cannot follow an allocation; keeping its tokens", "alloc_id", a.id, "error", err) })
			pause = min(pause, failingPause)
		case a.isStarting():
			// Only the allocation says that a start which waits for Consul should stop.
			pause = min(pause, startingPause)
		case !hinted:
			pause = longestPause
		}
	}
}

// refresh reads the allocation and tells the hook. An error from Nomad proves nothing about it.
func (a *allocation) refresh() (over bool, err error) {
	local := a.options.Nomad
	alloc, err := a.poll()
	switch {
	case errors.Is(err, nomad.ErrUnknownAlloc):
		return a.followPurged(), nil
	case err != nil && a.allLoggedOut():
		// The services must wait until Nomad can say that the allocation has ended, but its tokens need not.
		a.leaveToNode(a.tokens.Revoke)
		return local.KnowsFolders() && !local.HasFolder(a.id), err
	case err != nil:
		return a.isIdle(), err
	case local.HasEnded(alloc):
		a.end()
		return true, nil
	case a.view.Load() == nil:
		node, err := local.Node(a.closing)
		if err != nil || node.ID != alloc.NodeID {
			return a.isIdle(), err
		}
		if err := a.learn(alloc, node); err != nil {
			return false, err
		}
	}
	a.update(alloc)
	return false, nil
}

func (a *allocation) poll() (*api.Allocation, error) {
	a.polling <- struct{}{}
	defer func() { <-a.polling }()
	return a.options.Nomad.Allocation(a.closing, a.id, 0)
}

func (a *allocation) update(alloc *api.Allocation) {
	stopping := alloc.ServerTerminalStatus() || alloc.ClientTerminalStatus()
	if stopping && a.isStarting() {
		a.hook.PreKill()
	}
	if alloc.AllocModifyIndex > a.view.Load().index && !stopping {
		a.view.Store(newView(alloc, a.nomadNode))
		if err := a.hook.Update(alloc); err != nil && !errors.Is(err, hooks.ErrStopped) {
			a.log.Warn("an in-place update is missing tokens", "alloc_id", a.id, "error", err)
		}
	}
	// Nomad does not log in after a restart of the proxy, nor for a service that is added in place.
	if a.tokens.Started(a.id) || a.lacksToken.Swap(false) && !stopping && a.gaveUp.Load() == nil {
		a.start()
	}
}

// followPurged is for an allocation that Nomad's servers do not know. Its tasks may still be stopping.
func (a *allocation) followPurged() (over bool) {
	local := a.options.Nomad
	switch {
	case a.isStarting():
		a.hook.PreKill()
		return false
	case local.HasFolder(a.id) || !local.KnowsFolders() && !a.allLoggedOut():
		return a.isIdle()
	case a.view.Load() != nil || a.tokens.Started(a.id) || a.tokens.Loans(a.id) > 0:
		a.end()
	default:
		// Nothing says that it was ever on this node, so its services are left alone.
		a.leaveToNode(a.tokens.Revoke)
	}
	return true
}

// isIdle reports whether nothing is held for the allocation, and nothing is about to be.
func (a *allocation) isIdle() bool {
	return a.view.Load() == nil && len(a.changed) == 0 && !slices.Contains(a.node.Allocations(), a.id)
}

func (a *allocation) end() {
	a.log.Info("the allocation has ended; removing its services and tokens", "alloc_id", a.id)
	if a.view.Load() == nil {
		// A fallback's token does not say where its service is.
		a.leaveToNode(func(ctx context.Context, id string) error {
			return a.tokens.End(ctx, id, consulhttp.Tenancy{Cluster: consultoken.DefaultCluster})
		})
	} else if err := a.hook.Postrun(); err != nil {
		a.log.Error("could not clean up", "alloc_id", a.id, "error", err)
	}
}

// leaveToNode starts a clean-up, which the node goes on with until it is done.
func (a *allocation) leaveToNode(cleanUp func(context.Context, string) error) {
	noWait, cancel := context.WithCancel(a.closing)
	cancel()
	if err := cleanUp(noWait, a.id); err != nil && !errors.Is(err, consultoken.ErrOwed) {
		a.log.Error("could not clean up", "alloc_id", a.id, "error", err)
	}
}
