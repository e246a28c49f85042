package testutil

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
)

// The denylist keeps the agent from probing cloud metadata addresses.
const nomadConfig = `
name                 = "nomad1"
region               = %q
data_dir             = %q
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
  enabled = %[6]t
}

server {
  enabled          = true
  bootstrap_expect = 1
  raft_multiplier  = 1
}

client {
  enabled           = true
  servers           = ["127.0.0.1:%[4]d"]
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

func (n *Nomad) writeConfig(t testing.TB, ports []int) {
	t.Helper()
	identities, deniedToo := nomadDefaultIdentities, ""
	if n.options.NoDefaultIdentities {
		identities = ""
	}
	if n.options.ConsulAddress == "" {
		deniedToo = ",consul"
	}
	// The default address might be somebody's real Consul. This socket does not exist.
	consul := cmp.Or(n.options.ConsulAddress, "unix://"+filepath.Join(n.dir, "no-consul"))
	config := fmt.Sprintf(nomadConfig, n.Region, n.DataDir, ports[0], ports[1], ports[2],
		n.options.ACLs, deniedToo, consul, n.options.ConsulToken, identities)
	if n.TLS != nil {
		config += fmt.Sprintf(nomadTLSConfig, n.TLS.CACert, filepath.Join(n.dir, "server.pem"), filepath.Join(n.dir, "server-key.pem"))
	}
	must.NoError(t, os.WriteFile(filepath.Join(n.dir, "base.hcl"), []byte(config), 0o600))
	must.NoError(t, os.WriteFile(filepath.Join(n.dir, "more.hcl"), []byte(n.options.Config), 0o600))
}
