package main

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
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

const bootstrapJob = `
job "shop" {
  group "web" {
    service {
      name = "default-web"
    }
    task "app" {
      driver = "raw_exec"
      consul {}
      config {
        command = "sleep"
        args    = ["600"]
      }
      service {
        name = "default-admin"
      }
      template {
        data        = "{{ key \"default/greeting\" }}"
        destination = "local/greeting"
      }
    }
  }
}`

func bootstrapRead(t *testing.T, path ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	must.NoError(t, err)
	return string(content)
}

// bootstrapSecrets returns every secret that a run in this folder has written.
func bootstrapSecrets(t *testing.T, dir string) []string {
	t.Helper()
	files, err := filepath.Glob(filepath.Join(dir, "out", "*.token"))
	must.NoError(t, err)
	must.Len(t, 3, files)
	secrets := []string{bootstrapRead(t, dir, "consul.secret")}
	for _, file := range files {
		secrets = append(secrets, bootstrapRead(t, file))
	}
	return secrets
}

func TestBootstrapFromFreshConsulToRunningJob(t *testing.T) {
	t.Parallel()
	consul, dir := testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true}), t.TempDir()
	env, out := []string{"CONSUL_HTTP_ADDR=" + consul.Address}, filepath.Join(dir, "out")
	var printed strings.Builder
	run := func(code int, more ...string) *process {
		args := []string{"bootstrap", "--log-level", "trace", "--secret-file", filepath.Join(dir, "consul.secret"), "--out-dir", out, "--agent", consul.NodeName}
		p := finish(t, code, env, append(args, more...)...)
		printed.WriteString(p.output())
		return p
	}
	run(exitUsage, "--recipient", "nobody")
	run(exitUsage, "--secret-file", filepath.Join(dir, "secrets")+"/")
	must.StrContains(t, run(0, "--dry-run", "--json").stdout.String(), `"pending_changes": "15"`)
	nextSteps := run(0).stdout.String()
	must.StrContains(t, nextSteps, "acl.tokens.agent")
	must.StrContains(t, nextSteps, "again with --jwks-url")

	admin := consul.ClientWith(t, bootstrapRead(t, dir, "consul.secret"))
	_, err := admin.Agent().UpdateAgentACLToken(bootstrapRead(t, out, "agent-consul1.token"), nil)
	must.NoError(t, err)
	_, err = admin.KV().Put(&api.KVPair{Key: "default/greeting", Value: []byte("hello")}, nil)
	must.NoError(t, err)
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ConsulAddress: consul.Address, NoDefaultIdentities: true,
		ConfigFiles: []string{filepath.Join(out, "nomad.hcl"), filepath.Join(out, "nomad-client.hcl")},
	})
	env = append(env, nomad.Env()...)
	trust := []string{"--jwks-url", nomad.JWKSURL(), "--confine-services", "--exec-token-ttl", "10m", "--json"}
	first, second := run(0, trust...), run(0, trust...)
	must.StrNotContains(t, first.stderr.String(), "warning")
	must.Eq(t, "Nothing to change.\n", second.stderr.String())
	must.Eq(t, first.stdout.String(), second.stdout.String())
	var outputs map[string]string
	must.NoError(t, json.Unmarshal([]byte(first.stdout.String()), &outputs))
	accessor := func(path ...string) string {
		token, _, err := consul.ClientWith(t, bootstrapRead(t, path...)).ACL().TokenReadSelf(nil)
		must.NoError(t, err)
		return token.AccessorID
	}
	must.Eq(t, map[string]string{
		"secret_file": filepath.Join(dir, "consul.secret"), "management_accessor_id": accessor(dir, "consul.secret"),
		"nomad_client_token_file": filepath.Join(out, "nomad-client.token"), "nomad_client_accessor_id": accessor(out, "nomad-client.token"),
		"nomad_server_token_file": filepath.Join(out, "nomad-server.token"), "nomad_server_accessor_id": accessor(out, "nomad-server.token"),
		"agent_consul1_token_file": filepath.Join(out, "agent-consul1.token"), "agent_consul1_accessor_id": accessor(out, "agent-consul1.token"),
		"nomad_client_config_file": filepath.Join(out, "nomad-client.hcl"), "nomad_server_config_file": filepath.Join(out, "nomad-server.hcl"),
		"nomad_config_file": filepath.Join(out, "nomad.hcl"), "reap_policy": "consulhook-reap",
		"auth_method": "nomad-workloads", "exec_auth_method": "nomad-workloads-exec", "role_default": "nomad-default-tasks",
	}, outputs)

	alloc := nomad.Run(t, bootstrapJob)
	must.Eq(t, "hello", bootstrapRead(t, nomad.DataDir, "alloc", alloc.ID, "app", "local", "greeting"))
	consul.Client = admin
	awaitInstanceCount(t, consul, alloc.ID, 2)
	must.Len(t, 3, consul.LoginTokens(t))

	must.Eq(t, "Nothing to change.\n", run(0, "--jwks-url", nomad.JWKSURL()).output())
	run(exitUsage, "--jwks-url", nomad.JWKSURL(), "--confine-services=false", "--service-prefix", "default=d-")
	must.StrContains(t, run(0, "--jwks-url", nomad.JWKSURL(), "--confine-services=false").stdout.String(), "delete  binding rule")

	lost := run(exitFailed, "--secret-file", filepath.Join(dir, "lost"))
	must.StrContains(t, lost.stderr.String(), "acl-bootstrap-reset")
	for _, secret := range bootstrapSecrets(t, dir) {
		must.StrNotContains(t, printed.String(), secret)
	}
}

const bootstrapExecTask = `
identity {
  name = "consul_default"
  aud  = ["consul.io"]
  ttl  = "1h"
  file = true
}
env {
  CONSUL_HTTP_ADDR = %q
}`

func TestBootstrapEquipsANomadServerAndExec(t *testing.T) {
	t.Parallel()
	consul, dir := testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true}), t.TempDir()
	env := []string{"CONSUL_HTTP_ADDR=" + consul.Address}
	args := []string{"bootstrap", "--secret-file", filepath.Join(dir, "secret"), "--out-dir", dir}
	finish(t, 0, env, args...)
	serverToken := bootstrapRead(t, dir, "nomad-server.token")
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ConsulAddress: consul.Address, ConsulToken: serverToken,
		NoDefaultIdentities: true, ConfigFiles: []string{filepath.Join(dir, "nomad.hcl")},
	})
	finish(t, 0, append(env, nomad.Env()...), append(args, "--jwks-url", nomad.JWKSURL(), "--exec-token-ttl", "10m")...)
	consul.Client = consul.ClientWith(t, bootstrapRead(t, dir, "secret"))
	_, err := consul.Client.KV().Put(&api.KVPair{Key: "default/greeting", Value: []byte("hello")}, nil)
	must.NoError(t, err)

	t.Run("servers can advertise themselves and find one another", func(t *testing.T) {
		server := consul.ClientWith(t, serverToken)
		_, err := server.Agent().Self()
		must.NoError(t, err)
		must.NoError(t, server.Agent().ServiceRegister(&api.AgentServiceRegistration{Name: "nomad", Tags: []string{"serf"}}))
		testutil.Eventually(t, func() error {
			if peers, _, err := server.Catalog().Service("nomad", "serf", nil); len(peers) == 0 {
				return fmt.Errorf("the catalog shows no server: %w", err)
			}
			return nil
		})
	})
	t.Run("a job's services come and go", func(t *testing.T) {
		alloc := nomad.Run(t, bootstrapJob)
		awaitInstanceCount(t, consul, alloc.ID, 2)
		nomad.Stop(t, alloc)
		testutil.Eventually(t, func() error {
			services, err := consul.Client.Agent().ServicesWithFilter(`Service != "nomad"`)
			if len(services) > 0 {
				return fmt.Errorf("the agent holds %d services", len(services))
			}
			return err
		})
	})
	t.Run("exec logs in for a token that expires", func(t *testing.T) {
		wrapper, err := exec.LookPath("consulhook")
		must.NoError(t, err)
		reader := testutil.Program(t, "consul")
		script := fmt.Sprintf(`%q exec --auth-method nomad-workloads-exec -- /bin/sh -c '"$0" kv get default/greeting && "$0" acl token read -self | grep -v SecretID' %q > local/report`, wrapper, reader)
		job := doctorJob{id: "reader", script: script, task: fmt.Sprintf(bootstrapExecTask, consul.Address)}
		alloc := nomad.AwaitAlloc(t, nomad.Submit(t, job.hcl()), nomadapi.AllocClientStatusComplete)
		report := bootstrapRead(t, nomad.DataDir, "alloc", alloc.ID, "t", "local", "report")
		must.StrHasPrefix(t, "hello\n", report)
		must.StrContains(t, report, "Expiration Time:")
		must.SliceEmpty(t, consul.TokensOf(t, alloc.ID))
	})
}

func awaitInstanceCount(t testing.TB, consul *testutil.Consul, allocID string, want int) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if instances := consul.InstancesOf(t, allocID); len(instances) != want {
			return fmt.Errorf("the catalog holds %v", instances)
		}
		return nil
	})
}

func TestBootstrapWithoutNomadsAddress(t *testing.T) {
	t.Parallel()
	for name, acls := range map[string]bool{"Nomad's ACLs are on": true, "they are off": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			consul, dir := testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true}), t.TempDir()
			nomad := testutil.StartNomad(t, testutil.NomadOptions{ACLs: acls})
			_, err := nomad.Client.Namespaces().Register(&nomadapi.Namespace{Name: "prod"}, nil)
			must.NoError(t, err)
			keys := testutil.StartProxy(t, nomad.Address)
			p := finish(t, 0, []string{"CONSUL_HTTP_ADDR=" + consul.Address, "NOMAD_TOKEN=" + nomad.ManagementToken}, "bootstrap", "--json",
				"--secret-file", filepath.Join(dir, "secret"), "--out-dir", dir, "--jwks-url", "http://"+keys.Address+"/.well-known/jwks.json")
			must.StrContains(t, p.stdout.String(), "nomad-default-tasks")
			must.Eq(t, !acls, strings.Contains(p.stdout.String(), "nomad-prod-tasks"))
			must.Eq(t, acls, strings.Contains(p.stderr.String(), "set NOMAD_ADDR and NOMAD_TOKEN"))
			must.Len(t, 1, keys.Requests(testutil.Match{Path: "/v1/namespaces"}))
			for _, request := range keys.Requests(testutil.Match{}) {
				must.True(t, request.Token == "", must.Sprint("a token went to ", request.Path))
			}
		})
	}
}

func TestBootstrapWithOpenTofu(t *testing.T) {
	t.Parallel()
	tofu := testutil.Program(t, "tofu")
	consul := testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{})
	proxy, module, dir := testutil.StartProxy(t, consul.Address), t.TempDir(), filepath.Join(t.TempDir(), "a $b; 'c'")
	must.NoError(t, os.WriteFile(filepath.Join(module, "main.tf"), []byte(bootstrapRead(t, "../../examples/terraform/main.tf")), 0o600))

	// A request for anything but loopback would end here.
	outside := testutil.StartProxy(t, consul.Address)
	outside.Down()
	env := append([]string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir(), "GORACE=atexit_sleep_ms=0", "CHECKPOINT_DISABLE=1",
		"HTTP_PROXY=http://" + outside.Address, "HTTPS_PROXY=http://" + outside.Address,
		"CONSUL_HTTP_ADDR=" + proxy.Address, "TF_VAR_jwks_url=" + nomad.JWKSURL(), `TF_VAR_consul_agents=["consul1"]`,
		"TF_VAR_secret_file=" + filepath.Join(dir, "consul.secret"), "TF_VAR_out_dir=" + filepath.Join(dir, "out"),
	}, nomad.Env()...)
	var seen strings.Builder
	run := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), tofu, append(args, "-no-color", "-input=false")...)
		cmd.Dir, cmd.Env = module, env
		output, err := cmd.CombinedOutput()
		must.NoError(t, err, must.Sprint(string(output)))
		seen.Write(output)
		return string(output)
	}
	writes := func() int {
		return len(proxy.Requests(testutil.Match{})) - len(proxy.Requests(testutil.Match{Method: http.MethodGet}))
	}
	run("init")
	run("apply", "-auto-approve")
	must.Len(t, 2, proxy.Requests(testutil.Match{Method: http.MethodPut, Path: "/v1/acl/binding-rule"}))
	before := writes()
	// The example's trigger is the plan's time, in whole seconds.
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second)))
	must.StrContains(t, run("apply", "-auto-approve"), "Nothing to change.")
	must.Eq(t, before, writes())
	must.Zero(t, outside.Connections())

	must.StrContains(t, bootstrapRead(t, module, "terraform.tfstate"), "terraform_data")
	must.NoError(t, filepath.WalkDir(module, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			seen.WriteString(bootstrapRead(t, path))
		}
		return err
	}))
	for _, secret := range bootstrapSecrets(t, dir) {
		must.StrNotContains(t, seen.String(), secret)
	}
}
