package run

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

// fate is what Nomad last said of the allocation.
type fate int

const (
	running fate = iota
	ended
	// forgotten is an allocation that was purged or collected. Its tasks may still run.
	forgotten
)

// serve gets the tokens, and keeps them until the allocation or ctx ends.
func (f *follower) serve(ctx context.Context, alloc *api.Allocation) (fate, error) {
	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	fates := make(chan fate, 1)
	go func() { fates <- f.watch(watching, alloc) }()

	err := f.hook.Prerun()
	switch {
	case err == nil:
		err = f.Ready(f.AllocID, *f.latest.Load())
	case errors.Is(err, hooks.ErrStopped) && !f.Once:
		err = nil
	}
	if err != nil || f.Once {
		stopWatching()
	}
	return <-fates, err
}

// watch calls the hook as a Nomad client would. An error from Nomad proves
// nothing about the allocation, so it only leads to another try.
func (f *follower) watch(ctx context.Context, seen *api.Allocation) fate {
	// Update may wait for Consul, and a stop must be noticed meanwhile.
	var updates sync.WaitGroup
	defer updates.Wait()
	defer f.hook.PreKill()
	pause := backoff.NewExponentialBackOff()
	pause.MaxInterval = 10 * time.Second
	for {
		alloc, err := f.Nomad.Allocation(ctx, f.AllocID, seen.ModifyIndex)
		switch {
		case ctx.Err() != nil:
			return running
		case errors.Is(err, nomad.ErrUnknownAlloc):
			return forgotten
		case err != nil:
			f.Logger.Warn("cannot follow the allocation; keeping its tokens", "error", err)
			_ = request.Sleep(ctx, pause.NextBackOff()) // The next read notices the end.
			continue
		case f.Nomad.HasEnded(alloc):
			return ended
		case alloc.ServerTerminalStatus() || alloc.ClientTerminalStatus():
			f.Logger.Debug("the allocation is stopping", "alloc_id", f.AllocID, "client_status", alloc.ClientStatus)
			f.hook.PreKill()
		case alloc.AllocModifyIndex > seen.AllocModifyIndex:
			updates.Go(func() {
				if err := f.hook.Update(alloc); err != nil && !errors.Is(err, hooks.ErrStopped) {
					f.Logger.Error("an in-place update is missing tokens", "error", err)
				}
			})
		}
		seen = alloc
		pause.Reset()
	}
}

// awaitTasksEnd is for an allocation that Nomad's servers have forgotten. It
// reports whether it saw the client remove the allocation's folder.
func (f *follower) awaitTasksEnd(ctx context.Context) bool {
	if !f.Nomad.KnowsFolders() {
		return false
	}
	for f.Nomad.HasFolder(f.AllocID) {
		if request.Sleep(ctx, 250*time.Millisecond) != nil {
			return false
		}
	}
	return true
}
