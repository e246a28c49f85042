package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// proxyJob is a job with one task. Its task and its services all start with its
// name, so that tests which share a cluster can tell their requests apart.
type proxyJob struct {
	name string
	// services are the ends of the names of plain group services.
	services []string
	// group and task are more HCL, in which NAME stands for the job's name.
	group, task    string
	batch          bool
	script, jwtTTL string
	// noTaskToken leaves the task without a Consul identity.
	noTaskToken bool
}

func newProxyJob(services ...string) proxyJob {
	return proxyJob{name: "j" + strings.ToLower(rand.Text()[:8]), services: services}
}

// manyServices returns a job that has that many services, and no other identity.
func manyServices(count int) proxyJob {
	job := newProxyJob()
	for i := range count {
		job.services = append(job.services, fmt.Sprint(i))
	}
	job.noTaskToken = true
	return job
}

func (j proxyJob) String() string {
	kind, group, task := "service", j.group, j.task
	if j.batch {
		kind = "batch"
	} else {
		group += "\nupdate { max_parallel = 0 }"
	}
	for _, name := range j.services {
		group += fmt.Sprintf("\nservice { name = \"NAME-%s\" }", name)
	}
	if !j.noTaskToken {
		// Before 1.10, `consul {}` alone gives a task no identity.
		task += fmt.Sprintf(`
      consul {}
      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = %q
        file = true
      }`, cmp.Or(j.jwtTTL, "1h"))
	}
	return strings.ReplaceAll(fmt.Sprintf(`
job "<job>" {
  type = %q
  group "web" {
    reschedule {
      attempts  = 0
      unlimited = false
    }
    %s
    task "<job>" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", %q]
      }
      logs {
        disabled      = true
        max_files     = 1
        max_file_size = 1
      }
      resources {
        cpu    = 10
        memory = 16
      }
      %s
    }
  }
}`, kind, strings.ReplaceAll(group, "NAME-", "<job>-"), cmp.Or(j.script, "exec sleep 3600"), strings.ReplaceAll(task, "NAME-", "<job>-")), "<job>", j.name)
}

// withCheckedService adds the service NAME-web, which passes its check until die is called.
func (j proxyJob) withCheckedService(t testing.TB) (job proxyJob, die func()) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	j.group += fmt.Sprintf(`
    network {
      port "http" { static = %s }
    }
    service {
      name = "NAME-web"
      port = "http"
      check {
        type     = "tcp"
        interval = "1s"
        timeout  = "1s"
      }
    }`, port)
	return j, func() { must.NoError(t, listener.Close()) }
}

// withTemplate makes the task render the job's key, which starts as "first".
func (j proxyJob) withTemplate(t testing.TB, r *proxyRig) proxyJob {
	t.Helper()
	r.setKey(t, j.name, "first")
	j.task += fmt.Sprintf(`
      template {
        data        = "{{ key \"default/%s\" }}"
        destination = "local/value"
        change_mode = "noop"
        wait {
          min = "10ms"
          max = "100ms"
        }
      }`, j.name)
	return j
}

func (r *proxyRig) setKey(t testing.TB, job, value string) {
	t.Helper()
	_, err := r.consul.Client.KV().Put(&consulapi.KVPair{Key: "default/" + job, Value: []byte(value)}, nil)
	must.NoError(t, err)
}

// taskFile returns what a file in the task's folder holds, or "" if there is none.
func (r *proxyRig) taskFile(alloc *api.Allocation, path string) string {
	content, _ := os.ReadFile(filepath.Join(r.nomad.DataDir, "alloc", alloc.ID, alloc.JobID, path))
	return string(content)
}

func (r *proxyRig) awaitTaskFile(t testing.TB, alloc *api.Allocation, path, want string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if got := r.taskFile(alloc, path); !strings.Contains(got, want) {
			return fmt.Errorf("%s holds %q, not %q", path, got, want)
		}
		return nil
	})
}

// awaitRendered changes the job's key, and waits until the task's template shows it.
func (r *proxyRig) awaitRendered(t testing.TB, alloc *api.Allocation, value string) {
	t.Helper()
	r.setKey(t, alloc.JobID, value)
	r.awaitTaskFile(t, alloc, "local/value", value)
}

// allocOf returns the job's allocation as soon as there is one.
func (r *proxyRig) allocOf(t testing.TB, job *api.Job) *api.Allocation {
	t.Helper()
	return r.nomad.AwaitAlloc(t, job, api.AllocClientStatusPending)
}
