package consultoken

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

var (
	noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

	errPassing = WithCause(CauseNoLeader, errors.New("no leader"))
	errLasting = WithCause(CauseNoBinding, errors.New("no binding"))

	web, db = serviceSpec("web", "http"), serviceSpec("db", "sql")
	here    = consulhttp.Tenancy{Cluster: DefaultCluster}
)

func serviceSpec(name, port string) Spec {
	return Spec{Key: Key{Cluster: DefaultCluster, Service: true, Identity: name + "-" + port, Name: name}, Instance: Instance{ID: name + "-" + port}}
}

// The methods below set a scene. Tokens are named for their service, and numbered in the order of their logins.

func (s *state) starting(want ...Spec) {
	s.setWant(want)
	s.phase, s.republish = starting, true
}

func (s *state) restoring(want ...Spec) {
	s.starting(want...)
	s.phase, s.started = restoring, true
}

// runningWith publishes a new token for each spec, and returns the first.
func (s *state) runningWith(want ...Spec) *entry {
	s.setWant(want)
	s.phase, s.started, s.published = running, true, nil
	for _, spec := range want {
		s.published = append(s.published, s.has(spec, held))
	}
	return s.published[0]
}

func (s *state) has(spec Spec, stage stage) *entry {
	e := &entry{Token: Token{Spec: spec, AccessorID: fmt.Sprint(spec.Name, len(s.tokens)+1)}, stage: stage, loginBegan: noon}
	if stage == held {
		e.checked, e.checkAt = noon, noon.Add(time.Hour)
	}
	s.tokens = append(s.tokens, e)
	return e
}

func (s *state) registered(spec Spec, with *entry) {
	s.registrations[spec.instanceKey()] = &registration{Registration: Registration{Instance: spec.ID, Name: spec.Name, AccessorID: with.AccessorID}}
}

// dropAllBut is an update that has been published.
func (s *state) dropAllBut(spec Spec) {
	s.setWant([]Spec{spec})
	s.published = []*entry{s.current()[spec.Key]}
	for _, e := range s.tokens {
		e.checkAt = time.Time{}
	}
}

func (s *state) ended(ago time.Duration) *entry {
	s.phase, s.since, s.removals[here] = ended, noon.Add(-ago), &task{}
	return s.has(web, logoutPending)
}

func describe(a action) string {
	switch a := a.(type) {
	case login:
		return "login " + a.spec.Name
	case publish:
		text := "publish"
		for _, e := range a.entries {
			text += " " + e.AccessorID
		}
		return text
	case failStart:
		if errors.Is(a.err, ErrStopped) {
			return "fail: stopped"
		}
		return "fail: " + string(Classify(a.err))
	case markStarted:
		return "mark started"
	case removeServices:
		return "remove services"
	case repeat:
		return "repeat " + a.saved.Instance + " with " + a.token.AccessorID
	case confirm:
		return "confirm " + a.AccessorID
	case accept:
		return "accept " + a.AccessorID
	case save:
		return "save"
	case discard:
		return "discard " + a.AccessorID
	case check:
		return "check " + a.AccessorID
	case awaitInstanceGone:
		return "await the instance of " + a.AccessorID
	case release:
		return "release " + a.AccessorID
	case logout:
		return "logout " + a.AccessorID
	case forget:
		return "forget " + a.AccessorID
	}
	return fmt.Sprintf("%T", a)
}

type scene struct {
	set func(*state)
	do  []string
	// wake is checked unless it is zero.
	wake time.Duration
}

func play(t *testing.T, scenes map[string]scene) {
	t.Parallel()
	for name, scene := range scenes {
		t.Run(name, func(t *testing.T) {
			s := newState("an allocation")
			s.limits, s.since, s.host = limits{budget: time.Minute, checkEvery: time.Hour, logins: 2}, noon, &Claim{}
			scene.set(s)
			// A second decision is the same, since the first changes nothing.
			for range 2 {
				actions, wake := decide(s, noon)
				var got []string
				for _, a := range actions {
					got = append(got, describe(a))
				}
				must.Eq(t, scene.do, got)
				if scene.wake != 0 {
					must.Eq(t, scene.wake, wake.Sub(noon))
				}
			}
		})
	}
}

func do(actions ...string) []string { return actions }

func TestDecideDuringAFirstStart(t *testing.T) {
	play(t, map[string]scene{
		"logs in for all at once": {set: func(s *state) { s.starting(web, db) }, do: do("login web", "login db"), wake: time.Minute},
		"limits the logins on each cluster": {set: func(s *state) {
			edge := serviceSpec("edge", "")
			edge.Cluster = "edge"
			s.starting(web, db, edge)
			s.loginsOut[DefaultCluster] = 1
		}, do: do("login web", "login edge")},
		"reads a new token back": {set: func(s *state) { s.starting(web); s.has(web, unconfirmed) }, do: do("confirm web1")},
		"waits before it tries again": {set: func(s *state) {
			s.starting(web)
			*s.logins[web.Key] = task{err: errPassing, retryAt: noon.Add(time.Second)}
		}, wake: time.Second},
		"publishes nothing while a token is missing": {set: func(s *state) { s.starting(web, db); s.has(web, held) }, do: do("login db")},
		"records the start before it publishes":      {set: func(s *state) { s.starting(web); s.has(web, held) }, do: do("mark started")},
		"waits for the ledger":                       {set: func(s *state) { s.starting(web); s.has(web, held); s.started, s.version = true, 1 }, do: do("save")},
		"takes a token into use once it is both confirmed and recorded": {set: func(s *state) {
			s.starting(web, db)
			s.has(web, unconfirmed).checked = noon
			e := s.has(db, unconfirmed)
			e.checked, e.recorded = noon, true
		}, do: do("accept db2")},
		"publishes in the order wanted": {set: func(s *state) {
			s.starting(web, db)
			s.has(db, held)
			s.has(web, held)
			s.started = true
		}, do: do("publish web2 db1")},
		"fails at once on a lasting fault": {set: func(s *state) { s.starting(web, db); s.logins[db.Key].err = errLasting }, do: do("fail: no-binding")},
		"fails on a passing fault at the deadline": {set: func(s *state) {
			s.starting(web)
			s.logins[web.Key].err, s.since = errPassing, noon.Add(-time.Minute)
		}, do: do("fail: no-leader")},
		"fails when the allocation is stopped": {set: func(s *state) { s.starting(web); s.stopping = true }, do: do("fail: stopped")},
	})
}

func TestDecideAfterARestart(t *testing.T) {
	unchecked := func(s *state) {
		s.restoring(web)
		e := s.has(web, held)
		e.checked, e.checkAt = time.Time{}, noon
	}
	play(t, map[string]scene{
		"checks before it publishes":                    {set: unchecked, do: do("check web1"), wake: restoreWait},
		"publishes unchecked tokens at the deadline":    {set: func(s *state) { unchecked(s); s.since = noon.Add(-restoreWait) }, do: do("publish web1", "check web1")},
		"publishes unchecked tokens when it is stopped": {set: func(s *state) { unchecked(s); s.stopping = true }, do: do("publish web1", "check web1")},
		"replaces a dead token before it publishes":     {set: func(s *state) { s.restoring(web); s.has(web, held).Gone = true }, do: do("login web")},
		"goes on without a token that is refused": {set: func(s *state) {
			s.restoring(web, db)
			s.has(web, held)
			*s.logins[db.Key] = task{err: errLasting, retryAt: noon.Add(time.Second)}
		}, do: do("publish web1")},
		"keeps tokens that no host has asked for yet": {set: func(s *state) { s.has(web, held) }},
	})
}

func TestDecideWhileRunning(t *testing.T) {
	replaced := func(s *state, spec Spec) *entry {
		old := s.runningWith(spec)
		s.runningWith(spec)
		return old
	}
	kept := func(s *state) *entry {
		s.host.KeepReplaced = true
		return replaced(s, web)
	}
	onDemand := func(s *state, secret issued) {
		s.runningWith(web).Gone = true
		secret.Key = web.Key
		s.host.OnDemand, s.issued["a digest"] = true, &secret
	}
	admin := serviceSpec("web", "admin")
	play(t, map[string]scene{
		"sleeps until the next check":                      {set: func(s *state) { s.runningWith(web) }, wake: time.Hour},
		"sleeps until half-life":                           {set: func(s *state) { s.runningWith(web).RenewAt = noon.Add(time.Minute) }, wake: time.Minute},
		"checks when that is due":                          {set: func(s *state) { s.runningWith(web).checkAt = noon }, do: do("check web1")},
		"logs in again at half-life":                       {set: func(s *state) { s.runningWith(web).RenewAt = noon }, do: do("login web")},
		"logs in again for a lost one":                     {set: func(s *state) { s.runningWith(web, db).Gone = true }, do: do("login web")},
		"on demand, logs in for a secret that has expired": {set: func(s *state) { onDemand(s, issued{}) }, do: do("login web")},
		"but not for one that was deleted":                 {set: func(s *state) { onDemand(s, issued{Deleted: true}) }},
		"unless its service is registered":                 {set: func(s *state) { onDemand(s, issued{Deleted: true}); s.registered(web, s.tokens[0]) }, do: do("login web")},
		"or a caller asks":                                 {set: func(s *state) { onDemand(s, issued{Deleted: true}); s.asked[web.Key]++ }, do: do("login web")},
		"waits before it repeats a write that failed": {set: func(s *state) {
			s.runningWith(web)
			s.version, s.saving = 1, task{err: errLasting, retryAt: noon.Add(time.Second)}
		}, wake: time.Second},
		"checks a dropped token before all else": {set: func(s *state) {
			e := s.runningWith(web, db)
			s.dropAllBut(db)
			e.checkAt = noon
		}, do: do("check web1")},
		"gives up a token that stays unreadable": {set: func(s *state) {
			s.runningWith(web)
			e := s.has(web, unconfirmed)
			e.err, e.loginBegan = errPassing, noon.Add(-time.Minute)
		}, do: do("discard web2")},
		"publishes a replacement before the old token goes": {set: func(s *state) { s.runningWith(web); s.has(web, held) }, do: do("publish web2")},
		"releases a replaced token":                         {set: func(s *state) { replaced(s, web) }, do: do("release web1")},
		"keeps one that Nomad may use":                      {set: func(s *state) { kept(s).Expires = noon.Add(time.Minute) }, wake: time.Minute},
		"releases that at its expiry":                       {set: func(s *state) { kept(s).Expires = noon }, do: do("release web1")},
		"releases that once it is lost":                     {set: func(s *state) { kept(s).Gone = true }, do: do("release web1")},
		"repeats a registration before its token goes":      {set: func(s *state) { s.registered(web, replaced(s, web)) }, do: do("repeat web-http with web2")},
		"does not overtake Nomad's own call": {set: func(s *state) {
			s.registered(web, replaced(s, web))
			s.sending[web.instanceKey()] = true
		}},
		"looks for a dropped service before its token goes": {set: func(s *state) { s.runningWith(web, db); s.dropAllBut(db) }, do: do("await the instance of web1")},
		"releases the token of a service that has gone": {set: func(s *state) {
			e := s.runningWith(web, db)
			s.dropAllBut(db)
			e.unused = true
		}, do: do("release web1")},
		"keeps a dropped token that its name may be registered with": {set: func(s *state) { s.runningWith(admin, web); s.dropAllBut(web) }},
		"lets that go if the transport knows better": {set: func(s *state) {
			s.runningWith(admin, web)
			s.dropAllBut(web)
			s.registered(web, s.published[0])
		}, do: do("await the instance of web1")},
	})
}

func TestDecideAtTeardown(t *testing.T) {
	play(t, map[string]scene{
		"removes services first": {set: func(s *state) { s.ended(0) }, do: do("remove services"), wake: time.Minute},
		"waits for the ledger":   {set: func(s *state) { s.ended(0); s.version++ }, do: do("save")},
		"but not for one that is failing": {set: func(s *state) {
			s.ended(0)
			s.version, s.saving = 1, task{err: errLasting, retryAt: noon.Add(time.Second)}
		}, do: do("remove services")},
		"waits for a registration":         {set: func(s *state) { s.ended(0); s.sending[web.instanceKey()] = true }},
		"logs out once they are gone":      {set: func(s *state) { s.ended(0); clear(s.removals) }, do: do("logout web1")},
		"logs out after the budget anyway": {set: func(s *state) { s.ended(time.Minute) }, do: do("remove services", "logout web1")},
		"is not held up by another cluster": {set: func(s *state) {
			s.ended(0).Spec.Cluster = "edge"
		}, do: do("remove services", "logout web1")},
		"forgets an expired token only after a try": {set: func(s *state) { s.has(web, logoutPending).Expires = noon }, do: do("logout web1")},
		"forgets it then": {set: func(s *state) {
			e := s.has(web, logoutPending)
			e.Expires, e.err = noon, errPassing
		}, do: do("forget web1")},
	})
}

func TestDecideNeedsNoWakeUpForAnEmptyState(t *testing.T) {
	t.Parallel()
	actions, wake := decide(newState("an allocation"), noon)
	must.SliceEmpty(t, actions)
	must.True(t, wake.IsZero())
}
