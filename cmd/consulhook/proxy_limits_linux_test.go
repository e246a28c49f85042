package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// At Nomad's start, its heartbeats wait for /v1/agent/self.
func TestProxyLetsNomadStartWhileConsulHangs(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{stock: true, restartable: true})
	alloc := r.nomad.Run(t, newProxyJob("a").String())
	r.awaitInstances(t, alloc, 1)
	r.startProxy(t)
	r.toConsul.Inject(testutil.Match{}, testutil.Hold(nil))
	for _, change := range []func(*testutil.NomadOptions){func(*testutil.NomadOptions) {}, r.pointAtProxy} {
		began := time.Now()
		r.restartNomad(t, change)
		// Eventually gives up before the 2 minutes of Nomad's own timeout.
		testutil.Eventually(t, func() error {
			for _, request := range r.toConsul.Requests(testutil.Match{Path: "/v1/agent/self"}) {
				if request.Began.After(began) && !request.Ended.IsZero() {
					return nil
				}
			}
			return errors.New("Nomad still waits for Consul")
		})
		current, _, err := r.server.Client.Allocations().Info(alloc.ID, nil)
		must.NoError(t, err)
		must.Eq(t, api.AllocClientStatusRunning, current.ClientStatus)
	}
	must.StrContains(t, r.process.output(), "did not answer within 5s")
	r.toConsul.Heal()
}

func TestProxyLimitsOnlyNomadsWaits(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	recorder, nodeToken, release := testutil.StartProxy(t, consul.Address), consul.NodeToken(t), make(chan struct{})
	r := startLoneProxy(t, "", recorder.Address, "CONSUL_HTTP_TOKEN="+nodeToken)
	r.consul, r.toConsul = consul, recorder
	recorder.Inject(testutil.Match{Contains: "slow"}, testutil.Hold(release))
	get := func(token, path string, options *consulapi.QueryOptions) error {
		_, err := r.through(t, token).Raw().Query(path, new(any), options)
		return err
	}
	unlimited := make(chan error, 2)
	go func() { unlimited <- get(consul.ManagementToken, "/v1/health/service/slow", nil) }()
	go func() { unlimited <- get(nodeToken, "/v1/health/service/slow", &consulapi.QueryOptions{WaitIndex: 1}) }()
	awaitCount(t, 2, "reads", func() int { return len(r.underWay(testutil.Match{Contains: "slow"})) })
	must.ErrorContains(t, get(nodeToken, "/v1/catalog/service/slow", nil), "504")
	close(release)
	must.NoError(t, errors.Join(<-unlimited, <-unlimited))
}

// sendUnfinished opens connections that each send all but the last byte of a 1 MB body, as far as the proxy takes it.
func (r *proxyRig) sendUnfinished(t testing.TB, count int) (conns []net.Conn) {
	t.Helper()
	body := make([]byte, 1_000_000)
	for i := range count {
		conn := r.dial(t)
		// The proxy reads the first kind itself, and passes the second on.
		target := []string{"POST /v1/acl/login", "PUT /v1/kv/unfinished"}[i%2]
		length := fmt.Sprintf("Content-Length: %d\r\n\r\n", len(body)+1)
		if i%3 == 0 {
			length = fmt.Sprintf("Transfer-Encoding: chunked\r\n\r\n%x\r\n", len(body)+1)
		}
		_, err := fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: a\r\n%s", target, length)
		must.NoError(t, err)
		go func() { _, _ = conn.Write(body) }() // The proxy hangs up on it.
		conns = append(conns, conn)
	}
	return conns
}

// awaitHangUps returns once the proxy has ended each connection.
func awaitHangUps(t testing.TB, conns []net.Conn) (answers string) {
	t.Helper()
	for _, conn := range conns {
		answer, err := io.ReadAll(conn)
		if failure, ok := errors.AsType[net.Error](err); ok {
			must.False(t, failure.Timeout(), must.Sprint("the proxy kept an unfinished request for a minute"))
		}
		answers += string(answer)
	}
	return answers
}

func TestProxyUnderUnfinishedBodies(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{})
	client := r.through(t, r.consul.ManagementToken)
	conns := r.sendUnfinished(t, 60)
	r.awaitInstances(t, r.nomad.Run(t, newProxyJob("a").String()), 1)
	must.StrContains(t, awaitHangUps(t, conns), "408 Request Timeout")
	must.SliceEmpty(t, r.toConsul.Requests(testutil.Match{Path: "/v1/kv/unfinished"}))

	// More large bodies than there is room for wait their turn.
	var writers sync.WaitGroup
	for i := range 40 {
		writers.Go(func() {
			if _, err := client.KV().Put(&consulapi.KVPair{Key: fmt.Sprint("large/", i%2), Value: make([]byte, 500_000)}, nil); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
}

// readAtOnce makes that many reads that each block for 2 s, and counts their statuses. No answer counts as 0.
func readAtOnce(client *http.Client, url string, count int) map[int]int {
	statuses := make(chan int)
	for range count {
		go func() {
			response, err := client.Get(url + "/v1/catalog/nodes?index=99999999&wait=2s")
			if err != nil {
				statuses <- 0
				return
			}
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
			statuses <- response.StatusCode
		}()
	}
	counts := map[int]int{}
	for range count {
		counts[<-statuses]++
	}
	return counts
}

func TestProxyAtConsulsLimitOnConnections(t *testing.T) {
	t.Parallel()
	const limit = 30
	config := fmt.Sprintf("limits { http_max_conns_per_client = %d }", limit)
	oneOff := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

	t.Run("plain HTTP", func(t *testing.T) {
		t.Parallel()
		consul := testutil.StartConsul(t, testutil.ConsulOptions{Config: config})
		stock := readAtOnce(oneOff, "http://"+consul.Address, 2*limit)[http.StatusOK]
		must.Between(t, limit-5, stock, 2*limit-1)
		r := startLoneProxy(t, "", consul.Address, "CONSUL_HTTP_TOKEN="+consul.ManagementToken)
		// The proxy's own check of its token can take one connection for a moment.
		enough := func(url string) error {
			counts := readAtOnce(oneOff, url, 2*limit)
			if strings.Contains(url, r.address) && consul.AtLeast("1.9") {
				must.Eq(t, 2*limit, counts[http.StatusOK]+counts[http.StatusTooManyRequests], must.Sprint(counts))
			}
			if counts[http.StatusOK] < min(stock, limit-2)-1 {
				return fmt.Errorf("%s took %v, and Consul alone took %d", url, counts, stock)
			}
			return nil
		}
		testutil.Eventually(t, func() error { return enough("http://" + r.address) })
		// The connections that are now idle give way to other callers.
		testutil.Eventually(t, func() error { return enough("http://" + consul.Address) })
	})

	t.Run("TLS", func(t *testing.T) {
		t.Parallel()
		consul := testutil.StartConsul(t, testutil.ConsulOptions{TLS: true, Config: config})
		r := startLoneProxy(t, "", "", consul.Env(consul.ManagementToken)...)
		r.awaitProxyHealth(t, http.StatusOK, "ok")
		must.Eq(t, map[int]int{http.StatusOK: 4 * limit}, readAtOnce(oneOff, "http://"+r.address, 4*limit))
	})
}
