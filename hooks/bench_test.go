package hooks_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/services"
	"github.com/consulhook/consulhook/testutil"
)

// Each benchmark compares two things in one run, and fails if it misses its
// target. Run them with -benchtime 1x, as `make bench` does.

const addedLatency = 20 * time.Millisecond

type samples []time.Duration

func (s samples) median() time.Duration { return slices.Sorted(slices.Values(s))[len(s)/2] }

func (s samples) ms() float64 { return s.median().Seconds() * 1000 }

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

func BenchmarkPlanning(b *testing.B) {
	// Half of the services are the group's, and the others have a task and a port each.
	allocOf := func(services int) *api.Allocation {
		group := testutil.Group(nil)
		group.Networks = []*api.NetworkResource{{}}
		for i := range services / 2 {
			group.Services = append(group.Services, &api.Service{Name: fmt.Sprint("${NOMAD_GROUP_NAME}-${meta.rack}-", i)})
			group.Tasks = append(group.Tasks, withEnv(testutil.Task(fmt.Sprint("task-", i), "${ROLE}"), map[string]string{"ROLE": "${NOMAD_TASK_NAME}-api"}))
			group.Networks[0].DynamicPorts = append(group.Networks[0].DynamicPorts, api.Port{Label: fmt.Sprint("port-", i)})
		}
		return testutil.Alloc(b, group)
	}
	node, allocs := testutil.Node(), map[int]*api.Allocation{100: allocOf(100), 1000: allocOf(1000)}
	times := map[int]samples{}
	for range 31 {
		for services, alloc := range allocs {
			// Each sample plans as many services, so that both sizes pay for their garbage.
			plans := 10_000 / services
			times[services] = append(times[services], timed(func() {
				for range plans {
					_, err := hooks.Wanted(alloc, node)
					must.NoError(b, err)
				}
			})/time.Duration(plans))
		}
	}
	ratio := times[1000].ms() / times[100].ms()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(times[100].ms(), "ms/100")
	b.ReportMetric(times[1000].ms(), "ms/1000")
	b.ReportMetric(ratio, "x-the-time")
	test.LessEq(b, 12, ratio)
}

func BenchmarkAgainstStock(b *testing.B) {
	r := newRig(b, rigOptions{})
	r.config.Logger = hclog.NewNullLogger()
	stockProxy := testutil.StartProxy(b, r.consul.Address)
	nomad := testutil.StartNomad(b, testutil.NomadOptions{
		ConsulAddress: stockProxy.Address, ConsulToken: r.consul.NodeToken(b),
		Config: "consul {\n service_auth_method = \"stock\"\n}",
	})
	r.consul.Trust(b, testutil.Trust{Method: "stock", PublicKey: nomad.PublicKey(b)})
	node, _, err := nomad.Client.Nodes().Info(nomad.NodeID, nil)
	must.NoError(b, err)
	r.host = node
	for _, proxy := range []*testutil.Proxy{r.proxy, stockProxy} {
		proxy.Inject(testutil.Match{}, testutil.Delay(addedLatency))
	}

	for _, identities := range []int{1, 32} {
		var stockIn, stockOut, oursIn, oursOut samples
		for range 5 {
			in, out := timeStock(b, nomad, stockProxy, identities)
			stockIn, stockOut = append(stockIn, in), append(stockOut, out)
			r.clearGhosts()
			in, out = timeOurs(r, identities)
			oursIn, oursOut = append(oursIn, in), append(oursOut, out)
		}
		b.Logf("log in %2d:    stock %7.1f ms, ours %6.1f ms, %5.2f times as fast", identities, stockIn.ms(), oursIn.ms(), stockIn.ms()/oursIn.ms())
		b.Logf("tear down %2d: stock %7.1f ms, ours %6.1f ms, %5.2f times as fast", identities, stockOut.ms(), oursOut.ms(), stockOut.ms()/oursOut.ms())
		if identities == 1 {
			test.LessEq(b, 1.25, oursIn.ms()/stockIn.ms())
		} else {
			test.GreaterEq(b, 10, stockIn.ms()/oursIn.ms())
			test.GreaterEq(b, 4, stockOut.ms()/oursOut.ms())
		}
	}
	b.ReportMetric(0, "ns/op")
}

// timeStock measures at the proxy, from the first request of a phase to its last answer.
func timeStock(b *testing.B, nomad *testutil.Nomad, proxy *testutil.Proxy, identities int) (login, logout time.Duration) {
	var services strings.Builder
	for i := range identities {
		fmt.Fprintf(&services, "service { name = \"stock-%d\" }\n", i)
	}
	before := len(proxy.Requests(logins))
	nomad.Stop(b, nomad.Run(b, fmt.Sprintf(`
job "bench-%d" {
  group "web" {
    %s
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
    }
  }
}`, before, services.String())))
	// Its own clean-up must not run into our turn.
	testutil.Eventually(b, func() error {
		all := proxy.Requests(testutil.Match{})
		if last := all[len(all)-1].Ended; len(proxy.Requests(logouts)) < before+identities || last.IsZero() || time.Since(last) < 500*time.Millisecond {
			return fmt.Errorf("stock Nomad is still busy, after %d logouts", len(proxy.Requests(logouts))-before)
		}
		return nil
	})
	in, checks, out := proxy.Requests(logins)[before:], proxy.Requests(reads), proxy.Requests(logouts)[before:]
	must.Len(b, identities, in)
	return checks[len(checks)-1].Ended.Sub(in[0].Began), out[identities-1].Ended.Sub(out[0].Began)
}

// clearGhosts removes what stock left. The agent would retry each ghost at every
// deregistration, and so bill them to the next teardown.
func (r *rig) clearGhosts() {
	node, _, err := r.consul.Client.Catalog().NodeServiceList(r.consul.NodeName, nil)
	must.NoError(r.t, err)
	for _, ghost := range node.Services {
		if _, ofNomad := services.AllocationOf(ghost.ID); ofNomad {
			must.NoError(r.t, r.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: ghost.ID, Name: ghost.Service}))
			must.NoError(r.t, r.consul.Client.Agent().ServiceDeregister(ghost.ID))
		}
	}
}

// timeOurs starts with no connection open. A login counts from its first request,
// as stock's does, until Prerun returns. A teardown is all of Postrun, with
// every service still registered.
func timeOurs(r *rig, identities int) (login, teardown time.Duration) {
	r.restart()
	before := len(r.proxy.Requests(logins))
	w := r.place(testutil.Group(testutil.NumberedServices(identities)))
	must.NoError(r.t, w.Prerun())
	published := time.Now()
	w.register()
	teardown = timed(func() { must.NoError(r.t, w.Postrun()) })
	w.mustBeGone()
	return published.Sub(r.proxy.Requests(logins)[before].Began), teardown
}

func BenchmarkFourAllocationsOf64(b *testing.B) {
	r := newRig(b, rigOptions{})
	elapsed := r.runFourAllocationsOf64()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(elapsed.Seconds()*1000, "ms-to-start")
	b.ReportMetric(float64(r.proxy.Connections()), "connections")
}

func BenchmarkASmallStartBesideAHugeOne(b *testing.B) {
	r := newRig(b, rigOptions{})
	r.config.Logger = hclog.NewNullLogger()
	r.restart()
	r.proxy.Inject(testutil.Match{}, testutil.Delay(100*time.Millisecond))
	smallStarts := func() (times samples) {
		for range 5 {
			w := r.place(testutil.Group(testutil.Services("small")))
			times = append(times, timed(func() { must.NoError(b, w.Prerun()) }))
		}
		return times
	}
	alone := smallStarts()
	huge := inBackground(r.place(testutil.Group(testutil.NumberedServices(1000))).Prerun)
	r.awaitRequests(logins, 100)
	beside := smallStarts()
	must.Zero(b, len(huge), must.Sprint("the huge start has ended too soon"))
	must.NoError(b, <-huge)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(alone.ms(), "ms-alone")
	b.ReportMetric(beside.ms(), "ms-beside")
	b.ReportMetric(beside.ms()/alone.ms(), "x-the-time")
	test.LessEq(b, 3, beside.ms()/alone.ms())
}

func BenchmarkDraining(b *testing.B) {
	r := newRig(b, rigOptions{})
	r.config.Logger = hclog.NewNullLogger()
	r.restart()
	few, many := r.bytesToDrain(25), r.bytesToDrain(400)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(few/1000, "kB/25")
	b.ReportMetric(many/1000, "kB/400")
	b.ReportMetric(many/few, "x-the-bytes")
	test.LessEq(b, 20, many/few)
}
