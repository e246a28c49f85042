package main

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

func TestProxyUsesRenewedCertificates(t *testing.T) {
	t.Parallel()
	r, dir := startTLSProxyRig(t, 0), t.TempDir()
	var cert, key, nomadCert, nomadKey string
	issue := func(expires time.Time) {
		cert, key = r.consul.CA.IssueUntil(t, dir, "localhost", expires)
		nomadCert, nomadKey = r.nomad.CA.IssueUntil(t, dir, "client.eu.nomad", expires)
	}
	expired := time.Now().Add(-time.Minute)
	issue(expired)
	r.env = append(r.env, "CONSUL_CLIENT_CERT="+cert, "CONSUL_CLIENT_KEY="+key, "NOMAD_CLIENT_CERT="+nomadCert, "NOMAD_CLIENT_KEY="+nomadKey)
	r.startProxy(t, "--tls-cert", cert, "--tls-key", key, "--nomad-rpc-cert", nomadCert, "--nomad-rpc-key", nomadKey)
	r.awaitProxyHealth(t, http.StatusServiceUnavailable, "(consul-cert) expired", "(listen-cert) expired", "(nomad-cert) expired", "(nomad-rpc-cert) expired")
	series := fmt.Sprintf(`{file=%q,use="nomad-rpc-cert"}`, nomadCert)
	must.Eq(t, float64(expired.Unix()), r.metric(t, "certificate_expiry_timestamp_seconds"+series))
	must.Zero(t, r.metric(t, "consul_outage"))

	r.doctor(t).findings().at(doctor.Error).find(t, doctor.ProxyUnreachable, r.address, "has expired", "--tls-cert")

	// No signal is needed.
	issue(time.Now().Add(time.Hour))
	r.awaitProxyHealth(t, http.StatusOK, "ok")

	for _, path := range []string{cert, nomadCert} {
		must.NoError(t, os.Truncate(path, 100))
	}
	r.process.signal(t, syscall.SIGHUP)
	r.process.awaitOutput(t, "on SIGHUP")
	awaitCount(t, 1, "is reload_failing", func() float64 { return r.metric(t, "reload_failing"+series) })
	r.process.awaitOutput(t, nomadCert+": a PEM block is cut short")
	alloc := r.nomad.Run(t, newProxyJob("a", "b").String())
	r.awaitInstances(t, alloc, 2)
	must.Len(t, 3, r.consul.TokensOf(t, alloc.ID))
	must.Zero(t, r.fallbacks(t, "signing-failed")+r.fallbacks(t, "nomad-unreadable"))
	r.awaitProxyHealth(t, http.StatusOK, "ok")
	r.stopAndLeaveNothing(t, alloc)
}

// The proxy serves with the Consul agent's certificate, as in the guide.
func TestTheAgentsCertificateExpiresAndIsRenewed(t *testing.T) {
	t.Parallel()
	r := startTLSProxyRig(t, 0)
	issue := func(t *testing.T, life time.Duration) {
		r.consul.CA.IssueUntil(t, filepath.Dir(r.consul.ServerCertFile), "localhost", time.Now().Add(life))
	}
	trusting, err := consulapi.SetupTLSConfig(r.consul.TLS)
	must.NoError(t, err)
	hasExpired := func(t *testing.T, address string) bool {
		conn, err := tls.Dial("tcp", address, trusting)
		if err != nil {
			must.ErrorContains(t, err, "certificate has expired")
			return true
		}
		_ = conn.Close()
		return false
	}
	reloadConsul := func(t *testing.T) {
		p := startCommand(t, append(r.consul.Env(r.consul.ManagementToken), "CONSUL_HTTP_SSL_VERIFY=false"), exec.Command(testutil.Program(t, "consul"), "reload"))
		p.mustExit(t, 0)
	}
	expireAndRenew := func(t *testing.T, address string, beforeReload func()) {
		issue(t, -time.Minute)
		reloadConsul(t)
		awaitCount(t, true, "is whether it has expired", func() bool { return hasExpired(t, address) })
		_, events := r.failureOf(t, r.nomad.Submit(t, newProxyJob("a").String()))
		must.StrContains(t, events, "certificate has expired")

		issue(t, time.Hour)
		beforeReload()
		reloadConsul(t)
		alloc := r.nomad.Run(t, newProxyJob("a").String())
		r.awaitInstances(t, alloc, 1)
		r.nomad.Stop(t, alloc)
	}

	t.Run("the proxy needs no reload", func(t *testing.T) {
		expireAndRenew(t, r.address, func() {
			awaitCount(t, false, "is whether it has expired", func() bool { return hasExpired(t, r.address) })
		})
	})
	t.Run("on stock Nomad it takes Consul's reload", func(t *testing.T) {
		r.killProxy()
		r.restartNomad(t, func(options *testutil.NomadOptions) { options.ConsulAddress = r.consul.Address })
		expireAndRenew(t, r.consul.Address, func() { must.True(t, hasExpired(t, r.consul.Address)) })
	})
}

func TestProxyFollowsTheNodesToken(t *testing.T) {
	t.Parallel()
	r, file := startProxyRig(t, proxyRigOptions{}), filepath.Join(t.TempDir(), "node.token")
	save := func(token string) {
		must.NoError(t, os.WriteFile(file, []byte(token+"\n"), 0o600))
	}
	remove := func(token string) { deleteOwnToken(t, r.consul, token) }
	wrong := uuid.NewString()
	save(wrong)
	r.env = append(r.env, "CONSUL_HTTP_TOKEN=", "CONSUL_HTTP_TOKEN_FILE="+file)
	r.startProxy(t)
	must.StrNotContains(t, r.awaitProxyHealth(t, http.StatusServiceUnavailable, "Consul refuses the node's token"), wrong)
	must.Zero(t, r.metric(t, "consul_outage"))
	save(r.nodeToken)
	r.awaitProxyHealth(t, http.StatusOK, "ok")

	job := newProxyJob("a")
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 1)
	// Only Nomad gets a registration sent with the service's own token.
	id, own := r.consul.InstancesOf(t, alloc.ID)[0], r.secretOf(t, alloc, "service_"+job.name+"-a")
	awaitCounts := func(token string, want bool) {
		t.Helper()
		testutil.Eventually(t, func() error {
			marker := newProxyJob().name
			registration := &consulapi.AgentServiceRegistration{ID: id, Name: job.name + "-a", Meta: map[string]string{"marker": marker}}
			_ = r.through(t, token).Agent().ServiceRegister(registration) // Consul refuses a deleted token.
			if got := r.toConsul.Requests(testutil.Match{Contains: marker})[0].Token == own; got != want {
				return fmt.Errorf("that the token counts as Nomad's is %t", got)
			}
			return nil
		})
	}
	second := r.consul.NodeToken(t)
	awaitCounts(second, false)
	save(second)
	awaitCounts(second, true)
	awaitCounts(r.nodeToken, true)
	remove(r.nodeToken)
	awaitCounts(r.nodeToken, false)
	r.awaitProxyHealth(t, http.StatusOK, "ok")

	r.toConsul.Down()
	body := r.awaitProxyHealth(t, http.StatusServiceUnavailable, "is not available, which is no fault of the proxy")
	must.StrNotContains(t, body, "refuses")
	must.Eq(t, 1, r.metric(t, "consul_outage"))
	remove(second)
	r.toConsul.Up()
	r.awaitProxyHealth(t, http.StatusServiceUnavailable, "Consul refuses the node's token")

	// Nomad's own token is dead, so only the proxy can remove the service, once it has a new one.
	r.nomad.Stop(t, alloc)
	third := r.consul.NodeToken(t)
	save(third)
	r.awaitProxyHealth(t, http.StatusOK, "ok")
	r.awaitNothingLeft(t, alloc)
	for _, token := range []string{wrong, second, third} {
		must.StrNotContains(t, r.process.output(), token)
	}
}
