package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// copyKeysUnit returns the arguments of the shipped unit's command.
func copyKeysUnit(t *testing.T, stateDir string) []string {
	t.Helper()
	_, command := readUnit(t, "../../examples/systemd/consulhook-copy-keys.service", strings.NewReplacer("/etc/consulhook/copy-keys.env", os.DevNull, "/var/lib/consulhook-copy-keys", stateDir))
	return command[1:]
}

func withoutVariable(env []string, name string) []string {
	return slices.DeleteFunc(slices.Clone(env), func(variable string) bool { return strings.HasPrefix(variable, name+"=") })
}

func awaitPublishedKeys(t *testing.T, nomad *testutil.Nomad, want int) {
	t.Helper()
	testutil.Eventually(t, func() error {
		var set struct{ Keys []struct{} }
		if _, err := nomad.Client.Raw().Query("/.well-known/jwks.json", &set, nil); len(set.Keys) != want {
			return errors.Join(fmt.Errorf("Nomad publishes %d keys", len(set.Keys)), err)
		}
		return nil
	})
}

func TestBootstrapFromNothingWithMutualTLS(t *testing.T) {
	t.Parallel()
	consul, dir := testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true, MutualTLS: true}), t.TempDir()
	env, out := consul.Env(""), filepath.Join(dir, "out")
	var printed strings.Builder
	run := func(code int, more ...string) *process {
		args := []string{"bootstrap", "--log-level", "trace", "--secret-file", filepath.Join(dir, "consul.secret"), "--out-dir", out, "--agent", consul.NodeName}
		p := finish(t, code, env, append(args, more...)...)
		printed.WriteString(p.output())
		return p
	}
	run(0)
	secrets := bootstrapSecrets(t, dir)
	consul.Client = consul.ClientWith(t, secrets[0])
	_, err := consul.Client.Agent().UpdateAgentACLToken(bootstrapRead(t, out, "agent-consul1.token"), nil)
	must.NoError(t, err)
	_, err = consul.Client.KV().Put(&api.KVPair{Key: "default/greeting", Value: []byte("hello")}, nil)
	must.NoError(t, err)

	// Nomad has its token only from the file that bootstrap wrote.
	must.FileMode(t, filepath.Join(out, "nomad-server.hcl"), 0o600)
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, MutualTLS: true, ConsulAddress: consul.Address, ConsulTLS: consul.TLS,
		NoDefaultIdentities: true, ConfigFiles: []string{filepath.Join(out, "nomad.hcl"), filepath.Join(out, "nomad-server.hcl")},
	})
	env = append(env, nomad.Env()...)
	must.StrContains(t, run(exitFailed, "--jwks-url", nomad.JWKSURL(), "--jwks-ca-file", nomad.TLS.CACert).stderr.String(), "use --copy-keys")
	must.StrContains(t, run(0, "--copy-keys").stdout.String(), "consulhook-copy-keys.timer")
	mustRunJob := func(id string) {
		t.Helper()
		alloc := nomad.Run(t, strings.Replace(bootstrapJob, `"shop"`, `"`+id+`"`, 1))
		must.Eq(t, "hello", bootstrapRead(t, nomad.DataDir, "alloc", alloc.ID, "app", "local", "greeting"))
		awaitInstanceCount(t, consul, alloc.ID, 2)
	}
	mustRunJob("first")
	must.Eq(t, "Nothing to change.\n", run(0, "--copy-keys", "--check").stdout.String())
	doctor := func(code int) string {
		t.Helper()
		return finish(t, code, slices.Concat(consul.Env(secrets[0]), nomad.Env()), "doctor", "--strict").output()
	}
	doctor(0)

	// Nomad publishes its next key, and the timer's command copies it.
	_, _, err = nomad.Client.Keyring().Rotate(&nomadapi.KeyringRotateOptions{PublishTime: time.Now().Add(time.Hour).UnixNano()}, nil)
	must.NoError(t, err)
	awaitPublishedKeys(t, nomad, 2)
	must.StrContains(t, doctor(exitFailed), "consulhook bootstrap --only keys --copy-keys")
	drift := run(exitFailed, "--copy-keys", "--check").stdout.String()
	must.Eq(t, 1, strings.Count(drift, `- JWTValidationPubKeys: Nomad region "global"`), must.Sprint(drift))
	must.Eq(t, 2, strings.Count(drift, `+ JWTValidationPubKeys: Nomad region "global"`), must.Sprint(drift))
	policy, _, err := consul.Client.ACL().PolicyCreate(&api.ACLPolicy{Name: "timer", Rules: `acl = "write"`}, nil)
	must.NoError(t, err)
	token, _, err := consul.Client.ACL().TokenCreate(&api.ACLToken{Policies: []*api.ACLLink{{ID: policy.ID}}}, nil)
	must.NoError(t, err)
	timerEnv := slices.Concat(consul.Env(token.SecretID), withoutVariable(nomad.Env(), "NOMAD_TOKEN"))
	// A run that fails leaves the time of the last copy, or 0 if there was none, so the alert fires.
	afterFailure := func() string {
		finish(t, exitFailed, append(timerEnv, "CONSUL_HTTP_TOKEN="), copyKeysUnit(t, dir)...)
		return bootstrapRead(t, dir, "consulhook-keys.prom")
	}
	must.StrContains(t, afterFailure(), `"} 0`)
	timer := finish(t, 0, timerEnv, copyKeysUnit(t, dir)...)
	_, copied, _ := strings.Cut(afterFailure(), `consulhook_keys_copied_timestamp_seconds{auth_method="nomad-workloads"} `)
	seconds, err := strconv.ParseFloat(strings.TrimSpace(copied), 64)
	must.NoError(t, err)
	must.Between(t, float64(token.CreateTime.Unix()), seconds, float64(time.Now().Unix()+1))
	must.StrHasPrefix(t, "update  auth method  nomad-workloads", timer.stdout.String())
	must.Eq(t, "", timer.stderr.String())
	run(0, "--copy-keys", "--check")
	doctor(0)

	// Nomad moves to a new token, and the old one is deleted.
	run(0, "--rotate", "nomad-server", "--rotate", "management")
	mustRunJob("second")
	nomad.Kill()
	nomad.Resume(t)
	must.StrContains(t, run(0, "--retire", "nomad-server", "--retire", "management").stderr.String(), "must be registered again")
	consul.Client = consul.ClientWith(t, bootstrapRead(t, dir, "consul.secret"))
	mustRunJob("third")

	for _, secret := range append(secrets, bootstrapSecrets(t, dir)...) {
		must.StrNotContains(t, printed.String(), secret)
	}
}

const bootstrapProbeJob = `
job "probe" {
  group "g" {
    task "identity" {
      driver = "raw_exec"
      consul {}
      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }
      config {
        command = "sleep"
        args    = ["600"]
      }
    }
  }
}`

func TestBootstrapServesTwoNomads(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	type cluster struct {
		method, dir, jwt string
		agent            *testutil.Consul
		nomad            *testutil.Nomad
		env              []string
		// live runs on. The token of ended has outlived it.
		live, ended *nomadapi.Allocation
	}
	clusters := []*cluster{
		{method: "nomad-workloads", agent: consul},
		{method: "east", agent: testutil.StartConsul(t, testutil.ConsulOptions{Join: consul, NodeName: "consul2"})},
	}
	login := func(method string, c *cluster) error {
		_, _, err := consul.Client.ACL().Login(&api.ACLLoginParams{
			AuthMethod: method, BearerToken: c.jwt,
			Meta: map[string]string{"requested_by": "nomad_task_identity", "alloc_id": c.ended.ID, "node_id": c.nomad.NodeID},
		}, nil)
		return err
	}
	for i, prefix := range []string{"default/", "east_default/"} {
		c := clusters[i]
		c.dir, c.env = t.TempDir(), c.agent.Env(consul.ManagementToken)
		args := []string{"bootstrap", "--secret-file", filepath.Join(c.dir, "secret"), "--out-dir", c.dir, "--auth-method", c.method}
		finish(t, 0, c.env, args...)
		c.nomad = testutil.StartNomad(t, testutil.NomadOptions{
			ACLs: true, ConsulAddress: c.agent.Address, NoDefaultIdentities: true, NodeName: c.method,
			ConfigFiles: []string{filepath.Join(c.dir, "nomad.hcl"), filepath.Join(c.dir, "nomad-client.hcl")},
		})
		c.env = append(c.env, c.nomad.Env()...)
		finish(t, 0, c.env, append(args, "--copy-keys")...)

		_, err := consul.Client.KV().Put(&api.KVPair{Key: prefix + "greeting", Value: []byte(c.method)}, nil)
		must.NoError(t, err)
		c.live = c.nomad.Run(t, strings.Replace(bootstrapJob, "default/", prefix, 1))
		must.Eq(t, c.method, bootstrapRead(t, c.nomad.DataDir, "alloc", c.live.ID, "app", "local", "greeting"))
		awaitInstanceCount(t, c.agent, c.live.ID, 2)

		c.ended = c.nomad.Run(t, bootstrapProbeJob)
		c.jwt = bootstrapRead(t, c.nomad.DataDir, "alloc", c.ended.ID, "identity", "secrets", "nomad_consul_default.jwt")
		c.nomad.Stop(t, c.ended)
		must.NoError(t, login(c.method, c))
	}
	must.ErrorContains(t, login(clusters[0].method, clusters[1]), "signature")
	must.ErrorContains(t, login(clusters[1].method, clusters[0]), "signature")

	for _, c := range clusters {
		must.StrContains(t, finish(t, 0, c.env, "doctor", "--strict", "--verbose").stdout.String(), fmt.Sprintf("auth method %q trusts", c.method))
		must.Len(t, 1, consul.TokensOf(t, c.ended.ID))
		finish(t, 0, c.env, "reap", "--apply", "--grace", "0s", "--sole-cluster", "--auth-method", c.method)
		must.SliceEmpty(t, consul.TokensOf(t, c.ended.ID))
	}
	must.Len(t, 6, consul.LoginTokens(t))
	for _, c := range clusters {
		must.Len(t, 2, c.agent.InstancesOf(t, c.live.ID))
	}
}
