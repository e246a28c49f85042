package main

import (
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/consulhook/consulhook/testutil"
)

// Where the hook cannot serve a login, the job runs as it would on stock Nomad, and still leaves nothing.
func TestProxyFallsBackOnNomadsOwnLogins(t *testing.T) {
	t.Parallel()
	startProxyRig(t, proxyRigOptions{}).runInTurn(t, []proxyCase{
		{"Nomad is never readable", func(t *testing.T, r *proxyRig) {
			r.toNomad.Down()
			alloc := r.runWithFallback(t, newProxyJob("a"), "nomad-unreadable")
			r.nomad.Stop(t, alloc)
			r.awaitTokens(t, alloc, 0)
		}},
		{"Nomad hangs on the allocation, and the proxy is killed", func(t *testing.T, r *proxyRig) {
			r.startProxy(t, "--retry-for=4s")
			r.toNomad.Inject(testutil.Match{Path: "/v1/allocation/"}, testutil.Hold(nil))
			alloc := r.runWithFallback(t, newProxyJob("a"), "nomad-unreadable")
			r.killProxy()
			r.nomad.Stop(t, alloc)
			r.toNomad.Heal()
			r.startProxy(t)
			r.awaitNothingLeft(t, alloc)
		}},
		{"Nomad will not sign", func(t *testing.T, r *proxyRig) {
			r.toNomad.Inject(testutil.Match{Path: "/v1/status/leader"}, testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
			// The hook would make do with the JWTs of Nomad's logins, but not with one that has no expiry.
			job := newProxyJob("a")
			job.jwtTTL = "0s"
			r.stopAndLeaveNothing(t, r.runWithFallback(t, job, "signing-failed"))
		}},
		{"Nomad's RPC port hangs", func(t *testing.T, r *proxyRig) {
			silent, err := net.Listen("tcp", "127.0.0.1:0")
			must.NoError(t, err)
			defer silent.Close()
			r.startProxy(t, "--retry-for=12s", "--nomad-rpc", silent.Addr().String())
			r.stopAndLeaveNothing(t, r.runWithFallback(t, newProxyJob("a"), "signing-failed"))
		}},
		{"the hook has no such login", func(t *testing.T, r *proxyRig) {
			r.toNomad.Inject(testutil.Match{Path: "/v1/allocation/"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
				reply.Body = strings.ReplaceAll(reply.Body, `"consul_default"`, `"of_a_later_nomad"`)
			}))
			r.stopAndLeaveNothing(t, r.runWithFallback(t, newProxyJob("a"), "no-such-login"))
		}},
		{"Nomad uses other auth methods", func(t *testing.T, r *proxyRig) {
			r.startProxy(t, "--task-auth-method=other", "--service-auth-method=other")
			r.stopAndLeaveNothing(t, r.runWithFallback(t, newProxyJob("a"), "other-auth-method"))
		}},
		{"the ledger cannot be written", func(t *testing.T, r *proxyRig) {
			must.NoError(t, unix.Prlimit(r.process.Process.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{}, nil))
			job := newProxyJob("a")
			alloc := r.nomad.Run(t, job.String())
			must.Eq(t, 2, r.fallbacks(t, "ledger-unwritable"))
			r.awaitTokens(t, alloc, 0)
			must.Len(t, 2, r.tokensNamed(t, job.name))
			r.awaitOwnToken(t, job.name+"-a")
			r.nomad.Stop(t, alloc)
			awaitCount(t, 0, "tokens", func() int { return len(r.tokensNamed(t, job.name)) })
		}},
		{"Consul refuses the hook's login, and takes Nomad's", func(t *testing.T, r *proxyRig) {
			job := newProxyJob("a")
			// The hook tries a refused login twice.
			match := loginsOf(job.name + "-a")
			match.Times = 2
			r.toConsul.Inject(match, testutil.Answer(http.StatusForbidden, "Permission denied"))
			r.stopAndLeaveNothing(t, r.runWithFallback(t, job, "login-refused"))
		}},
	})
}

// runWithFallback runs a job with a service and a template, and checks that both work with stamped tokens.
func (r *proxyRig) runWithFallback(t *testing.T, job proxyJob, reason string) *api.Allocation {
	t.Helper()
	alloc := r.nomad.Run(t, job.withTemplate(t, r).String())
	must.Positive(t, r.fallbacks(t, reason))
	r.awaitOwnToken(t, job.name+"-a")
	r.awaitTokens(t, alloc, 2)
	must.Len(t, 2, r.tokensNamed(t, job.name))
	must.StrContains(t, r.process.output(), "reason="+reason)
	return alloc
}
