package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// execCluster is a stock Nomad whose tasks reach Consul through a proxy.
type execCluster struct {
	consul *testutil.Consul
	proxy  *testutil.Proxy
	nomad  *testutil.Nomad
}

func (c execCluster) log(t *testing.T, alloc *nomadapi.Allocation, task, stream string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(c.nomad.DataDir, "alloc", alloc.ID, "alloc", "logs", task+"."+stream+".0"))
	must.NoError(t, err)
	return string(text)
}

// awaitStdout waits for the text, since Nomad buffers a task's output.
func (c execCluster) awaitStdout(t *testing.T, alloc *nomadapi.Allocation, task, text string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if !strings.Contains(c.log(t, alloc, task, "stdout"), text) {
			return fmt.Errorf("task %s has not printed %q:\n%s", task, text, c.log(t, alloc, task, "stderr"))
		}
		return nil
	})
}

// mustRead stores a new greeting, and waits until every task has read it.
func (c execCluster) mustRead(t *testing.T, alloc *nomadapi.Allocation, greeting string) {
	t.Helper()
	_, err := c.consul.Client.KV().Put(&api.KVPair{Key: "default/greeting", Value: []byte(greeting)}, nil)
	must.NoError(t, err)
	for task := range alloc.TaskStates {
		c.awaitStdout(t, alloc, task, greeting)
	}
}

func (c execCluster) runExample(t *testing.T, wrapper, variables string) *nomadapi.Allocation {
	t.Helper()
	example, err := os.ReadFile("../../examples/exec.nomad.hcl")
	must.NoError(t, err)
	consul := testutil.Program(t, "consul")
	job, err := c.nomad.Client.Jobs().ParseHCLOpts(&nomadapi.JobsParseRequest{
		// Nomad renews these JWTs before the first token is due.
		JobHCL:       strings.ReplaceAll(string(example), `"1h"`, `"20s"`),
		Variables:    fmt.Sprintf("consulhook = %q\nconsul = %q\ncheck_every = \"500ms\"\n%s\n", wrapper, consul, variables),
		Canonicalize: true,
	})
	must.NoError(t, err)
	_, _, err = c.nomad.Client.Jobs().Register(job, nil)
	must.NoError(t, err)
	return c.nomad.AwaitAlloc(t, job, nomadapi.AllocClientStatusRunning)
}

const execBothSystemsScript = `set -ex
printenv NOMAD_ADDR | grep ^unix:
"$1" job status -short both
"$0" acl token read -self
test "$(env | grep -cFf secrets/consul_token)" = 0`

const execBothSystemsJob = `
job "both" {
  type = "batch"
  group "both" {
    task "both" {
      driver = "raw_exec"
      consul {}
      config {
        command = %q
        args    = ["exec", "--", "/bin/sh", "-c", %q, %q, %q]
      }
      identity {
        env = true
      }
      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }
      env {
        CONSUL_HTTP_ADDR = %q
      }
    }
    restart {
      attempts = 0
    }
  }
}`

func TestExecExampleWithAConsulThatDemandsCertificates(t *testing.T) {
	t.Parallel()
	c := execCluster{consul: testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true})}
	tls := c.consul.TLS
	c.nomad = testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: c.consul.Address, ConsulToken: c.consul.NodeToken(t), ConsulTLS: tls})
	for _, method := range []string{"nomad-workloads", "nomad-workloads-exec"} {
		c.consul.Trust(t, testutil.Trust{Method: method, JWKSURL: c.nomad.JWKSURL()})
	}
	wrapper, err := exec.LookPath("consulhook")
	must.NoError(t, err)
	alloc := c.runExample(t, wrapper, fmt.Sprintf("consul_addr = %q\nconsul_cacert = %q\nconsul_client_cert = %q\nconsul_client_key = %q",
		"https://"+c.consul.Address, tls.CAFile, tls.CertFile, tls.KeyFile))
	c.mustRead(t, alloc, "over TLS")
	must.Len(t, 2, c.consul.TokensOf(t, alloc.ID))
	c.nomad.Stop(t, alloc)
	must.SliceEmpty(t, c.consul.TokensOf(t, alloc.ID))
}

// TestExecOnNomad takes over a minute, which is the least TTL that Consul allows.
func TestExecOnNomad(t *testing.T) {
	t.Parallel()
	c := execCluster{consul: testutil.StartConsul(t, testutil.ConsulOptions{})}
	c.proxy = testutil.StartProxy(t, c.consul.Address)
	c.nomad = testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: c.consul.Address, ConsulToken: c.consul.NodeToken(t)})
	// The example must work with what bootstrap grants, as its first lines say.
	dir := t.TempDir()
	finish(t, 0, append(c.nomad.Env(), "CONSUL_HTTP_ADDR="+c.consul.Address, "CONSUL_HTTP_TOKEN="+c.consul.ManagementToken),
		"bootstrap", "--secret-file", filepath.Join(dir, "secret"), "--out-dir", filepath.Join(dir, "out"),
		"--jwks-url", c.nomad.JWKSURL(), "--exec-token-ttl", "1m")
	wrapper, err := exec.LookPath("consulhook")
	must.NoError(t, err)

	alloc := c.runExample(t, wrapper, fmt.Sprintf("consul_addr = %q", c.proxy.Address))
	c.mustRead(t, alloc, "at the start")
	first := c.consul.TokensOf(t, alloc.ID)
	must.Len(t, 2, first)
	for _, token := range first {
		_, err := c.consul.Client.ACL().TokenDelete(token.AccessorID, nil)
		must.NoError(t, err)
	}
	c.mustRead(t, alloc, "after the deletion")
	second := c.consul.TokensOf(t, alloc.ID)
	must.Len(t, 2, second)
	failures := func() int {
		return strings.Count(c.log(t, alloc, "from-env", "stderr")+c.log(t, alloc, "from-file", "stderr"), "Error querying")
	}
	// One more read lets the failures that the deletion caused reach the logs.
	c.mustRead(t, alloc, "with the second tokens")
	failuresBefore := failures()

	t.Run("a command reaches both systems, without stock Nomad's token", func(t *testing.T) {
		consul := testutil.Program(t, "consul")
		nomad := testutil.Program(t, "nomad")
		hcl := fmt.Sprintf(execBothSystemsJob, wrapper, execBothSystemsScript, consul, nomad, c.consul.Address)
		batch := c.nomad.AwaitAlloc(t, c.nomad.Submit(t, hcl), nomadapi.AllocClientStatusComplete)
		c.awaitStdout(t, batch, "both", `"alloc_id":"`+batch.ID+`"`)
		must.SliceEmpty(t, c.consul.TokensOf(t, batch.ID))
	})

	for _, token := range second {
		time.Sleep(time.Until(*token.ExpirationTime))
	}
	c.mustRead(t, alloc, "after the expiry")
	must.Eq(t, failuresBefore, failures())
	logins := c.proxy.Requests(testutil.Match{Path: execLogins.Path, Contains: "nomad_task_from-env"})
	must.NotEq(t, logins[0].Body, logins[len(logins)-1].Body, must.Sprint("the renewed JWT was not read"))

	current, _, err := c.nomad.Client.Allocations().Info(alloc.ID, nil)
	must.NoError(t, err)
	for task, state := range current.TaskStates {
		must.Zero(t, state.Restarts, must.Sprintf("Nomad restarted %s", task))
	}
	c.nomad.Stop(t, alloc)
	must.SliceEmpty(t, c.consul.TokensOf(t, alloc.ID))
}
