package follow

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/consulhook/consulhook/internal/request"
)

const (
	firstPause     = 200 * time.Millisecond
	startingPause  = 400 * time.Millisecond
	failingPause   = 10 * time.Second
	longestPause   = 2 * time.Minute
	pollsPerSecond = 100
	// pollsAtOnce leaves connections to Nomad free for the reads that logins wait for.
	pollsAtOnce = 4
)

// Hint says that the allocation has probably changed, or is about to.
func (a *Allocation) Hint() { a.hint(true) }

func (a *Allocation) hint(changed bool) {
	select {
	case a.hints <- changed:
	default:
	}
}

// Poll follows the allocation until it has ended, there is nothing to follow, or ctx ends.
// Nomad allows too few connections for a blocking read of each of a node's allocations.
// So Poll reads after each [Allocation.Hint], and then ever more rarely.
func (a *Allocation) Poll(ctx context.Context) Phase {
	f := a.follower
	pause, hinted := startingPause, false
	for next := time.Now().Add(pause); ; {
		select {
		case <-ctx.Done():
			return Unknown
		case changed := <-a.hints:
			if !changed {
				next = time.Now().Add(min(time.Until(next), startingPause))
				continue
			}
			pause, hinted = firstPause, true
		case <-time.After(time.Until(next)):
			pause = min(2*pause, longestPause)
		}
		if f.pollRate.Wait(ctx) != nil {
			return Unknown
		}
		f.polling <- struct{}{}
		seen := a.look(ctx, 0)
		<-f.polling
		seen, over := a.actUnlessDone(ctx, seen)
		switch status, _ := f.node.Manager().Status(a.ID); {
		case over:
			return seen.Phase
		case seen.Phase == Unknown:
			pause = min(pause, failingPause)
		case status.Starting:
			// Only the allocation says that a start which waits for Consul should stop.
			pause = min(pause, startingPause)
		case !hinted && seen.Phase == Running:
			pause = longestPause
		}
		next = time.Now().Add(pause - rand.N(pause/4))
	}
}

// Watch is [Allocation.Poll] with blocking reads, for a command that follows only one allocation.
func (a *Allocation) Watch(ctx context.Context) Phase {
	for index, pause := uint64(0), firstPause; ; {
		seen, over := a.actUnlessDone(ctx, a.look(ctx, index))
		switch {
		case over:
			return seen.Phase
		case seen.Err == nil:
			index, pause = seen.Alloc.ModifyIndex, firstPause
			continue
		case seen.Phase == Purged:
			// The end shows only in its folder.
			pause = startingPause
		default:
			pause = min(2*pause, failingPause)
		}
		index = 0
		_ = request.Sleep(ctx, pause) // The next read notices the end.
	}
}

func (a *Allocation) actUnlessDone(ctx context.Context, seen Sighting) (_ Sighting, over bool) {
	if ctx.Err() != nil {
		return Sighting{}, true
	}
	seen, over = a.act(seen, true)
	if seen.Phase == Unknown && !over {
		a.follower.warn.Do(func() {
			a.follower.log.Warn("cannot read an allocation from Nomad; keeping its tokens", "alloc_id", a.ID, "error", seen.Err)
		})
	}
	return seen, over
}
