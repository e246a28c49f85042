package main

import (
	"io"
	"net/http"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// readsPerSecond has the callers read one key, each on a connection that it keeps.
func readsPerSecond(b *testing.B, client *http.Client, address, token string, callers int) float64 {
	b.Helper()
	var reads atomic.Int64
	var reading sync.WaitGroup
	began := time.Now()
	for range callers {
		reading.Go(func() {
			request, _ := http.NewRequest(http.MethodGet, "http://"+address+"/v1/kv/default/read", nil)
			request.Header.Set("X-Consul-Token", token)
			for time.Since(began) < 500*time.Millisecond {
				response, err := client.Do(request)
				if err != nil {
					b.Error(err)
					return
				}
				_, err = io.Copy(io.Discard, response.Body)
				_ = response.Body.Close()
				if err != nil || response.StatusCode != http.StatusOK {
					b.Errorf("a read got %s, %v", response.Status, err)
					return
				}
				reads.Add(1)
			}
		})
	}
	reading.Wait()
	return float64(reads.Load()) / time.Since(began).Seconds()
}

// BenchmarkProxyThroughput compares small KV reads by 16 callers, with a task's token, through
// the proxy and through a bare httputil.ReverseProxy. Each is a process of its own.
func BenchmarkProxyThroughput(b *testing.B) {
	const callers, rounds, least = 16, 21, 0.9
	r := startBenchRig(b, proxyRigOptions{})
	r.env = append(r.env, "CONSUL_HTTP_ADDR="+r.consul.Address)
	r.startProxy(b)
	job := newProxyJob()
	token := r.secretOf(b, r.nomad.Run(b, job.String()), "task_"+job.name)
	r.setKey(b, "read", "value")
	bare := freeAddress(b)
	startCommand(b, nil, exec.Command("bare-proxy", bare, r.consul.Address)).awaitOutput(b, "listening")

	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: callers}}
	var direct, plain, ours, shares []float64
	for i := range rounds {
		direct = append(direct, readsPerSecond(b, client, r.consul.Address, token, callers))
		plain = append(plain, readsPerSecond(b, client, bare, token, callers))
		ours = append(ours, readsPerSecond(b, client, r.address, token, callers))
		shares = append(shares, ours[i]/plain[i])
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[rounds/2] }
	b.ReportMetric(median(direct), "direct-reads/s")
	b.ReportMetric(median(plain), "bare-reads/s")
	b.ReportMetric(median(ours), "proxy-reads/s")
	b.ReportMetric(median(shares), "proxy/bare")
	if median(shares) < least {
		b.Errorf("the proxy has %.2f of a bare ReverseProxy's throughput, which is less than %.2f", median(shares), least)
	}
}

// BenchmarkProxyUnfinishedBodies holds 1,000 bodies of 1 MB open while an allocation starts.
func BenchmarkProxyUnfinishedBodies(b *testing.B) {
	const bodies, limitMiB = 1000, 100
	r := startBenchRig(b, proxyRigOptions{})
	conns := r.sendUnfinished(b, bodies)
	r.awaitInstances(b, r.nomad.Run(b, newProxyJob("a").String()), 1)
	awaitHangUps(b, conns)
	peak := peakMemoryMiB(b, r.process.Process.Pid)
	b.ReportMetric(peak, "peak-MiB")
	if peak >= limitMiB {
		b.Errorf("the proxy took %.0f MiB; the limit is %d", peak, limitMiB)
	}
}

// BenchmarkProxyRestarts restarts the proxy 20 times on a socket from systemd, while jobs keep starting.
func BenchmarkProxyRestarts(b *testing.B) {
	started, failed := startBenchRig(b, proxyRigOptions{}).restartWhileStarting(b, 20)
	b.ReportMetric(float64(started), "allocations")
	b.ReportMetric(float64(failed), "failed")
	if failed > 0 {
		b.Errorf("%d of %d allocations failed", failed, started)
	}
}

// BenchmarkProxyStreams opens 500 xDS streams, each on a connection of its own, as 500 sidecars would.
func BenchmarkProxyStreams(b *testing.B) {
	const streams, limitMiB = 500, 50
	consulGRPC, proxyGRPC := freeAddress(b), freeAddress(b)
	consul := testutil.StartConsul(b, testutil.ConsulOptions{Config: meshConfig("grpc", consulGRPC)})
	must.NoError(b, consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{
		Kind: consulapi.ServiceKindConnectProxy, Name: "api-proxy", Port: 20001,
		Proxy: &consulapi.AgentServiceConnectProxyConfig{DestinationServiceName: "api", Upstreams: []consulapi.Upstream{{DestinationName: "web", LocalBindPort: 20002}}},
	}))
	r := startLoneProxy(b, buildProgram(b), consul.Address, "CONSUL_GRPC_ADDR="+consulGRPC)
	r.startProxy(b, "--grpc-listen", proxyGRPC)
	before := peakMemoryMiB(b, r.process.Process.Pid)

	client := xdsClient{url: "http://" + proxyGRPC, token: consul.ManagementToken, nodeID: "api-proxy", delta: consul.AtLeast("1.10")}
	var envoys []*envoyStandIn
	for range streams {
		envoys = append(envoys, client.keepWatching(b))
	}
	for step := range 5 {
		moveWeb(b, consul, step, envoys...)
	}
	must.False(b, slices.ContainsFunc(envoys, func(envoy *envoyStandIn) bool { return envoy.ends.String() != "" }), must.Sprint("a stream ended"))
	added := peakMemoryMiB(b, r.process.Process.Pid) - before
	b.ReportMetric(added, "added-MiB")
	if added >= limitMiB {
		b.Errorf("%d streams added %.0f MiB; the limit is %d", streams, added, limitMiB)
	}
}
