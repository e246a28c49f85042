package main

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/testutil"
)

// freeProxyAddress returns a free address whose gRPC port, two above, is free too.
func freeProxyAddress(t *testing.T) (listen, grpc string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		address := netip.MustParseAddrPort(freeAddress(t))
		listen, grpc = address.String(), netip.AddrPortFrom(address.Addr(), address.Port()+2).String()
		listener, err := net.Listen("tcp", grpc)
		if err != nil {
			return err
		}
		return listener.Close()
	})
	return listen, grpc
}

func TestBootstrapsSettingsPutNomadBehindTheProxy(t *testing.T) {
	t.Parallel()
	consul, dir := testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true}), t.TempDir()
	listen, grpc := freeProxyAddress(t)
	env := consul.Env(consul.ManagementToken)
	args := []string{"bootstrap", "--secret-file", filepath.Join(dir, "secret"), "--out-dir", dir, "--auth-method", "east"}
	finish(t, 0, env, append(args, "--proxy-listen", listen, "--proxy-tls-cert", consul.ServerCertFile, "--proxy-tls-key", consul.ServerKeyFile)...)

	// All that Nomad and the proxy know of Consul comes from those files. No agent listens at ConsulAddress.
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, NoDefaultIdentities: true, ConsulAddress: "unix://" + filepath.Join(dir, "no-consul"),
		ConfigFiles: []string{filepath.Join(dir, "nomad.hcl"), filepath.Join(dir, "nomad-client.hcl"), filepath.Join(dir, "nomad-server.hcl")},
		BeforeStart: func(n *testutil.Nomad) {
			// The shipped unit runs the proxy. This agent is a server too, so its node.token is the server's.
			settings := strings.NewReplacer("/etc/consulhook/node.token", filepath.Join(dir, "nomad-server.token"), `"`, "").Replace(bootstrapRead(t, dir, "proxy.env"))
			settings = regexp.MustCompile(`(?m)^(#.*)?\n`).ReplaceAllString(settings, "") + "CONSULHOOK_METRICS_ADDR=127.0.0.1:0\nCONSULHOOK_NOMAD_DATA_DIR=" + n.DataDir
			installed := filepath.Join(t.TempDir(), "proxy.env")
			must.NoError(t, os.WriteFile(installed, []byte(settings), 0o600))
			unitEnv, command := readUnit(t, "../../examples/systemd/consulhook-proxy.service",
				strings.NewReplacer("/usr/bin/consulhook", "consulhook", "/etc/consulhook/proxy.env", installed, "/var/lib", t.TempDir()))
			startCommand(t, append(unitEnv, "NOMAD_ADDR="+n.Address), exec.Command(command[0], command[1:]...)).awaitOutput(t, "listening for Nomad")
		},
	})
	env = append(env, nomad.Env()...)
	finish(t, 0, env, append(args, "--copy-keys")...)
	testutil.Eventually(t, func() error {
		if entries, _, err := consul.Client.Health().Service(fleet.Service, "", true, nil); len(entries) == 0 || entries[0].Service.Meta["used_by_nomad"] != "true" {
			return errors.Join(errors.New("the proxy has not reported as healthy and used"), err)
		}
		return nil
	})
	must.StrContains(t, finish(t, 0, env, "status", "--all", "--json").stdout.String(), `"grpc_address": "`+grpc)
	finish(t, 0, env, append(args, "--token-ttl", "1h")...)

	_, err := consul.Client.KV().Put(&api.KVPair{Key: "east_default/greeting", Value: []byte("hello")}, nil)
	must.NoError(t, err)
	alloc := nomad.Run(t, strings.Replace(bootstrapJob, "default/", "east_default/", 1))
	must.Eq(t, "hello", bootstrapRead(t, nomad.DataDir, "alloc", alloc.ID, "app", "local", "greeting"))
	awaitInstanceCount(t, consul, alloc.ID, 2)
	// Only the proxy stamps a token with its allocation.
	must.Len(t, 3, consul.TokensOf(t, alloc.ID))
	must.Len(t, 3, consul.LoginTokens(t))
	for _, token := range consul.LoginTokens(t) {
		must.Eq(t, time.Hour, token.ExpirationTime.Sub(token.CreateTime))
	}

	dropPrefix := slices.Concat(args, []string{"--drop-kv-prefix", "default=east_default/", "--token-ttl", "0"})
	stopped := finish(t, exitFailed, env, dropPrefix...)
	must.Eq(t, "", stopped.stdout.String())
	must.StrContains(t, stopped.stderr.String(), `task "app" of job "shop" in namespace "default" loses read on key_prefix "east_default/" at once`)
	must.StrContains(t, finish(t, 0, env, append(dropPrefix, "--allow-loss")...).stdout.String(), "- MaxTokenTTL: 1h0m0s")
}
