package taskenv_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/testutil"
)

var probes = []string{
	"$NOMAD_DC", "${ NOMAD_DC }", "${NOMAD_DC:-x}", "${nomad_dc}", "${}", "${NOMAD_DC", "${NOMAD_META_${NOMAD_DC}}", "$${NOMAD_DC}",
	"${node.unique.id}", "${node.unique.name}", "${node.datacenter}", "${node.region}", "${node.class}", "${node.pool}",
	"${attr.kernel.name}", "${meta.rack}", "${node.meta.rack}", "${meta.team}",
	"${NOMAD_ALLOC_ID}", "${NOMAD_SHORT_ALLOC_ID}", "${NOMAD_ALLOC_NAME}", "${NOMAD_ALLOC_INDEX}", "${NOMAD_JOB_ID}", "${NOMAD_JOB_NAME}",
	"${NOMAD_JOB_PARENT_ID}", "${NOMAD_NAMESPACE}", "${NOMAD_REGION}", "${NOMAD_GROUP_NAME}", "${NOMAD_TASK_NAME}", "${NOMAD_PARENT_CGROUP}",
	"${NOMAD_CPU_LIMIT}", "${NOMAD_MEMORY_LIMIT}", "${NOMAD_MEMORY_MAX_LIMIT}",
	"${NOMAD_META_team}", "${NOMAD_META_TEAM}", "${NOMAD_META_app-tier}", "${NOMAD_META_app_tier}", "${NOMAD_META_APP_TIER}", "${NOMAD_META_a.b}",
	"${NOMAD_META_caf__}", "${NOMAD_META_with_space}", "${NOMAD_META_who}", "${NOMAD_META_ports}", "${NOMAD_META_dc1_key}", "${NOMAD_META_fromenv}",
	"${NOMAD_PORT_admin_ui}", "${NOMAD_PORT_admin-ui}", "${NOMAD_HOST_PORT_admin_ui}", "${NOMAD_ALLOC_PORT_admin-ui}", "${NOMAD_ADDR_admin_ui}",
	"${NOMAD_HOST_ADDR_admin-ui}", "${NOMAD_HOST_IP_admin-ui}", "${NOMAD_IP_admin_ui}", "${NOMAD_PORT_same}", "${NOMAD_ALLOC_PORT_same}",
	"${NOMAD_PORT_legacy}", "${NOMAD_ADDR_legacy}", "${NOMAD_HOST_PORT_legacy}", "${NOMAD_IP_legacy}",
	"${NOMAD_CPU_CORES}", "${NOMAD_IPv4_legacy}", "${NOMAD_IPv6_legacy}", "${NOMAD_IPv4_same}", "${NOMAD_IPv4_other_legacy}",
	"${NOMAD_PORT_other_legacy}", "${NOMAD_IP_other_legacy}", "${NOMAD_ADDR_other_legacy}", "${NOMAD_HOST_PORT_other_legacy}", "${NOMAD_PORT_app_same}",
	"${DASHED}", "${CLEANED}", "${SELF}", "${my-var}", "${my_var}", "${FROM_NODE}", "${LITERAL}", "${SIBLING}",
}

const probingJob = `
job "shop" {
  name = "store"
  meta = {
    "team"       = "job"
    "app-tier"   = "gold"
    "a.b"        = "dotted"
    "café"       = "accent"
    "with space" = "spaced"
    "$${NOMAD_DC}_key" = "computed"
  }
  group "web" {
    meta {
      team    = "group"
      who     = "${NOMAD_TASK_NAME}"
      ports   = "$${NOMAD_PORT_admin-ui}/${NOMAD_PORT_admin_ui}"
      fromenv = "${FROM_NODE}"
    }
    network {
      port "admin-ui" { to = 8080 }
      port "same" { to = -1 }
    }
    service {
      name = "group"
      tags = %[1]s
    }
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
      meta { team = "task" }
      env = {
        "DASHED"    = "$${NOMAD_META_app-tier}"
        "CLEANED"   = "${NOMAD_META_app_tier}"
        "SELF"      = "${SELF}"
        "my-var"    = "dashed"
        "FROM_NODE" = "${meta.rack}"
        "LITERAL"   = "${meta.literal}"
      }
      service {
        name = "app"
        tags = %[1]s
      }
    }
    task "other" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
      env { SIBLING = "other" }
      resources {
        network {
          port "legacy" {}
        }
      }
      service {
        name = "other"
        tags = %[1]s
      }
    }
  }
}`

// Nomad expands tags with the environment that it expands names with, and any text is a valid tag.
func TestExpandAgreesWithWhatNomadRegisters(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{NoACLs: true})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, NoDefaultIdentities: true, Region: "eu", Config: `
client {
  meta {
    rack    = "r1"
    literal = "${NOMAD_DC}"
  }
}`})
	var tags []string
	for i, probe := range probes {
		tags = append(tags, fmt.Sprint(i, "=", probe))
	}
	list, err := json.Marshal(tags)
	must.NoError(t, err)
	// In HCL, only \u0024 keeps a dollar sign from ever starting a reference.
	alloc := nomad.Run(t, fmt.Sprintf(probingJob, strings.ReplaceAll(string(list), "$", `\u0024`)))
	node, _, err := nomad.Client.Nodes().Info(alloc.NodeID, nil)
	must.NoError(t, err)

	groupEnv, err := taskenv.New(alloc, node)
	must.NoError(t, err)
	envs := map[string]taskenv.Env{"group": groupEnv}
	for _, task := range alloc.Job.TaskGroups[0].Tasks {
		envs[task.Name], err = groupEnv.WithTask(task)
		must.NoError(t, err)
	}
	for name, env := range envs {
		var registered []*consulapi.CatalogService
		testutil.Eventually(t, func() (err error) {
			if registered, _, err = consul.Client.Catalog().Service(name, "", nil); err == nil && len(registered) == 0 {
				err = fmt.Errorf("%s is not registered", name)
			}
			return err
		})
		for i, tag := range tags {
			test.Eq(t, registered[0].ServiceTags[i], expand(t, env, tag), test.Sprintf("%s in the service of %s", probes[i], name))
		}
	}
}
