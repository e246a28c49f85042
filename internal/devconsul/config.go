package devconsul

import (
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
	DataDir            string      `json:"data_dir"`
	BindAddr           string      `json:"bind_addr"`
	ClientAddr         string      `json:"client_addr"`
	AdvertiseAddr      string      `json:"advertise_addr"`
	DisableUpdateCheck bool        `json:"disable_update_check"`
	Server             bool        `json:"server"`
	BootstrapExpect    int         `json:"bootstrap_expect,omitempty"`
	RetryJoin          []string    `json:"retry_join,omitempty"`
	Ports              ports       `json:"ports"`
	Performance        performance `json:"performance"`
	ACL                acl         `json:"acl"`
}

type ports struct {
	HTTP    int `json:"http"`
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
	Enabled       bool   `json:"enabled"`
	DefaultPolicy string `json:"default_policy"`
	Tokens        tokens `json:"tokens"`
}

type tokens struct {
	Master            string `json:"master,omitempty"`
	InitialManagement string `json:"initial_management,omitempty"`
	Agent             string `json:"agent,omitempty"`
}

const portOff = -1

func (a *Agent) writeConfig(version string) error {
	c := config{
		NodeName: a.NodeName, DataDir: a.DataDir,
		BindAddr: "127.0.0.1", ClientAddr: "127.0.0.1", AdvertiseAddr: "127.0.0.1",
		DisableUpdateCheck: true,
		Ports:              a.ports,
		Performance:        performance{RaftMultiplier: 1},
		ACL:                acl{Enabled: a.options.ACLs != Disabled, DefaultPolicy: "deny", Tokens: tokens{Agent: a.Management.Reveal()}},
	}
	c.Ports.DNS, c.Ports.SerfWAN = portOff, portOff
	if semver.Compare(version, "v1.14.0") >= 0 {
		c.Ports.GRPCTLS = portOff
	}
	if server := a.options.Server; server != nil {
		c.RetryJoin = []string{loopback(server.ports.SerfLAN)}
	} else {
		c.Server, c.BootstrapExpect = true, 1
		if semver.Compare(version, "v1.11.0") >= 0 {
			c.ACL.Tokens.InitialManagement = a.Management.Reveal()
		} else {
			c.ACL.Tokens.Master = a.Management.Reveal()
		}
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

var versionLine = regexp.MustCompile(`Consul (v\d+\.\d+\.\d+)`)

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
	return version, nil
}
