package proxy_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/testutil/fake"
)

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
