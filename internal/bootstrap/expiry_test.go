package bootstrap

import (
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil"
)

// No node fits this job, so it needs neither Envoy nor a bridge network.
const meshJob = `
job "mesh" {
  constraint {
    attribute = "${node.class}"
    value     = "none"
  }
  group "bridged" {
    network { mode = "bridge" }
    service {
      name = "web"
      port = 8080
      connect {
        sidecar_service {}
      }
    }
  }
  group "edge" {
    network {
      mode = "host"
      port "in" {}
    }
    service {
      name = "door"
      port = "in"
      connect {
        gateway {
          mesh {}
        }
        sidecar_task {
          env { %s }
        }
      }
    }
  }
}`

const directJob = `
job "direct" {
  group "g" {
    task "app" {
      driver = "raw_exec"
      consul {}
      env { CONSUL_HTTP_ADDR = %q }
      config {
        command = "sleep"
        args    = ["600"]
      }
    }
  }
}`

func TestTokenTTL(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	// Nothing dials the two addresses of the proxy.
	const proxyHTTP, proxyGRPC = "127.0.0.1:8510", "127.0.0.1:8512"
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulToken: consul.ManagementToken, ConsulConfig: `grpc_address = "` + proxyGRPC + `"`})
	s := adoptedSite(t, consul)
	ttl := func() time.Duration { return ok(s.admin(t).AuthMethodRead(workloads, nil))(t).MaxTokenTTL }

	s.JWKSURL, s.Namespaces, s.TokenTTL = nomad.JWKSURL(), []string{"default"}, new(time.Hour)
	must.StrContains(t, s.mustStop(t), "could not check which workloads that cuts off: set NOMAD_ADDR")
	s.ask(nomad)
	must.StrHasPrefix(t, `Nomad client "nomad1" has no healthy proxy`, s.mustStop(t))
	s.TokenTTL = nil
	s.mustRun(t)

	var problems atomic.Pointer[[]string]
	var used atomic.Bool
	problems.Store(&[]string{"its disk is full"})
	stop, err := fleet.Register(t.Context(), fleet.Proxy{
		Consul: consul.Config(consul.NodeToken(t)), Logger: hclog.NewNullLogger(), Address: proxyHTTP, GRPCAddress: proxyGRPC,
		Token:    func() (unchanged redact.Secret) { return unchanged },
		NodeID:   func() (string, error) { return nomad.NodeID, nil },
		Problems: func() []string { return *problems.Load() },
		Used:     used.Load,
	})
	must.NoError(t, err)
	t.Cleanup(stop)
	awaitProxy := func(status string) {
		testutil.Eventually(t, func() error {
			entries, _, err := consul.Client.Health().Service(fleet.Service, "", false, nil)
			if len(entries) == 0 || entries[0].Checks.AggregatedStatus() != status || entries[0].Service.Meta["used_by_nomad"] != fmt.Sprint(used.Load()) {
				return errors.Join(fmt.Errorf("the proxy's entries are %v", entries), err)
			}
			return nil
		})
	}
	awaitProxy(api.HealthWarning)
	s.JWKSURL, s.TokenTTL = "", new(time.Hour)
	must.StrHasSuffix(t, "expire: its disk is full", s.mustStop(t))
	problems.Store(new([]string))
	awaitProxy(api.HealthPassing)
	must.StrContains(t, s.mustStop(t), "Nomad has not called the proxy")
	used.Store(true)
	awaitProxy(api.HealthPassing)

	nomad.Run(t, fmt.Sprintf(directJob, consul.Address))
	nomad.Submit(t, fmt.Sprintf(meshJob, ""))
	s.mustStop(t)
	must.Len(t, 2, s.losses)
	must.StrHasPrefix(t, `gateway "connect-mesh-door" of group "edge" of job "mesh" in namespace "default" loses access`, s.losses[0])
	must.StrContains(t, s.losses[0], `CONSUL_GRPC_ADDR = "`+proxyGRPC)
	must.StrHasPrefix(t, `task "app" of group "g" of job "direct" in namespace "default" loses access`, s.losses[1])

	// The sidecar is in doubt if its node's grpc_address cannot be read.
	gate := testutil.StartProxy(t, nomad.Address)
	s.Nomad.Address = "http://" + gate.Address
	hidden := gate.Inject(testutil.Match{Path: "/v1/agent/self"}, testutil.Answer(http.StatusForbidden, "Permission denied"))
	must.StrContains(t, s.mustStop(t), `sidecar "connect-proxy-web" of group "bridged" of job "mesh" in namespace "default" may lose access`)
	hidden.Remove()

	s.mustRunAtALoss(t)
	must.Eq(t, time.Hour, ttl())

	// It lasts, and only a shorter time is checked again.
	s.mustRest(t)
	s.TokenTTL = nil
	must.SliceEmpty(t, s.mustRest(t).Warnings)
	s.TokenTTL = new(2 * time.Hour)
	s.mustRun(t)
	s.TokenTTL = new(time.Minute)
	s.mustStop(t)
	nomad.Submit(t, fmt.Sprintf(directJob, proxyHTTP))
	nomad.Submit(t, fmt.Sprintf(meshJob, `CONSUL_GRPC_ADDR = "`+proxyGRPC+`"`))
	must.Eq(t, []string{"update auth method nomad-workloads MaxTokenTTL"}, changes(s.mustRun(t)))
	must.Eq(t, time.Minute, ttl())

	// Turning it off needs no Nomad.
	s.TokenTTL, s.Nomad = new(time.Duration), nil
	s.mustRun(t)
	must.Zero(t, ttl())
}
