package doctor

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/widmgr"
)

// soundFacts are those of one agent that is both a server and a client, behind a healthy proxy.
func soundFacts() *facts {
	identity, keys := &api.WorkloadIdentity{Audience: []string{workloadauth.Audience}, TTL: time.Hour}, jwks.Keys{jose.JSONWebKey{KeyID: "a", Key: ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)).Public()}}
	signs := signing{keys: keys, issuer: new(""), defaults: map[widmgr.Kind]*api.WorkloadIdentity{widmgr.KindService: identity, widmgr.KindTask: identity}}
	m := &method{
		name: "m", stored: &consulapi.ACLAuthMethod{Type: "jwt"}, config: workloadauth.NomadConfig(),
		rules: bindingrule.Parse(workloadauth.ServiceRule("m")), trusted: keys, signs: signs,
	}
	f := &facts{
		trust:   trust{signs, map[widmgr.Kind]*method{widmgr.KindService: m, widmgr.KindTask: m}},
		probe:   &probe{ProxyInfo: consul.ProxyInfo{BudgetSeconds: 60}, asNomad: true},
		proxies: map[string]fleet.Node{"n1": {ID: "n1", Name: "one", State: fleet.Healthy, Address: "127.0.0.1:8599"}},
	}
	f.consul.side = side{system: Consul, version: "1.21.4", holder: holder{standing: valid}}
	f.nomad = nomadFacts{side: side{system: Nomad, version: "2.0.5", holder: holder{standing: valid}}, nodeID: "n1", readyClients: 1}
	f.nomad.agent.Server.Enabled, f.nomad.agent.Client.Enabled = true, true
	f.nomad.agent.Consuls = []consulBlock{{Name: consultoken.DefaultCluster, Addr: "127.0.0.1:8599", Timeout: 2 * time.Minute}}
	return f
}

// faults lists the errors and warnings.
func faults(findings []Finding) string {
	return strings.Join(mapped(where(findings, func(f Finding) bool { return f.Level != Info }), func(f Finding) string { return string(f.Level) + " " + string(f.Code) }), ", ")
}

func TestEachFaultInTheFactsGivesItsFindingAndNoOther(t *testing.T) {
	denied := consulapi.StatusError{Code: http.StatusForbidden, Body: "Permission denied"}
	outdated := &tls.CertificateVerificationError{Err: x509.CertificateInvalidError{Reason: x509.Expired}}
	type change = func(f *facts, m *method)
	for i, c := range []struct {
		want   string
		change change
	}{
		{"", func(*facts, *method) {}},
		{"error no-leader", func(f *facts, _ *method) { f.consul.leaderErr = errNoLeader }},
		{"error wrong-scheme", func(f *facts, _ *method) { f.nomad.leaderErr = http.ErrSchemeMismatch }},
		{"error version-too-old", func(f *facts, _ *method) { f.nomad.version = "1.6.3" }},
		{"error token-whitespace", func(f *facts, _ *method) { f.consul.credential.strays = "\r" }},
		{"warning token-file-overrides", func(f *facts, _ *method) { f.consul.credential.overrides = true }},
		{"error token-expired", func(f *facts, _ *method) { f.nomad.holder.standing = expired }},
		{"error token-not-found", func(f *facts, _ *method) { f.consul.holder.standing = unknown }},
		{"error token-swapped", func(f *facts, _ *method) { f.consul.holder.standing, f.consul.swapped = unknown, true }},
		{"error token-missing", func(f *facts, _ *method) { f.consul.holder.standing, f.consul.denied = anonymous, []string{"keys"} }},
		{"error use-refused", func(f *facts, _ *method) { f.nomad.uses = map[Use]error{Uses()[0]: errors.New("no")} }},

		{"error auth-method-missing", func(_ *facts, m *method) { m.stored = nil }},
		{"error jwt-signature", func(_ *facts, m *method) { m.trusted = nil }},
		{"warning jwks-unreachable", func(_ *facts, m *method) { m.fetchErr = context.DeadlineExceeded }},
		{"error jwks-unreachable", func(_ *facts, m *method) { m.fetchErr = outdated }},
		{"error jwt-claims", func(_ *facts, m *method) { m.config.BoundIssuer = "another" }},
		{"error jwt-audience, error jwt-audience", func(_ *facts, m *method) { m.config.BoundAudiences = []string{"vault.io"} }},
		{"error claim-mappings", func(_ *facts, m *method) { m.config.ClaimMappings = nil }},
		{"", func(_ *facts, m *method) { m.config.ClaimMappings["/extra_claims/team"] = "team" }},
		{"error binding-rules-missing", func(_ *facts, m *method) { m.rules = nil }},
		{"warning max-token-ttl", func(_ *facts, m *method) { m.stored.MaxTokenTTL = time.Hour }},
		{"warning no-default-identity", func(f *facts, _ *method) { delete(f.trust.signs.defaults, widmgr.KindTask) }},

		{"error proxy-unhealthy", func(f *facts, _ *method) { f.probe.Problems = []string{"its token is refused"} }},
		{"error proxy-unhealthy", func(f *facts, _ *method) { f.proxies["n2"] = fleet.Node{ID: "n2", State: fleet.Unhealthy} }},
		{"error proxy-unreachable", func(f *facts, _ *method) { f.probe = &probe{err: outdated} }},
		{"warning proxy-bypassed", func(f *facts, _ *method) { f.probe = &probe{err: consulapi.StatusError{Code: http.StatusNotFound}} }},
		{"error consul-not-found", func(f *facts, _ *method) { f.nomad.withoutConsul = []api.NodeListStub{{ID: "n1"}} }},
		{"warning consul-not-found", func(f *facts, _ *method) {
			f.nomad.withoutConsul, f.nomad.readyClients = []api.NodeListStub{{ID: "n2"}}, 2
		}},
		{"warning instance-stale", func(f *facts, _ *method) { f.leftovers = &leftovers{stale: []consul.Instance{{Service: "web"}}} }},

		{"", func(f *facts, _ *method) { f.gaps = []gap{{system: Consul, needs: "acl:read", err: denied}} }},
		{"error not-checked", func(f *facts, _ *method) {
			f.gaps = []gap{{system: Consul, needs: "acl:read", err: denied, ifDenied: Error}}
		}},
		{"error tls", func(f *facts, _ *method) { f.gaps = []gap{{system: Consul, needs: "acl:read", err: outdated}} }},
		{"error job-invalid", func(f *facts, _ *method) { f.jobs = []*job{{err: errors.New("no group")}} }},
	} {
		f := soundFacts()
		c.change(f, f.trust.methods[widmgr.KindTask])
		test.Eq(t, c.want, faults(checkAll(f)), test.Sprint("case ", i))
	}
}
