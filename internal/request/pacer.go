package request

import (
	"context"
	"sync"
	"time"

	"github.com/consulhook/consulhook/consultoken"
)

const (
	firstGap   = 2 * time.Millisecond
	longestGap = 250 * time.Millisecond
)

// Pacer spaces out the requests to a server that limits their rate. It adds no
// delay until the server refuses one. Each refusal then doubles the gap between
// requests, and each other answer shortens it by 1%. The zero value is ready.
type Pacer struct {
	mu     sync.Mutex
	gap    time.Duration
	next   time.Time
	slowed time.Time
}

// Do waits for the request's turn, and sends it.
func (p *Pacer) Do(ctx context.Context, classify func(error) consultoken.Cause, send func() error) error {
	queued := time.Now()
	// If ctx ends, send fails at once, with its own error.
	_ = Sleep(ctx, p.reserve(queued))
	err := send()
	p.adjust(queued, classify(err) == consultoken.CauseRateLimited)
	return err
}

func (p *Pacer) reserve(now time.Time) (wait time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	wait = max(p.next.Sub(now), 0)
	p.next = now.Add(wait + p.gap)
	return wait
}

func (p *Pacer) adjust(queued time.Time, limited bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case !limited:
		p.gap = p.gap * 99 / 100
	// A request that was queued at the old pace says nothing about the new one.
	case !queued.Before(p.slowed):
		p.gap, p.slowed = min(max(2*p.gap, firstGap), longestGap), time.Now()
	}
}
