package main

import (
	"fmt"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// startTLSProxyRig demands client certificates on Consul, on Nomad and on the proxy.
// Its Nomad keeps the node's secret outside the data folder.
func startTLSProxyRig(t *testing.T, tokenTTL time.Duration) *proxyRig {
	t.Helper()
	r := &proxyRig{consul: testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true}), owner: t}
	r.nodeToken = r.consul.NodeToken(t)
	clientState := t.TempDir()
	r.nomad = testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, MutualTLS: true, Region: "eu", ConsulToken: r.nodeToken, ConsulTLS: r.consul.TLS,
		Config: fmt.Sprintf("client { state_dir = %q }", clientState),
		BeforeStart: func(n *testutil.Nomad) {
			// Nomad takes an operator's certificate for HTTP, but not for signing.
			r.env = append(r.consul.Env(r.nodeToken),
				"NOMAD_ADDR="+n.Address, "NOMAD_CACERT="+n.TLS.CACert, "NOMAD_CLIENT_CERT="+n.CLITLS.ClientCert, "NOMAD_CLIENT_KEY="+n.CLITLS.ClientKey)
			r.args = []string{
				"--nomad-data-dir", n.DataDir, "--state-dir", t.TempDir(), "--nomad-rpc-cert", n.TLS.ClientCert, "--nomad-rpc-key", n.TLS.ClientKey,
				"--nomad-state-dir", clientState,
				"--tls-cert", r.consul.ServerCertFile, "--tls-key", r.consul.ServerKeyFile, "--tls-client-ca", r.consul.TLS.CAFile,
			}
			r.startProxy(t)
			n.Reconfigure(t, r.pointAtProxy)
		},
	})
	r.consul.Trust(t, testutil.Trust{PublicKey: r.nomad.PublicKey(t), MaxTokenTTL: tokenTTL})
	return r
}

func TestProxyWithMutualTLSAndTokensThatExpire(t *testing.T) {
	t.Parallel()
	// A minute is the least that Consul allows.
	r := startTLSProxyRig(t, time.Minute)
	job, die := newProxyJob().withTemplate(t, r).withCheckedService(t)
	alloc := r.nomad.Run(t, job.String())
	r.awaitHealth(t, job.name+"-web", consulapi.HealthPassing)
	first := r.consul.ClientWith(t, r.secretOf(t, alloc, "service_"+job.name+"-web"))
	must.Eq(t, 0, r.fallbacks(t, "signing-failed"))

	client, err := consulapi.NewClient(&consulapi.Config{Address: "https://" + r.address, TLSConfig: consulapi.TLSConfig{CAFile: r.consul.TLS.CAFile}})
	must.NoError(t, err)
	_, err = client.Status().Leader()
	must.Error(t, err, must.Sprint("the proxy served a caller without a certificate"))
	_, err = r.through(t, "").Status().Leader()
	must.NoError(t, err)

	awaitCount(t, false, "is whether the first token lives", func() bool { return isAccepted(t, first) })
	must.GreaterEq(t, 2, r.metric(t, "replacements_total"))
	// The first change can still come from a read that began before the expiry.
	r.awaitRendered(t, alloc, "second")
	r.awaitRendered(t, alloc, "third")
	die()
	r.awaitHealth(t, job.name+"-web", consulapi.HealthCritical)
	must.SliceEmpty(t, r.doctor(t).findings().at(doctor.Error))

	// The proxy is removed with no drain.
	r.killProxy()
	r.restartNomad(t, func(options *testutil.NomadOptions) { options.ConsulAddress = r.consul.Address })
	r.doctor(t).findings().at(doctor.Error).find(t, doctor.TokenGone, alloc.ID, `task "`+job.name)

	r.startProxy(t)
	r.restartNomad(t, r.pointAtProxy)
	r.stopAndLeaveNothing(t, alloc)
}
