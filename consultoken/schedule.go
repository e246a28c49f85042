package consultoken

import (
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// schedule says when a keeper's next pass runs. Keeper.mu guards it. Between
// passes there is a timer and no goroutine.
type schedule struct {
	timer   *time.Timer
	pause   *backoff.ExponentialBackOff
	running bool
	// again asks for another pass as soon as the running one ends.
	again bool
	// published says that every wanted key has a published token.
	published bool
	// upcoming is the result of the next pass to begin.
	upcoming *passResult
}

type passResult struct {
	passOutcome
	// done is closed once the outcome and next are set.
	done chan struct{}
	next *passResult
}

func newSchedule() schedule {
	return schedule{pause: newBackoff(), upcoming: &passResult{done: make(chan struct{})}}
}

func (s *schedule) stop() {
	if s.timer != nil {
		s.timer.Stop()
	}
}

// request sets what is wanted, and returns the result of the first pass to see it.
func (k *Keeper) request(want []Spec, published bool) *passResult {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.want, k.schedule.published = want, published
	k.schedule.pause.Reset()
	k.startPass()
	return k.schedule.upcoming
}

// satisfied reports whether just these keys are wanted already, and have their tokens.
func (k *Keeper) satisfied(want []Spec) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.schedule.published && slices.EqualFunc(k.want, want, func(a, b Spec) bool { return a.Key == b.Key })
}

// startPass needs k.mu.
func (k *Keeper) startPass() {
	s := &k.schedule
	if k.ctx.Err() != nil {
		return
	}
	if s.running {
		s.again = true
		return
	}
	s.stop()
	s.running = true
	k.working.Go(k.runPass)
}

func (k *Keeper) runPass() {
	s := &k.schedule
	k.mu.Lock()
	want, result := k.want, s.upcoming
	s.upcoming, s.again = &passResult{done: make(chan struct{})}, false
	result.next = s.upcoming
	k.mu.Unlock()

	result.passOutcome = k.pass(want)

	k.mu.Lock()
	defer k.mu.Unlock()
	close(result.done)
	s.running = false
	if s.again || k.ctx.Err() != nil {
		k.startPass()
		return
	}
	s.published = result.lacking == nil
	wait := k.manager.checkEvery
	if result.unfinished {
		wait = s.pause.NextBackOff()
	} else {
		s.pause.Reset()
	}
	s.timer = time.AfterFunc(k.holdings.untilDue(want, result.unfinished, wait, time.Now()), func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.startPass()
	})
}

// untilDue shortens wait to the next check or replacement. After a failure, it
// also keeps a retry from sleeping past the expiry of the token that it is for.
func (h *holdings) untilDue(want []Spec, failed bool, wait time.Duration, now time.Time) time.Duration {
	if !failed || h.checkAt.After(now) {
		wait = min(wait, h.checkAt.Sub(now))
	}
	for _, token := range h.current(want) {
		switch {
		case token.renewAt.IsZero():
		case !failed || !token.due(now):
			wait = min(wait, token.renewAt.Sub(now))
		case token.Expires.After(now):
			wait = min(wait, max(token.Expires.Sub(now)/2, time.Second))
		}
	}
	return wait
}
