package consultoken

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// endedMemory is how long the node remembers that an allocation has ended, so
	// that it can turn away what Nomad still sends for it.
	endedMemory = 10 * time.Minute
	// clusterWait is how long after Open a host has to add its clusters.
	clusterWait = time.Second
)

// allocation is one allocation's state, and the goroutine that acts on it from
// its start to its end. Callers and replies only change the state and wake the goroutine.
type allocation struct {
	manager *Manager
	// wake tells the goroutine that the state has changed.
	wake chan struct{}

	// mu guards all below. It is never held during a request or a write to disk.
	mu sync.Mutex
	*state
	clients map[string]*acl
	// work ends the logins and reads of a start that has failed, or of a host that has left.
	work       context.Context
	cancelWork context.CancelFunc
	// pending counts the requests and writes whose replies are still to come.
	pending  int
	events   []Event
	warnedAt map[Cause]time.Time
	// stepped is closed and replaced after each step, for those who wait.
	stepped  chan struct{}
	finished bool
}

func newAllocation(m *Manager, s *state) *allocation {
	s.limits = limits{
		budget: m.config.Budget,
		// The jitter keeps allocations that were restored together from checking together.
		checkEvery: m.config.CheckEvery - rand.N(m.config.CheckEvery/10+1),
		// One allocation's logins can hang for reasons of its own, so they never take every slot.
		logins: m.config.MaxInFlight - m.config.MaxInFlight/8,
	}
	return &allocation{
		manager: m, state: s, wake: make(chan struct{}, 1), stepped: make(chan struct{}),
		clients: map[string]*acl{}, warnedAt: map[Cause]time.Time{}, cancelWork: func() {},
	}
}

func (a *allocation) run() {
	closing := a.manager.ctx.Done()
	for {
		wake, finished := a.step()
		if finished {
			return
		}
		var timer <-chan time.Time
		if !wake.IsZero() {
			timer = time.After(time.Until(wake))
		}
		select {
		case <-a.wake:
		case <-timer:
		case <-closing:
			closing = nil
		}
	}
}

// step does all that can be done now, and returns when to do more.
func (a *allocation) step() (wake time.Time, finished bool) {
	a.mu.Lock()
	if a.manager.ctx.Err() != nil && !a.closing {
		a.closing = true
		a.leave(ErrClosed)
	}
	for again := true; again; {
		var actions []action
		actions, wake = decide(a.state, time.Now())
		for _, action := range actions {
			action.perform(a)
		}
		again = len(actions) > 0
	}
	a.finished = a.pending == 0 && (a.closing || wake.IsZero() && a.host == nil && len(a.sending) == 0 && a.isEmpty())
	if a.finished && !a.closing {
		a.manager.remove(a)
	}
	events, stepped, finished := a.events, a.stepped, a.finished
	a.events, a.stepped = nil, make(chan struct{})
	a.mu.Unlock()

	for _, event := range events {
		a.manager.deliver(event)
	}
	close(stepped)
	return wake, finished
}

// unlock is for a caller that may have changed the state.
func (a *allocation) unlock() {
	a.mu.Unlock()
	a.signal()
}

func (a *allocation) signal() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// condition says whether a wait is over, and with what result. Until then, its
// error is the reason why not. It is called with the allocation's lock held.
type condition func() (over bool, err error)

func (a *allocation) await(ctx context.Context, c condition) error {
	for {
		a.mu.Lock()
		over, err := c()
		stepped, finished := a.stepped, a.finished
		a.mu.Unlock()
		switch {
		case over:
			return err
		case finished:
			return cmp.Or(err, ErrClosed)
		}
		select {
		case <-stepped:
		case <-ctx.Done():
			return cmp.Or(err, context.Cause(ctx))
		}
	}
}

// spawn runs work in a goroutine of its own, and then reply with the lock held.
// Work that fails because ctx has ended leaves the task without an error.
func (a *allocation) spawn(ctx context.Context, t *task, work func() error, reply func(error)) {
	t.busy = true
	a.pending++
	go func() {
		err := work()
		a.mu.Lock()
		defer a.unlock()
		a.pending--
		t.busy, t.err = false, nil
		if err != nil && ctx.Err() == nil {
			t.fail(err, time.Now())
		} else {
			t.failingSince = time.Time{}
		}
		reply(err)
	}()
}

// send is spawn for work that asks a Consul cluster.
func (a *allocation) send(ctx context.Context, t *task, cluster string, work func(*acl) error, reply func(error)) {
	a.spawn(ctx, t, func() error {
		client := a.client(cluster)
		if client == nil {
			time.Sleep(time.Until(a.manager.opened.Add(clusterWait)))
			client = a.client(cluster)
		}
		if client == nil {
			return unknownCluster(cluster)
		}
		return work(client)
	}, reply)
}

// client returns the allocation's own queue to a cluster, or nil. It takes the lock.
func (a *allocation) client(cluster string) *acl {
	a.mu.Lock()
	defer a.mu.Unlock()
	if shared := a.manager.client(cluster); shared != nil && a.clients[cluster] == nil {
		a.clients[cluster] = &acl{shared.WithOwnQueue(), a.manager.ctx}
	}
	return a.clients[cluster]
}
