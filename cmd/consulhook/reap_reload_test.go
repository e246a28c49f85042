package main

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

func TestReapWatchWaitsAndReloads(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{MutualTLS: true})
	consul.Trust(t, testutil.Trust{PublicKey: nomad.PublicKey(t)})
	newToken := func() string { return consul.NewToken(t, reapExample(t, "reap/consul-policy.hcl")) }

	// Each variable names a file of this test's, which can hold the right content or another authority's.
	dir, stranger := t.TempDir(), testutil.NewAuthority(t, t.TempDir(), "stranger")
	strangeCert, strangeKey := stranger.Issue(t, t.TempDir(), "stranger")
	write := func(variable, text string) {
		must.NoError(t, os.WriteFile(filepath.Join(dir, variable), []byte(text), 0o600))
	}
	copyFiles := func(files map[string]string) {
		for variable, source := range files {
			write(variable, bootstrapRead(t, source))
		}
	}
	right := map[string]string{
		"CONSUL_CACERT": consul.TLS.CAFile, "CONSUL_CLIENT_CERT": consul.TLS.CertFile, "CONSUL_CLIENT_KEY": consul.TLS.KeyFile,
		"NOMAD_CACERT": nomad.TLS.CACert, "NOMAD_CLIENT_CERT": nomad.TLS.ClientCert, "NOMAD_CLIENT_KEY": nomad.TLS.ClientKey,
	}
	env := []string{"CONSUL_HTTP_ADDR=https://" + consul.Address, "NOMAD_ADDR=" + nomad.Address, "CONSUL_HTTP_TOKEN_FILE=" + filepath.Join(dir, "token")}
	for variable := range right {
		env = append(env, variable+"="+filepath.Join(dir, variable))
	}
	copyFiles(right)
	write("token", newToken())

	t.Run("the first pass waits for the servers", func(t *testing.T) {
		nomad.Kill()
		p := start(t, env, "reap", "--watch", "1h", "--wait", "0", "--metrics-addr", "127.0.0.1:0")
		p.awaitOutput(t, "waiting for Nomad")
		reapAwaitPage(t, reapMetricsURL(p)+"/health", http.StatusServiceUnavailable, "failed")
		nomad.Resume(t)
		reapAwaitPage(t, reapMetricsURL(p)+"/ready", http.StatusOK, "ok")
		reapAwaitPage(t, reapMetricsURL(p)+"/metrics", http.StatusOK, `consulhook_reap_passes_total{result="failed"} 1`)
	})

	p := start(t, env, "reap", "--watch", "100ms", "--wait", "0", "--metrics-addr", "127.0.0.1:0")
	p.awaitOutput(t, "Consul has no token")
	url := reapMetricsURL(p)
	for _, wrong := range []map[string]string{
		{"CONSUL_CACERT": stranger.File}, {"CONSUL_CLIENT_CERT": strangeCert, "CONSUL_CLIENT_KEY": strangeKey},
		{"NOMAD_CACERT": stranger.File}, {"NOMAD_CLIENT_CERT": strangeCert, "NOMAD_CLIENT_KEY": strangeKey},
	} {
		copyFiles(wrong)
		p.signal(t, syscall.SIGHUP)
		reapAwaitPage(t, url+"/health", http.StatusServiceUnavailable, "failed")
		copyFiles(right)
		p.signal(t, syscall.SIGHUP)
		reapAwaitPage(t, url+"/health", http.StatusOK, "ok")
	}

	// With no signal, a half-written token file is reported, and a whole one is used.
	old, renewed := bootstrapRead(t, filepath.Join(dir, "token")), newToken()
	write("token", renewed[:10])
	reapAwaitPage(t, url+"/metrics", http.StatusOK, `use="consul-token"} 1`)
	self, _, err := consul.ClientWith(t, old).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	_, err = consul.Client.ACL().TokenDelete(self.AccessorID, nil)
	must.NoError(t, err)
	reapAwaitPage(t, url+"/health", http.StatusServiceUnavailable, "failed")
	write("token", renewed+"\n")
	reapAwaitPage(t, url+"/health", http.StatusOK, "ok")

	p.signal(t, syscall.SIGTERM)
	p.mustExit(t, 0)
	must.False(t, strings.Contains(p.output(), old) || strings.Contains(p.output(), renewed[:10]))
}
