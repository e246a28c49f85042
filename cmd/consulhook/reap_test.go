package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/reap"
	"github.com/consulhook/consulhook/testutil"
)

// reapCluster is a Consul and a Nomad that the command reaches through proxies,
// with the example policies.
type reapCluster struct {
	consul                  *testutil.Consul
	nomad                   *testutil.Nomad
	logins                  *testutil.Logins
	toConsul, toNomad       *testutil.Proxy
	consulToken, nomadToken string
	live                    *api.Allocation
}

func reapExample(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile("../../examples/" + name)
	must.NoError(t, err)
	return string(text)
}

func startReapCluster(t testing.TB) *reapCluster {
	t.Helper()
	c := &reapCluster{consul: testutil.StartConsul(t, testutil.ConsulOptions{})}
	c.nomad = testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: c.consul.Address, ConsulToken: c.consul.NodeToken(t), ACLs: true})
	c.consul.Trust(t, testutil.Trust{JWKSURL: c.nomad.JWKSURL()})
	c.logins = c.consul.NewLogins(t, "nomad-workloads-exec")
	c.toConsul, c.toNomad = testutil.StartProxy(t, c.consul.Address), testutil.StartProxy(t, c.nomad.Address)
	c.consulToken = c.consul.NewToken(t, reapExample(t, "reap/consul-policy.hcl"))
	c.nomadToken = c.nomad.NewToken(t, reapExample(t, "reap/nomad-policy.hcl"))
	c.live = c.nomad.Run(t, `job "live" {
  group "web" {
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["3600"]
      }
    }
  }
}`)
	return c
}

func (c *reapCluster) env(more ...string) []string {
	return append([]string{
		"CONSUL_HTTP_ADDR=" + c.toConsul.Address, "CONSUL_HTTP_TOKEN=" + c.consulToken,
		"NOMAD_ADDR=http://" + c.toNomad.Address, "NOMAD_TOKEN=" + c.nomadToken, "NOMAD_NAMESPACE=inherited",
	}, more...)
}

func (c *reapCluster) awaitRemoval(t *testing.T, allocID string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if len(c.consul.TokensOf(t, allocID)) > 0 {
			return errors.New("the token is still there")
		}
		return nil
	})
}

func reapAwaitPage(t *testing.T, url string, status int, text string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		reply, err := http.Get(url)
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		body, err := io.ReadAll(reply.Body)
		if err == nil && (reply.StatusCode != status || !strings.Contains(string(body), text)) {
			err = fmt.Errorf("%s answered %d:\n%s", url, reply.StatusCode, body)
		}
		return err
	})
}

func TestReap(t *testing.T) {
	t.Parallel()
	c := startReapCluster(t)
	must.StrContains(t, finish(t, 0, c.env(), "reap", "--grace", "1h").stdout.String(), "Consul has no token")
	live := c.logins.Stamped(t, c.live.ID, c.live.NodeID)

	t.Run("report, then apply", func(t *testing.T) {
		dead := uuid.NewString()
		first := c.logins.Stamped(t, dead, c.nomad.NodeID)
		_, err := c.logins.Login(map[string]string{"requested_by": "nomad_task_\x1b[2J", "alloc_id": dead, "node_id": c.nomad.NodeID})
		must.NoError(t, err)

		p := finish(t, 0, c.env(), "reap", "--grace", "1ms")
		must.RegexMatch(t, regexp.MustCompile(`(?m)^kept +token +`+live.AccessorID+` .*is running$`), p.stdout.String())
		must.RegexMatch(t, regexp.MustCompile(`(?m)^dead +token +`+first.AccessorID+` .*does not know`), p.stdout.String())
		must.StrContains(t, p.stdout.String(), "1 kept, 2 dead.\nNothing was removed. Add --apply")
		must.StrContains(t, p.stderr.String(), "waiting for the second look")
		for _, hidden := range []string{"\x1b", c.consulToken, c.nomadToken, first.SecretID} {
			must.StrNotContains(t, p.output(), hidden)
		}

		p = finish(t, 0, c.env(), "reap", "--apply", "--grace", "1ms", "--auth-method", "nomad-worklaods")
		must.StrContains(t, p.stderr.String(), "no such auth method")

		narrow := c.nomad.NewToken(t, `namespace "default" { policy = "read" }`)
		p = finish(t, 1, c.env("NOMAD_TOKEN="+narrow), "reap", "--apply", "--sole-cluster", "--grace", "1ms")
		must.StrContains(t, p.stderr.String(), `lacks read-job on namespace "*", node:read`)

		p = start(t, c.env(), "reap", "--apply")
		p.awaitOutput(t, "grace=2m0s")
		p.signal(t, os.Interrupt)
		p.mustExit(t, 1)
		must.Len(t, 2, c.consul.TokensOf(t, dead))

		p = finish(t, 0, c.env(), "reap", "--apply", "--grace", "1ms", "--max-deletes", "1")
		must.StrContains(t, p.stdout.String(), "1 kept, 1 deferred, 1 removed.\n--max-deletes leaves 1 for a later pass.")

		var report reap.Report
		must.NoError(t, json.Unmarshal([]byte(finish(t, 0, c.env(), "reap", "--apply", "--grace", "1ms", "--json").stdout.String()), &report))
		must.Eq(t, 1, report.Summary[reap.Removed])
		must.SliceEmpty(t, c.consul.TokensOf(t, dead))
	})

	t.Run("watch outlasts outages", func(t *testing.T) {
		p := start(t, c.env(), "reap", "--apply", "--grace", "1ms", "--watch", "100ms", "--json", "--metrics-addr", "127.0.0.1:0")
		p.awaitOutput(t, `"kept":1`)
		url := "http://" + regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(p.stderr.String())
		for i, proxy := range []*testutil.Proxy{c.toNomad, c.toConsul} {
			proxy.Down()
			reapAwaitPage(t, url+"/health", http.StatusServiceUnavailable, "failed")
			c.logins.Stamped(t, uuid.NewString(), c.nomad.NodeID)
			proxy.Up()
			reapAwaitPage(t, url+"/metrics", http.StatusOK, fmt.Sprintf(`consulhook_reap_removed_total{kind="token"} %d`, i+1))
			reapAwaitPage(t, url+"/health", http.StatusOK, "ok")
		}
		reapAwaitPage(t, url+"/metrics", http.StatusOK, `consulhook_reap_items{kind="token",outcome="kept"} 1`)
		p.signal(t, syscall.SIGTERM)
		p.mustExit(t, 0)
		for line := range strings.Lines(p.stdout.String()) {
			must.ValidJSON(t, line)
		}
	})

	t.Run("the example job", func(t *testing.T) {
		// These are the steps of docs/reap.md.
		_, err := c.nomad.Client.ACLPolicies().Upsert(&api.ACLPolicy{
			Name: "consulhook-reap", Rules: reapExample(t, "reap/nomad-policy.hcl"),
			JobACL: &api.JobACL{Namespace: "default", JobID: "consulhook-reap"},
		}, nil)
		must.NoError(t, err)
		_, _, err = c.nomad.Client.Variables().Create(&api.Variable{Path: "nomad/jobs/consulhook-reap", Items: api.VariableItems{"consul_token": c.consulToken}}, nil)
		must.NoError(t, err)
		program, err := exec.LookPath("consulhook")
		must.NoError(t, err)
		job, err := c.nomad.Client.Jobs().ParseHCLOpts(&api.JobsParseRequest{
			JobHCL: reapExample(t, "reap.nomad.hcl"), Canonicalize: true,
			Variables: fmt.Sprintf("consulhook = %q\nconsul_addr = %q\napply = true\nsole_cluster = true\ngrace = \"1ms\"\nwatch = \"200ms\"", program, c.consul.Address),
		})
		must.NoError(t, err)
		dead := uuid.NewString()
		c.logins.Stamped(t, dead, "")
		_, _, err = c.nomad.Client.Jobs().Register(job, nil)
		must.NoError(t, err)
		alloc := c.nomad.AwaitAlloc(t, job, api.AllocClientStatusRunning)
		c.awaitRemoval(t, dead)

		// Its own service's token and instance are among those that it judges.
		port := alloc.AllocatedResources.Shared.Ports[0]
		url := fmt.Sprintf("http://%s:%d", port.HostIP, port.Value)
		reapAwaitPage(t, url+"/metrics", http.StatusOK, `consulhook_reap_items{kind="instance",outcome="kept"} 1`)
		reapAwaitPage(t, url+"/metrics", http.StatusOK, `consulhook_reap_items{kind="token",outcome="suspected"} 1`)
		reapAwaitPage(t, url+"/health", http.StatusOK, "ok")
	})
	must.Len(t, 1, c.consul.TokensOf(t, c.live.ID))
}
