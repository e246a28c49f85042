package testutil

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
)

// The denylist keeps the agent from probing cloud metadata addresses.
const nomadConfig = `
name                 = %[11]q
region               = %[1]q
data_dir             = %[2]q
bind_addr            = "127.0.0.1"
disable_update_check = true

ports {
  http = %[3]d
  rpc  = %[4]d
  serf = %[5]d
}

advertise {
  http = "127.0.0.1:%[3]d"
  rpc  = "127.0.0.1:%[4]d"
  serf = "127.0.0.1:%[5]d"
}

acl {
  enabled           = %[6]t
  replication_token = %[14]q
}

%[12]s

client {
  enabled           = true
  servers           = [%[13]q]
  network_interface = "lo"
  cpu_total_compute = 20000

  # A full disk must not make the agent collect a test's allocations.
  gc_disk_usage_threshold  = 100
  gc_inode_usage_threshold = 100

  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,vault%[7]s"
    "driver.allowlist"     = "raw_exec"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}

consul {
  address          = %[8]q
  token            = %[9]q
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
  %[10]s
}
`

const nomadServerConfig = `
server {
  enabled          = true
  bootstrap_expect = 1
  raft_multiplier  = 1
  %s
}
`

const nomadFederationConfig = `
  authoritative_region = %q

  server_join {
    retry_join = [%q]
  }
`

const nomadConsulTLSConfig = `
  ssl       = true
  ca_file   = %q
  cert_file = %q
  key_file  = %q
`

const nomadDefaultIdentities = `
  service_identity {
    aud = ["consul.io"]
    ttl = "1h"
  }

  task_identity {
    aud = ["consul.io"]
    ttl = "1h"
  }
`

const nomadTLSConfig = `
tls {
  http                   = true
  rpc                    = true
  verify_server_hostname = true
  verify_https_client    = true
  ca_file                = %q
  cert_file              = %q
  key_file               = %q
}
`

func (n *Nomad) writeCertificates(t testing.TB) {
	t.Helper()
	if n.CA == nil {
		n.CA = NewAuthority(t, n.dir, "ca.nomad")
	}
	files := func(role string) *api.TLSConfig {
		certificate, key := n.CA.Issue(t, n.dir, role+"."+n.Region+".nomad")
		return &api.TLSConfig{CACert: n.CA.File, ClientCert: certificate, ClientKey: key}
	}
	n.TLS, n.CLITLS = files("client"), files("cli")
	if n.agentTLS = n.TLS; n.options.Join == nil {
		n.agentTLS = files("server")
	}
}

func (n *Nomad) writeConfig(t testing.TB) {
	t.Helper()
	consulConfig, deniedToo := n.options.ConsulConfig+"\n", ""
	if !n.options.NoDefaultIdentities {
		consulConfig += nomadDefaultIdentities
	}
	if tls := n.options.ConsulTLS; tls != nil {
		consulConfig += fmt.Sprintf(nomadConsulTLSConfig, tls.CAFile, tls.CertFile, tls.KeyFile)
	}
	var server, federation, replicationToken string
	if primary := n.options.Primary; primary != nil {
		federation, replicationToken = fmt.Sprintf(nomadFederationConfig, primary.Region, primary.SerfAddress), n.ManagementToken
	}
	if n.options.Join == nil {
		server = fmt.Sprintf(nomadServerConfig, federation)
	}
	if n.options.ConsulAddress == "" {
		deniedToo = ",consul"
	}
	// The default address might be somebody's real Consul. This socket does not exist.
	consul := cmp.Or(n.options.ConsulAddress, "unix://"+filepath.Join(n.dir, "no-consul"))
	config := fmt.Sprintf(nomadConfig, n.Region, n.DataDir, n.ports[0], n.ports[1], n.ports[2],
		n.options.ACLs, deniedToo, consul, n.options.ConsulToken, consulConfig,
		n.NodeName, server, cmp.Or(n.options.Join, n).RPCAddress, replicationToken)
	if tls := n.agentTLS; tls != nil {
		config += fmt.Sprintf(nomadTLSConfig, tls.CACert, tls.ClientCert, tls.ClientKey)
	}
	must.NoError(t, os.WriteFile(filepath.Join(n.dir, "base.hcl"), []byte(config), 0o600))
	must.NoError(t, os.WriteFile(filepath.Join(n.dir, "more.hcl"), []byte(n.options.Config), 0o600))
}
