package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

func medianTime(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)/2]
}

// startBenchRig runs the real program with its defaults.
func startBenchRig(b *testing.B, options proxyRigOptions) *proxyRig {
	b.Helper()
	options.program, options.defaultFlags = buildProgram(b), true
	r := startProxyRig(b, options)
	if !options.stock {
		r.env = append(r.env, "NOMAD_ADDR="+r.nomad.Address)
		r.startProxy(b)
	}
	return r
}

// timeStart returns the time from an allocation's arrival at the client to its task's set-up.
func (r *proxyRig) timeStart(b *testing.B, identities int) time.Duration {
	b.Helper()
	job := r.nomad.Submit(b, manyServices(identities).String())
	// Asking Nomad about the allocation meanwhile would slow both sides down.
	time.Sleep(time.Second)
	alloc := r.nomad.AwaitAlloc(b, job, api.AllocClientStatusRunning)
	at := map[string]int64{}
	for _, event := range alloc.TaskStates[alloc.JobID].Events {
		at[event.Type] = event.Time
	}
	must.MapContainsKeys(b, at, []string{api.TaskReceived, api.TaskSetup})
	r.awaitInstances(b, alloc, identities)
	r.nomad.Stop(b, alloc)
	awaitCount(b, 0, "tokens", func() int { return len(r.tokensNamed(b, alloc.JobID)) })
	awaitCount(b, 0, "instances on the agent", func() int {
		services, err := r.consul.Client.Agent().ServicesWithFilter(fmt.Sprintf("ID contains %q", alloc.ID))
		must.NoError(b, err)
		return len(services)
	})
	return time.Duration(at[api.TaskSetup] - at[api.TaskReceived])
}

// BenchmarkProxyStart compares stock Nomad alone and behind the proxy, with 20 ms added to each request to Consul.
func BenchmarkProxyStart(b *testing.B) {
	stock, proxied := startBenchRig(b, proxyRigOptions{stock: true}), startBenchRig(b, proxyRigOptions{})
	for _, r := range []*proxyRig{stock, proxied} {
		r.toConsul.Inject(testutil.Match{}, testutil.Delay(20*time.Millisecond))
	}
	for _, c := range []struct {
		identities int
		// most is the largest share of stock's time that the proxy may take.
		most float64
	}{{1, 1.25}, {32, 1.0 / 5}} {
		b.Run(fmt.Sprint(c.identities), func(b *testing.B) {
			var alone, behind []time.Duration
			for range 15 {
				alone, behind = append(alone, stock.timeStart(b, c.identities)), append(behind, proxied.timeStart(b, c.identities))
			}
			share := medianTime(behind).Seconds() / medianTime(alone).Seconds()
			b.ReportMetric(medianTime(alone).Seconds()*1000, "stock-ms")
			b.ReportMetric(medianTime(behind).Seconds()*1000, "proxy-ms")
			b.ReportMetric(share, "proxy/stock")
			if share > c.most {
				b.Errorf("the proxy took %s and stock %s, which is more than %.2f of it", medianTime(behind), medianTime(alone), c.most)
			}
		})
	}
}

// BenchmarkProxyRead compares a KV read through the proxy with a direct one.
func BenchmarkProxyRead(b *testing.B) {
	consul := testutil.StartConsul(b, testutil.ConsulOptions{})
	r := startLoneProxy(b, buildProgram(b), consul.Address)
	r.consul = consul
	r.setKey(b, "read", "value")
	token := consul.NewToken(b, `key_prefix "" { policy = "read" }`)
	var clients []*consulapi.Client
	for _, address := range []string{consul.Address, r.address} {
		client, err := consulapi.NewClient(&consulapi.Config{Address: address, Token: token, HttpClient: &http.Client{Transport: &http.Transport{}}})
		must.NoError(b, err)
		clients = append(clients, client)
	}
	var times [2][]time.Duration
	for range 20 {
		for i, client := range clients {
			for range 250 {
				began := time.Now()
				pair, _, err := client.KV().Get("default/read", nil)
				times[i] = append(times[i], time.Since(began))
				must.NoError(b, err)
				must.NotNil(b, pair)
			}
		}
	}
	direct, passed := medianTime(times[0]), medianTime(times[1])
	b.ReportMetric(float64(direct.Microseconds()), "direct-µs")
	b.ReportMetric(float64(passed.Microseconds()), "proxy-µs")
	b.ReportMetric(passed.Seconds()/direct.Seconds(), "proxy/direct")
	if passed > 2*direct {
		b.Errorf("a read took %s through the proxy, which is more than twice the direct %s", passed, direct)
	}
}

// connectionGauge forwards TCP connections, and remembers how many were open at once.
type connectionGauge struct {
	mu         sync.Mutex
	open, peak int
}

func (g *connectionGauge) add(change int) (peak int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open += change
	g.peak = max(g.peak, g.open)
	return g.peak
}

func (g *connectionGauge) before(b *testing.B, target string) (address string) {
	b.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must.NoError(b, err)
	b.Cleanup(func() { _ = listener.Close() })
	go func() {
		for in, err := listener.Accept(); err == nil; in, err = listener.Accept() {
			go func() {
				g.add(1)
				defer g.add(-1)
				defer in.Close()
				if out, err := net.Dial("tcp", target); err == nil {
					defer out.Close()
					go func() { _, _ = io.Copy(in, out) }()
					_, _ = io.Copy(out, in)
				}
			}()
		}
	}()
	return listener.Addr().String()
}

// replayStart sends the proxy what Nomad's client sends when it starts an
// allocation with a service, and with a template that watches two keys.
func (r *proxyRig) replayStart(b *testing.B, client *consulapi.Client, alloc *api.Allocation) {
	b.Helper()
	login := func(handle widmgr.Handle) string {
		params := &consulapi.ACLLoginParams{
			AuthMethod: "nomad-workloads", BearerToken: signIdentity(b, r.nomad, alloc, handle), Meta: map[string]string{"requested_by": "nomad_"},
		}
		token, _, err := client.ACL().Login(params, nil)
		must.NoError(b, err)
		_, _, err = client.ACL().TokenReadSelf(&consulapi.QueryOptions{Token: token.SecretID, AllowStale: true})
		must.NoError(b, err)
		return token.SecretID
	}
	name := alloc.JobID + "-a"
	serviceToken := login(widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_" + name + "-", Workload: name, Name: name})
	watch := &consulapi.QueryOptions{Token: login(taskIdentity(alloc, "consul_default")), WaitIndex: 1 << 40}
	service := &consulapi.AgentServiceRegistration{ID: "_nomad-task-" + alloc.ID + "-group-web-" + name + "-", Name: name}
	must.NoError(b, client.Agent().ServiceRegisterOpts(service, consulapi.ServiceRegisterOpts{Token: serviceToken}))
	for _, key := range []string{"default/a", "default/b"} {
		go func() { _, _, _ = client.KV().Get(key, watch.WithContext(b.Context())) }() // It lasts to the end.
	}
}

// BenchmarkProxyLoad has a real server place 500 allocations. Their client is down, and its calls are replayed.
func BenchmarkProxyLoad(b *testing.B) {
	const allocations, limitMiB, connectionLimit = 500, 150, 32
	r := startBenchRig(b, proxyRigOptions{restartable: true, consulConfig: `limits { http_max_conns_per_client = 10000 }`})
	var toNomad connectionGauge
	r.env = append(r.env, "NOMAD_ADDR=http://"+toNomad.before(b, strings.TrimPrefix(r.server.Address, "http://")))
	r.startProxy(b, "--nomad-rpc", toNomad.before(b, r.server.RPCAddress))
	r.nomad.Kill()
	job := newProxyJob("a").withTemplate(b, r)
	job.group = fmt.Sprintf("count = %d\nephemeral_disk { size = 10 }", allocations)
	r.server.Submit(b, job.String())
	var stubs []*api.AllocationListStub
	awaitCount(b, allocations, "allocations", func() int {
		stubs, _, _ = r.server.Client.Jobs().Allocations(job.name, false, nil) // An error counts as none.
		return len(stubs)
	})

	r.nomad.RPCAddress = r.server.RPCAddress
	client, err := consulapi.NewClient(&consulapi.Config{Address: r.address, Token: r.nodeToken})
	must.NoError(b, err)
	var replaying sync.WaitGroup
	for share := range slices.Chunk(stubs, allocations/50) {
		replaying.Go(func() {
			for _, stub := range share {
				r.replayStart(b, client, &api.Allocation{ID: stub.ID, JobID: job.name})
			}
		})
	}
	replaying.Wait()
	awaitCount(b, 2*allocations, "blocking reads", func() int { return len(r.underWay(testutil.Match{Path: "/v1/kv/"})) })
	must.Eq(b, 2*allocations, r.metric(b, "tokens_held"))
	must.StrNotContains(b, r.process.output(), "passing Nomad's own login on")
	peak, connections := peakMemoryMiB(b, r.process.Process.Pid), toNomad.add(0)
	b.ReportMetric(peak, "peak-MiB")
	b.ReportMetric(float64(connections), "nomad-connections")
	if peak >= limitMiB || connections > connectionLimit {
		b.Errorf("the proxy took %.0f MiB and %d connections to Nomad; the limits are %d and %d", peak, connections, limitMiB, connectionLimit)
	}
}
