package main

import (
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// doctorMethod is an auth method of one case's own.
type doctorMethod struct {
	name     string
	config   workloadauth.JWTConfig
	ttl      time.Duration
	locality string
	rules    []*api.ACLBindingRule
}

// trust makes a sound auth method, as edit changes it, and has the run check that one.
func (r *doctorRun) trust(edit func(*doctorMethod)) {
	m := doctorMethod{name: doctorName(), config: workloadauth.NomadConfig(), rules: []*api.ACLBindingRule{workloadauth.ServiceRule(""), workloadauth.TaskRule("")}}
	m.config.JWKSURL = r.nomad.JWKSURL()
	edit(&m)
	method, err := m.config.Method(m.name)
	must.NoError(r.t, err)
	method.MaxTokenTTL, method.Description, method.DisplayName = m.ttl, "not ours", "theirs"
	method.TokenLocality, method.Config["ClockSkewLeeway"] = m.locality, 7000
	_, _, err = r.consul.Client.ACL().AuthMethodCreate(method, nil)
	must.NoError(r.t, err)
	for _, rule := range m.rules {
		rule.AuthMethod = m.name
		_, _, err := r.consul.Client.ACL().BindingRuleCreate(rule, nil)
		must.NoError(r.t, err)
	}
	r.add("--auth-method", m.name)
}

// mustKeepForeignFields checks the method that trust made last.
func (r *doctorRun) mustKeepForeignFields() *api.ACLAuthMethod {
	method, _, err := r.consul.Client.ACL().AuthMethodRead(r.args[len(r.args)-1], nil)
	must.NoError(r.t, err)
	must.Eq(r.t, "not ours, theirs, 7000", fmt.Sprintf("%s, %s, %v", method.Description, method.DisplayName, method.Config["ClockSkewLeeway"]))
	return method
}

// configFile holds the Config of the method that trust made last, with one replacement.
func (r *doctorRun) configFile(old, replacement string) string {
	encoded, err := json.Marshal(r.mustKeepForeignFields().Config)
	must.NoError(r.t, err)
	return r.file("config.json", strings.Replace(string(encoded), old, replacement, 1))
}

func doctorKeys(t *testing.T, nomad *testutil.Nomad) (keys []string) {
	var set jose.JSONWebKeySet
	_, err := nomad.Client.Raw().Query("/.well-known/jwks.json", &set, nil)
	must.NoError(t, err)
	for _, key := range set.Keys {
		encoded, err := x509.MarshalPKIXPublicKey(key.Key)
		must.NoError(t, err)
		keys = append(keys, string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: encoded})))
	}
	return keys
}

func doctorTrusting(edit func(*doctorMethod)) func(*doctorRun) {
	return func(r *doctorRun) { r.trust(edit) }
}

// doctorFixWorks follows the fix, and wants a clean report then.
func doctorFixWorks(replacements ...string) func(*doctorRun, doctor.Finding, doctorFindings) {
	return func(r *doctorRun, found doctor.Finding, _ doctorFindings) {
		r.follow(found.Fix, replacements...)
		after := r.findings()
		must.Eq(r.t, after, after.at(doctor.Info))
	}
}

func doctorTrustCases() []doctorCase {
	const consul, fault, warning, info = doctor.Consul, doctor.Error, doctor.Warning, doctor.Info
	return []doctorCase{
		{system: consul, level: info, code: doctor.Trusted, says: []string{`"nomad-workloads"`, "2 binding rules"}},
		{name: "through OIDC discovery", system: consul, level: info, code: doctor.Trusted, cause: func(r *doctorRun) {
			discovery := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
				fmt.Fprintf(w, `{"issuer": "http://%s", "jwks_uri": %q}`, request.Host, r.nomad.JWKSURL())
			}))
			r.t.Cleanup(discovery.Close)
			r.trust(func(m *doctorMethod) { m.config.JWKSURL, m.config.OIDCDiscoveryURL = "", discovery.URL })
		}},
		{name: "exec's method may have a TTL", system: consul, level: info, code: doctor.Trusted,
			cause: doctorTrusting(func(m *doctorMethod) { m.name, m.ttl = m.name+"-exec", time.Hour })},
		{system: consul, level: fault, code: doctor.Code(consultoken.CauseAuthMethodMissing), says: []string{`"absent"`}, cause: func(r *doctorRun) { r.add("--task-auth-method", "absent") }},
		{name: "the one that Nomad's agent names", system: consul, level: fault, code: doctor.Code(consultoken.CauseAuthMethodMissing), says: []string{`"theirs"`},
			cause: func(r *doctorRun) { r.rewriteAgent(doctor.Nomad, `"nomad-workloads"`, `"theirs"`) }},
		{system: consul, level: fault, code: doctor.Code(consultoken.CauseJWTAudience), says: []string{`Nomad signs for "consul.io"`, `takes "consul.example"`},
			cause: doctorTrusting(func(m *doctorMethod) { m.config.BoundAudiences = []string{"consul.example"} })},
		{name: "where Nomad's defaults cannot be read", system: consul, level: warning, code: doctor.Code(consultoken.CauseJWTAudience), cause: func(r *doctorRun) {
			r.set("NOMAD_TOKEN=" + r.nomad.NewToken(r.t, `node { policy = "read" }`))
			r.trust(func(m *doctorMethod) { m.config.BoundAudiences = nil })
		}},
		{system: consul, level: fault, code: doctor.Code(consultoken.CauseJWTClaims), says: []string{"no issuer", `"https://other.invalid"`},
			cause: doctorTrusting(func(m *doctorMethod) { m.config.BoundIssuer = "https://other.invalid" })},
		{name: "another issuer", system: consul, level: fault, code: doctor.Code(consultoken.CauseJWTClaims), says: []string{`"https://nomad.invalid"`, `"https://other.invalid"`}, cause: func(r *doctorRun) {
			r.set(r.strict.Env()...)
			r.trust(func(m *doctorMethod) { m.config.BoundIssuer = "https://other.invalid" })
		}},
		{name: "another cluster's URL", system: consul, level: fault, code: doctor.Code(consultoken.CauseJWTSignature), says: []string{"Nomad has the keys", "from its JWKSURL http://"},
			cause: func(r *doctorRun) { r.set(r.strict.Env()...) }},
		{name: "another cluster's key", system: consul, level: fault, code: doctor.Code(consultoken.CauseJWTSignature), says: []string{"from its JWTValidationPubKeys"}, cause: func(r *doctorRun) {
			r.trust(func(m *doctorMethod) { m.config.JWKSURL, m.config.JWTValidationPubKeys = "", doctorKeys(r.t, r.strict) })
		}},
		{name: "a copy of the keys that is complete", system: consul, level: info, code: doctor.Trusted, cause: (*doctorRun).useStrictNomad},
		{system: consul, level: warning, code: doctor.Code(consultoken.CauseJWKSUnreachable), cause: func(r *doctorRun) {
			proxy := testutil.StartProxy(r.t, r.nomad.Address)
			r.trust(func(m *doctorMethod) { m.config.JWKSURL = "http://" + proxy.Address + "/.well-known/jwks.json" })
			proxy.Down()
		}},
		{name: "a rule's claim is misspelt", system: consul, level: fault, code: doctor.ClaimMappings,
			says: []string{"use value.nomad_service,", "Nomad signs nomad_namespace", "nomad_svc to value.nomad_service"},
			cause: doctorTrusting(func(m *doctorMethod) {
				m.name, m.ttl, m.locality = m.name+"-exec", time.Hour, "global"
				delete(m.config.ClaimMappings, "nomad_service")
				m.config.ClaimMappings["nomad_svc"] = "nomad_service"
			}),
			then: func(r *doctorRun, found doctor.Finding, all doctorFindings) {
				doctorFixWorks("FILE", r.configFile("nomad_svc", "nomad_service"))(r, found, all)
				method := r.mustKeepForeignFields()
				must.Eq(r.t, "global", method.TokenLocality)
				must.Eq(r.t, time.Hour, method.MaxTokenTTL)
			}},
		{name: "an idle one", system: consul, level: warning, code: doctor.ClaimMappings, says: []string{`"nomad_job"`},
			cause: doctorTrusting(func(m *doctorMethod) { m.config.ClaimMappings["nomad_job"] = "job" })},
		{system: consul, level: warning, code: doctor.MaxTokenTTL, says: []string{"1h0m0s", "unmodified Nomad"},
			cause: doctorTrusting(func(m *doctorMethod) { m.ttl = time.Hour }),
			then: func(r *doctorRun, found doctor.Finding, _ doctorFindings) {
				saved, commands := filepath.Join(r.t.TempDir(), "method.json"), strings.Split(found.Fix, "`")
				withoutTTL := `sed -i.old 's/"MaxTokenTTL": *"[^"]*",//' method.json`
				r.shell(strings.NewReplacer("CONSUL_URL", "http://"+r.consul.Address, "method.json", saved).Replace(commands[1] + " && " + withoutTTL + " && " + commands[3]))
				after := r.findings()
				must.Eq(r.t, after, after.at(info))
				r.mustKeepForeignFields()
			}},
		{system: consul, level: fault, code: doctor.BindingRulesMissing, cause: doctorTrusting(func(m *doctorMethod) { m.rules = nil }), then: doctorFixWorks()},
		{system: consul, level: warning, code: doctor.BindingRuleDuplicated, then: doctorFixWorks(), cause: doctorTrusting(func(m *doctorMethod) {
			again := workloadauth.ServiceRule("")
			again.Selector = `"nomad_service"  in  value`
			m.rules = append(m.rules, again)
		})},
		{system: doctor.Nomad, level: warning, code: doctor.NoDefaultIdentity, says: []string{"service_identity"}, cause: (*doctorRun).useStrictNomad},
		{name: "a client agent", system: doctor.Nomad, level: info, code: doctor.NotChecked, says: []string{"not a server"},
			cause: func(r *doctorRun) { r.rewriteAgent(doctor.Nomad, `"Enabled":true`, `"Enabled":false`) }},

		{system: consul, level: info, code: doctor.Leftovers, says: []string{"2 login tokens and 1 service instance,"}, cause: func(r *doctorRun) {
			r.nomad.Run(r.t, doctorJob{group: `service { name = "left" }`, task: "consul {}"}.hcl())
			testutil.Eventually(r.t, func() error {
				if instances, _, err := r.consul.Client.Catalog().Service("left", "", nil); len(instances) == 0 {
					return fmt.Errorf("the service is not registered: %w", err)
				}
				return nil
			})
		}},
	}
}
