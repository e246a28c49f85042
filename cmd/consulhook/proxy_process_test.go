package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

// startLoneProxy starts a proxy whose Nomad has never run: there is no agent, and no data folder.
func startLoneProxy(t testing.TB, program, consulAddress string, env ...string) *proxyRig {
	t.Helper()
	dir := t.TempDir()
	r := &proxyRig{
		owner: t, program: program, nodeToken: "the-node's-token",
		args: []string{"--nomad-data-dir", filepath.Join(dir, "nomad"), "--state-dir", filepath.Join(dir, "state")},
	}
	r.env = append([]string{"CONSUL_HTTP_ADDR=" + consulAddress, "CONSUL_HTTP_TOKEN=" + r.nodeToken, "NOMAD_ADDR=unix://" + filepath.Join(dir, "no-nomad")}, env...)
	r.startProxy(t)
	return r
}

func TestProxyStartsBeforeNomadAndConsulAndTellsSystemd(t *testing.T) {
	t.Parallel()
	dir := shortTempDir(t)
	systemd, err := net.ListenPacket("unixgram", filepath.Join(dir, "notify"))
	must.NoError(t, err)
	defer systemd.Close()
	consulSocket := filepath.Join(dir, "consul")
	r := startLoneProxy(t, "", "unix://"+consulSocket, "NOTIFY_SOCKET="+systemd.LocalAddr().String())
	message := make([]byte, 100)
	length, _, err := systemd.ReadFrom(message)
	must.NoError(t, err)
	must.Eq(t, "READY=1", string(message[:length]))

	status, answer := r.send(t, http.MethodGet, "/v1/agent/self?token="+r.nodeToken, nil)
	must.Eq(t, http.StatusBadGateway, status)
	must.StrContains(t, string(answer), "no answer from Consul")
	must.StrNotContains(t, string(answer), r.nodeToken)

	listener, err := net.Listen("unix", consulSocket)
	must.NoError(t, err)
	consul := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.NotFoundHandler()}}
	consul.Start()
	defer consul.Close()
	status, _ = r.send(t, http.MethodGet, "/v1/agent/self", nil)
	must.Eq(t, http.StatusNotFound, status)

	second := finish(t, 1, r.env, append([]string{"proxy", "--listen=127.0.0.1:0"}, r.args...)...)
	must.StrContains(t, second.stderr.String(), "another process has it open")
	r.process.signal(t, syscall.SIGTERM)
	r.process.mustExit(t, 0)
}

func TestProxyPassesRequestsOnUnchanged(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	recorder := testutil.StartProxy(t, consul.Address)
	r := startLoneProxy(t, "", recorder.Address)
	r.consul, r.toConsul = consul, recorder
	ask := func(ctx context.Context, address, method, target, body string) *http.Response {
		request, err := http.NewRequestWithContext(ctx, method, "http://"+address+target, strings.NewReader(body))
		must.NoError(t, err)
		request.Header.Set("Authorization", "Bearer "+consul.ManagementToken)
		request.Header.Set("X-Forwarded-For", "192.0.2.1")
		response, err := http.DefaultTransport.RoundTrip(request)
		must.NoError(t, err)
		return response
	}

	t.Run("status, headers and body", func(t *testing.T) {
		for _, c := range [][3]string{
			{http.MethodPut, "/v1/kv/a%2Fb%20c?flags=7", strings.Repeat("v", 100_000)},
			{http.MethodGet, "/v1/kv/a%2Fb%20c?raw&odd=a;b&%zz"},
			{http.MethodGet, "/v1/kv/a//b"},
			{http.MethodGet, "/v1/kv/missing"},
			{http.MethodPut, "/v1/kv/cas?cas=99", strings.Repeat("v", 100)},
			{http.MethodPost, "/v1/acl/login", "no JSON"},
			{http.MethodPost, "/v1/acl/logout"},
			{http.MethodGet, "/v1/acl/token/self?stale"},
			{http.MethodDelete, "/v1/agent/self"},
		} {
			var heard []*http.Request
			rule := recorder.Inject(testutil.Match{}, func(w http.ResponseWriter, request *http.Request, next http.Handler) {
				// The proxy makes calls of its own too.
				if request.Header.Get("Authorization") != "" {
					heard = append(heard, request.Clone(t.Context()))
				}
				next.ServeHTTP(w, request)
			})
			var answers []testutil.Reply
			for _, address := range []string{recorder.Address, r.address} {
				response := ask(t.Context(), address, c[0], c[1], c[2])
				body, err := io.ReadAll(response.Body)
				must.NoError(t, errors.Join(err, response.Body.Close()))
				response.Header.Del("Date")
				answers = append(answers, testutil.Reply{Status: response.StatusCode, Header: response.Header, Body: string(body)})
			}
			rule.Remove()
			must.Eq(t, answers[0], answers[1], must.Sprint(c[1]))
			must.Eq(t, heard[0].RequestURI, heard[1].RequestURI)
			must.Eq(t, heard[0].Header, heard[1].Header)
		}
	})

	t.Run("a stream, and its cancellation", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		response := ask(ctx, r.address, http.MethodGet, "/v1/agent/monitor?loglevel=debug", "")
		defer response.Body.Close()
		_, err := consul.Client.Status().Leader()
		must.NoError(t, err)
		_, err = bufio.NewReader(response.Body).ReadString('\n')
		must.NoError(t, err)
		cancel()
		awaitCount(t, 0, "streams", func() int { return len(r.underWay(testutil.Match{Path: "/v1/agent/monitor"})) })
	})

	t.Run("blocking reads take no slots, and do not hold up a stop for long", func(t *testing.T) {
		const count = 2 * consultoken.DefaultMaxInFlight
		client, ended := r.through(t, consul.ManagementToken), make(chan error, count)
		for range count {
			go func() {
				_, _, err := client.KV().Get("watched", &consulapi.QueryOptions{WaitIndex: 1 << 40})
				ended <- err
			}()
		}
		awaitCount(t, count, "reads at Consul", func() int { return len(r.underWay(testutil.Match{Path: "/v1/kv/watched"})) })
		release, written := make(chan struct{}), make(chan error)
		recorder.Inject(testutil.Match{Path: "/v1/kv/slow"}, testutil.Hold(release))
		go func() {
			_, err := client.KV().Put(&consulapi.KVPair{Key: "slow"}, nil)
			written <- err
		}()
		r.awaitRequest(t, testutil.Match{Path: "/v1/kv/slow"})

		r.process.signal(t, syscall.SIGTERM)
		r.process.awaitOutput(t, "stopping")
		close(release)
		must.NoError(t, <-written)
		for range count {
			must.NoError(t, <-ended)
		}
		r.process.mustExit(t, 0)
	})
}
