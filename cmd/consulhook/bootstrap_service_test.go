package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// copyKeysUnit returns the arguments of the shipped unit's command.
func copyKeysUnit(t *testing.T) []string {
	t.Helper()
	unit := bootstrapRead(t, "../../examples/systemd/consulhook-copy-keys.service")
	setting := func(pattern string) string {
		match := regexp.MustCompile("(?m)^" + pattern).FindStringSubmatch(unit)
		must.Len(t, 2, match, must.Sprint(pattern))
		return match[1]
	}
	return strings.Fields(os.Expand(setting("ExecStart=/usr/bin/consulhook (.+)"), func(name string) string {
		return setting("Environment=" + name + "=(.+)")
	}))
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

	// Nomad publishes its next key, and the timer's command copies it.
	_, _, err = nomad.Client.Keyring().Rotate(&nomadapi.KeyringRotateOptions{PublishTime: time.Now().Add(time.Hour).UnixNano()}, nil)
	must.NoError(t, err)
	awaitPublishedKeys(t, nomad, 2)
	drift := run(exitFailed, "--copy-keys", "--check").stdout.String()
	must.Eq(t, 1, strings.Count(drift, `- JWTValidationPubKeys: Nomad region "global"`), must.Sprint(drift))
	must.Eq(t, 2, strings.Count(drift, `+ JWTValidationPubKeys: Nomad region "global"`), must.Sprint(drift))
	policy, _, err := consul.Client.ACL().PolicyCreate(&api.ACLPolicy{Name: "timer", Rules: `acl = "write"`}, nil)
	must.NoError(t, err)
	token, _, err := consul.Client.ACL().TokenCreate(&api.ACLToken{Policies: []*api.ACLLink{{ID: policy.ID}}}, nil)
	must.NoError(t, err)
	timerEnv := slices.Concat(consul.Env(token.SecretID), withoutVariable(nomad.Env(), "NOMAD_TOKEN"))
	timer := finish(t, 0, timerEnv, copyKeysUnit(t)...)
	must.StrHasPrefix(t, "update  auth method  nomad-workloads", timer.stdout.String())
	must.Eq(t, "", timer.stderr.String())
	run(0, "--copy-keys", "--check")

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
