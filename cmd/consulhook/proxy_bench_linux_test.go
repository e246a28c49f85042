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
)

func medianTime(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)/2]
}

// startBenchRig runs the real program with its defaults.
func startBenchRig(b *testing.B, options proxyRigOptions) *proxyRig {
	b.Helper()
	options.program, options.args = buildProgram(b), []string{"--check-every=5m", "--log-level=info"}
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
		services, err := r.consul.Client.Agent().Services()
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
		identities, rounds int
		// most is the largest share of stock's time that the proxy may take.
		most float64
	}{{1, 15, 1.25}, {32, 7, 1.0 / 5}} {
		b.Run(fmt.Sprint(c.identities), func(b *testing.B) {
			var alone, behind []time.Duration
			for range c.rounds {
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

// BenchmarkProxyLoad runs 500 real allocations, each with a service, and with a template that watches
// two keys. The keys are missing, so that no task starts.
func BenchmarkProxyLoad(b *testing.B) {
	const allocations, limitMiB, connectionLimit = 500, 100, 32
	r := startBenchRig(b, proxyRigOptions{consulConfig: `limits { http_max_conns_per_client = 10000 }`})
	// No task runs, so there is nothing to stop gently.
	defer r.nomad.Kill()
	var toNomad connectionGauge
	r.env = append(r.env, "NOMAD_ADDR=http://"+toNomad.before(b, strings.TrimPrefix(r.nomad.Address, "http://")))
	r.startProxy(b, "--nomad-rpc", toNomad.before(b, r.nomad.RPCAddress))

	for started := 100; started <= allocations; started += 100 {
		job := newProxyJob("a")
		job.group = "count = 100\nephemeral_disk { size = 10 }"
		job.task = `template {
        data        = "{{ key \"default/a\" }}{{ key \"default/b\" }}"
        destination = "local/value"
      }`
		r.nomad.Submit(b, job.String())
		awaitCount(b, 2*started, "blocking reads", func() int { return len(r.underWay(testutil.Match{Path: "/v1/kv/", Contains: "index="})) })
	}
	must.Eq(b, 2*allocations, r.metric(b, "tokens_held"))
	must.StrNotContains(b, r.process.output(), "passing Nomad's own login on")
	peak, connections := peakMemoryMiB(b, r.process.Process.Pid), toNomad.add(0)
	b.ReportMetric(peak, "peak-MiB")
	b.ReportMetric(float64(connections), "nomad-connections")
	if peak >= limitMiB || connections > connectionLimit {
		b.Errorf("the proxy took %.0f MiB and %d connections to Nomad; the limits are %d and %d", peak, connections, limitMiB, connectionLimit)
	}
}
