package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/testutil"
)

// proxyRig is a stock Nomad client that reaches Consul through `consulhook proxy`.
// Both systems have their ACLs on, and the proxy has no Nomad token.
type proxyRig struct {
	consul *testutil.Consul
	// nomad is the client behind the proxy. Its server may be the same agent.
	nomad, server *testutil.Nomad
	// toConsul and toNomad carry the proxy's requests, and inject faults. They are nil with TLS.
	toConsul, toNomad *testutil.Proxy
	nodeToken         string

	// owner is the test that the proxy's process ends with.
	owner            testing.TB
	program          string
	process          *process
	env, args        []string
	address, metrics string
	stateDir         string
}

type proxyRigOptions struct {
	// stock leaves the proxy out until startProxy.
	stock bool
	// restartable makes the client an agent of its own, since a server is slow to come back.
	restartable bool
	// program replaces the test binary, which is large and may have the race detector.
	program string
	// defaultFlags leaves out the quick checks of tokens and the debug log.
	defaultFlags bool
	args         []string
	consulConfig string
}

const proxyTimeoutLine = `timeout = "2m"`

func startProxyRig(t testing.TB, options proxyRigOptions) *proxyRig {
	t.Helper()
	r := &proxyRig{consul: testutil.StartConsul(t, testutil.ConsulOptions{Config: options.consulConfig}), owner: t, program: options.program}
	r.nodeToken, r.toConsul, r.stateDir = r.consul.NodeToken(t), testutil.StartProxy(t, r.consul.Address), shortTempDir(t)
	settings := testutil.NomadOptions{ACLs: true, ConsulAddress: r.toConsul.Address, ConsulToken: r.nodeToken}
	if options.restartable {
		settings.Join = testutil.StartNomad(t, testutil.NomadOptions{ACLs: true, Config: `server { heartbeat_grace = "1h" }`})
	}
	settings.BeforeStart = func(n *testutil.Nomad) {
		r.nomad, r.toNomad = n, testutil.StartProxy(t, n.Address)
		r.env = []string{"NOMAD_ADDR=http://" + r.toNomad.Address, "CONSUL_HTTP_ADDR=" + r.toConsul.Address, "CONSUL_HTTP_TOKEN=" + r.nodeToken}
		r.args = append([]string{"--nomad-data-dir", n.DataDir, "--state-dir", r.stateDir}, options.args...)
		if !options.defaultFlags {
			r.args = append(r.args, "--check-every=500ms", "--log-level=debug")
		}
		if !options.stock {
			r.startProxy(t)
			n.Reconfigure(t, r.pointAtProxy)
		}
	}
	testutil.StartNomad(t, settings)
	r.server = cmp.Or(settings.Join, r.nomad)
	r.consul.Trust(t, testutil.Trust{JWKSURL: r.server.JWKSURL()})
	return r
}

// shortTempDir is for sockets, since the long paths of t.TempDir do not fit their addresses.
func shortTempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "s")
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, os.RemoveAll(dir)) })
	return dir
}

func (r *proxyRig) pointAtProxy(options *testutil.NomadOptions) {
	options.ConsulAddress, options.ConsulConfig = r.address, proxyTimeoutLine
}

func (r *proxyRig) restartNomad(t testing.TB, change func(*testutil.NomadOptions)) {
	t.Helper()
	r.nomad.Kill()
	r.nomad.Reconfigure(t, change)
	r.nomad.Resume(t)
}

// startProxy starts the proxy, at the address that it had before. It kills one that still runs.
func (r *proxyRig) startProxy(t testing.TB, more ...string) {
	t.Helper()
	if r.address == "" {
		r.address = freeAddress(t)
	}
	args := []string{"proxy", "--listen", r.address, "--metrics-addr", "127.0.0.1:0"}
	r.startProxyCommand(t, exec.Command(cmp.Or(r.program, "consulhook"), slices.Concat(args, r.args, more)...))
}

func freeAddress(t testing.TB) string {
	t.Helper()
	ports, err := agentproc.FreePorts(1)
	must.NoError(t, err)
	return "127.0.0.1:" + strconv.Itoa(ports[0])
}

// startProxyCommand is startProxy for a whole command line, which must serve metrics.
func (r *proxyRig) startProxyCommand(t testing.TB, cmd *exec.Cmd) {
	t.Helper()
	r.killProxy()
	p := startCommand(r.owner, r.env, cmd)
	r.owner.Cleanup(func() {
		log := p.output()
		must.StrNotContains(r.owner, log, "DATA RACE")
		must.StrNotContains(r.owner, log, r.nodeToken)
		must.StrNotContains(r.owner, log, "eyJ")
	})
	t.Cleanup(func() {
		if log := p.output(); t.Failed() {
			t.Logf("the end of the proxy's log:\n%s", log[max(0, len(log)-6000):])
		}
	})
	p.awaitOutput(t, "listening for Nomad")
	addressAfter := func(text string) string {
		return regexp.MustCompile(text + `: address=(\S+)`).FindStringSubmatch(p.output())[1]
	}
	r.process, r.address, r.metrics = p, addressAfter("listening for Nomad"), addressAfter("/health")
}

func (r *proxyRig) killProxy() {
	if r.process != nil {
		_ = r.process.Process.Signal(syscall.SIGKILL) // It may have ended already.
		<-r.process.exited
	}
}

// through returns a client that reaches Consul through the proxy, as a task could.
func (r *proxyRig) through(t testing.TB, token string) *consulapi.Client {
	t.Helper()
	config := r.consul.Config(token)
	config.Address = r.address
	client, err := consulapi.NewClient(config)
	must.NoError(t, err)
	return client
}

func (r *proxyRig) page(t testing.TB, path string) (status int, body string) {
	t.Helper()
	response, err := http.Get("http://" + r.metrics + path)
	must.NoError(t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	must.NoError(t, err)
	return response.StatusCode, string(content)
}

// metric returns the value of one of the proxy's series, such as `logins_total{result="ok"}`.
func (r *proxyRig) metric(t testing.TB, series string) float64 {
	t.Helper()
	_, page := r.page(t, "/metrics")
	_, rest, found := strings.Cut(page, "\nconsulhook_proxy_"+series+" ")
	must.True(t, found, must.Sprintf("no series %s", series))
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	must.NoError(t, err)
	return value
}

func (r *proxyRig) fallbacks(t testing.TB, reason string) float64 {
	t.Helper()
	return r.metric(t, fmt.Sprintf("fallbacks_total{reason=%q}", reason))
}

// loginsOf selects the logins that reach Consul for a workload whose name starts so.
func loginsOf(name string) testutil.Match {
	return testutil.Match{Path: "/v1/acl/login", Contains: "_" + name}
}

// accessors returns the accessor IDs of the allocation's tokens, by the workload that their stamps name.
func (r *proxyRig) accessors(t testing.TB, alloc *api.Allocation) map[string][]string {
	t.Helper()
	byWorkload := map[string][]string{}
	for _, token := range r.consul.TokensOf(t, alloc.ID) {
		stamp, _ := consultoken.ParseStamp(token.Description)
		workload := strings.TrimPrefix(stamp.RequestedBy, "nomad_")
		byWorkload[workload] = append(byWorkload[workload], token.AccessorID)
	}
	return byWorkload
}

func (r *proxyRig) secretOf(t testing.TB, alloc *api.Allocation, workload string) string {
	t.Helper()
	accessors := r.accessors(t, alloc)[workload]
	must.Len(t, 1, accessors)
	token, _, err := r.consul.Client.ACL().TokenRead(accessors[0], nil)
	must.NoError(t, err)
	return token.SecretID
}

// tokensNamed returns the tokens, stamped or not, of the workloads whose names start so.
func (r *proxyRig) tokensNamed(t testing.TB, name string) []*consulapi.ACLTokenListEntry {
	t.Helper()
	return slices.DeleteFunc(r.consul.LoginTokens(t), func(token *consulapi.ACLTokenListEntry) bool {
		return !strings.Contains(token.Description, "_"+name)
	})
}

// deleteTokens deletes the tokens of the workloads whose names start so.
func (r *proxyRig) deleteTokens(t testing.TB, name string) {
	t.Helper()
	tokens := r.tokensNamed(t, name)
	must.SliceNotEmpty(t, tokens)
	for _, token := range tokens {
		_, err := r.consul.Client.ACL().TokenDelete(token.AccessorID, nil)
		must.NoError(t, err)
	}
}

// expireFirstToken gives the next token of the workload whose name starts so a short life. It returns a wait for that to end.
func (r *proxyRig) expireFirstToken(name string) (await func(testing.TB)) {
	var first consulapi.ACLToken
	match, known := loginsOf(name), make(chan struct{})
	match.Times = 1
	r.toConsul.Inject(match, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		_ = json.Unmarshal([]byte(reply.Body), &first) // The wait fails without it.
		close(known)
	}))
	r.toConsul.Inject(match, testutil.ShortLived(10*time.Second))
	return func(t testing.TB) {
		t.Helper()
		<-known
		must.NotEq(t, "", first.SecretID)
		awaitCount(t, false, "is whether the first token lives", func() bool { return isAccepted(t, r.consul.ClientWith(t, first.SecretID)) })
	}
}

// isAccepted reports whether Consul takes a client's token for a live one.
func isAccepted(t testing.TB, client *consulapi.Client) bool {
	t.Helper()
	_, _, err := client.ACL().TokenReadSelf(nil)
	if consultoken.Classify(err) != consultoken.CauseTokenNotFound {
		must.NoError(t, err)
	}
	return err == nil
}

// awaitCount waits until count returns want.
func awaitCount[N comparable](t testing.TB, want N, what string, count func() N) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if got := count(); got != want {
			return fmt.Errorf("%v %s, not %v", got, what, want)
		}
		return nil
	})
}

func (r *proxyRig) awaitTokens(t testing.TB, alloc *api.Allocation, want int) {
	t.Helper()
	awaitCount(t, want, "tokens", func() int { return len(r.consul.TokensOf(t, alloc.ID)) })
}

func (r *proxyRig) awaitInstances(t testing.TB, alloc *api.Allocation, want int) {
	t.Helper()
	awaitInstanceCount(t, r.consul, alloc.ID, want)
}

// awaitNothingLeft waits until the catalog, the agent and the list of tokens have nothing of the allocation.
func (r *proxyRig) awaitNothingLeft(t testing.TB, alloc *api.Allocation) {
	t.Helper()
	r.awaitTokens(t, alloc, 0)
	r.awaitInstances(t, alloc, 0)
	awaitCount(t, 0, "instances on the agent", func() int {
		services, err := r.consul.Client.Agent().ServicesWithFilter(fmt.Sprintf("ID contains %q", alloc.ID))
		must.NoError(t, err)
		return len(services)
	})
	awaitCount(t, 0, "tokens without a stamp", func() int { return len(r.tokensNamed(t, alloc.JobID)) })
}

func (r *proxyRig) stopAndLeaveNothing(t testing.TB, alloc *api.Allocation) {
	t.Helper()
	r.nomad.Stop(t, alloc)
	r.awaitNothingLeft(t, alloc)
}

// awaitOwnToken waits until the agent last got the service with a live token for exactly its name.
func (r *proxyRig) awaitOwnToken(t testing.TB, name string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		sent := r.toConsul.Requests(testutil.Match{Path: "/v1/agent/service/register", Contains: fmt.Sprintf(`"Name":%q`, name)})
		if len(sent) == 0 {
			return fmt.Errorf("%s has not been registered", name)
		}
		token, _, err := r.consul.Client.ACL().TokenReadSelf(&consulapi.QueryOptions{Token: sent[len(sent)-1].Token})
		if err == nil && (len(token.ServiceIdentities) != 1 || token.ServiceIdentities[0].ServiceName != name) {
			return fmt.Errorf("%s was registered with the token %q", name, token.Description)
		}
		return err
	})
}

// health returns a service's status in the catalog, or "missing".
func (r *proxyRig) health(t testing.TB, name string) string {
	t.Helper()
	checks, _, err := r.consul.Client.Health().Checks(name, nil)
	must.NoError(t, err)
	if len(checks) == 0 {
		return "missing"
	}
	return checks.AggregatedStatus()
}

func (r *proxyRig) awaitHealth(t testing.TB, name, want string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if got := r.health(t, name); got != want {
			return fmt.Errorf("the catalog says that %s is %s, not %s", name, got, want)
		}
		return nil
	})
}

func (r *proxyRig) awaitRequest(t testing.TB, match testutil.Match) {
	t.Helper()
	awaitCount(t, 1, "requests", func() int { return min(1, len(r.toConsul.Requests(match))) })
}

func (r *proxyRig) underWay(match testutil.Match) []testutil.Request {
	return slices.DeleteFunc(r.toConsul.Requests(match), func(request testutil.Request) bool { return !request.Ended.IsZero() })
}

// failureOf waits until the job's allocation has failed, and returns it with what its tasks' events say.
func (r *proxyRig) failureOf(t testing.TB, job *api.Job) (alloc *api.Allocation, events string) {
	t.Helper()
	alloc = r.nomad.AwaitAlloc(t, job, api.AllocClientStatusFailed)
	for _, state := range alloc.TaskStates {
		for _, event := range state.Events {
			events += event.DisplayMessage + "\n"
		}
	}
	return alloc, events
}

// awaitProxyHealth waits until /health has that status and all the texts, and returns its body.
func (r *proxyRig) awaitProxyHealth(t testing.TB, want int, texts ...string) (body string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		var status int
		status, body = r.page(t, "/health")
		for _, text := range texts {
			if status != want || !strings.Contains(body, text) {
				return fmt.Errorf("/health says %d %q, not %d with %q", status, body, want, text)
			}
		}
		return nil
	})
	return body
}
