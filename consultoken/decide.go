package consultoken

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// restoreWait is how long a restart waits to hear that its tokens are alive.
const restoreWait = 5 * time.Second

// decide returns what to do now, and when to decide again if nothing happens
// before. The time is zero if there is no need. It changes nothing, and does no I/O.
func decide(s *state, now time.Time) ([]action, time.Time) {
	d := decision{state: s, now: now, newest: s.current(), needed: s.needed()}
	switch s.phase {
	case starting, restoring:
		if err := d.finishStart(); err != nil {
			return []action{failStart{err}}, now
		}
		d.obtain()
	case running:
		d.obtain()
		d.publish()
		d.repeatRegistrations()
		d.retire()
	case idle:
		d.watchSecrets()
	case ended:
		d.due(s.since.Add(endedMemory))
	}
	if !s.closing {
		d.cleanUp()
	}
	if s.saved != s.version && d.ready(&s.saving) {
		d.do(save{})
	}
	return d.actions, d.wake
}

type decision struct {
	*state
	now    time.Time
	newest map[Key]*entry
	needed func(Key) bool

	actions []action
	wake    time.Time
}

func (d *decision) do(a action) { d.actions = append(d.actions, a) }

// due reports whether a time is set, and has come. If it is still to come, the goroutine will wake up for it.
func (d *decision) due(at time.Time) bool {
	if at.After(d.now) && (d.wake.IsZero() || at.Before(d.wake)) {
		d.wake = at
	}
	return !at.IsZero() && !at.After(d.now)
}

func (d *decision) ready(t *task) bool { return !t.busy && (t.retryAt.IsZero() || d.due(t.retryAt)) }

func (d *decision) needsLogin(key Key) bool {
	e := d.newest[key]
	return d.needed(key) && (e == nil || e.Gone || d.due(e.RenewAt))
}

func (d *decision) needsCheck(e *entry) bool { return e.stage == held && !e.Gone && d.due(e.checkAt) }

// finishStart publishes for the first time once it may, or says why the start has failed.
func (d *decision) finishStart() error {
	if d.publishing.busy {
		return nil
	}
	passing, lasting := d.missing(func(key Key) bool {
		e := d.newest[key]
		// A first start reuses what a crash left of an earlier one, even if Consul cannot say that it is alive.
		return !d.needed(key) || !d.needsLogin(key) && (!e.checked.IsZero() || d.phase == starting && e.err != nil)
	})
	switch {
	case d.phase == restoring:
		if passing == nil || d.stopping || d.due(d.since.Add(min(restoreWait, d.limits.budget))) {
			d.publish()
		}
	case d.stopping:
		return fmt.Errorf("logging in to Consul: %w", ErrStopped)
	case lasting != nil:
		return lasting
	case passing != nil && d.due(d.since.Add(d.limits.budget)):
		return fmt.Errorf("gave up after %s: %w", d.limits.budget, passing)
	case passing == nil && !d.started:
		d.do(markStarted{})
	case passing == nil && d.isSaved():
		d.publish()
	}
	return nil
}

// watchSecrets goes on checking without a host, or a deletion would later pass for an expiry.
func (d *decision) watchSecrets() {
	for _, e := range d.tokens {
		if !d.closing && d.needsCheck(e) && d.hasSwappable(e.Spec.Key) && d.ready(&e.task) {
			d.do(check{e})
		}
	}
}

// obtain logs in for what is missing, gone or half-way to its expiry, and checks the rest now and then.
func (d *decision) obtain() {
	underWay := map[Key]bool{}
	for _, e := range d.tokens {
		if d.needsCheck(e) && d.ready(&e.task) {
			d.do(check{e})
		}
		if e.stage != unconfirmed {
			continue
		}
		underWay[e.Spec.Key] = true
		switch {
		case d.logins[e.Spec.Key] == nil:
			d.do(release{e})
		case !e.checked.IsZero():
			if e.recorded {
				d.do(accept{e})
			}
		case e.err != nil && (!isTemporary(e.err) || d.due(e.loginBegan.Add(d.limits.budget))):
			d.do(discard{e, e.err})
		case d.ready(&e.task):
			d.do(confirm{e})
		}
	}
	out := maps.Clone(d.loginsOut)
	for _, spec := range d.want {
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
	if (d.republish || !slices.Equal(tokens, d.published)) && d.ready(&d.publishing) {
		d.do(publish{tokens})
	}
}

// repeatRegistrations sends again what the agent does not hold with the current token.
func (d *decision) repeatRegistrations() {
	if len(d.registrations) == 0 {
		return
	}
	tokens := d.serviceTokens()
	for key, r := range d.registrations {
		e := tokens.of(key, r.Name)
		if e != nil && !e.Gone && e.logoutAt.IsZero() && e.AccessorID != r.AccessorID && !d.sending[key] && d.ready(&r.task) {
			d.do(repeat{r, e})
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
	for i, e := range d.tokens {
		wanted, successor := d.logins[e.Spec.Key] != nil, published[e.Spec.Key]
		replaced := wanted && successor != nil && successor != e && slices.Contains(d.tokens[i:], successor)
		dropped := !wanted && successor == nil && !d.publishing.busy && !d.republish
		if e.stage != held || !replaced && !dropped {
			continue
		}
		if uses == nil {
			uses = d.findUses()
		}
		alive := !e.Gone && !d.due(e.Expires)
		switch {
		case alive && (d.needsCheck(e) || uses.include(e, replaced) || replaced && d.host.KeepReplaced):
		case replaced || e.unused || e.Spec.ID == "":
			d.do(release{e})
		case !d.needsCheck(e) && d.ready(&e.task):
			d.do(awaitInstanceGone{e})
		}
	}
}

// uses holds the reasons for which Nomad may still need a token that is no longer published.
type uses struct {
	registeredWith map[string]bool
	// Nomad registers all services of one name with one of their tokens, and
	// leaves an instance as it is when only its identity changes.
	unseenNames, wantedInstances map[instanceKey]bool
}

func (d *decision) findUses() *uses {
	u := &uses{map[string]bool{}, map[instanceKey]bool{}, map[instanceKey]bool{}}
	for _, r := range d.registrations {
		u.registeredWith[r.AccessorID] = true
	}
	for _, spec := range d.want {
		if spec.ID != "" {
			u.wantedInstances[spec.instanceKey()] = true
			if d.registrations[spec.instanceKey()] == nil {
				u.unseenNames[instanceKey{spec.Cluster, spec.Name}] = true
			}
		}
	}
	return u
}

func (u *uses) include(e *entry, replaced bool) bool {
	sharesName := e.Spec.Service && u.unseenNames[instanceKey{e.Spec.Cluster, e.Spec.Name}]
	return u.registeredWith[e.AccessorID] || !replaced && (sharesName || u.wantedInstances[e.Spec.instanceKey()])
}

// cleanUp removes an ended allocation's services, and logs out the tokens that are marked for it.
func (d *decision) cleanUp() {
	// The ledger records a pending logout before it is sent, or a crash could
	// bring back a dead token.
	if !d.isSaved() {
		return
	}
	hasServices := map[string]bool{}
	for tenancy, t := range d.removals {
		hasServices[tenancy.Cluster] = true
		// A registration that is on its way would arrive after the removal.
		if len(d.sending) == 0 && d.ready(t) {
			d.do(removeServices{tenancy})
		}
	}
	for _, e := range d.tokens {
		switch {
		case e.stage != logoutPending:
			if d.due(e.logoutAt) {
				d.do(release{e})
			}
		case e.busy:
		case e.err != nil && d.due(e.Expires):
			d.do(forget{e})
		case hasServices[e.Spec.Cluster] && !d.due(e.Expires) && !d.due(d.since.Add(d.limits.budget)):
			// Services are removed first, but one that cannot be removed must
			// not keep a token alive forever.
		case d.ready(&e.task):
			d.do(logout{e})
		}
	}
}
