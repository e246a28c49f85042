package consultoken

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// decide returns what to do now, and when to decide again if nothing happens
// before. The time is zero if there is no need. It changes nothing, and does no I/O.
func decide(s *state, now time.Time) ([]action, time.Time) {
	d := decision{state: s, now: now, newest: s.current()}
	switch {
	case s.start != nil:
		if err := d.finishStart(); err != nil {
			return []action{failStart{err}}, now
		}
		d.obtain()
	case s.running:
		d.obtain()
		d.publish()
		d.repeatRegistrations()
		d.retire()
	}
	d.cleanUp()
	return d.actions, d.wake
}

type decision struct {
	*state
	now    time.Time
	newest map[Key]*entry

	actions []action
	wake    time.Time
}

func (d *decision) do(a action) { d.actions = append(d.actions, a) }

// due reports whether a time has come. If not, the owner will wake up for it.
func (d *decision) due(at time.Time) bool {
	if at.After(d.now) && (d.wake.IsZero() || at.Before(d.wake)) {
		d.wake = at
	}
	return !at.After(d.now)
}

func (d *decision) ready(t *task) bool { return !t.busy && d.due(t.retryAt) }

func (d *decision) expired(e *entry) bool { return !e.Expires.IsZero() && d.due(e.Expires) }

func (d *decision) needsLogin(key Key) bool {
	e := d.newest[key]
	return e == nil || e.Gone || !e.renewAt.IsZero() && d.due(e.renewAt)
}

// finishStart publishes for the first time once it may, or says why the start has failed.
func (d *decision) finishStart() error {
	if d.publishing.busy {
		return nil
	}
	passing, lasting := d.missing(func(key Key) bool {
		// A first start reuses what a crash left of an earlier one, even if Consul cannot say that it is alive.
		return !d.needsLogin(key) && (!d.newest[key].checkAt.IsZero() || !d.start.restore && d.newest[key].err != nil)
	})
	switch {
	case d.start.restore:
		if passing == nil || d.start.interrupted != nil || d.due(d.start.deadline) {
			d.publish()
		}
	case d.start.interrupted != nil:
		return fmt.Errorf("logging in to Consul: %w", d.start.interrupted)
	case lasting != nil:
		return lasting
	case passing != nil && d.due(d.start.deadline):
		return fmt.Errorf("gave up after %s: %w", d.limits.budget, passing)
	case passing == nil && !d.started:
		d.do(markStarted{})
	case passing == nil:
		d.publish()
	}
	return nil
}

// obtain logs in for what is missing, gone or half-way to its expiry, and checks the rest now and then.
func (d *decision) obtain() {
	underWay := map[Key]bool{}
	for _, e := range d.tokens {
		if e.stage != unconfirmed {
			continue
		}
		underWay[e.Spec.Key] = true
		switch {
		case d.logins[e.Spec.Key] == nil:
			d.do(release{e})
		case e.err != nil && (!temporary(e.err) || d.due(e.since.Add(d.limits.budget))):
			d.do(discard{e, e.err})
		case d.ready(&e.task):
			d.do(confirm{e})
		}
	}
	out := maps.Clone(d.loginsOut)
	for _, spec := range d.want {
		if e := d.newest[spec.Key]; e != nil && !e.Gone && d.due(e.checkAt) && d.ready(&e.task) {
			d.do(check{e})
		}
		if !underWay[spec.Key] && d.needsLogin(spec.Key) && d.ready(d.logins[spec.Key]) && out[spec.Cluster] < d.limits.logins {
			out[spec.Cluster]++
			d.do(login{spec})
		}
	}
}

func (d *decision) publish() {
	tokens := make([]*entry, 0, len(d.want))
	for _, spec := range d.want {
		if e := d.newest[spec.Key]; e != nil {
			tokens = append(tokens, e)
		}
	}
	if !d.dirty && (d.republish || !slices.Equal(tokens, d.published)) && d.ready(&d.publishing) {
		d.do(publish{tokens})
	}
}

// repeatRegistrations sends again what the agent does not hold with the current token.
func (d *decision) repeatRegistrations() {
	if len(d.registrations) == 0 || d.dirty {
		return
	}
	tokens := d.serviceTokens()
	for key, r := range d.registrations {
		e := tokens.of(key, r.Name)
		if e != nil && !e.Gone && e.AccessorID != r.AccessorID && !d.sending[key] && d.ready(&r.task) {
			d.do(repeat{key, r, e})
		}
	}
}

// retire lets go of the tokens that were replaced or dropped, once nothing uses them.
func (d *decision) retire() {
	published := make(map[Key]*entry, len(d.published))
	for _, e := range d.published {
		published[e.Spec.Key] = e
	}
	var uses *uses
	for _, e := range d.tokens {
		wanted, successor := d.logins[e.Spec.Key] != nil, published[e.Spec.Key]
		replaced := wanted && successor != nil && successor.order > e.order
		dropped := !wanted && successor == nil && !d.publishing.busy && !d.republish
		if e.stage != held || !replaced && !dropped {
			continue
		}
		if uses == nil {
			uses = d.findUses()
		}
		switch {
		case uses.include(e, replaced) && !e.Gone && !d.expired(e):
		case replaced || e.unused || e.Spec.Instance == "":
			d.do(release{e})
		case d.ready(&e.task):
			d.do(awaitInstanceGone{e})
		}
	}
}

// uses holds the reasons for which Nomad may still need a token that is no longer published.
type uses struct {
	registeredWith map[string]bool
	keepReplaced   map[Key]bool
	// Nomad registers all services of one name with one of their tokens, and
	// leaves an instance as it is when only its identity changes.
	unseenNames, wantedInstances map[instanceKey]bool
}

func (d *decision) findUses() *uses {
	u := &uses{map[string]bool{}, map[Key]bool{}, map[instanceKey]bool{}, map[instanceKey]bool{}}
	for _, r := range d.registrations {
		u.registeredWith[r.AccessorID] = true
	}
	for _, spec := range d.want {
		u.keepReplaced[spec.Key] = spec.KeepReplaced
		if spec.Instance != "" {
			u.wantedInstances[spec.instanceKey()] = true
			if d.registrations[spec.instanceKey()] == nil {
				u.unseenNames[instanceKey{spec.Cluster, spec.Name}] = true
			}
		}
	}
	return u
}

func (u *uses) include(e *entry, replaced bool) bool {
	if replaced {
		return u.registeredWith[e.AccessorID] || u.keepReplaced[e.Spec.Key]
	}
	sharesName := e.Spec.Service && u.unseenNames[instanceKey{e.Spec.Cluster, e.Spec.Name}]
	return u.registeredWith[e.AccessorID] || sharesName || u.wantedInstances[e.Spec.instanceKey()]
}

// cleanUp removes an ended allocation's services, and logs out what is owed.
func (d *decision) cleanUp() {
	// The ledger records a pending logout before it is sent, or a crash could
	// bring back a dead token.
	if d.dirty {
		return
	}
	hasServices := map[string]bool{}
	for place, t := range d.places {
		hasServices[place.Cluster] = true
		// A registration that is on its way would arrive after the removal.
		if len(d.sending) == 0 && d.ready(t) {
			d.do(removeServices{place})
		}
	}
	for _, e := range d.tokens {
		switch {
		case e.stage != owed || e.busy:
		case e.err != nil && d.expired(e):
			d.do(forget{e})
		case hasServices[e.Spec.Cluster] && !d.expired(e) && !d.due(d.endedAt.Add(d.limits.budget)):
			// Services are removed first, but one that cannot be removed must
			// not keep a token alive forever.
		case d.ready(&e.task):
			d.do(logout{e})
		}
	}
}
