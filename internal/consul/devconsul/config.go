package devconsul

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"golang.org/x/mod/semver"

	"github.com/consulhook/consulhook/internal/agentproc"
)

type config struct {
	NodeName           string      `json:"node_name"`
	Datacenter         string      `json:"datacenter"`
	PrimaryDatacenter  string      `json:"primary_datacenter,omitempty"`
	DataDir            string      `json:"data_dir"`
	BindAddr           string      `json:"bind_addr"`
	ClientAddr         string      `json:"client_addr"`
	AdvertiseAddr      string      `json:"advertise_addr"`
	DisableUpdateCheck bool        `json:"disable_update_check"`
	Server             bool        `json:"server"`
	BootstrapExpect    int         `json:"bootstrap_expect,omitempty"`
	RetryJoin          []string    `json:"retry_join,omitempty"`
	RetryJoinWAN       []string    `json:"retry_join_wan,omitempty"`
	CAFile             string      `json:"ca_file,omitempty"`
	CertFile           string      `json:"cert_file,omitempty"`
	KeyFile            string      `json:"key_file,omitempty"`
	VerifyIncoming     bool        `json:"verify_incoming_https,omitempty"`
	Ports              ports       `json:"ports"`
	Performance        performance `json:"performance"`
	ACL                acl         `json:"acl"`
}

type ports struct {
	HTTP    int `json:"http"`
	HTTPS   int `json:"https,omitempty"`
	SerfLAN int `json:"serf_lan"`
	Server  int `json:"server"`
	SerfWAN int `json:"serf_wan"`
	DNS     int `json:"dns"`
	GRPCTLS int `json:"grpc_tls,omitempty"`
}

type performance struct {
	RaftMultiplier int `json:"raft_multiplier"`
}

type acl struct {
	Enabled         bool   `json:"enabled"`
	DefaultPolicy   string `json:"default_policy"`
	ReplicateTokens bool   `json:"enable_token_replication,omitempty"`
	Tokens          tokens `json:"tokens"`
}

type tokens struct {
	Master            string `json:"master,omitempty"`
	InitialManagement string `json:"initial_management,omitempty"`
	Agent             string `json:"agent,omitempty"`
	Replication       string `json:"replication,omitempty"`
}

const portOff = -1

func (a *Agent) writeConfig() error {
	c := config{
		NodeName: a.NodeName, DataDir: a.DataDir, Datacenter: a.Datacenter,
		BindAddr: "127.0.0.1", ClientAddr: "127.0.0.1", AdvertiseAddr: "127.0.0.1",
		DisableUpdateCheck: true,
		Ports:              a.ports,
		Performance:        performance{RaftMultiplier: 1},
		ACL:                acl{Enabled: a.options.ACLs != Disabled, DefaultPolicy: "deny", Tokens: tokens{Agent: a.Management.Reveal()}},
	}
	c.Ports.DNS = portOff
	if !a.options.WAN && a.options.Primary == nil {
		c.Ports.SerfWAN = portOff
	}
	if tls := a.options.TLS; tls != nil {
		c.Ports.HTTP, c.Ports.HTTPS = portOff, c.Ports.HTTP
		c.CAFile, c.CertFile, c.KeyFile = tls.Client.CAFile, tls.CertFile, tls.KeyFile
		c.VerifyIncoming = tls.Client.CertFile != ""
	}
	if a.AtLeast("1.14") {
		c.Ports.GRPCTLS = portOff
	}
	if a.options.Server == nil {
		c.Server, c.BootstrapExpect = true, 1
	}
	switch server, primary := a.options.Server, a.options.Primary; {
	case server != nil:
		c.RetryJoin = []string{loopback(server.ports.SerfLAN)}
		c.PrimaryDatacenter = cmp.Or(server.options.Primary, server).Datacenter
	case primary != nil:
		c.PrimaryDatacenter = primary.Datacenter
		c.RetryJoinWAN = []string{loopback(primary.ports.SerfWAN)}
		c.ACL.Tokens.Replication, c.ACL.ReplicateTokens = a.Management.Reveal(), a.options.ReplicateTokens
	case a.AtLeast("1.11"):
		c.ACL.Tokens.InitialManagement = a.Management.Reveal()
	default:
		c.ACL.Tokens.Master = a.Management.Reveal()
	}
	encoded, err := json.Marshal(c)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(a.dir, "base.json"), encoded, 0o600); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(a.dir, "more.hcl"), []byte(a.options.Config), 0o600)
}

// AtLeast reports whether the agent's version is the given one, such as "1.15", or later.
func (a *Agent) AtLeast(version string) bool { return semver.Compare(a.Version, "v"+version) >= 0 }

var versionLine = regexp.MustCompile(`Consul (v\d+\.\d+\.\d+)(\S*\+ent)?`)

func versionOf(ctx context.Context, program string) (string, error) {
	cmd := exec.CommandContext(ctx, program, "version")
	cmd.Env = agentproc.Environ()
	output, err := cmd.Output()
	if ctx.Err() != nil {
		return "", context.Cause(ctx)
	}
	match := versionLine.FindSubmatch(output)
	if err != nil || match == nil {
		return "", fmt.Errorf("%s does not report a Consul version; set CONSUL_BIN to the consul program", program)
	}
	version := string(match[1])
	if semver.Compare(version, "v1.8.0") < 0 {
		return "", fmt.Errorf("%s is Consul %s, which has no jwt auth method; 1.8 or later is needed", program, version)
	}
	// Before 1.10, Consul Enterprise starts without a licence.
	needsLicence := len(match[2]) > 0 && semver.Compare(version, "v1.10.0") >= 0
	if needsLicence && os.Getenv("CONSUL_LICENSE") == "" && os.Getenv("CONSUL_LICENSE_PATH") == "" {
		return "", fmt.Errorf("%s is Consul Enterprise, which does not start without a licence; "+
			"set CONSUL_BIN to a Community Edition consul, or set CONSUL_LICENSE_PATH", program)
	}
	return version, nil
}
