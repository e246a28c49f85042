package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/internal/nodestatus"
	"github.com/consulhook/consulhook/testutil"
)

// revokeSecrets deletes one task's token, has another task log its own out, and checks
// that both secrets are dead where Nomad sends them, before and after a restart.
func revokeSecrets(t *testing.T, r *proxyRig, clientWith func(testing.TB, string) *consulapi.Client, restart func()) {
	t.Helper()
	deleted, loggedOut := r.nomad.Run(t, newProxyJob("a").String()), r.nomad.Run(t, newProxyJob("a").String())
	allocs := []*api.Allocation{deleted, loggedOut}
	clientOf := func(alloc *api.Allocation) *consulapi.Client {
		return clientWith(t, r.taskFile(alloc, "secrets/consul_token"))
	}
	must.True(t, isAccepted(t, clientOf(deleted)) && isAccepted(t, clientOf(loggedOut)))
	r.deleteTokens(t, "task_"+deleted.JobID)
	_, err := clientOf(loggedOut).ACL().Logout(nil)
	must.NoError(t, err)

	for _, step := range []func(){func() {}, restart} {
		step()
		for _, alloc := range allocs {
			must.False(t, isAccepted(t, clientOf(alloc)))
			awaitCount(t, 1, "tokens", func() int { return len(r.tokensNamed(t, alloc.JobID)) })
		}
	}
	for _, alloc := range allocs {
		must.Len(t, 2, r.toConsul.Requests(loginsOf(alloc.JobID)))
		r.nomad.Stop(t, alloc)
	}
}

func proxyKeepsARevokedSecretDead(t *testing.T, r *proxyRig) {
	revokeSecrets(t, r, r.through, func() {
		r.process.awaitOutput(t, "a token was deleted")
		r.awaitStatus(t, "nomad alloc stop", "deleted", "logged-out")
		r.startProxy(t)
	})
	must.Eq(t, 2, r.metric(t, `secrets_total{result="refused"}`))
}

func proxySwapsADeletedSecretIfAsked(t *testing.T, r *proxyRig) {
	r.startProxy(t, "--swap-deleted")
	alloc := r.nomad.Run(t, newProxyJob().String())
	client := r.through(t, r.taskFile(alloc, "secrets/consul_token"))
	r.deleteTokens(t, alloc.JobID)
	awaitCount(t, true, "is whether the secret works", func() bool { return isAccepted(t, client) })
	r.stopAndLeaveNothing(t, alloc)
}

// The routine check comes after 5 minutes, which is longer than any wait of a test.
func TestProxyWithDefaultFlagsKeepsTheCatalogTrue(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{stock: true, restartable: true, defaultFlags: true})
	beforeJob, beforeDies := newProxyJob().withTemplate(t, r).withCheckedService(t)
	before := r.nomad.Run(t, beforeJob.String())
	r.awaitHealth(t, beforeJob.name+"-web", consulapi.HealthPassing)
	mustNotFlap := r.watchForFlaps(t, beforeJob.name+"-web")
	r.startProxy(t)
	r.restartNomad(t, r.pointAtProxy)

	t.Run("a token is deleted, and the service dies before that is noticed", func(t *testing.T) {
		job, die := newProxyJob().withCheckedService(t)
		alloc := r.nomad.Run(t, job.String())
		r.awaitHealth(t, job.name+"-web", consulapi.HealthPassing)
		leaked := r.through(t, r.secretOf(t, alloc, "service_"+job.name+"-web"))
		r.deleteTokens(t, job.name)
		die()
		r.awaitHealth(t, job.name+"-web", consulapi.HealthCritical)
		r.awaitOwnToken(t, job.name+"-web")
		must.False(t, isAccepted(t, leaked))
		r.stopAndLeaveNothing(t, alloc)
	})

	t.Run("an allocation that ran before the proxy came is adopted", func(t *testing.T) {
		awaitCount(t, 2, "adopted tokens", func() int {
			return len(r.statusOf(t, before, func(token nodestatus.Token) bool { return token.Adopted }))
		})
		r.awaitRendered(t, before, "second")
		mustNotFlap()
		must.Len(t, 2, r.toConsul.Requests(loginsOf(beforeJob.name)))

		r.deleteTokens(t, beforeJob.name+"-web")
		beforeDies()
		r.awaitHealth(t, beforeJob.name+"-web", consulapi.HealthCritical)
		r.awaitOwnToken(t, beforeJob.name+"-web")
		current, _, err := r.nomad.Client.Allocations().Info(before.ID, nil)
		must.NoError(t, err)
		must.Zero(t, current.TaskStates[beforeJob.name].Restarts)
		r.stopAndLeaveNothing(t, before)
	})
}

// watchForFlaps returns a check that the catalog has called a service passing ever since.
func (r *proxyRig) watchForFlaps(t *testing.T, name string) (mustNotFlap func()) {
	t.Helper()
	_, meta, err := r.consul.Client.Health().Checks(name, nil)
	must.NoError(t, err)
	var flaps testutil.Buffer
	go func() {
		for index := meta.LastIndex; ; {
			checks, meta, err := r.consul.Client.Health().Checks(name, (&consulapi.QueryOptions{WaitIndex: index}).WithContext(t.Context()))
			if err != nil {
				return
			}
			if index = meta.LastIndex; len(checks) == 0 || checks.AggregatedStatus() != consulapi.HealthPassing {
				fmt.Fprintln(&flaps, len(checks), "checks:", checks.AggregatedStatus())
			}
		}
	}()
	return func() {
		t.Helper()
		// The agent tells the catalog at once of any change, so a flap that is still on its way shows here.
		onAgent, _, err := r.consul.Client.Agent().AgentHealthServiceByName(name)
		must.NoError(t, err)
		must.Eq(t, consulapi.HealthPassing, onAgent)
		must.Eq(t, "", flaps.String())
	}
}

func proxyRecoversFromADamagedFile(t *testing.T, r *proxyRig) {
	damaged, sound := r.nomad.Run(t, newProxyJob("a").String()), r.nomad.Run(t, newProxyJob("a").String())
	r.awaitInstances(t, damaged, 1)
	r.killProxy()
	must.NoError(t, os.Truncate(filepath.Join(r.stateDir, ledger.Name, damaged.ID+".json"), 100))
	r.startProxy(t)
	r.awaitStatus(t, "Damaged file of the ledger")
	r.stopAndLeaveNothing(t, sound)
	awaitCount(t, 2, "adopted tokens", func() int {
		return len(r.statusOf(t, damaged, func(token nodestatus.Token) bool { return token.Adopted }))
	})
	must.Len(t, 2, r.toConsul.Requests(loginsOf(damaged.JobID)))
	r.stopAndLeaveNothing(t, damaged)
}
