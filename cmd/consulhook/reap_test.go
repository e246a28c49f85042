package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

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

const reapJob = `job "live" {
  group "web" {
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["3600"]
      }
    }
  }
}`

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
	c.consul.AlsoTrust(t, "nomad-workloads-exec", c.nomad.PublicKey(t))
	c.toConsul, c.toNomad = testutil.StartProxy(t, c.consul.Address), testutil.StartProxy(t, c.nomad.Address)
	c.consulToken = c.consul.NewToken(t, reapExample(t, "reap/consul-policy.hcl"))
	c.nomadToken = c.nomad.NewToken(t, reapExample(t, "reap/nomad-policy.hcl"))
	c.live = c.nomad.Run(t, reapJob)
	return c
}

func (c *reapCluster) env(more ...string) []string {
	return append([]string{
		"CONSUL_HTTP_ADDR=" + c.toConsul.Address, "CONSUL_HTTP_TOKEN=" + c.consulToken,
		"NOMAD_ADDR=http://" + c.toNomad.Address, "NOMAD_TOKEN=" + c.nomadToken, "NOMAD_NAMESPACE=inherited",
	}, more...)
}

func reapMetricsURL(p *process) string {
	return "http://" + regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(p.stderr.String())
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
		must.StrContains(t, p.stderr.String(), "waiting for the second scan")
		for _, hidden := range []string{"\x1b", c.consulToken, c.nomadToken, first.SecretID} {
			must.StrNotContains(t, p.output(), hidden)
		}

		p = finish(t, 1, c.env(), "reap", "--apply", "--grace", "1ms", "--auth-method", "nomad-workloads-exec,nomad-worklaods")
		must.StrContains(t, p.stderr.String(), `Consul has no auth method "nomad-worklaods"`)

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
		p := start(t, c.env(), "reap", "--apply", "--grace", "1ms", "--watch", "100ms", "--wait", "0", "--json", "--metrics-addr", "127.0.0.1:0")
		p.awaitOutput(t, `"kept":1`)
		url := reapMetricsURL(p)
		for i, proxy := range []*testutil.Proxy{c.toNomad, c.toConsul} {
			proxy.Down()
			reapAwaitPage(t, url+"/health", http.StatusServiceUnavailable, "failed")
			reapAwaitPage(t, url+"/ready", http.StatusOK, "ok")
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

	t.Run("stock Nomad's tokens are counted by name", func(t *testing.T) {
		c.nomad.Run(t, strings.NewReplacer(`"live"`, `"stock"`, "driver", "consul {}\n driver").Replace(reapJob))
		for range 2 {
			_, err := c.logins.Login(map[string]string{"requested_by": "nomad_task_app"})
			must.NoError(t, err)
		}
		p := finish(t, 0, c.env(), "reap")
		must.RegexMatch(t, regexp.MustCompile(`(?m)^nomad_task_app +3 tokens, 1 live allocation +2$`), p.stdout.String())
		must.RegexMatch(t, regexp.MustCompile(`(?m)^kept +token +\S+ +nomad_service_web +- +\d+[sm] +default +live +its`), p.stdout.String())
		must.StrContains(t, p.stdout.String(), "1 kept, 3 suspected.\nNomad has at least 2 tokens more than")

		began := time.Now().Truncate(time.Second)
		p = start(t, c.env(), "reap", "--watch", "1h", "--json", "--metrics-addr", "127.0.0.1:0")
		p.awaitOutput(t, `"undecided":[{"name":"nomad_task_app","tokens":3,"live_allocations":1,"surplus":2}],"surplus":2}`)
		must.RegexMatch(t, regexp.MustCompile(`"job_id":"live","namespace":"default","age_seconds":\d+`), p.stdout.String())
		var report struct{ Time time.Time }
		must.NoError(t, json.Unmarshal([]byte(p.stdout.String()), &report))
		must.False(t, report.Time.Before(began) || report.Time.After(time.Now()))
		reapAwaitPage(t, reapMetricsURL(p)+"/metrics", http.StatusOK, "consulhook_reap_surplus_tokens 2")
	})

	t.Run("there is no Consul token", func(t *testing.T) {
		p := finish(t, 1, c.env("CONSUL_HTTP_TOKEN="), "reap")
		must.StrContains(t, p.stderr.String(), "there is no Consul token: set CONSUL_HTTP_TOKEN")
		must.StrNotContains(t, p.stderr.String(), "does not know")
	})

	t.Run("NOMAD_ADDR names another cluster", func(t *testing.T) {
		other, before := testutil.StartNomad(t, testutil.NomadOptions{}), c.consul.LoginTokens(t)
		p := finish(t, 1, c.env(other.Env()...), "reap", "--apply", "--sole-cluster", "--grace", "1ms")
		must.StrContains(t, p.stderr.String(), "check NOMAD_ADDR ("+other.Address+")")
		must.Len(t, len(before), c.consul.LoginTokens(t))
	})
	must.Len(t, 1, c.consul.TokensOf(t, c.live.ID))
}
