package submit_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/submit"
	"github.com/consulhook/consulhook/testutil"
)

const everyRule = `
job "shop" {
  name = "store"
  meta { stage = "prod" }

  group "names" {
    network {
      port "http" {}
    }
    service { port = "http" }
    service { name = "$${JOB}-$${TASKGROUP}-$${TASK}" }
    service { name = "x-$${BASE}" }
    service {
      name = "owned"
      task = "app"
    }
    task "app" {
      driver = "docker"
      consul {}
      service {}
      service { name = "$${TASK}-${NOMAD_DC}" }
      service {
        name = "own"
        identity {
          name = "mine"
          aud  = ["consul.io", "more"]
        }
      }
    }
    task "templated" {
      driver = "docker"
      template {
        data        = "x"
        destination = "local/x"
      }
    }
  }

  group "registry" {
    service {
      name     = "native"
      provider = "nomad"
    }
    task "app" { driver = "docker" }
  }

  group "mesh" {
    consul {}
    network {
      mode = "bridge"
      port "wan" {}
    }
    service {
      name = "${NOMAD_JOB_NAME}-${NOMAD_META_stage}-${NOMAD_ALLOC_INDEX}-${node.datacenter}-${NOMAD_REGION}"
      port = "8080"
      connect {
        sidecar_service {}
      }
    }
    service {
      name = "renamed"
      port = "8081"
      connect {
        sidecar_service {}
        sidecar_task { name = "envoy" }
      }
    }
    service {
      name = "in-${NOMAD_GROUP_NAME}-${NOMAD_DC}"
      connect {
        gateway {
          ingress {
            listener {
              port = 8082
              service { name = "web" }
            }
          }
        }
      }
    }
    service {
      name = "out"
      connect {
        gateway {
          terminating {
            service { name = "db" }
          }
        }
      }
    }
    service {
      name = "across"
      port = "wan"
      connect {
        gateway {
          mesh {}
        }
      }
    }
    task "app" { driver = "docker" }
  }

  group "native" {
    network {
      port "http" {}
    }
    service {
      name = "${NOMAD_GROUP_NAME}"
      port = "http"
      connect { native = true }
    }
    task "app" { driver = "docker" }
  }
}`

// outline lists all that logins depend on.
func outline(job *api.Job) (lines []string) {
	for _, group := range job.TaskGroups {
		add := func(parts ...string) { lines = append(lines, fmt.Sprintf("%s: %q", *group.Name, parts)) }
		services := slices.Clone(group.Services)
		for _, task := range group.Tasks {
			services = append(services, task.Services...)
			add("task", task.Name)
			for _, identity := range task.Identities {
				add("task identity", task.Name, identity.Name)
			}
		}
		for _, service := range services {
			add("service", service.Name, service.PortLabel, service.TaskName, service.Provider, service.Cluster)
			if identity := service.Identity; identity != nil {
				add(append([]string{"service identity", identity.Name, identity.TTL.String()}, identity.Audience...)...)
			}
		}
		for _, network := range group.Networks {
			for _, port := range network.DynamicPorts {
				add("port", port.Label)
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func TestRegisterAgreesWithARealServer(t *testing.T) {
	t.Parallel()
	// The server writes a gateway's configuration to Consul, with fields that Consul 1.8 lacks.
	proxy := testutil.StartProxy(t, testutil.StartConsul(t, testutil.ConsulOptions{NoACLs: true}).Address)
	proxy.Inject(testutil.Match{Path: "/v1/config"}, testutil.Answer(200, "true"))
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: proxy.Address})
	stored := nomad.Submit(t, everyRule)
	want := outline(stored)

	written, err := nomad.Client.Jobs().ParseHCL(everyRule, false)
	must.NoError(t, err)
	for _, job := range []*api.Job{written, stored} {
		must.NoError(t, submit.Register(job))
		must.Eq(t, want, outline(job))
	}

	refused, err := nomad.Client.Jobs().ParseHCL(strings.Replace(everyRule, "${node.datacenter}", "${NOMAD_NAMESPACE}", 1), false)
	must.NoError(t, err)
	_, _, err = nomad.Client.Jobs().Register(refused, nil)
	must.ErrorContains(t, err, "must not contain uppercase")
	must.ErrorContains(t, submit.Register(refused), "has capitals")
}
