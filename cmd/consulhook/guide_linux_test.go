package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/testutil"
)

// guideNode is a client node on which an operator types the commands of docs/production.md into one
// shell. Only the paths and addresses are changed, and the test stands in for systemd.
type guideNode struct {
	*proxyRig
	local  *strings.Replacer
	blocks map[string][]string
	units  map[string]*process

	typed   io.Writer
	printed *bufio.Scanner
}

const (
	guideSystemctl = "<systemctl> "
	guideDone      = "<done>"
)

func startGuideNode(t *testing.T) *guideNode {
	t.Helper()
	root, consul := shortTempDir(t), testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true})
	g := &guideNode{proxyRig: &proxyRig{consul: consul, nodeToken: consul.NodeToken(t)}, units: map[string]*process{}}
	must.NoError(t, os.MkdirAll(root+"/etc/nomad.d/tls", 0o700))
	must.NoError(t, os.MkdirAll(root+"/etc/consul.d/tls", 0o700))
	g.server = testutil.StartNomad(t, testutil.NomadOptions{ACLs: true, MutualTLS: true})
	g.nomad = testutil.StartNomad(t, testutil.NomadOptions{Join: g.server, ConsulAddress: consul.Address, ConsulTLS: consul.TLS, ConsulToken: g.nodeToken})
	consul.Trust(t, testutil.Trust{PublicKey: g.server.PublicKey(t)})
	for name, file := range map[string]string{
		"consul.d/tls/ca.pem": consul.TLS.CAFile, "consul.d/tls/agent.pem": consul.ServerCertFile, "consul.d/tls/agent-key.pem": consul.ServerKeyFile,
		"nomad.d/tls/ca.pem": g.nomad.TLS.CACert, "nomad.d/tls/client.pem": g.nomad.TLS.ClientCert, "nomad.d/tls/client-key.pem": g.nomad.TLS.ClientKey,
	} {
		must.NoError(t, os.Symlink(file, filepath.Join(root, "etc", name)))
	}
	checkout, err := filepath.Abs("../..")
	must.NoError(t, err)
	must.NoError(t, agentproc.OnFreePorts(4, func(ports []int) error {
		at := func(i int) string { return fmt.Sprint("127.0.0.1:", ports[i]) }
		g.metrics = at(1)
		g.local = strings.NewReplacer(
			"/etc/", root+"/etc/", "/var/lib/", root+"/", "/usr/share/consulhook", checkout, "/opt/nomad/data", g.nomad.DataDir,
			"127.0.0.1:8501", consul.Address, "https://127.0.0.1:4646", g.nomad.Address,
			"127.0.0.1:8510", at(0), "127.0.0.1:9465", at(1), "127.0.0.1:9464", at(2), "127.0.0.1:8512", at(3), "127.0.0.1:8503", freeAddress(t), "--grace 2m", "--grace 0s")
		return nil
	}))
	g.readGuide(t)
	g.startShell(t)
	return g
}

// readGuide keeps the shell blocks of each section, by the first word of its heading.
func (g *guideNode) readGuide(t *testing.T) {
	t.Helper()
	g.blocks = map[string][]string{}
	for _, section := range strings.Split(bootstrapRead(t, "../../docs/production.md"), "\n## ")[1:] {
		for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
			step := strings.Fields(section)[0]
			g.blocks[step] = append(g.blocks[step], g.local.Replace(block[1]))
		}
	}
	t.Cleanup(func() {
		for step, blocks := range g.blocks {
			must.True(t, t.Failed() || len(blocks) == 0, must.Sprintf("the test does not follow all of step %s", step))
		}
	})
}

func (g *guideNode) startShell(t *testing.T) {
	t.Helper()
	shell := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail")
	shell.Env = append(baseEnv(t), "CONSUL_HTTP_TOKEN="+g.consul.ManagementToken, "NOMAD_TOKEN="+g.nomad.ManagementToken, "NODE_TOKEN="+g.nodeToken)
	var err error
	g.typed, err = shell.StdinPipe()
	must.NoError(t, err)
	output, err := shell.StdoutPipe()
	must.NoError(t, err)
	shell.Stderr, g.printed = shell.Stdout, bufio.NewScanner(output)
	must.NoError(t, shell.Start())
	t.Cleanup(func() { _ = shell.Wait() }) // The test's end kills it.
	fmt.Fprintln(g.typed, g.local.Replace(`consulhook() { [ "$1" != status ] || [ "${2-}" = --all ] || set -- "$@" --state-dir /var/lib/consulhook; command consulhook "$@"; }`))
	fmt.Fprintf(g.typed, `consul() { "$CONSUL_BIN" "$@"; }; nomad() { "$NOMAD_BIN" "$@"; }; systemctl() { echo "%s$*"; read -r; }`+"\n", guideSystemctl)
}

// follow types the step's next block, and returns what it printed. Any command that fails ends the shell.
func (g *guideNode) follow(t *testing.T, step string) (output string) {
	t.Helper()
	block := g.blocks[step][0]
	g.blocks[step] = g.blocks[step][1:]
	// The braces make the shell read the whole block before systemctl reads its answer.
	fmt.Fprintf(g.typed, "{\n%secho; echo '%s'\n}\n", block, guideDone)
	for g.printed.Scan() {
		line := g.printed.Text()
		if line == guideDone {
			return output
		}
		if command, found := strings.CutPrefix(line, guideSystemctl); found {
			g.systemctl(t, strings.Fields(command))
			fmt.Fprintln(g.typed)
		}
		output += line + "\n"
	}
	t.Fatalf("this failed:\n%s\nIt printed:\n%s", block, output)
	return output
}

func (g *guideNode) systemctl(t *testing.T, args []string) {
	t.Helper()
	unit := args[len(args)-1]
	if unit == "nomad" {
		// The agent's own settings are in another folder, and a second folder would bring its defaults along.
		files, err := filepath.Glob(g.local.Replace("/etc/nomad.d/*.hcl"))
		must.NoError(t, err)
		g.restartNomad(t, func(options *testutil.NomadOptions) { options.ConfigFiles = files })
		return
	}
	if running := g.units[unit]; running != nil {
		if args[0] == "reload" {
			reloads := func() int { return strings.Count(running.output(), "on SIGHUP") }
			before := reloads()
			running.signal(t, syscall.SIGHUP)
			awaitCount(t, before+1, "reloads", reloads)
			return
		}
		running.signal(t, syscall.SIGTERM)
		running.mustExit(t, 0)
	}
	if args[0] != "disable" {
		env, command := readUnit(t, "../../examples/systemd/"+unit+".service", g.local)
		g.units[unit] = start(t, env, command[1:]...)
		g.units[unit].awaitOutput(t, "serving /metrics")
	}
}

func TestTheProductionGuide(t *testing.T) {
	t.Parallel()
	g := startGuideNode(t)
	old := g.nomad.Run(t, newProxyJob("a").withTemplate(t, g.proxyRig).String())
	g.awaitInstances(t, old, 1)
	leak := &consulapi.ACLLoginParams{
		AuthMethod: "nomad-workloads", BearerToken: g.taskFile(old, "secrets/nomad_consul_default.jwt"),
		Meta: map[string]string{"requested_by": "nomad_task_leaked"},
	}
	_, _, err := g.consul.Client.ACL().Login(leak, nil)
	must.NoError(t, err)

	g.follow(t, "Before")
	must.StrContains(t, g.follow(t, "1."), "Errors: 0")

	g.follow(t, "2.")
	must.StrContains(t, g.follow(t, "2."), "Errors: 0")
	deployed := g.nomad.Run(t, newProxyJob("a").withTemplate(t, g.proxyRig).String())
	status := g.follow(t, "2.")
	must.StrContains(t, status, g.consul.TokensOf(t, deployed.ID)[0].AccessorID)
	must.StrNotContains(t, status, "(fallback)")

	g.follow(t, "4.")
	must.StrContains(t, g.follow(t, "4."), "1 dead")
	must.Len(t, 1, g.tokensNamed(t, "leaked"))
	g.follow(t, "4.")
	awaitCount(t, 0, "leaked tokens", func() int { return len(g.tokensNamed(t, "leaked")) })
	g.follow(t, "5.")

	g.follow(t, "6.")
	must.StrContains(t, g.follow(t, "6."), "Errors: 0")
	_, _, err = g.consul.ClientWith(t, g.nodeToken).ACL().TokenReadSelf(nil)
	must.Error(t, err)
	g.stopAndLeaveNothing(t, g.nomad.Run(t, newProxyJob("a").String()))
	must.StrNotContains(t, g.units["consulhook-proxy"].output(), "did not show the proxy's Consul token")

	renewed := time.Now().Add(time.Hour)
	g.nomad.CA.IssueUntil(t, filepath.Dir(g.nomad.TLS.ClientCert), "client.global.nomad", renewed)
	must.StrContains(t, g.follow(t, "7."), fmt.Sprintf(`use="nomad-rpc-cert"} %g`, float64(renewed.Unix())))

	g.follow(t, "8.")
	for _, alloc := range []*api.Allocation{old, deployed} {
		g.awaitRendered(t, alloc, "after the upgrade")
		current, _, err := g.nomad.Client.Allocations().Info(alloc.ID, nil)
		must.NoError(t, err)
		must.Eq(t, api.AllocClientStatusRunning, current.ClientStatus)
		must.Zero(t, current.TaskStates[alloc.JobID].Restarts)
		must.Len(t, 2, g.tokensNamed(t, alloc.JobID))
	}

	hit := g.nomad.Run(t, newProxyJob().String())
	fmt.Fprintf(g.typed, "ALLOC=%s ACCESSOR=%s\n", hit.ID, g.consul.TokensOf(t, hit.ID)[0].AccessorID)
	whose := g.follow(t, "Incidents")
	must.StrContains(t, whose, hit.ID)
	must.StrContains(t, whose, "default/"+hit.JobID)
	g.follow(t, "Incidents")
	g.awaitTokens(t, hit, 0)
	must.StrContains(t, g.follow(t, "Incidents"), " healthy ")

	method, _, err := g.consul.Client.ACL().AuthMethodRead("nomad-workloads", nil)
	must.NoError(t, err)
	method.Description, method.MaxTokenTTL = "Managed by consulhook bootstrap", time.Hour
	_, _, err = g.consul.Client.ACL().AuthMethodUpdate(method, nil)
	must.NoError(t, err)
	g.follow(t, "9.")
	g.follow(t, "9.")
	must.SliceEmpty(t, g.consul.TokensOf(t, deployed.ID))
	must.SliceEmpty(t, g.consul.InstancesOf(t, deployed.ID))
	g.awaitInstances(t, g.nomad.Run(t, newProxyJob("a").String()), 1)
	for _, token := range g.consul.LoginTokens(t) {
		must.Nil(t, token.ExpirationTime)
	}
	services, err := g.consul.Client.Agent().ServicesWithFilter(`Service == "` + fleet.Service + `"`)
	must.NoError(t, err)
	must.MapEmpty(t, services)
}
