package reload

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

const (
	firstToken  = "11111111-1111-1111-1111-111111111111"
	secondToken = "22222222-2222-2222-2222-222222222222"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	must.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must.NoError(t, err)
	return string(text)
}

// reloaded returns what one reload logs.
func reloaded(w *Watcher) string {
	var log bytes.Buffer
	w.reload(hclog.New(&hclog.LoggerOptions{Output: &log}), false)
	return log.String()
}

func gauge(t *testing.T, w *Watcher, name, use string) float64 {
	t.Helper()
	registry := prometheus.NewRegistry()
	registry.MustRegister(w.Collector(""))
	families, err := registry.Gather()
	must.NoError(t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == name && metric.GetLabel()[1].GetValue() == use {
				return metric.GetGauge().GetValue()
			}
		}
	}
	t.Fatalf("no %s for %s", name, use)
	return 0
}

func TestTokenFile(t *testing.T) {
	t.Parallel()
	var seen string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen = r.Header.Get(tokenHeader)
		http.Error(w, "refused "+seen, http.StatusForbidden)
	}))
	defer server.Close()
	path := filepath.Join(t.TempDir(), "token")
	write(t, path, "\ufeff"+firstToken+"\r\n")
	var w Watcher
	consul, err := w.Consul(&consulapi.Config{Address: server.URL, TokenFile: path})
	must.NoError(t, err)
	client, err := consulapi.NewClient(consul.Config(1))
	must.NoError(t, err)
	sent := func(options *consulapi.QueryOptions) string {
		_, _, err = client.KV().Get("k", options)
		return seen
	}
	test.Eq(t, firstToken, sent(nil))

	for _, bad := range []string{"", secondToken[:20], "SecretID: " + secondToken} {
		write(t, path, bad)
		log := reloaded(&w)
		test.StrContains(t, log, path)
		test.StrNotContains(t, log, secondToken[:20])
		test.Eq(t, "", reloaded(&w), test.Sprint("a lasting fault is logged once"))
		test.Eq(t, firstToken, sent(nil))
		test.Eq(t, 1, gauge(t, &w, "reload_failing", "consul-token"))
	}
	must.NoError(t, os.Remove(path))
	test.StrContains(t, reloaded(&w), "last good content")

	write(t, path, secondToken+"\n")
	reloaded(&w)
	test.Eq(t, secondToken, sent(nil))
	test.StrNotContains(t, err.Error(), secondToken)
	test.Eq(t, "a workload's", sent(&consulapi.QueryOptions{Token: "a workload's"}))
	test.Eq(t, 0, gauge(t, &w, "reload_failing", "consul-token"))
	must.Len(t, 2, consul.Tokens())
	test.Eq(t, firstToken, consul.Tokens()[1].Reveal())
}

func TestClientsAndServerFollowANewAuthority(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	ca := testutil.NewAuthority(t, dir, "old")
	cert, key := ca.Issue(t, dir, "localhost")
	var serving, asking Watcher
	files, err := serving.TLS("listen", TLSFiles{Cert: cert, Key: key, CA: ca.File})
	must.NoError(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.TLS.PeerCertificates[0].Issuer.CommonName, " ", r.Proto)
	}))
	server.TLS, server.EnableHTTP2 = files.Server(tls.RequireAndVerifyClientCert, "h2", "http/1.1"), true
	server.StartTLS()
	defer server.Close()

	consul, err := asking.Consul(&consulapi.Config{Address: server.URL, TLSConfig: consulapi.TLSConfig{CertFile: cert, KeyFile: key, CAFile: ca.File}})
	must.NoError(t, err)
	nomad, err := asking.Nomad(&nomadapi.Config{Address: server.URL, TLSConfig: &nomadapi.TLSConfig{ClientCert: cert, ClientKey: key, CACert: ca.File}})
	must.NoError(t, err)
	toConsul := consul.Config(1).HttpClient
	answers := func() (all []string) {
		for _, client := range []*http.Client{toConsul, nomad.HttpClient} {
			response, err := client.Get(server.URL)
			must.NoError(t, err)
			body, _ := io.ReadAll(response.Body)
			response.Body.Close()
			all = append(all, string(body))
		}
		return all
	}
	test.Eq(t, []string{"old HTTP/2.0", "old HTTP/1.1"}, answers())

	testutil.NewAuthority(t, dir, "new").Issue(t, dir, "localhost")
	reloaded(&serving)
	reloaded(&asking)
	test.Eq(t, []string{"new HTTP/2.0", "new HTTP/1.1"}, answers())
}

func TestBadCertificateFilesKeepTheOldOnes(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	ca := testutil.NewAuthority(t, dir, "ca")
	expired := time.Now().Add(-time.Minute).Truncate(time.Second)
	cert, key := ca.IssueUntil(t, dir, "a", expired)
	otherCert, _ := ca.Issue(t, dir, "b")
	var w Watcher
	files, err := w.TLS("x", TLSFiles{Cert: cert, Key: key, CA: ca.File})
	must.NoError(t, err)
	test.Eq(t, float64(expired.Unix()), gauge(t, &w, "certificate_expiry_timestamp_seconds", "x-cert"))
	must.Len(t, 1, w.Expired())
	test.StrContains(t, w.Expired()[0], cert)

	before, other := files.Client(), read(t, otherCert)
	for _, bad := range []struct{ path, text, want string }{
		{cert, other, "does not match"},
		{cert, read(t, cert) + other[:200], "cut short"},
		{key, "", "with its key"},
		{ca.File, read(t, ca.File) + other[:200], "cut short"},
		{ca.File, "", "no certificate"},
	} {
		good := read(t, bad.path)
		write(t, bad.path, bad.text)
		test.StrContains(t, reloaded(&w), bad.want)
		test.True(t, before.RootCAs == files.Client().RootCAs && before.Certificates[0].Leaf == files.Client().Certificates[0].Leaf)
		_, err := new(Watcher).TLS("x", TLSFiles{Cert: cert, Key: key, CA: ca.File})
		test.ErrorContains(t, err, bad.want)
		write(t, bad.path, good)
		test.Eq(t, "", reloaded(&w))
	}

	ca.Issue(t, dir, "a")
	write(t, cert, "\ufeff"+strings.ReplaceAll(read(t, cert), "\n", "\r\n"))
	write(t, ca.File, "")
	reloaded(&w)
	test.SliceEmpty(t, w.Expired(), test.Sprint("a bad CA file must not hold a renewed certificate back"))
}

func TestFolderOfAuthorities(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	write(t, filepath.Join(folder, "a.pem"), read(t, testutil.NewAuthority(t, t.TempDir(), "a").File))
	var w Watcher
	files, err := w.TLS("x", TLSFiles{CAFolder: folder})
	must.NoError(t, err)
	before := files.Client().RootCAs
	write(t, filepath.Join(folder, "b.pem"), read(t, testutil.NewAuthority(t, t.TempDir(), "b").File))
	defer w.Start(hclog.NewNullLogger())()
	for deadline := time.Now().Add(30 * time.Second); files.Client().RootCAs.Equal(before); time.Sleep(50 * time.Millisecond) {
		must.True(t, time.Now().Before(deadline), must.Sprint("the new file was not loaded"))
	}
}
