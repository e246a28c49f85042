package proxy_test

import (
	"errors"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/testutil/fake"
)

// runForAnHour starts the allocation with tokens that live an hour.
func (r *rig) runForAnHour() (web, app string) {
	r.consul.With(func(s *fake.State) { s.TTL = time.Hour })
	return r.run()
}

func TestADeletionDoesNotPassForAnExpiry(t *testing.T) {
	t.Parallel()
	const beforeLastCheck = time.Hour - 6*time.Second
	for name, meanwhile := range map[string]func(r *rig, sleepUntil func(time.Duration)){
		"Consul is down at the expiry": func(r *rig, sleepUntil func(time.Duration)) {
			sleepUntil(beforeLastCheck)
			r.consul.With(func(s *fake.State) { s.Down = true })
			sleepUntil(time.Hour)
			r.consul.With(func(s *fake.State) { s.Down = false })
		},
		"the proxy is down at the expiry": func(r *rig, sleepUntil func(time.Duration)) {
			sleepUntil(beforeLastCheck)
			r.restart(func() { sleepUntil(time.Hour) })
		},
		"the proxy restarts, and cannot read Nomad": func(r *rig, sleepUntil func(time.Duration)) {
			r.restart(func() { r.nomad.Fail(errors.New("connection refused")) })
			sleepUntil(2 * time.Hour)
			r.nomad.Fail(nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				began := time.Now()
				sleepUntil := func(after time.Duration) { time.Sleep(time.Until(began.Add(after))) }
				_, app := r.runForAnHour()
				// By now it is replaced, and nobody uses it.
				sleepUntil(time.Hour - 3*consultoken.DefaultCheckEvery)
				r.consul.Delete(app)
				meanwhile(r, sleepUntil)
				sleepUntil(4 * time.Hour)
				must.False(t, r.works(app))
				must.StrContains(t, r.log.String(), "a token was deleted")
			})
		})
	}
}

func TestAnExpiryIsNoDeletionWhileNomadCannotBeRead(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, app := r.runForAnHour()
		r.restart(func() { r.nomad.Fail(errors.New("connection refused")) })
		time.Sleep(2 * time.Hour)
		r.nomad.Fail(nil)
		time.Sleep(time.Minute)
		must.True(t, r.works(web) && r.works(app))
	})
}

func TestAServiceKeepsItsTokenIfItsNodeChangesBeforeTheProxyRestarts(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		node, _ := r.nomad.Node(t.Context())
		node.Meta = map[string]string{"tier": "web"}
		r.alloc = testutil.Alloc(t, testutil.Group(testutil.Services("${meta.tier}"), testutil.Task("app")))
		plan, err := hooks.Wanted(r.alloc, node)
		must.NoError(t, err)
		r.web, r.app = plan.Logins[0], plan.Logins[1]
		r.nomad.Put(r.alloc, "run", "pending")
		web, _ := r.runForAnHour()
		r.restart(func() { node.Meta = map[string]string{"tier": "api"} })
		time.Sleep(3 * time.Hour)
		must.True(t, r.works(web))
		must.False(t, r.consul.Alive("secret-api-1"))
	})
}
