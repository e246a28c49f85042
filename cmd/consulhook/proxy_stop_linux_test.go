package main

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// holdSocket binds an address, as systemd does for a socket unit.
func holdSocket(t testing.TB, address string) (socket *os.File, bound string) {
	t.Helper()
	listener, err := net.Listen("tcp", address)
	must.NoError(t, err)
	defer listener.Close()
	socket, err = listener.(*net.TCPListener).File()
	must.NoError(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	return socket, listener.Addr().String()
}

// commandOnSockets passes the sockets to the proxy as systemd does.
func (r *proxyRig) commandOnSockets(sockets []*os.File, more ...string) *exec.Cmd {
	script := fmt.Sprintf(`LISTEN_PID=$$ LISTEN_FDS=%d exec "$@"`, len(sockets))
	args := []string{"-c", script, "sh", cmp.Or(r.program, "consulhook"), "proxy", "--listen", r.address, "--metrics-addr", "127.0.0.1:0"}
	cmd := exec.Command("sh", slices.Concat(args, r.args, more)...)
	cmd.ExtraFiles = sockets
	return cmd
}

// moveToSocket starts the proxy again on a socket that the test holds, and returns a graceful restart.
func (r *proxyRig) moveToSocket(t testing.TB, grpc ...*os.File) (restart func()) {
	t.Helper()
	r.killProxy()
	socket, _ := holdSocket(t, r.address)
	start := func() { r.startProxyCommand(t, r.commandOnSockets(append(grpc, socket))) }
	start()
	return func() {
		r.process.signal(t, syscall.SIGTERM)
		r.process.mustExit(t, 0)
		start()
	}
}

// restartWhileStarting restarts the proxy while service jobs and system jobs keep starting.
func (r *proxyRig) restartWhileStarting(t testing.TB, restarts int) (started, failed int) {
	t.Helper()
	restart := r.moveToSocket(t)
	for i := range restarts {
		service, system := newProxyJob("a", "b").withTemplate(t, r), newProxyJob("a")
		systemJob := strings.NewReplacer(`type = "service"`, `type = "system"`,
			"reschedule {\n      attempts  = 0\n      unlimited = false\n    }", "", "update { max_parallel = 0 }", "").Replace(system.String())
		jobs := []*api.Job{r.nomad.Submit(t, service.String()), r.nomad.Submit(t, systemJob)}
		must.Eq(t, api.JobTypeSystem, *jobs[1].Type)
		// Every other restart comes once the logins have begun. The rest meet them wherever they are.
		if i%2 == 0 {
			r.awaitRequest(t, loginsOf(service.name))
		}
		restart()
		for _, job := range jobs {
			var stubs []*api.AllocationListStub
			testutil.Eventually(t, func() (err error) {
				stubs, _, err = r.nomad.Client.Jobs().Allocations(*job.ID, true, nil)
				if err == nil && (len(stubs) == 0 || stubs[0].ClientStatus == api.AllocClientStatusPending) {
					return fmt.Errorf("%s has neither started nor failed", *job.ID)
				}
				return err
			})
			for _, stub := range stubs {
				started++
				if stub.ClientStatus != api.AllocClientStatusRunning {
					failed++
				}
			}
			_, _, err := r.nomad.Client.Jobs().Deregister(*job.ID, false, nil)
			must.NoError(t, err)
		}
	}
	awaitCount(t, 0, "tokens", func() int { return len(r.consul.LoginTokens(t)) })
	return started, failed
}

func TestProxyRestartsOnASocketFromSystemd(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{})
	started, failed := r.restartWhileStarting(t, 4)
	must.Eq(t, 8, started)
	must.Zero(t, failed)
}

// Each of Nomad's logins comes on a new connection, and is never repeated.
func TestProxyLosesNoRequestInARestart(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	r := startLoneProxy(t, "", consul.Address)
	restart, url := r.moveToSocket(t), "http://"+r.address+"/v1/acl/login"
	client, done := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, make(chan struct{})
	var callers sync.WaitGroup
	defer callers.Wait()
	defer close(done)
	for range 2 {
		callers.Go(func() {
			for {
				response, err := client.Post(url, "application/json", strings.NewReader("no JSON"))
				if err != nil || response.Body.Close() != nil || response.StatusCode != http.StatusBadRequest {
					t.Errorf("a login did not get Consul's answer: %v, %v", response, err)
					return
				}
				select {
				case <-done:
					return
				case <-time.After(3 * time.Millisecond):
				}
			}
		})
	}
	for range 8 {
		restart()
	}
}

func TestProxyOnSocketsThatDoNotMatchItsFlags(t *testing.T) {
	t.Parallel()
	r := startLoneProxy(t, "", "unix://"+t.TempDir()+"/no-consul")
	spare, spareAddress := holdSocket(t, "127.0.0.1:0")
	r.moveToSocket(t, spare)
	_, err := (&proxyRig{address: spareAddress}).dial(t).Read(make([]byte, 1))
	must.ErrorIs(t, err, io.EOF, must.Sprint("the caller of an unused socket was left waiting"))

	// On one socket, the HTTP server and the gRPC server would take each other's callers.
	r.killProxy()
	r.address = spareAddress
	p := startCommand(t, append(r.env, "CONSUL_GRPC_ADDR="+freeAddress(t)), r.commandOnSockets([]*os.File{spare}, "--grpc-listen", spareAddress))
	p.mustExit(t, exitFailed)
	must.StrContains(t, p.output(), "address already in use; give each listen flag a port of its own")
}

func TestProxyStop(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	startRig := func(t *testing.T) *proxyRig {
		t.Parallel()
		recorder := testutil.StartProxy(t, consul.Address)
		r := startLoneProxy(t, "", recorder.Address)
		r.consul, r.toConsul = consul, recorder
		return r
	}

	t.Run("it listens for as long as it waits for a slow upload", func(t *testing.T) {
		r := startRig(t)
		idle, slow := r.dial(t), r.dial(t)
		fmt.Fprintf(slow, "PUT /v1/kv/slow HTTP/1.1\r\nHost: a\r\nX-Consul-Token: %s\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n", consul.ManagementToken)
		_, err := slow.Read(make([]byte, 100))
		must.NoError(t, err)
		r.process.signal(t, syscall.SIGTERM)
		r.process.awaitOutput(t, "stopping")
		_, err = r.through(t, "").Status().Leader()
		must.NoError(t, err)

		fmt.Fprint(slow, "ok")
		answer, _ := io.ReadAll(slow)
		must.StrContains(t, string(answer), "200 OK")
		r.process.mustExit(t, 0)
		_, err = idle.Read(make([]byte, 1))
		must.Error(t, err)
	})

	t.Run("a blocking read gets the answer of a wait that has run out", func(t *testing.T) {
		r := startRig(t)
		r.setKey(t, "watched", "value")
		_, meta, err := consul.Client.KV().Get("default/watched", nil)
		must.NoError(t, err)
		type answer struct {
			Pair  *consulapi.KVPair
			Index uint64
			Err   error
		}
		wait := func(client *consulapi.Client, limit time.Duration) answer {
			pair, meta, err := client.KV().Get("default/watched", &consulapi.QueryOptions{WaitIndex: meta.LastIndex, WaitTime: limit})
			return answer{pair, cmp.Or(meta, &consulapi.QueryMeta{}).LastIndex, err}
		}
		client, ended := r.through(t, consul.ManagementToken), make(chan answer)
		go func() { ended <- wait(client, 5*time.Minute) }()
		r.awaitRequest(t, testutil.Match{Path: "/v1/kv/default/watched"})
		r.process.signal(t, syscall.SIGTERM)
		must.Eq(t, wait(consul.Client, time.Millisecond), <-ended)
		r.process.mustExit(t, 0)
	})

	t.Run("one that cannot start hangs up on the socket's callers", func(t *testing.T) {
		t.Parallel()
		r := &proxyRig{}
		var socket *os.File
		socket, r.address = holdSocket(t, "127.0.0.1:0")
		waiting := r.dial(t)
		p := startCommand(t, nil, r.commandOnSockets([]*os.File{socket}, "--no-such-flag"))
		for _, conn := range []net.Conn{waiting, r.dial(t)} {
			_, err := conn.Read(make([]byte, 1))
			must.ErrorIs(t, err, io.EOF)
		}
		p.mustExit(t, exitUsage)
		must.StrContains(t, p.output(), "unknown flag")
	})
}

// dial returns a connection to the proxy that fails rather than hangs.
func (r *proxyRig) dial(t testing.TB) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", r.address)
	must.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}
