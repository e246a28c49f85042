package testutil

import (
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/devconsul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
)

// ConsulOptions changes a Consul from a lone server whose ACLs are bootstrapped
// and deny by default.
type ConsulOptions struct {
	NotBootstrapped bool
	NoACLs          bool
	// NodeName defaults to "consul1".
	NodeName string
	// Join makes this a client agent of that server.
	Join *Consul
	// Datacenter defaults to that of Join, to "dc2" with a Primary, and else to "dc1".
	Datacenter string
	// WAN lets secondary datacenters join this server.
	WAN bool
	// Primary makes this the server of a secondary datacenter. The primary needs WAN.
	Primary *Consul
	// ReplicateTokens turns token replication on in a secondary datacenter.
	ReplicateTokens bool
	// TLS serves HTTPS in place of HTTP. MutualTLS also demands client certificates.
	TLS, MutualTLS bool
	// Config is more configuration, in HCL.
	Config string
}

// Consul is a real Consul agent.
type Consul struct {
	// Address is the HTTP address, as host:port.
	Address    string
	NodeName   string
	Datacenter string
	DataDir    string
	// TLS holds the CA's file and, with MutualTLS, a client certificate. It is nil for plain HTTP.
	TLS *api.TLSConfig
	// ServerCertFile and ServerKeyFile hold a certificate for 127.0.0.1 from that CA.
	ServerCertFile, ServerKeyFile string
	// CA is nil without TLS.
	CA *Authority
	// ManagementToken is empty unless the ACLs are bootstrapped.
	ManagementToken string
	// Client uses ManagementToken.
	Client *api.Client

	agent *devconsul.Agent
}

// StartConsul starts a Consul that ends with the test.
func StartConsul(t testing.TB, options ConsulOptions) *Consul {
	t.Helper()
	Program(t, "consul")
	c := &Consul{}
	settings := devconsul.Options{
		NodeName: options.NodeName, Datacenter: options.Datacenter, Config: options.Config,
		WAN: options.WAN, ReplicateTokens: options.ReplicateTokens,
	}
	if options.NotBootstrapped {
		settings.ACLs = devconsul.NotBootstrapped
	}
	if options.NoACLs {
		settings.ACLs = devconsul.Disabled
	}
	if options.Join != nil {
		settings.Server = options.Join.agent
	}
	if options.Primary != nil {
		settings.Primary = options.Primary.agent
	}
	if options.TLS || options.MutualTLS {
		dir := t.TempDir()
		c.CA = NewAuthority(t, dir, "ca.consul")
		c.TLS = &api.TLSConfig{CAFile: c.CA.File}
		if options.MutualTLS {
			c.TLS.CertFile, c.TLS.KeyFile = c.CA.Issue(t, dir, "cli.consul")
		}
		c.ServerCertFile, c.ServerKeyFile = c.CA.Issue(t, dir, "localhost")
		settings.TLS = &devconsul.TLS{CertFile: c.ServerCertFile, KeyFile: c.ServerKeyFile, Client: *c.TLS}
	}
	agent, err := devconsul.Start(t.Context(), settings)
	must.NoError(t, err)
	t.Cleanup(func() { must.NoError(t, agent.Close()) })
	c.Address, c.NodeName, c.Datacenter, c.DataDir = agent.Address, agent.NodeName, agent.Datacenter, agent.DataDir
	c.ManagementToken, c.agent = agent.Management.Reveal(), agent
	c.Client = c.ClientWith(t, c.ManagementToken)
	return c
}

// Config returns client settings for this agent, with the given token.
func (c *Consul) Config(token string) *api.Config {
	return c.agent.Config(redact.NewSecret(token))
}

// Env returns the variables that point a program at this agent, with the given token.
func (c *Consul) Env(token string) []string {
	env := []string{"CONSUL_HTTP_ADDR=" + c.Config(token).Scheme + "://" + c.Address, "CONSUL_HTTP_TOKEN=" + token}
	if c.TLS != nil {
		env = append(env, "CONSUL_CACERT="+c.TLS.CAFile, "CONSUL_CLIENT_CERT="+c.TLS.CertFile, "CONSUL_CLIENT_KEY="+c.TLS.KeyFile)
	}
	return env
}

// Version returns the agent's version, such as "1.8.7".
func (c *Consul) Version() string { return strings.TrimPrefix(c.agent.Version, "v") }

// AtLeast reports whether the agent's version is the given one, such as "1.15", or later.
func (c *Consul) AtLeast(version string) bool { return c.agent.AtLeast(version) }

// ClientWith returns a client that uses the given token.
func (c *Consul) ClientWith(t testing.TB, token string) *api.Client {
	t.Helper()
	client, err := api.NewClient(c.Config(token))
	must.NoError(t, err)
	return client
}

// Kill ends the agent as a crash would.
func (c *Consul) Kill() { c.agent.Kill() }

// LengthenLog gives the server so much to replay that a restart takes a while.
func (c *Consul) LengthenLog(t testing.TB) {
	t.Helper()
	var writes errgroup.Group
	writes.SetLimit(16)
	for i := range 4000 {
		writes.Go(func() error {
			var ops api.TxnOps
			for j := range 64 {
				ops = append(ops, &api.TxnOp{KV: &api.KVTxnOp{Verb: api.KVSet, Key: fmt.Sprint("filler/", i, "/", j)}})
			}
			_, _, _, err := c.Client.Txn().Txn(ops, nil)
			return err
		})
	}
	must.NoError(t, writes.Wait())
}

// Wipe kills the agent and removes its data.
func (c *Consul) Wipe(t testing.TB) {
	t.Helper()
	c.Kill()
	must.NoError(t, os.RemoveAll(c.DataDir))
}

// Resume starts a killed agent again, on the same ports.
func (c *Consul) Resume(t testing.TB) {
	t.Helper()
	must.NoError(t, c.agent.Resume(t.Context()))
}

// NewToken returns the secret of a new token that has the given rules.
func (c *Consul) NewToken(t testing.TB, rules string) string {
	t.Helper()
	secret, err := c.agent.NewToken(t.Context(), "test-"+rand.Text(), rules)
	must.NoError(t, err)
	return secret.Reveal()
}

// NodeToken returns a token with a Nomad client's permissions, which include no acl rule.
func (c *Consul) NodeToken(t testing.TB) string {
	t.Helper()
	return c.NewToken(t, devconsul.NodeRules)
}

// Trust describes an auth method for workload identities.
type Trust struct {
	// Method defaults to "nomad-workloads".
	Method string
	// One of PublicKey (PEM) and JWKSURL is required.
	PublicKey   string
	JWKSURL     string
	JWKSCACert  string
	MaxTokenTTL time.Duration
	// Namespaces are the Nomad namespaces whose tasks get a role, besides "default".
	Namespaces []string
}

// Trust creates an auth method with the usual binding rules and task roles.
func (c *Consul) Trust(t testing.TB, trust Trust) {
	t.Helper()
	config := workloadauth.NomadConfig()
	config.JWKSURL, config.JWKSCACert = trust.JWKSURL, trust.JWKSCACert
	if trust.PublicKey != "" {
		config.JWTValidationPubKeys = []string{trust.PublicKey}
	}
	if trust.Method == "" {
		trust.Method = "nomad-workloads"
	}
	method, err := config.Method(trust.Method)
	must.NoError(t, err)
	method.MaxTokenTTL = trust.MaxTokenTTL
	must.NoError(t, c.agent.Trust(t.Context(), method, append([]string{"default"}, trust.Namespaces...)...))
}

// LoginTokens asks Consul for all tokens that came from a login.
func (c *Consul) LoginTokens(t testing.TB) []*api.ACLTokenListEntry {
	t.Helper()
	var tokens []*api.ACLTokenListEntry
	// A new leader refuses consistent reads for a moment.
	Eventually(t, func() (err error) {
		tokens, _, err = c.Client.ACL().TokenList(&api.QueryOptions{RequireConsistent: true})
		return err
	})
	return slices.DeleteFunc(tokens, func(token *api.ACLTokenListEntry) bool { return token.AuthMethod == "" })
}

// TokensOf asks Consul for the tokens whose stamp names the allocation. Those of
// stock Nomad name none.
func (c *Consul) TokensOf(t testing.TB, allocID string) []*api.ACLTokenListEntry {
	t.Helper()
	return slices.DeleteFunc(c.LoginTokens(t), func(token *api.ACLTokenListEntry) bool {
		stamp, ok := consultoken.ParseStamp(token.Description)
		return !ok || stamp.AllocID != allocID
	})
}

// InstancesOf asks the catalog for the IDs of the allocation's instances on this
// agent's node, sorted.
func (c *Consul) InstancesOf(t testing.TB, allocID string) []string {
	t.Helper()
	node, _, err := c.Client.Catalog().NodeServiceList(c.NodeName, &api.QueryOptions{RequireConsistent: true})
	must.NoError(t, err)
	must.NotNil(t, node)
	must.NotNil(t, node.Node, must.Sprint("the node is gone from the catalog"))
	var ids []string
	for _, service := range node.Services {
		if strings.HasPrefix(service.ID, "_nomad-task-"+allocID+"-") {
			ids = append(ids, service.ID)
		}
	}
	slices.Sort(ids)
	return ids
}
