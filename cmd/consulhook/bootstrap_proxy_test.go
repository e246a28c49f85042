package main

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// A shell reads proxy.env and splits the flags as systemd does.
const proxyFromEnvFile = `set -a; . "$0"; exec consulhook proxy --listen "$CONSULHOOK_LISTEN" "$@" $CONSULHOOK_FLAGS`

func TestBootstrapsSettingsPutNomadBehindTheProxy(t *testing.T) {
	t.Parallel()
	consul, dir := testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true}), t.TempDir()
	listen := freeAddress(t)
	env := consul.Env(consul.ManagementToken)
	args := []string{"bootstrap", "--secret-file", filepath.Join(dir, "secret"), "--out-dir", dir, "--auth-method", "east"}
	finish(t, 0, env, append(args, "--proxy-listen", listen, "--proxy-tls-cert", consul.ServerCertFile, "--proxy-tls-key", consul.ServerKeyFile)...)

	// All that Nomad and the proxy know of Consul comes from those files. No agent listens at ConsulAddress.
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, NoDefaultIdentities: true, ConsulAddress: "unix://" + filepath.Join(dir, "no-consul"),
		ConfigFiles: []string{filepath.Join(dir, "nomad.hcl"), filepath.Join(dir, "nomad-client.hcl"), filepath.Join(dir, "nomad-server.hcl")},
		BeforeStart: func(n *testutil.Nomad) {
			proxy := exec.Command("sh", "-c", proxyFromEnvFile, filepath.Join(dir, "proxy.env"), "--nomad-data-dir", n.DataDir, "--state-dir", t.TempDir())
			startCommand(t, []string{"NOMAD_ADDR=" + n.Address}, proxy).awaitOutput(t, "listening for Nomad")
		},
	})
	finish(t, 0, append(env, nomad.Env()...), append(args, "--copy-keys")...)

	_, err := consul.Client.KV().Put(&api.KVPair{Key: "east_default/greeting", Value: []byte("hello")}, nil)
	must.NoError(t, err)
	alloc := nomad.Run(t, strings.Replace(bootstrapJob, "default/", "east_default/", 1))
	must.Eq(t, "hello", bootstrapRead(t, nomad.DataDir, "alloc", alloc.ID, "app", "local", "greeting"))
	awaitInstanceCount(t, consul, alloc.ID, 2)
	// Only the proxy stamps a token with its allocation.
	must.Len(t, 3, consul.TokensOf(t, alloc.ID))
	must.Len(t, 3, consul.LoginTokens(t))
}
