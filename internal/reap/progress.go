package reap

import (
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"
)

// progress logs how far a piece of work has got. Short work logs nothing.
type progress struct {
	log   hclog.Logger
	doing string
	total int
	done  atomic.Int64
	due   *rate.Limiter
}

func newProgress(log hclog.Logger, doing string, total int) *progress {
	p := &progress{log: log, doing: doing, total: total, due: rate.NewLimiter(rate.Every(2*time.Second), 1)}
	p.due.Allow()
	return p
}

func (p *progress) step() {
	if done := p.done.Add(1); p.due.Allow() {
		p.log.Info(p.doing, "done", done, "of", p.total)
	}
}
