package main

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// idleJob has allocations that log in and register a service, but start no process,
// since their template waits for a key. So one client can hold a thousand.
const idleJob = `job "idle-%d" {
  update { max_parallel = 0 }
  group "g" {
    count = %d
    ephemeral_disk { size = 10 }
    service { name = "idle-%[1]d" }
    task "t" {
      driver = "raw_exec"
      consul {}
      config { command = "/bin/true" }
      logs {
        disabled      = true
        max_files     = 1
        max_file_size = 1
      }
      resources {
        cpu    = 1
        memory = 10
      }
      template {
        destination = "local/out"
        data        = "{{ key \"default/absent\" }}"
      }
    }
  }
}`

// BenchmarkDoctorAll counts the requests of the real command, on real allocations.
// Each has a finding, which is the worst case: the command reads it twice.
func BenchmarkDoctorAll(b *testing.B) {
	const perJob, few, many = 100, 100, 1000
	consul := testutil.StartConsul(b, testutil.ConsulOptions{Config: `limits { http_max_conns_per_client = 10000 }`})
	nomad := testutil.StartNomad(b, testutil.NomadOptions{
		ACLs: true, ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(b), ConsulConfig: `timeout = "2m"`,
		Config: "client {\n memory_total_mb = 20000\n disk_total_mb = 20000\n gc_max_allocs = 2000\n}\nserver { heartbeat_grace = \"10m\" }",
	})
	consul.Trust(b, testutil.Trust{JWKSURL: nomad.JWKSURL()})
	// No task has a process, and stopping them all takes minutes.
	b.Cleanup(nomad.Kill)
	running := 0
	measure := func(allocations int) (requests float64) {
		for ; running < allocations; running += perJob {
			awaitIdle(b, consul, nomad, nomad.Submit(b, fmt.Sprintf(idleJob, running, perJob)), perJob)
		}
		toConsul, toNomad := testutil.StartProxy(b, consul.Address), testutil.StartProxy(b, nomad.Address)
		env := append(nomad.Env(), "NOMAD_ADDR=http://"+toNomad.Address, "CONSUL_HTTP_ADDR="+toConsul.Address, "CONSUL_HTTP_TOKEN="+consul.ManagementToken)
		began := time.Now()
		output := finish(b, 1, env, "doctor", "--all", "--json").stdout.String()
		took := time.Since(began)
		var document doctorDocument
		must.NoError(b, json.Unmarshal([]byte(output), &document))
		all := doctorFindings(document.Findings)
		must.Eq(b, allocations, len(all)-len(all.at(doctor.Info)))
		must.Eq(b, allocations, len(all.where(func(f doctor.Finding) bool { return f.Code == doctor.TemplateStuck })))
		all.find(b, doctor.Allocations, fmt.Sprintf("%d live allocations, and found %d tokens and %[1]d services", allocations, 2*allocations))
		ofConsul, ofNomad := len(toConsul.Requests(testutil.Match{})), len(toNomad.Requests(testutil.Match{}))
		b.Logf("%d allocations: %d requests to Nomad and %d to Consul, in %.1f s", allocations, ofNomad, ofConsul, took.Seconds())
		return float64(ofConsul + ofNomad)
	}
	ofFew := measure(few)
	for b.Loop() {
		growth := measure(many) / ofFew
		b.ReportMetric(growth, "x-100")
		b.ReportMetric(0, "ns/op")
		test.LessEq(b, 12, growth, test.Sprint("times the requests for 100"))
	}
}

func awaitIdle(b *testing.B, consul *testutil.Consul, nomad *testutil.Nomad, job *nomadapi.Job, count int) {
	testutil.Eventually(b, func() error {
		instances, _, err := consul.Client.Catalog().Service(*job.ID, "", nil)
		if len(instances) < count {
			return fmt.Errorf("%s has %d instances: %w", *job.ID, len(instances), err)
		}
		allocs, _, err := nomad.Client.Jobs().Allocations(*job.ID, false, nil)
		for _, alloc := range allocs {
			if task := alloc.TaskStates["t"]; task == nil || len(task.Events) < 3 {
				return fmt.Errorf("%s does not wait for its template yet", alloc.Name)
			}
		}
		return err
	})
}
