// Package devconsul runs a throwaway Consul agent on loopback.
package devconsul

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/internal/redact"
)

// ACLMode says how far an agent's ACL system is set up.
type ACLMode int

// The ACL modes. Where ACLs are on, the default policy is deny.
const (
	Bootstrapped ACLMode = iota
	NotBootstrapped
	Disabled
)

// Options changes the agent from a lone, bootstrapped server.
type Options struct {
	ACLs ACLMode
	// NodeName defaults to "consul1".
	NodeName string
	// Server makes this a client agent that joins it.
	Server *Agent
	// Datacenter defaults to that of Server, to "dc2" with a Primary, and else to "dc1".
	Datacenter string
	// WAN lets secondary datacenters join this server.
	WAN bool
	// Primary makes this the server of a secondary datacenter.
	Primary         *Agent
	ReplicateTokens bool
	// TLS makes the agent serve HTTPS in place of HTTP.
	TLS *TLS
	// Config is more configuration, in HCL.
	Config string
}

// TLS names the files for HTTPS.
type TLS struct {
	CertFile, KeyFile string
	// Client is what a client needs. If it has a certificate, the agent demands one.
	Client api.TLSConfig
}

// Agent is a running Consul agent.
type Agent struct {
	// Address is the HTTP address, as host:port.
	Address    string
	NodeName   string
	Datacenter string
	DataDir    string
	// Version is such as "v1.8.7".
	Version string
	// Management is empty unless the ACLs are bootstrapped.
	Management redact.Secret

	options Options
	program string
	dir     string
	ports   ports
	process *agentproc.Process
	http    *http.Client
}

// Start runs an agent in a temporary folder, and returns once it takes requests.
func Start(ctx context.Context, options Options) (*Agent, error) {
	path, err := agentproc.Find("consul")
	if err != nil {
		return nil, err
	}
	version, err := versionOf(ctx, path)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{MaxIdleConnsPerHost: consultoken.DefaultMaxInFlight}
	if options.TLS != nil {
		if transport.TLSClientConfig, err = api.SetupTLSConfig(&options.TLS.Client); err != nil {
			return nil, err
		}
	}
	dir, err := os.MkdirTemp("", "consulhook-consul-")
	if err != nil {
		return nil, err
	}
	a := &Agent{
		NodeName: cmp.Or(options.NodeName, "consul1"), DataDir: filepath.Join(dir, "data"),
		Datacenter: cmp.Or(options.Datacenter, "dc1"), Version: version,
		options: options, program: path, dir: dir, http: &http.Client{Transport: community{transport}},
	}
	switch {
	case options.Server != nil:
		a.Management, a.Datacenter = options.Server.Management, options.Server.Datacenter
	case options.Primary != nil:
		a.Management, a.Datacenter = options.Primary.Management, cmp.Or(options.Datacenter, "dc2")
	case options.ACLs == Bootstrapped:
		a.Management = redact.NewSecret(uuid.NewString())
	}
	err = agentproc.OnFreePorts(4, func(free []int) error {
		a.ports = ports{HTTP: free[0], SerfLAN: free[1], Server: free[2], SerfWAN: free[3]}
		a.Address = loopback(a.ports.HTTP)
		if err := a.writeConfig(); err != nil {
			return err
		}
		return a.Resume(ctx)
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("starting Consul: %w", err), a.Close())
	}
	return a, nil
}

func loopback(port int) string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(port)) }

// Config returns client settings for this agent, with the given token.
func (a *Agent) Config(token redact.Secret) *api.Config {
	// With its own HTTP client, it takes no TLS settings from the environment.
	config := &api.Config{Address: a.Address, Scheme: "http", Token: token.Reveal(), HttpClient: a.http}
	if a.options.TLS != nil {
		config.Scheme, config.TLSConfig = "https", a.options.TLS.Client
	}
	return config
}

// community drops the namespace and partition that a job, a node or the
// environment may name. Community Consul has neither, and refuses both.
type community struct{ *http.Transport }

func (c community) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	query := request.URL.Query()
	query.Del("ns")
	query.Del("partition")
	request.URL.RawQuery = query.Encode()
	return c.Transport.RoundTrip(request)
}

// Kill ends the agent as a crash would, and keeps its data.
func (a *Agent) Kill() {
	if a.process != nil {
		a.process.Kill()
	}
	a.http.CloseIdleConnections()
}

// Resume starts a killed agent again, on the same ports.
func (a *Agent) Resume(ctx context.Context) (err error) {
	client, err := api.NewClient(a.Config(a.Management))
	if err != nil {
		return err
	}
	cmd := exec.Command(a.program, "agent", "-config-dir", a.dir)
	cmd.Env = agentproc.Environ()
	a.process, err = agentproc.Start(ctx, cmd, filepath.Join(a.dir, "agent.log"), func(ctx context.Context) error {
		return a.ready(ctx, client)
	})
	return err
}

// Close ends the agent and removes its files.
func (a *Agent) Close() error {
	a.Kill()
	return os.RemoveAll(a.dir)
}

func (a *Agent) ready(ctx context.Context, client *api.Client) error {
	options := new(api.QueryOptions).WithContext(ctx)
	// Unlike the calls below, this one does not block while there is no leader.
	if leader, err := client.Status().LeaderWithQueryOptions(options); err != nil || leader == "" {
		return cmp.Or(err, errors.New("there is no leader"))
	}
	if a.options.ACLs != Disabled {
		_, _, err := client.ACL().TokenReadSelf(options)
		if cause := consultoken.Classify(err); a.options.ACLs == NotBootstrapped && !cause.Temporary() {
			return nil
		}
		if err != nil {
			return err
		}
	}
	if a.options.ReplicateTokens {
		status, _, err := client.ACL().Replication(options)
		if err != nil || status.ReplicatedTokenIndex == 0 {
			return cmp.Or(err, errors.New("no token has been replicated"))
		}
	}
	node, _, err := client.Catalog().Node(a.NodeName, options)
	if err == nil && node == nil {
		return errors.New("the agent's node is not in the catalog")
	}
	return err
}
