package main

import (
	"net/http"
	"slices"
	"syscall"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// runInTurn runs cases that stop the proxy or affect all of its requests. Each finds a proxy with no fault.
func (r *proxyRig) runInTurn(t *testing.T, cases []proxyCase) {
	t.Helper()
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			r.toConsul.Heal()
			r.toNomad.Heal()
			r.startProxy(t)
			c.run(t, r)
		})
	}
}

func TestProxyRestarts(t *testing.T) {
	t.Parallel()
	startProxyRig(t, proxyRigOptions{}).runInTurn(t, []proxyCase{
		{"a template's token expires, and the proxy is killed and started", proxyKeepsATemplateAcrossAKill},
		{"a token is deleted while the proxy is down", proxyReplacesATokenAfterAKill},
		{"Consul is down at teardown, and the proxy is killed", proxyLogsOutAfterAKill},
		{"allocations end while the proxy is down", proxyCleansUpWhatEndedMeanwhile},
		{"Nomad cannot be read after a restart", proxyKeepsTokensWithoutNomad},
		{"Nomad cannot be read when an allocation ends, and the proxy is killed", proxyLogsOutWithoutNomad},
		{"a deleted or logged-out secret stays dead", proxyKeepsARevokedSecretDead},
		{"with --swap-deleted a deleted secret works again", proxySwapsADeletedSecretIfAsked},
		{"Consul's address has a path", proxyServesAPathPrefix},
		{"SIGTERM comes during a start", proxyFinishesAStartOnSIGTERM},
		{"a new token never becomes readable", proxyGivesUpInItsBudget},
	})
}

func proxyKeepsATemplateAcrossAKill(t *testing.T, r *proxyRig) {
	job := newProxyJob().withTemplate(t, r)
	awaitExpiry := r.expireFirstToken(job.name)
	alloc := r.nomad.Run(t, job.String())
	awaitExpiry(t)
	r.awaitRendered(t, alloc, "second")
	r.startProxy(t)
	r.awaitRendered(t, alloc, "third")
	must.Len(t, 2, r.toConsul.Requests(loginsOf(job.name)))
	must.Eq(t, 1, r.metric(t, "tokens_held"))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyReplacesATokenAfterAKill(t *testing.T, r *proxyRig) {
	job, die := newProxyJob().withCheckedService(t)
	alloc := r.nomad.Run(t, job.String())
	r.awaitHealth(t, job.name+"-web", consulapi.HealthPassing)
	r.killProxy()
	r.deleteTokens(t, job.name)
	r.startProxy(t)
	r.awaitOwnToken(t, job.name+"-web")
	die()
	r.awaitHealth(t, job.name+"-web", consulapi.HealthCritical)
	r.stopAndLeaveNothing(t, alloc)
}

func proxyLogsOutAfterAKill(t *testing.T, r *proxyRig) {
	alloc := r.nomad.Run(t, newProxyJob("a", "b").String())
	r.awaitInstances(t, alloc, 2)
	r.toConsul.Down()
	r.nomad.Stop(t, alloc)
	awaitCount(t, 3, "pending logouts", func() float64 { return r.metric(t, "logouts_owed") })
	must.Positive(t, r.metric(t, "oldest_owed_logout_age_seconds"))
	r.startProxy(t)
	must.Eq(t, 3, r.metric(t, "logouts_owed"))
	r.toConsul.Up()
	r.awaitNothingLeft(t, alloc)
	awaitCount(t, 0, "pending logouts", func() float64 { return r.metric(t, "logouts_owed") })
}

func proxyCleansUpWhatEndedMeanwhile(t *testing.T, r *proxyRig) {
	var stopped, purged, running *api.Allocation
	for _, alloc := range []**api.Allocation{&stopped, &purged, &running} {
		*alloc = r.nomad.Run(t, newProxyJob("a").String())
		r.awaitInstances(t, *alloc, 1)
	}
	r.killProxy()
	r.nomad.Stop(t, stopped)
	_, _, err := r.nomad.Client.Jobs().Deregister(purged.JobID, true, nil)
	must.NoError(t, err)
	r.startProxy(t)
	r.awaitNothingLeft(t, stopped)
	r.awaitNothingLeft(t, purged)
	must.Len(t, 2, r.consul.TokensOf(t, running.ID))
	must.Len(t, 1, r.consul.InstancesOf(t, running.ID))
	r.stopAndLeaveNothing(t, running)
}

func proxyKeepsTokensWithoutNomad(t *testing.T, r *proxyRig) {
	job := newProxyJob("a").withTemplate(t, r)
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 1)
	// The second is what another cluster would say.
	for _, fault := range []testutil.Fault{testutil.Answer(http.StatusForbidden, "Permission denied"), testutil.Answer(http.StatusNotFound, "alloc not found")} {
		rule := r.toNomad.Inject(testutil.Match{Path: "/v1/allocation/" + alloc.ID}, fault)
		r.startProxy(t)
		awaitCount(t, 3, "reads", func() int { return min(3, rule.Hits()) })
		rule.Remove()
	}
	r.awaitRendered(t, alloc, "second")
	must.Len(t, 2, r.consul.TokensOf(t, alloc.ID))
	must.Len(t, 1, r.consul.InstancesOf(t, alloc.ID))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyLogsOutWithoutNomad(t *testing.T, r *proxyRig) {
	alloc := r.nomad.Run(t, newProxyJob("a").String())
	r.awaitInstances(t, alloc, 1)
	r.toNomad.Down()
	r.nomad.Stop(t, alloc)
	r.awaitTokens(t, alloc, 0)
	r.startProxy(t)
	r.toNomad.Up()
	r.awaitNothingLeft(t, alloc)
}

func proxyServesAPathPrefix(t *testing.T, r *proxyRig) {
	gateway := testutil.StartProxy(t, r.toConsul.Address)
	gateway.Inject(testutil.Match{}, func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		http.StripPrefix("/consul", next).ServeHTTP(w, request)
	})
	direct := r.env
	r.env = append(slices.Clone(direct), "CONSUL_HTTP_ADDR=http://"+gateway.Address+"/consul")
	r.startProxy(t)
	r.env = direct
	proxyLimitsAReplacedSecret(t, r)
}

func proxyFinishesAStartOnSIGTERM(t *testing.T, r *proxyRig) {
	job, release := newProxyJob("a", "b"), make(chan struct{})
	r.toConsul.Inject(loginsOf(job.name), testutil.Hold(release))
	submitted := r.nomad.Submit(t, job.String())
	r.awaitRequest(t, loginsOf(job.name))
	status, _ := r.page(t, "/health")
	must.Eq(t, http.StatusOK, status)
	r.process.signal(t, syscall.SIGTERM)
	awaitCount(t, http.StatusServiceUnavailable, "is the status of /health", func() int {
		status, _ := r.page(t, "/health")
		return status
	})
	close(release)
	r.process.mustExit(t, 0)
	alloc := r.nomad.AwaitAlloc(t, submitted, api.AllocClientStatusRunning)
	must.Len(t, 3, r.consul.TokensOf(t, alloc.ID))
	r.startProxy(t)
	r.stopAndLeaveNothing(t, alloc)
	must.Len(t, 3, r.toConsul.Requests(loginsOf(job.name)))
}

func proxyGivesUpInItsBudget(t *testing.T, r *proxyRig) {
	r.startProxy(t, "--retry-for=8s")
	job := newProxyJob("a", "b")
	r.toConsul.Inject(testutil.Match{Path: "/v1/acl/token/self", Contains: "stale"}, testutil.Answer(http.StatusForbidden, "ACL not found"))
	alloc, events := r.failureOf(t, r.nomad.Submit(t, job.String()))
	must.StrContains(t, events, "gave up after 8s")
	r.awaitNothingLeft(t, alloc)
	must.Len(t, 3, r.toConsul.Requests(loginsOf(job.name)))
}

func TestProxyWhileNomadRestarts(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{stock: true, restartable: true})
	t.Run("on stock Nomad a deleted or logged-out secret is dead", func(t *testing.T) {
		revokeSecrets(t, r, r.consul.ClientWith, func() {})
	})
	t.Run("it is put before running allocations, and taken away again", func(t *testing.T) { proxyComesAndGoes(t, r) })
	r.restartNomad(t, r.pointAtProxy)
	r.runInTurn(t, []proxyCase{
		{"Nomad restarts", proxyMakesNoLoginAtARestart},
		{"an allocation's file in the ledger is damaged", proxyRecoversFromADamagedFile},
		{"Nomad is killed between logins", proxyReusesTokensAfterNomadsCrash},
		{"a JWT is of another node", proxyChecksTheNode},
		{"Nomad hangs up on a login after 5 s", proxySaysToRaiseTheTimeout},
		{"the node is wiped", proxyLeavesAWipedNodeToReap},
	})
}

func proxyComesAndGoes(t *testing.T, r *proxyRig) {
	var before []*api.Allocation
	for range 2 {
		before = append(before, r.nomad.Run(t, newProxyJob("a").withTemplate(t, r).String()))
	}
	r.startProxy(t)
	r.restartNomad(t, r.pointAtProxy)
	behind := r.nomad.Run(t, newProxyJob("a").withTemplate(t, r).String())
	r.awaitInstances(t, behind, 1)
	r.awaitRendered(t, before[0], "second")
	r.stopAndLeaveNothing(t, before[0])

	r.restartNomad(t, func(options *testutil.NomadOptions) { options.ConsulAddress = r.toConsul.Address })
	r.killProxy()
	for _, alloc := range []*api.Allocation{before[1], behind} {
		r.awaitRendered(t, alloc, "third")
		must.Len(t, 1, r.consul.InstancesOf(t, alloc.ID))
		must.Len(t, 2, r.toConsul.Requests(loginsOf(alloc.JobID)))
		r.nomad.Stop(t, alloc)
		awaitCount(t, 0, "tokens", func() int { return len(r.tokensNamed(t, alloc.JobID)) })
	}
	r.startProxy(t)
}

func proxyMakesNoLoginAtARestart(t *testing.T, r *proxyRig) {
	job := newProxyJob("a").withTemplate(t, r)
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 1)
	r.restartNomad(t, r.pointAtProxy)
	r.awaitRendered(t, alloc, "second")
	must.Len(t, 2, r.toConsul.Requests(loginsOf(job.name)))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyReusesTokensAfterNomadsCrash(t *testing.T, r *proxyRig) {
	job, release := newProxyJob("a", "b"), make(chan struct{})
	r.toConsul.Inject(loginsOf(job.name+"-b"), testutil.Hold(release))
	submitted := r.nomad.Submit(t, job.String())
	awaitCount(t, 2, "tokens", func() int { return len(r.tokensNamed(t, job.name)) })
	r.nomad.Kill()
	close(release)
	r.nomad.Resume(t)
	alloc := r.nomad.AwaitAlloc(t, submitted, api.AllocClientStatusRunning)
	must.Len(t, 3, r.toConsul.Requests(loginsOf(job.name)))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyChecksTheNode(t *testing.T, r *proxyRig) {
	// The server is a client too, but one with no Consul. So the identity is none that Nomad logs in with.
	job := manyServices(0)
	job.group = `constraint {
      attribute = "${node.unique.name}"
      value     = "nomad1"
    }`
	job.task = `identity {
        name = "other"
        aud  = ["consul.io"]
        ttl  = "1h"
      }`
	alloc := r.nomad.Run(t, job.String())
	jwt := signIdentity(t, r.server, alloc, taskIdentity(alloc, "other"))
	token, err := r.loginAsNomad(t, r.nodeToken, jwt)
	must.NoError(t, err)
	r.mustHaveReachedConsul(t, jwt)
	must.SliceEmpty(t, r.consul.TokensOf(t, alloc.ID))
	must.StrContains(t, token.Description, "nomad_task_any")
	r.nomad.Stop(t, alloc)
}

func proxySaysToRaiseTheTimeout(t *testing.T, r *proxyRig) {
	r.restartNomad(t, func(options *testutil.NomadOptions) { options.ConsulConfig = "" })
	job := manyServices(1)
	r.toConsul.Inject(loginsOf(job.name), testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
	alloc, _ := r.failureOf(t, r.nomad.Submit(t, job.String()))
	r.process.awaitOutput(t, `consul { timeout = "2m" }`)
	must.Eq(t, 1, r.metric(t, "hangups_total"))
	r.awaitNothingLeft(t, alloc)
}

func proxyLeavesAWipedNodeToReap(t *testing.T, r *proxyRig) {
	alloc := r.nomad.Run(t, newProxyJob("a", "b").String())
	r.awaitInstances(t, alloc, 2)
	r.killProxy()
	r.nomad.Kill()
	_, _, err := r.server.Client.Jobs().Deregister(alloc.JobID, true, nil)
	must.NoError(t, err)
	env := append(r.server.Env(), r.consul.Env(r.consul.ManagementToken)...)
	_, _, err = r.server.Client.Nodes().Purge(r.nomad.NodeID, nil)
	must.NoError(t, err)
	p := finish(t, 0, env, "reap", "--apply", "--grace=0s", "--sole-cluster", "--lost-after=0")
	must.SliceEmpty(t, r.consul.TokensOf(t, alloc.ID), must.Sprint(p.output()))
}
