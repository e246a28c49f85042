package main

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

// settleTime is how long each side gets to put things right. Stock Nomad may never, so no condition can end the wait.
const settleTime = 10 * time.Second

// comparisons each cause a fault, and describe what came of it.
var comparisons = []struct {
	fault, right string
	measure      func(testing.TB, *proxyRig) string
}{
	{"Consul has no leader for 10 s during a start", "runs; nothing left", func(t testing.TB, r *proxyRig) string {
		job := newProxyJob("a", "b")
		noLeaderFor(r, job, 1, 10*time.Second)
		return r.startAndStop(t, job)
	}},
	{"One login takes 6 s", "runs; nothing left", func(t testing.TB, r *proxyRig) string {
		job := newProxyJob("a", "b")
		r.toConsul.Inject(loginsOf(job.name+"-b"), testutil.Delay(6*time.Second))
		return r.startAndStop(t, job)
	}},
	{"A service's token is deleted, then the service dies", "the catalog says critical", func(t testing.TB, r *proxyRig) string {
		job, die := newProxyJob().withCheckedService(t)
		alloc := r.nomad.Run(t, job.String())
		defer r.nomad.Stop(t, alloc)
		r.awaitHealth(t, job.name+"-web", consulapi.HealthPassing)
		r.deleteTokens(t, job.name)
		die()
		time.Sleep(settleTime)
		return "the catalog says " + r.health(t, job.name+"-web")
	}},
	{"A task's leaked token is deleted", "its secret is dead", func(t testing.TB, r *proxyRig) string {
		alloc := r.nomad.Run(t, newProxyJob().String())
		defer r.nomad.Stop(t, alloc)
		leaked := r.through(t, r.taskFile(alloc, "secrets/consul_token"))
		r.deleteTokens(t, alloc.JobID)
		for began := time.Now(); time.Since(began) < settleTime; time.Sleep(time.Second) {
			if isAccepted(t, leaked) {
				return "its secret still works"
			}
		}
		return "its secret is dead"
	}},
	{"A template's token expires (`MaxTokenTTL`), then its key changes", "the file is updated", func(t testing.TB, r *proxyRig) string {
		defer r.consul.EditAuthMethod(t, hooks.DefaultAuthMethod, func(method *consulapi.ACLAuthMethod) { method.MaxTokenTTL = time.Minute })()
		job := newProxyJob().withTemplate(t, r)
		alloc := r.nomad.Run(t, job.String())
		defer r.nomad.Stop(t, alloc)
		time.Sleep(time.Minute + settleTime)
		// A read that is open already may still bring the first change.
		for _, value := range []string{"second", "third"} {
			r.setKey(t, job.name, value)
			time.Sleep(settleTime / 2)
		}
		if r.taskFile(alloc, "local/value") != "third" {
			return "the file stays stale"
		}
		return "the file is updated"
	}},
	{"A service is added in place", "registered with its own token", func(t testing.TB, r *proxyRig) string {
		job := newProxyJob("a")
		alloc := r.nomad.Run(t, job.String())
		defer r.nomad.Stop(t, alloc)
		job.services = append(job.services, "added")
		r.nomad.Run(t, job.String())
		time.Sleep(settleTime / 2)
		sent := r.toConsul.Requests(testutil.Match{Path: "/v1/agent/service/register", Contains: job.name + "-added"})
		if sent[len(sent)-1].Token == r.nodeToken {
			return "registered with the node's token"
		}
		r.awaitOwnToken(t, job.name+"-added")
		return "registered with its own token"
	}},
	{"Consul is down when a job stops, and back 5 s later", "nothing left", func(t testing.TB, r *proxyRig) string {
		alloc := r.nomad.Run(t, newProxyJob("a", "b").String())
		r.awaitInstances(t, alloc, 2)
		r.toConsul.Down()
		r.nomad.Stop(t, alloc)
		time.Sleep(5 * time.Second)
		r.toConsul.Up()
		return r.leftovers(t, alloc)
	}},
}

func (r *proxyRig) startAndStop(t testing.TB, job proxyJob) string {
	t.Helper()
	r.nomad.Submit(t, job.String())
	var alloc *api.Allocation
	testutil.Eventually(t, func() error {
		stubs, _, err := r.nomad.Client.Jobs().Allocations(job.name, false, nil)
		if err != nil || len(stubs) == 0 || stubs[0].ClientStatus == api.AllocClientStatusPending {
			return fmt.Errorf("no allocation has started or failed: %w", err)
		}
		alloc, _, err = r.nomad.Client.Allocations().Info(stubs[0].ID, nil)
		return err
	})
	outcome := map[string]string{api.AllocClientStatusRunning: "runs", api.AllocClientStatusFailed: "the allocation fails"}[alloc.ClientStatus]
	r.nomad.Stop(t, alloc)
	return outcome + "; " + r.leftovers(t, alloc)
}

func (r *proxyRig) leftovers(t testing.TB, alloc *api.Allocation) string {
	t.Helper()
	time.Sleep(settleTime)
	var left []string
	for _, kind := range []struct {
		name  string
		count int
	}{{"token", len(r.tokensNamed(t, alloc.JobID))}, {"dead instance", len(r.consul.InstancesOf(t, alloc.ID))}} {
		if kind.count == 1 {
			left = append(left, "1 "+kind.name)
		} else if kind.count > 1 {
			left = append(left, fmt.Sprintf("%d %ss", kind.count, kind.name))
		}
	}
	return cmp.Or(strings.Join(left, " and "), "nothing") + " left"
}

// BenchmarkCompare prints what stock Nomad does under each fault, alone and behind the proxy.
func BenchmarkCompare(b *testing.B) {
	stock := startProxyRig(b, proxyRigOptions{stock: true})
	stock.address = stock.toConsul.Address
	proxied := startProxyRig(b, proxyRigOptions{defaultFlags: true})
	table := fmt.Sprintf("With Consul %s:\n\n| Fault | Stock Nomad | With consulhook |\n|---|---|---|\n", stock.consul.Version())
	for _, c := range comparisons {
		var alone string
		var measuring sync.WaitGroup
		measuring.Go(func() { alone = c.measure(b, stock) })
		behind := c.measure(b, proxied)
		measuring.Wait()
		table += fmt.Sprintf("| %s | %s | %s |\n", c.fault, alone, behind)
		if behind != c.right {
			b.Errorf("%s: %q, not %q", c.fault, behind, c.right)
		}
	}
	fmt.Print("\n", table, "\n")
}
