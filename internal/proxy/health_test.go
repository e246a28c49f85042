package proxy_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/testutil/fake"
)

// withoutFiles is Nomad as a wrong --nomad-data-dir shows it.
type withoutFiles struct{ *fake.Nomad }

func (withoutFiles) NodeID() (string, error) { return "", os.ErrNotExist }

func TestHealthFailsWhileAFaultLastsAndNoLonger(t *testing.T) {
	t.Parallel()
	for reason, cause := range map[string]func(*rig) (cure func()){
		"Nomad does not sign identities": func(r *rig) func() {
			jwt := r.jwt(r.web)
			r.nomad.Servers.Fail(errors.New("tls: expired certificate"))
			r.loginWith(r.web, jwt)
			return func() { r.nomad.Servers.Fail(nil) }
		},
		"Nomad cannot be read": func(r *rig) func() {
			r.run()
			r.nomad.Fail(errors.New("Permission denied"))
			return func() { r.nomad.Fail(nil) }
		},
		"Nomad cannot be read, so no allocation is adopted": func(r *rig) func() {
			web, _ := r.ranBefore()
			r.nomad.Fail(errors.New("connection refused"))
			r.sync(web)
			return func() { r.nomad.Fail(nil) }
		},
		`but --service-auth-method is "west"`: func(r *rig) func() {
			r.restart(func() { r.options.Consul.ServiceAuthMethod = "west" })
			r.login(r.web)
			return func() { r.restart(func() { r.options.Consul.ServiceAuthMethod = hooks.DefaultAuthMethod }) }
		},
		`the token of service "web" expires and cannot be replaced`: func(r *rig) func() {
			r.consul.With(func(s *fake.State) { s.TTL = time.Minute })
			r.nomad.Fail(errors.New("connection refused"))
			web := r.login(r.web)
			r.nomad.Fail(nil)
			return func() {
				r.nomad.Put(r.alloc, "stop", "complete")
				serve(r, http.MethodPost, "/v1/acl/logout", web, "")
			}
		},
		"cannot be replaced: ": func(r *rig) func() {
			r.consul.With(func(s *fake.State) { s.TTL = 5 * time.Minute })
			r.run()
			r.consul.With(func(s *fake.State) { s.RefuseLogins = true })
			return func() { r.consul.With(func(s *fake.State) { s.RefuseLogins = false }) }
		},
		"the Nomad client's files cannot be read": func(r *rig) func() {
			r.restart(func() { r.options.Nomad = withoutFiles{r.nomad} })
			serve(r, http.MethodGet, "/v1/agent/self", fake.NodeToken, "")
			return func() { r.restart(func() { r.options.Nomad = r.nomad }) }
		},
		"clean-up is stuck": func(r *rig) func() {
			r.run()
			r.consul.With(func(s *fake.State) { s.Down = true })
			r.nomad.Put(r.alloc, "stop", "complete")
			return func() { r.consul.With(func(s *fake.State) { s.Down = false }) }
		},
		"the ledger cannot be written": func(r *rig) func() {
			folder := filepath.Join(r.options.StateDir, ledger.Name)
			must.NoError(r.t, errors.Join(os.Remove(folder), os.Symlink(os.DevNull, folder)))
			must.True(r.t, r.works(r.login(r.web)), must.Sprint("the login goes to Consul as it came"))
			return func() { must.NoError(r.t, errors.Join(os.Remove(folder), os.Mkdir(folder, 0o700))) }
		},
	} {
		t.Run(reason, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				cure := cause(r)
				time.Sleep(5 * time.Minute)
				synctest.Wait()
				status, body := r.page("/health")
				must.Eq(t, http.StatusServiceUnavailable, status)
				must.StrContains(t, body, reason)
				_, metrics := r.page("/metrics")
				must.StrContains(t, metrics, "consulhook_proxy_problems 1\n")

				cure()
				time.Sleep(35 * time.Second)
				_, body = r.page("/health")
				must.Eq(t, "ok\n", body)
			})
		})
	}
}

func TestTheProxyCountsAsUsedOnlyOnceNomadHasCalled(t *testing.T) {
	t.Parallel()
	for _, path := range []string{"/v1/agent/self", "/v1/agent/services"} {
		t.Run(path, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				serve(r, http.MethodGet, path, r.consul.Login("nomad_task_app"), "")
				must.False(t, r.Used())
				serve(r, http.MethodGet, path, fake.NodeToken, "")
				must.True(t, r.Used())
				r.run()
				r.restart(func() {})
				must.True(t, r.Used())
			})
		})
	}
}

func TestHealthFailsOnlyIfNomadsSyncNeverHasTheNodesToken(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		other := r.consul.Login("nomad_task_other")
		listFor := func(minutes int, tokens ...string) {
			for range 2 * minutes {
				time.Sleep(30 * time.Second)
				for _, token := range tokens {
					serve(r, http.MethodGet, "/v1/agent/services", token, "")
				}
			}
		}
		_, app := r.run()
		listFor(5, fake.NodeToken, other)
		must.SliceEmpty(t, r.Problems())
		listFor(5, app)
		must.SliceEmpty(t, r.Problems())
		listFor(2, other)
		must.StrContains(t, strings.Join(r.Problems(), "\n"), "another token than the proxy's")
		listFor(1, fake.NodeToken)
		must.SliceEmpty(t, r.Problems())
	})
}
