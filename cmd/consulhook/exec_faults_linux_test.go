package main

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

func TestExecUnderFaults(t *testing.T) {
	execCases(t, map[string]func(*testing.T, *execTask){
		"a storm of SIGHUP as it ends": func(t *testing.T, task *execTask) {
			// The moment in which a signal could end it is short, so one try would prove little.
			for range 10 {
				run := task.start(t, "sh", "-c", `trap "" HUP; echo ready; read code; exit $code`)
				run.awaitOutput(t, "ready")
				run.tellToExit(t, 7)
				for run.running() {
					_ = run.Process.Signal(syscall.SIGHUP) // It fails once the process has ended.
				}
				run.mustEnd(t, 7)
			}
		},
		"a restarting server does not find the live token at logout": func(t *testing.T, task *execTask) {
			twice := execLogouts
			twice.Times = 2
			notFound := task.proxy.Inject(twice, testutil.Answer(http.StatusForbidden, "ACL not found"))
			task.start(t, "true").mustEnd(t, 0)
			must.Eq(t, 2, notFound.Hits())
		},
		"a restarting server does not find the auth method at login": func(t *testing.T, task *execTask) {
			once := execLogins
			once.Times = 1
			task.proxy.Inject(once, testutil.Answer(http.StatusForbidden, "ACL not found"))
			task.start(t, "true").mustEnd(t, 0)
			must.Len(t, 2, task.proxy.Requests(execLogins))
		},
		"the command's Consul namespace is not the auth method's": func(t *testing.T, task *execTask) {
			// Consul Enterprise looks for the auth method in the namespace that a login names.
			task.proxy.Inject(testutil.Match{Path: execLogins.Path, Contains: "ns=team"}, testutil.Answer(http.StatusForbidden, "ACL not found"))
			task.env = append(task.env, "CONSUL_NAMESPACE=team")
			must.Eq(t, "team", task.environment(t)["CONSUL_NAMESPACE"])
			for _, request := range task.proxy.Requests(testutil.Match{}) {
				must.MapNotContainsKey(t, request.Query, "ns", must.Sprint(request.Path))
			}
		},
		"the auth method's namespace is given": func(t *testing.T, task *execTask) {
			// Community Consul has no namespaces.
			task.proxy.Inject(testutil.Match{}, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				query := r.URL.Query()
				query.Del("ns")
				r.URL.RawQuery = query.Encode()
				next.ServeHTTP(w, r)
			})
			task.env = append(task.env, "CONSUL_NAMESPACE=team")
			must.Eq(t, "team", task.environment(t, "--auth-method-namespace=platform")["CONSUL_NAMESPACE"])
			must.Eq(t, "platform", task.proxy.Requests(execLogins)[0].Query.Get("ns"))
		},
	})
}

func TestExecEndsWhileAConsulServerRestarts(t *testing.T) {
	t.Parallel()
	server := execConsul(t)
	agent := testutil.StartConsul(t, testutil.ConsulOptions{Join: server, NodeName: "client"})
	server.LengthenLog(t)
	runs := make([]execRun, 8)
	for i := range runs {
		runs[i] = newExecTask(t, agent).start(t, "sh", "-c", "echo ready; read code; exit $code")
		runs[i].awaitOutput(t, "ready")
	}

	server.Kill()
	for _, run := range runs {
		run.tellToExit(t, 7)
	}
	server.Resume(t)
	for _, run := range runs {
		run.mustExit(t, 7)
		// On a busy machine the restart can outlast exec's wait, and exec must then say so.
		if !strings.Contains(run.stderr.String(), "could not revoke the Consul token") {
			must.SliceEmpty(t, server.TokensOf(t, run.task.alloc.ID), must.Sprint(run.output()))
		}
	}
}
