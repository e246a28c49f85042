package proxy_test

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/testutil/fake"
)

// ranBefore puts the allocation on the node as unmodified Nomad has it.
func (r *rig) ranBefore() (web, app string) {
	web, app = r.consul.Login("nomad_service_web"), r.consul.Login("nomad_task_app")
	r.nomad.Put(r.alloc, "run", "running")
	r.nomad.WriteTaskToken(r.alloc.ID, "app", app)
	r.consul.With(func(s *fake.State) { s.Instances[r.web.Instance] = "" })
	return web, app
}

// syncFor syncs every 30 s, as Nomad does, and counts its registrations.
func (r *rig) syncFor(duration time.Duration, secret string) (registrations int) {
	for range duration / (30 * time.Second) {
		if r.sync(secret) {
			registrations++
		}
		time.Sleep(30 * time.Second)
	}
	return registrations
}

func (r *rig) mustHaveAdopted(web, app string) {
	r.t.Helper()
	must.Eq(r.t, 1, r.syncFor(time.Minute, web))
	report := r.report()
	must.Len(r.t, 2, report.Tokens)
	for _, token := range report.Tokens {
		must.True(r.t, token.Adopted)
		must.Eq(r.t, consultoken.StateOriginal, token.State)
	}
	must.SliceEmpty(r.t, report.NotAdopted)
	must.Zero(r.t, r.syncFor(time.Hour, web))
	must.True(r.t, r.works(web) && r.works(app))

	r.nomad.Put(r.alloc, "stop", "complete")
	time.Sleep(5 * time.Minute)
	must.False(r.t, r.consul.Alive(web) || r.consul.Alive(app))
	must.SliceEmpty(r.t, r.Report().Allocations)
}

func TestAnAllocationThatRanBeforeIsAdoptedOnceNomadIsBehindTheProxy(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, app := r.ranBefore()
		time.Sleep(time.Hour)
		must.SliceEmpty(t, r.Report().Allocations)
		r.mustHaveAdopted(web, app)
	})
}

func TestAdoptionOutlastsAnOutage(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]func(r *rig, web string){
		"of Nomad": func(*rig, string) { time.Sleep(10 * time.Minute) },
		"of Consul's servers": func(r *rig, web string) {
			r.consul.With(func(s *fake.State) { s.Latency["/v1/acl/token/self"] = 10 * time.Second })
			r.syncFor(10*time.Minute, web)
			r.consul.With(func(s *fake.State) { clear(s.Latency) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				web, _ := r.ranBefore()
				for range 2 {
					serve(r, http.MethodGet, "/v1/agent/services", fake.NodeToken, "")
					time.Sleep(2 * time.Second)
				}
				outage(r, web)
				r.syncFor(time.Minute, web)
				must.SliceEmpty(t, r.report().NotAdopted)
				must.Len(t, 2, r.report().Tokens)
			})
		})
	}
}

func TestAdoptedTokensWithATTLAreReplaced(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.consul.With(func(s *fake.State) { s.TTL = 10 * time.Minute })
		r.mustHaveAdopted(r.ranBefore())
	})
}

func TestAnAllocationWhoseFileWasDamagedIsAdopted(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, app := r.run()
		r.restart(func() {
			must.NoError(t, os.Truncate(filepath.Join(r.options.StateDir, ledger.Name, r.alloc.ID+".json"), 100))
		})
		must.StrContains(t, r.log.String(), "set a damaged file of the ledger aside")
		time.Sleep(time.Second)
		r.mustHaveAdopted(web, app)
	})
}

func TestOnlyWhatConsulConfirmsIsAdopted(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, _ := r.ranBefore()
		r.consul.Delete(web)
		foreign := r.consul.Login("nomad_task_other")
		r.nomad.WriteTaskToken(r.alloc.ID, "app", foreign)
		must.Eq(t, 1, r.syncFor(time.Hour, web))
		report := r.report()
		must.SliceEmpty(t, report.Tokens)
		must.Eq(t, []string{
			`service "web": its token was deleted, or has expired`,
			`task "app": token other-1 did not come from a login of this workload`,
		}, report.NotAdopted)

		r.nomad.Put(r.alloc, "stop", "complete")
		time.Sleep(5 * time.Minute)
		must.True(t, r.consul.Alive(foreign))
	})
}

func TestAnInstanceThatNomadDoesNotRegisterAgainIsShownAgain(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, _ := r.ranBefore()
		for range 10 {
			serve(r, http.MethodGet, "/v1/agent/services", fake.NodeToken, "")
			_, list := serve(r, http.MethodGet, "/v1/agent/services", web, "")
			must.StrContains(t, list, r.web.Instance, must.Sprint("only Nomad's list is changed"))
			time.Sleep(30 * time.Second)
		}
		must.False(t, r.sync(web))
		must.Eq(t, []string{`service "web": Nomad did not register it again`}, r.report().NotAdopted)
	})
}
