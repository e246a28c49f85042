package widmgr_test

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

const signedJob = `
job "shop" {
  group "web" {
    service { name = "${NOMAD_GROUP_NAME}" }
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
      consul {}
    }
  }
}`

func claimsOf(t *testing.T, identities []widmgr.Identity) map[widmgr.Handle]widmgr.Claims {
	t.Helper()
	all := map[widmgr.Handle]widmgr.Claims{}
	for _, identity := range identities {
		claims, ok := identity.JWT.UnverifiedClaims()
		must.True(t, ok)
		must.Eq(t, claims.Expiry.Time().Unix(), identity.Expiration.Unix())
		// What differs from one signing to the next is left out, but for the TTL.
		*claims.Expiry -= *claims.IssuedAt
		claims.ID, claims.IssuedAt, claims.NotBefore = "", nil, nil
		all[identity.Handle] = claims
	}
	return all
}

func TestNomadAndTheLocalSignerMakeTheSameClaims(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(t), MutualTLS: true})
	consul.Trust(t, testutil.Trust{PublicKey: nomad.PublicKey(t)})
	alloc := nomad.Run(t, signedJob)

	certificate, err := tls.LoadX509KeyPair(nomad.TLS.ClientCert, nomad.TLS.ClientKey)
	must.NoError(t, err)
	authority, err := os.ReadFile(nomad.TLS.CACert)
	must.NoError(t, err)
	remote := &widmgr.RPCSigner{
		Address: nomad.RPCAddress, Region: nomad.Region,
		TLS: &tls.Config{Certificates: []tls.Certificate{certificate}, RootCAs: x509.NewCertPool()},
		Credential: func() (string, error) {
			secret, err := os.ReadFile(filepath.Join(nomad.DataDir, "client", "secret-id"))
			return string(secret), err
		},
	}
	request := widmgr.Request{AllocID: alloc.ID, MinIndex: alloc.CreateIndex - 1, Handles: []widmgr.Handle{
		{Kind: widmgr.KindService, Identity: "consul-service_${NOMAD_GROUP_NAME}-", Workload: "${NOMAD_GROUP_NAME}", Name: "web"},
		widmgr.TaskHandle(alloc.Job.TaskGroups[0].Tasks[0], "consul_default"),
		{Kind: widmgr.KindTask, Identity: "missing", Workload: "app", Name: "app"},
	}}
	_, err = remote.Sign(t.Context(), request)
	must.ErrorIs(t, err, widmgr.ErrRefused, must.Sprint("the server's certificate is not trusted yet"))

	remote.TLS.RootCAs.AppendCertsFromPEM(authority)
	byNomad, err := remote.Sign(t.Context(), request)
	must.EqError(t, err, `the signer rejected identity "missing" of task "app": identity not found`)
	local, err := testutil.NewMockSigner(t, alloc).Sign(t.Context(), request)
	must.EqError(t, err, `the signer rejected identity "missing" of task "app": identity not found`)
	must.Len(t, 2, byNomad)
	must.Eq(t, claimsOf(t, byNomad), claimsOf(t, local))
	must.Eq(t, "web", claimsOf(t, byNomad)[request.Handles[0]].Service)

	remote.TLS = nil
	_, err = remote.Sign(t.Context(), request)
	must.ErrorContains(t, err, "both sides agree on TLS")
}
