package main

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

type proxyCase struct {
	name string
	run  func(*testing.T, *proxyRig)
}

// These share one cluster, so each aims its faults at its own job only.
func TestProxyOnStockNomad(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{consulConfig: "connect { enabled = true }"})
	for _, c := range append(proxyGuardCases, []proxyCase{
		{"no leader for 10 s during a start", proxyOutlastsAnElection},
		{"a login takes 6 s", proxyWaitsForASlowLogin},
		{"with no fault, every token is stamped and none is left", proxyStampsAndCleansUp},
		{"a login is rate-limited once", proxyRetriesARateLimit},
		{"a login's reply is lost", proxyStampsAStray},
		{"a JWT expires just before its login", proxySignsAgain},
		{"logins hang and the job is stopped", proxyLetsAStopThrough},
		{"the second of two logins is refused for good", proxyNamesARefusal},
		{"interpolated names register with their own tokens", proxyInterpolates},
		{"services are added, renamed and dropped in place", proxyFollowsUpdates},
		{"the first service is added in place", proxyServesAnAllocationThatNeverLoggedIn},
		{"tokens are deleted and then the service dies", proxyKeepsHealthTrue},
		{"tokens are deleted and then the job stops", proxyLeavesNoGhost},
		{"a script check's token is replaced", proxyKeepsAScriptCheck},
		{"a Connect-native task's token is replaced", proxyServesConnectNative},
		{"status shows what the node holds", statusShowsTheNode},
		{"a batch job ends", proxyCleansUpABatchJob},
		{"a job is purged", proxyWaitsForAPurgedJobsTasks},
	}...) {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			c.run(t, r)
		})
	}
}

func proxyStampsAndCleansUp(t *testing.T, r *proxyRig) {
	job := newProxyJob("a", "b").withTemplate(t, r)
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 2)
	r.awaitRendered(t, alloc, "second")
	tokens := r.tokensNamed(t, job.name)
	must.Len(t, 3, tokens)
	for _, token := range tokens {
		stamp, _ := consultoken.ParseStamp(token.Description)
		must.Eq(t, []string{alloc.ID, alloc.NodeID, job.name}, []string{stamp.AllocID, stamp.NodeID, stamp.JobID})
	}
	must.Len(t, 3, r.toConsul.Requests(loginsOf(job.name)))
	secret := r.secretOf(t, alloc, "service_"+job.name+"-a")
	r.stopAndLeaveNothing(t, alloc)
	must.StrNotContains(t, r.process.output(), secret)
}

// noLeaderFor answers a job's logins as a Consul without a leader does, from the first on.
func noLeaderFor(r *proxyRig, job proxyJob, skip int, outage time.Duration) {
	match := loginsOf(job.name)
	match.Skip = skip
	r.toConsul.Inject(match, func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if time.Since(r.toConsul.Requests(loginsOf(job.name))[0].Began) < outage {
			testutil.Answer(http.StatusInternalServerError, "No cluster leader")(w, request, next)
			return
		}
		next.ServeHTTP(w, request)
	})
}

func proxyOutlastsAnElection(t *testing.T, r *proxyRig) {
	job := newProxyJob("a", "b")
	noLeaderFor(r, job, 1, 10*time.Second)
	alloc := r.nomad.Run(t, job.String())
	r.awaitTokens(t, alloc, 3)
	must.Positive(t, r.metric(t, `logins_total{result="failed"}`))
	r.stopAndLeaveNothing(t, alloc)
}

// runWithLoginFault runs a job with two tokens, whose service's first login meets the fault.
func runWithLoginFault(t *testing.T, r *proxyRig, fault testutil.Fault) *api.Allocation {
	t.Helper()
	job := newProxyJob("a")
	match := loginsOf(job.name + "-a")
	match.Times = 1
	rule := r.toConsul.Inject(match, fault)
	alloc := r.nomad.Run(t, job.String())
	must.Eq(t, 1, rule.Hits())
	r.awaitOwnToken(t, job.name+"-a")
	return alloc
}

func proxyWaitsForASlowLogin(t *testing.T, r *proxyRig) {
	r.stopAndLeaveNothing(t, runWithLoginFault(t, r, testutil.Delay(6*time.Second)))
}

func proxyRetriesARateLimit(t *testing.T, r *proxyRig) {
	r.stopAndLeaveNothing(t, runWithLoginFault(t, r, testutil.Answer(http.StatusTooManyRequests, "rate limit exceeded")))
}

func proxySignsAgain(t *testing.T, r *proxyRig) {
	alloc := runWithLoginFault(t, r, testutil.Answer(http.StatusInternalServerError, "error validating claims: validation failed, token is expired (exp)"))
	logins := r.toConsul.Requests(loginsOf(alloc.JobID + "-a"))
	must.Len(t, 2, logins)
	must.NotEq(t, logins[0].Body, logins[1].Body)
	r.stopAndLeaveNothing(t, alloc)
}

func proxyStampsAStray(t *testing.T, r *proxyRig) {
	alloc := runWithLoginFault(t, r, testutil.DropReply())
	r.nomad.Stop(t, alloc)
	r.awaitTokens(t, alloc, 1)
	must.Len(t, 1, r.tokensNamed(t, alloc.JobID))
}

func proxyLetsAStopThrough(t *testing.T, r *proxyRig) {
	job, release := newProxyJob("a"), make(chan struct{})
	r.toConsul.Inject(loginsOf(job.name), testutil.Hold(release))
	alloc := r.allocOf(t, r.nomad.Submit(t, job.String()))
	r.awaitRequest(t, loginsOf(job.name))
	r.nomad.Stop(t, alloc)
	must.Len(t, 2, r.underWay(loginsOf(job.name)), must.Sprint("the stop waited for the logins"))
	close(release)
	awaitCount(t, 0, "logins under way", func() int { return len(r.underWay(loginsOf(job.name))) })
	r.awaitNothingLeft(t, alloc)
}

func proxyNamesARefusal(t *testing.T, r *proxyRig) {
	job := newProxyJob("a", "b")
	r.toConsul.Inject(loginsOf(job.name+"-b"), testutil.Answer(http.StatusForbidden, "Permission denied"))
	alloc, events := r.failureOf(t, r.nomad.Submit(t, job.String()))
	must.StrContains(t, events, fmt.Sprintf(`no Consul token for service "%s-b" from auth method "nomad-workloads"`, job.name))
	must.StrContains(t, events, consultoken.CauseNoBinding.Explain().Why)
	r.awaitNothingLeft(t, alloc)
}

func proxyInterpolates(t *testing.T, r *proxyRig) {
	job := newProxyJob("${NOMAD_GROUP_NAME}")
	job.task = `meta { tier = "gold" }
      service { name = "NAME-${NOMAD_META_tier}" }`
	alloc := r.nomad.Run(t, job.String())
	r.awaitOwnToken(t, job.name+"-web")
	r.awaitOwnToken(t, job.name+"-gold")
	must.SliceEmpty(t, r.toConsul.Requests(testutil.Match{Path: "/v1/agent/service/register", Contains: r.nodeToken + "\n" + `{"ID":"_nomad-task-` + alloc.ID}))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyFollowsUpdates(t *testing.T, r *proxyRig) {
	job := newProxyJob("kept", "old")
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 2)
	kept := r.secretOf(t, alloc, "service_"+job.name+"-kept")

	job.services = []string{"kept", "renamed", "added"}
	must.Eq(t, alloc.ID, r.nomad.Run(t, job.String()).ID)
	r.awaitOwnToken(t, job.name+"-renamed")
	r.awaitOwnToken(t, job.name+"-added")
	awaitCount(t, 0, "tokens of the old name", func() int { return len(r.tokensNamed(t, job.name+"-old")) })
	r.awaitInstances(t, alloc, 3)

	job.services = []string{"kept"}
	r.nomad.Run(t, job.String())
	r.awaitTokens(t, alloc, 2)
	r.awaitInstances(t, alloc, 1)
	must.Eq(t, kept, r.secretOf(t, alloc, "service_"+job.name+"-kept"))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyServesAnAllocationThatNeverLoggedIn(t *testing.T, r *proxyRig) {
	job := manyServices(0)
	job.group = `constraint {
      attribute = "${attr.consul.version}"
      operator  = "is_set"
    }`
	alloc := r.nomad.Run(t, job.String())
	job.services = []string{"added"}
	must.Eq(t, alloc.ID, r.nomad.Run(t, job.String()).ID)
	r.awaitOwnToken(t, job.name+"-added")
	r.stopAndLeaveNothing(t, alloc)
}

func proxyKeepsHealthTrue(t *testing.T, r *proxyRig) {
	job, die := newProxyJob().withCheckedService(t)
	alloc, name := r.nomad.Run(t, job.String()), job.name+"-web"
	r.awaitHealth(t, name, consulapi.HealthPassing)
	mustNotFlap := r.watchForFlaps(t, name)
	r.deleteTokens(t, job.name)
	r.awaitOwnToken(t, name)
	mustNotFlap()
	must.Positive(t, r.metric(t, "replacements_total"))
	must.Len(t, 1, r.consul.TokensOf(t, alloc.ID), must.Sprint("only the service needs a new token"))

	die()
	r.awaitHealth(t, name, consulapi.HealthCritical)
	r.stopAndLeaveNothing(t, alloc)
}

func proxyLeavesNoGhost(t *testing.T, r *proxyRig) {
	job := newProxyJob("a")
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 1)
	r.toConsul.Inject(loginsOf(job.name), testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
	r.deleteTokens(t, job.name)
	r.stopAndLeaveNothing(t, alloc)
}

func proxyKeepsAScriptCheck(t *testing.T, r *proxyRig) {
	job, broken := newProxyJob(), filepath.Join(t.TempDir(), "broken")
	job.task = fmt.Sprintf(`service {
        name = "NAME-script"
        check {
          type     = "script"
          command  = "/bin/sh"
          args     = ["-c", "test ! -e %s"]
          interval = "1s"
          timeout  = "5s"
        }
      }`, broken)
	name := job.name + "-script"
	awaitExpiry := r.expireFirstToken(name)
	alloc := r.nomad.Run(t, job.String())
	r.awaitHealth(t, name, consulapi.HealthPassing)
	awaitExpiry(t)
	r.awaitRequest(t, testutil.Match{Path: "/v1/agent/check/update/", Contains: r.secretOf(t, alloc, "service_"+name)})
	// Only the script can say "warning": a check that hears nothing turns critical.
	must.NoError(t, os.WriteFile(broken, nil, 0o600))
	r.awaitHealth(t, name, consulapi.HealthWarning)
	r.stopAndLeaveNothing(t, alloc)
}

func proxyServesConnectNative(t *testing.T, r *proxyRig) {
	job := newProxyJob()
	job.noTaskToken = true
	job.script = `echo "$CONSUL_HTTP_ADDR $CONSUL_HTTP_TOKEN end" >local/consul; exec sleep 3600`
	job.group = fmt.Sprintf(`network {
      mode = "host"
      port "http" {}
    }
    service {
      name = "NAME-native"
      port = "http"
      task = %q
      connect { native = true }
    }`, job.name)
	name := job.name + "-native"
	awaitExpiry := r.expireFirstToken(name)
	alloc := r.nomad.Run(t, job.String())
	r.awaitTaskFile(t, alloc, "local/consul", " end")
	given := strings.Fields(r.taskFile(alloc, "local/consul"))
	must.Len(t, 3, given, must.Sprint(given))
	must.Eq(t, r.address, given[0])
	r.awaitOwnToken(t, name)
	askForCertificate := func() error {
		_, _, err := r.through(t, given[1]).Agent().ConnectCALeaf(name, nil)
		return err
	}
	testutil.Eventually(t, askForCertificate)
	awaitExpiry(t)
	must.NoError(t, askForCertificate())
	r.stopAndLeaveNothing(t, alloc)
}

func proxyCleansUpABatchJob(t *testing.T, r *proxyRig) {
	job, done := newProxyJob("a", "b"), filepath.Join(t.TempDir(), "done")
	job.batch, job.script = true, fmt.Sprintf("until [ -e %s ]; do sleep 0.1; done", done)
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 2)
	must.NoError(t, os.WriteFile(done, nil, 0o600))
	r.awaitNothingLeft(t, alloc)

	// Another job's service makes Nomad compare all of its services with the agent's.
	other := r.nomad.Run(t, newProxyJob("a").String())
	r.awaitInstances(t, other, 1)
	r.stopAndLeaveNothing(t, other)
	must.SliceEmpty(t, r.consul.InstancesOf(t, alloc.ID))
}

func proxyWaitsForAPurgedJobsTasks(t *testing.T, r *proxyRig) {
	job, hold := newProxyJob("a"), filepath.Join(t.TempDir(), "hold")
	must.NoError(t, os.WriteFile(hold, nil, 0o600))
	job.task = `kill_timeout = "30s"`
	job.script = fmt.Sprintf("trap '' INT TERM; echo up >local/up; while [ -e %s ]; do sleep 0.1; done", hold)
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 1)
	r.awaitTaskFile(t, alloc, "local/up", "up")
	_, _, err := r.nomad.Client.Jobs().Deregister(job.name, true, nil)
	must.NoError(t, err)
	r.awaitInstances(t, alloc, 0)
	reads := testutil.Match{Path: "/v1/allocation/" + alloc.ID}
	before := len(r.toNomad.Requests(reads))
	awaitCount(t, 2, "more reads", func() int { return min(2, len(r.toNomad.Requests(reads))-before) })
	must.Len(t, 2, r.consul.TokensOf(t, alloc.ID))
	must.NoError(t, os.Remove(hold))
	r.awaitNothingLeft(t, alloc)
}

// This one keeps Nomad's one loop of registrations busy, so it cannot share a cluster.
func TestProxyServesFourAllocationsOf64Services(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{defaultFlags: true})
	var jobs []*api.Job
	for range 4 {
		jobs = append(jobs, r.nomad.Submit(t, manyServices(64).String()))
	}
	var allocs []*api.Allocation
	for _, job := range jobs {
		alloc := r.nomad.AwaitAlloc(t, job, api.AllocClientStatusRunning)
		r.awaitTokens(t, alloc, 64)
		r.awaitInstances(t, alloc, 64)
		allocs = append(allocs, alloc)
	}
	for _, alloc := range allocs {
		r.stopAndLeaveNothing(t, alloc)
	}
}
