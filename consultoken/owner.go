package consultoken

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/internal/ledger"
)

// owner is the one goroutine that touches an allocation's state. It takes
// requests from callers and replies from its own work, asks [decide] what to do,
// and does it. It ends when it has nothing to wait for, and a request starts it again.
type owner struct {
	state
	manager *Manager
	clients map[string]*Client
	keeper  *Keeper
	// work ends the logins and reads of a start that has failed, or a keeper that was closed.
	work       context.Context
	cancelWork context.CancelFunc
	reported   map[Cause]time.Time

	requests []*request
	replies  chan func()
	pending  int
	// summary is what other goroutines may read.
	summary atomic.Pointer[summary]

	// Manager.mu guards inbox and awake. A value in mail says that inbox has grown.
	inbox []*request
	awake bool
	mail  chan struct{}
}

// request is a caller's read or change of the state.
type request struct {
	ctx context.Context
	// try runs at least once, and then after each change until it returns true or ctx ends.
	try func(*owner) bool
	// done gets the outcome once the changes of try are in the ledger.
	done chan error
}

func (o *owner) run() {
	stop := o.manager.ctx.Done()
	for {
		wake := o.step()
		if wake.IsZero() && o.pending == 0 && len(o.requests) == 0 && o.manager.dismiss(o) {
			return
		}
		var timer <-chan time.Time
		if !wake.IsZero() {
			timer = time.After(time.Until(wake))
		}
		select {
		case <-o.mail:
			o.requests = append(o.requests, o.manager.takeInbox(o)...)
		case reply := <-o.replies:
			o.receive(reply)
		case <-timer:
		case <-stop:
			stop = nil
		}
	}
}

// receive takes all replies that are waiting, so that they share one write to the ledger.
func (o *owner) receive(reply func()) {
	for {
		o.pending--
		reply()
		select {
		case reply = <-o.replies:
		default:
			return
		}
	}
}

// step does all that can be done now, and returns when to do more.
func (o *owner) step() (wake time.Time) {
	for again := true; again; {
		var actions []action
		answers := o.tryRequests()
		if wake = (time.Time{}); o.manager.ctx.Err() == nil {
			actions, wake = decide(&o.state, time.Now())
		}
		for _, a := range actions {
			a.perform(o)
		}
		again = len(actions) > 0 || len(answers) > 0 || o.dirty
		o.save()
		o.summary.Store(o.summarize())
		for _, answer := range answers {
			answer()
		}
	}
	return wake
}

func (o *owner) tryRequests() (answers []func()) {
	o.requests = slices.DeleteFunc(o.requests, func(r *request) bool {
		var err error
		switch {
		case r.try(o):
		case r.ctx.Err() != nil:
			err = context.Cause(r.ctx)
		case o.manager.ctx.Err() != nil:
			err = ErrClosed
		default:
			return false
		}
		answers = append(answers, func() { r.done <- err })
		return true
	})
	return answers
}

// save writes the ledger. If that fails, nobody gets a token that it lacks; all
// else goes on, and is written with the next change.
func (o *owner) save() {
	if !o.dirty {
		return
	}
	o.dirty = false
	if err := o.manager.ledger.Commit(o.unsaved); err != nil {
		err = Permanent(WithCause(CauseLedger, err))
		o.emit(Event{Kind: EventRecord, Err: err})
		for _, e := range o.tokens {
			if !e.recorded && e.stage != owed {
				discard{e, err}.perform(o)
			}
		}
		return
	}
	o.unsaved = ledger.Batch{}
	for _, e := range o.tokens {
		e.recorded = true
	}
}

// spawn runs work in a goroutine of its own, and then reply in the owner's.
// Work that fails because ctx has ended leaves the task without an error.
func (o *owner) spawn(ctx context.Context, t *task, work func() error, reply func(error)) {
	t.busy = true
	o.pending++
	go func() {
		err := work()
		o.replies <- func() {
			if t.busy, t.err = false, nil; err != nil && ctx.Err() == nil {
				t.fail(err, time.Now())
			}
			reply(err)
		}
	}()
}

// send is spawn for work that asks a Consul cluster.
func (o *owner) send(ctx context.Context, t *task, cluster string, work func(*Client) error, reply func(error)) {
	client := o.clients[cluster]
	o.spawn(ctx, t, func() error {
		if client == nil {
			return unknownCluster(cluster)
		}
		return work(client)
	}, reply)
}

// stopWork ends the keeper's requests, and gives up the tokens that were on their way.
func (o *owner) stopWork() {
	if o.cancelWork != nil {
		o.cancelWork()
	}
	o.running = false
	o.release(o.tokens, time.Now(), unconfirmed)
}
