package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/internal/program"
)

// NomadOptions changes a Nomad from one agent that is both server and client,
// with the raw_exec driver, default Consul identities, and no ACLs or TLS.
type NomadOptions struct {
	// ConsulAddress is a Consul's or a proxy's host:port. Without one, the agent has no Consul.
	ConsulAddress string
	ConsulToken   string
	// NoDefaultIdentities leaves service_identity and task_identity out.
	NoDefaultIdentities bool
	ACLs                bool
	// MutualTLS demands client certificates for RPC and HTTP.
	MutualTLS bool
	// Region defaults to "global".
	Region string
	// ConfigFiles are loaded after the base configuration, and Config (HCL) after them.
	ConfigFiles []string
	Config      string
}

// Nomad is a real Nomad agent.
type Nomad struct {
	// Address is the URL of the HTTP API. RPCAddress and SerfAddress are host:port.
	Address     string
	RPCAddress  string
	SerfAddress string
	Region      string
	DataDir     string
	NodeID      string
	// ManagementToken is empty without ACLs.
	ManagementToken string
	// TLS holds the node's certificate files. It is nil without MutualTLS.
	TLS *api.TLSConfig
	// Client uses ManagementToken.
	Client *api.Client

	options NomadOptions
	dir     string
	process *agentproc.Process
	killed  bool
}

// StartNomad starts a Nomad whose jobs, processes and mounts end with the test.
// Start its Consul first, and trust [Nomad.JWKSURL] afterwards.
func StartNomad(t testing.TB, options NomadOptions) *Nomad {
	t.Helper()
	// Not t.TempDir: its long paths do not fit the address of a task's API socket.
	dir, err := os.MkdirTemp("", "n")
	must.NoError(t, err)
	n := &Nomad{Region: cmp.Or(options.Region, "global"), DataDir: filepath.Join(dir, "d"), options: options, dir: dir}
	t.Cleanup(func() { n.close(t) })
	// Tasks may run as another user.
	must.NoError(t, os.Chmod(dir, 0o711))
	scheme := "http"
	if options.MutualTLS {
		scheme, n.TLS = "https", writeNomadCertificates(t, dir, n.Region)
	}
	must.NoError(t, agentproc.OnFreePorts(3, func(ports []int) error {
		n.Address = fmt.Sprintf("%s://127.0.0.1:%d", scheme, ports[0])
		n.RPCAddress, n.SerfAddress = fmt.Sprintf("127.0.0.1:%d", ports[1]), fmt.Sprintf("127.0.0.1:%d", ports[2])
		n.writeConfig(t, ports)
		return n.start(t)
	}))
	return n
}

// JWKSURL returns the address of Nomad's public keys.
func (n *Nomad) JWKSURL() string { return n.Address + "/.well-known/jwks.json" }

// ClientWith returns a client that uses the given token.
func (n *Nomad) ClientWith(t testing.TB, token string) *api.Client {
	t.Helper()
	client, err := api.NewClient(&api.Config{Address: n.Address, SecretID: token, TLSConfig: n.TLS})
	must.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

// Env returns the variables that point a Nomad client program at this agent.
func (n *Nomad) Env() []string {
	env := []string{"NOMAD_ADDR=" + n.Address}
	if n.ManagementToken != "" {
		env = append(env, "NOMAD_TOKEN="+n.ManagementToken)
	}
	if n.TLS != nil {
		env = append(env, "NOMAD_CACERT="+n.TLS.CACert, "NOMAD_CLIENT_CERT="+n.TLS.ClientCert, "NOMAD_CLIENT_KEY="+n.TLS.ClientKey)
	}
	return env
}

// Kill ends the agent as a crash would. Its tasks run on.
func (n *Nomad) Kill() {
	if n.killed = true; n.process != nil {
		n.process.Kill()
	}
}

// Resume starts a killed agent again, on the same ports.
func (n *Nomad) Resume(t testing.TB) {
	t.Helper()
	must.NoError(t, n.start(t))
}

func (n *Nomad) start(t testing.TB) error {
	path, err := program.Find("nomad")
	if err != nil {
		return err
	}
	args := []string{"agent", "-config", filepath.Join(n.dir, "base.hcl")}
	for _, file := range n.options.ConfigFiles {
		args = append(args, "-config", file)
	}
	cmd := exec.Command(path, append(args, "-config", filepath.Join(n.dir, "more.hcl"))...)
	cmd.Env = append(agentproc.Environ(), n.marker())
	n.Client = n.ClientWith(t, n.ManagementToken)
	log, tooEarly := filepath.Join(n.dir, "agent.log"), false
	n.process, err = agentproc.Start(t.Context(), cmd, log, func(ctx context.Context) error {
		err := n.ready(ctx)
		if errors.Is(err, errNoNode) {
			text, _ := os.ReadFile(log)
			if tooEarly = strings.Contains(string(text), "keyring has not been initialized"); tooEarly {
				return nil
			}
		}
		return err
	})
	// A client that registers before the server has its key waits 15 to 30 s to
	// try again. A restart is quicker.
	if err == nil && tooEarly {
		n.process.Kill()
		if err := os.Remove(log); err != nil {
			return err
		}
		return n.start(t)
	}
	n.killed = err != nil
	return err
}

var errNoNode = errors.New("no node is ready")

// marker is inherited by every process that the agent starts.
func (n *Nomad) marker() string { return "CONSULHOOK_TEST_AGENT=" + n.dir }

func (n *Nomad) ready(ctx context.Context) error {
	options := (&api.QueryOptions{AllowStale: true}).WithContext(ctx)
	var leader string
	if _, err := n.Client.Raw().Query("/v1/status/leader", &leader, options); err != nil || leader == "" {
		return cmp.Or(err, errors.New("there is no leader"))
	}
	if n.options.ACLs && n.ManagementToken == "" {
		token, _, err := n.Client.ACLTokens().Bootstrap(new(api.WriteOptions).WithContext(ctx))
		if err != nil {
			return err
		}
		n.ManagementToken = token.SecretID
		n.Client.SetSecretID(token.SecretID)
	}
	var keys struct{ Keys []struct{ Kid string } }
	if _, err := n.Client.Raw().Query("/.well-known/jwks.json", &keys, options); err != nil || len(keys.Keys) == 0 {
		return cmp.Or(err, errors.New("there is no signing key"))
	}
	nodes, _, err := n.Client.Nodes().List(options)
	if err != nil || len(nodes) == 0 || nodes[0].Status != api.NodeStatusReady {
		return cmp.Or(err, errNoNode)
	}
	n.NodeID = nodes[0].ID
	return nil
}

func (n *Nomad) close(t testing.TB) {
	if n.process != nil && t.Failed() {
		t.Logf("the end of Nomad's log:\n%s", n.process.LogTail())
	}
	if n.process != nil && !n.killed {
		if err := poll(20*time.Second, n.stopJobs); err != nil {
			t.Logf("stopping Nomad's jobs: %v", err)
		}
	}
	n.Kill()
	test.NoError(t, removeLeftovers(n.marker(), n.dir))
	test.NoError(t, poll(5*time.Second, func() error { return os.RemoveAll(n.dir) }))
}

// stopJobs returns nil once no task runs.
func (n *Nomad) stopJobs() error {
	allocs, _, err := n.Client.Allocations().List(&api.QueryOptions{Namespace: "*"})
	var running []string
	for _, alloc := range allocs {
		if alloc.ClientStatus != api.AllocClientStatusRunning && alloc.ClientStatus != api.AllocClientStatusPending {
			continue
		}
		running = append(running, alloc.Name)
		if alloc.DesiredStatus == api.AllocDesiredStatusRun {
			options := &api.DeregisterOptions{NoShutdownDelay: true}
			_, _, err = n.Client.Jobs().DeregisterOpts(alloc.JobID, options, &api.WriteOptions{Namespace: alloc.Namespace})
		}
	}
	if err == nil && len(running) > 0 {
		return fmt.Errorf("still running: %s", strings.Join(running, ", "))
	}
	return err
}
