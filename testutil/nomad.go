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

	consul "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
)

// NomadOptions changes a Nomad from one agent that is both server and client,
// with the raw_exec driver, default Consul identities, and no ACLs or TLS.
type NomadOptions struct {
	// ConsulAddress is a Consul's or a proxy's host:port. Without one, the agent has no Consul.
	ConsulAddress string
	ConsulToken   string
	// ConsulTLS makes the agent reach Consul over HTTPS. See [Consul.TLS].
	ConsulTLS *consul.TLSConfig
	// ConsulConfig is more HCL for the consul block, such as timeout or service_auth_method.
	ConsulConfig string
	// NoDefaultIdentities leaves service_identity and task_identity out.
	NoDefaultIdentities bool
	ACLs                bool
	// MutualTLS demands client certificates for RPC and HTTP.
	MutualTLS bool
	// Region defaults to "global".
	Region string
	// NodeName defaults to "nomad1", or to "nomad2" with Join.
	NodeName string
	// Join makes this a client-only agent of that server, with its region, ACLs and TLS.
	Join *Nomad
	// Primary makes this another region that is federated with that one, and has
	// its ACLs and TLS. Region then defaults to "west".
	Primary *Nomad
	// ConfigFiles are loaded after the base configuration, and Config (HCL) after them.
	ConfigFiles []string
	Config      string
	// BeforeStart is called once the agent's addresses and data folder are chosen.
	// It is called again if a port turns out to be taken.
	BeforeStart func(*Nomad)
}

// Nomad is a real Nomad agent.
type Nomad struct {
	// CA is nil without TLS.
	CA *Authority
	// Address is the URL of the HTTP API. RPCAddress and SerfAddress are host:port.
	Address     string
	RPCAddress  string
	SerfAddress string
	Region      string
	DataDir     string
	NodeID      string
	NodeName    string
	// ManagementToken is empty without ACLs.
	ManagementToken string
	// TLS holds the node's certificate files. It is nil without MutualTLS.
	TLS *api.TLSConfig
	// CLITLS is the same with an operator's certificate, which Nomad takes for HTTP but not for RPC.
	CLITLS *api.TLSConfig
	// Client uses ManagementToken.
	Client *api.Client

	options  NomadOptions
	program  string
	dir      string
	ports    []int
	agentTLS *api.TLSConfig
	process  *agentproc.Process
	killed   bool
}

// StartNomad starts a Nomad whose jobs, processes and mounts end with the test.
// Start its Consul first, and trust [Nomad.JWKSURL] afterwards.
func StartNomad(t testing.TB, options NomadOptions) *Nomad {
	t.Helper()
	program := Program(t, "nomad")
	// Not t.TempDir: its long paths do not fit the address of a task's API socket.
	dir, err := os.MkdirTemp("", "n")
	must.NoError(t, err)
	n := &Nomad{DataDir: filepath.Join(dir, "d"), options: options, program: program, dir: dir}
	n.takePlaceInCluster()
	t.Cleanup(func() { n.close(t) })
	// Tasks may run as another user.
	must.NoError(t, os.Chmod(dir, 0o711))
	if os.Getenv("CONSUL_BIN") != "" {
		// For a sidecar or a gateway, Nomad runs the consul program on its PATH.
		path, err := filepath.Abs(Program(t, "consul"))
		must.NoError(t, err)
		must.NoError(t, os.Symlink(path, filepath.Join(dir, "consul")))
	}
	scheme := "http"
	if n.options.MutualTLS {
		scheme = "https"
		n.writeCertificates(t)
	}
	must.NoError(t, agentproc.OnFreePorts(3, func(ports []int) error {
		n.Address = fmt.Sprintf("%s://127.0.0.1:%d", scheme, ports[0])
		n.RPCAddress, n.SerfAddress = fmt.Sprintf("127.0.0.1:%d", ports[1]), fmt.Sprintf("127.0.0.1:%d", ports[2])
		n.ports = ports
		if n.writeConfig(t); options.BeforeStart != nil {
			options.BeforeStart(n)
		}
		return n.start(t)
	}))
	return n
}

// takePlaceInCluster names the agent, and copies what it shares with the agent that it joins.
func (n *Nomad) takePlaceInCluster() {
	region, name := "global", "nomad1"
	if n.options.Join != nil {
		region, name = n.options.Join.Region, "nomad2"
	} else if n.options.Primary != nil {
		region = "west"
	}
	n.Region, n.NodeName = cmp.Or(n.options.Region, region), cmp.Or(n.options.NodeName, name)
	if other := cmp.Or(n.options.Join, n.options.Primary); other != nil {
		n.options.ACLs, n.options.MutualTLS = other.options.ACLs, other.options.MutualTLS
		n.ManagementToken, n.CA = other.ManagementToken, other.CA
	}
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

// Reconfigure changes the Consul settings or the extra configuration that the
// next [Nomad.Resume] starts the agent with.
func (n *Nomad) Reconfigure(t testing.TB, change func(*NomadOptions)) {
	t.Helper()
	change(&n.options)
	n.writeConfig(t)
}

// Resume starts a killed agent again, on the same ports.
func (n *Nomad) Resume(t testing.TB) {
	t.Helper()
	must.NoError(t, n.start(t))
}

func (n *Nomad) start(t testing.TB) error {
	args := []string{"agent", "-config", filepath.Join(n.dir, "base.hcl")}
	for _, file := range n.options.ConfigFiles {
		args = append(args, "-config", file)
	}
	cmd := exec.Command(n.program, append(args, "-config", filepath.Join(n.dir, "more.hcl"))...)
	cmd.Env = append(agentproc.Environ(), n.marker(), "PATH="+n.dir+string(os.PathListSeparator)+os.Getenv("PATH"))
	n.Client = n.ClientWith(t, n.ManagementToken)
	log, tooEarly := filepath.Join(n.dir, "agent.log"), false
	var err error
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
	var self api.AgentSelf
	if _, err := n.Client.Raw().Query("/v1/agent/self", &self, options); err != nil {
		return err
	}
	n.NodeID = self.Stats["client"]["node_id"]
	if node, _, err := n.Client.Nodes().Info(n.NodeID, options); err != nil || node.Status != api.NodeStatusReady {
		return errors.Join(errNoNode, err)
	}
	if primary := n.options.Primary; primary != nil {
		_, _, err := n.Client.Nodes().List((&api.QueryOptions{Region: primary.Region}).WithContext(ctx))
		return err
	}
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

// stopJobs returns nil once no task runs on this node.
func (n *Nomad) stopJobs() error {
	allocs, _, err := n.Client.Allocations().List(&api.QueryOptions{Namespace: "*"})
	var running []string
	for _, alloc := range allocs {
		if alloc.NodeID != n.NodeID || alloc.ClientStatus != api.AllocClientStatusRunning && alloc.ClientStatus != api.AllocClientStatusPending {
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
