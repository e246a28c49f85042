package proxy_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/testutil/fake"
)

func paths(calls []fake.Call) (paths []string) {
	for _, call := range calls {
		paths = append(paths, call.Path)
	}
	return paths
}

func TestTheProxyAnswersOnlyWhatIsItsOwn(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web := r.login(r.web)
		serve(r, http.MethodGet, "/v1/acl/token/self?stale", web, "")
		_, info := serve(r, http.MethodGet, consul.ProxyInfoPath, "", "")
		must.Eq(t, `{"budget_seconds":60,"version":"v1.2.3","problems":[]}`+"\n", info)
		must.SliceEmpty(t, r.consul.TakeCalls())

		stranger := r.consul.Login("nomad_task_stranger")
		serve(r, http.MethodGet, "/v1/acl/token/self?stale", web, "")
		serve(r, http.MethodGet, "/v1/kv/a//b", web, "")
		serve(r, http.MethodPost, "/v1/acl/logout", stranger, "")
		serve(r, http.MethodPost, "/v1/acl/login", "", `{"BearerToken": "a task's own"}`)
		r.loginWith(r.web, r.jwt(r.web)+"x")
		must.Eq(t, []string{"/v1/acl/token/self", "/v1/kv/a//b", "/v1/acl/logout", "/v1/acl/login", "/v1/acl/login"}, paths(r.consul.TakeCalls()))
	})
}

func TestTheLogHasOneLineForEachStepOfAToken(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, app := r.run()
		r.consul.Delete(web)
		r.works(web)
		time.Sleep(time.Minute)
		r.nomad.Put(r.alloc, "stop", "complete")
		serve(r, http.MethodPost, "/v1/acl/logout", app, "")
		time.Sleep(time.Minute)

		line := func(text, accessor, more, workload string) string {
			return text + ": accessor_id=" + accessor + " alloc_id=" + r.alloc.ID + " job=shop namespace=default " + more + "workload=" + workload
		}
		const service, task = `"service \"web\""`, `"task \"app\""`
		must.SliceContainsAll(t, []string{
			line("[INFO]  logged in", "web-1", "", service),
			line("[INFO]  logged in", "app-1", "", task),
			line("[WARN]  a token was deleted", "web-1", "", service),
			line("[INFO]  replaced a token", "web-2", "previous_accessor_id=web-1 ", service),
			line("[INFO]  logged out", "web-2", "", service),
			line("[INFO]  logged out", "app-1", "", task),
		}, strings.Split(strings.TrimSpace(r.log.String()), "\n"))
	})
}

func TestAFailedStartAnswersTheOtherLoginsAtOnceButNotForEver(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.consul.With(func(s *fake.State) { s.Down = true })
		_, answer := r.loginWith(r.web, r.jwt(r.web))
		must.StrContains(t, answer, "gave up after 1m0s")
		began := time.Now()
		status, _ := r.loginWith(r.app, r.jwt(r.app))
		must.Eq(t, http.StatusBadGateway, status)
		must.Zero(t, time.Since(began))

		r.consul.With(func(s *fake.State) { s.Down = false })
		time.Sleep(time.Minute)
		must.True(t, r.works(r.login(r.app)))
	})
}

func TestALoginThatIsSentAgainGetsConsulsRefusalAndNotTheDeletedToken(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		_, app := r.run()
		r.consul.Delete(app)
		r.consul.With(func(s *fake.State) { s.RefuseLogins = true })
		status, _ := r.loginWith(r.app, r.jwt(r.app))
		must.Eq(t, http.StatusForbidden, status)
	})
}

func TestARestartBetweenTwoLoginsKeepsTheFirstsToken(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web := r.login(r.web)
		r.restart(func() {})
		must.True(t, r.works(r.login(r.app)))
		must.Eq(t, web, r.login(r.web))
	})
}

func TestServicesGoEvenIfNomadWasUnreadableAtItsLogoutsAndTheProxyRestarted(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web, app := r.run()
		r.nomad.Fail(errors.New("connection refused"))
		r.nomad.Put(r.alloc, "stop", "complete")
		for _, secret := range []string{web, app} {
			status, _ := serve(r, http.MethodPost, "/v1/acl/logout", secret, "")
			must.Eq(t, http.StatusOK, status)
		}
		r.restart(func() {})
		time.Sleep(time.Minute)
		must.False(t, r.consul.Alive(web) || r.consul.Alive(app))

		r.nomad.Fail(nil)
		time.Sleep(time.Minute)
		r.consul.With(func(s *fake.State) { must.MapEmpty(t, s.Instances) })
		must.SliceEmpty(t, r.Report().Allocations)
	})
}
