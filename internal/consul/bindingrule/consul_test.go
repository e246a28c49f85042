package bindingrule

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// generator makes rules and claims from few words, so that they often meet.
type generator struct {
	*rand.Rand
	bindTypes []string
}

func (g generator) pick(texts ...string) string { return texts[g.IntN(len(texts))] }

func (g generator) word() string {
	return g.pick("web", "web", "Web", "db", "db", "a.b", "x-", `q"\`, "é")
}

func (g generator) variable() string {
	return g.pick("nomad_namespace", "nomad_job_id", "nomad_task", "nomad_service", "nomad_service", "space", "team")
}

func (g generator) selector(depth int) string {
	if depth > 0 && g.IntN(2) == 0 {
		return fmt.Sprintf("%s(%s %s %s)", g.pick("", "not "), g.selector(depth-1), g.pick("and", "or"), g.selector(depth-1))
	}
	value, word := "value."+g.variable(), workloadauth.QuoteSelector(g.word())
	return g.pick(value+" == "+word, value+" != "+word, value+" matches `^[a-w]+$`", value+` not matches "b$"`, `"e" in `+value, `"e" not in `+value,
		g.variable()+" in value", g.variable()+" not in value", word+" in list.audiences", word+" not in list.tasks",
		"list.tasks is empty", "list.tasks is not empty", "value.unmapped != "+word)
}

func (g generator) rule(method string) *api.ACLBindingRule {
	rule := &api.ACLBindingRule{AuthMethod: method, BindType: api.BindingRuleBindType(g.pick(g.bindTypes...))}
	if g.IntN(6) > 0 {
		rule.Selector = g.selector(2)
	}
	rule.BindName = g.pick("web", "db", "${value."+g.variable()+"}", "${value."+g.variable()+"}", "${value."+g.variable()+"}-${ value.nomad_namespace }")
	if rule.BindType == api.BindingRuleBindTypeTemplatedPolicy {
		rule.BindVars = &api.ACLTemplatedPolicyVariables{Name: rule.BindName}
		rule.BindName = g.pick(api.ACLTemplatedPolicyServiceName, api.ACLTemplatedPolicyNodeName, api.ACLTemplatedPolicyAPIGatewayName, api.ACLTemplatedPolicyDNSName)
		if rule.BindName == api.ACLTemplatedPolicyDNSName {
			rule.BindVars = nil
		}
	}
	return rule
}

func (g generator) claims() widmgr.Claims {
	claims := widmgr.Claims{Namespace: g.pick("web", "DB"), JobID: g.word(), ConsulNamespace: g.pick("", "db")}
	claims.Audience, claims.Expiry = jwt.Audience{workloadauth.Audience, g.word()}[:1+g.IntN(2)], jwt.NewNumericDate(time.Now().Add(time.Hour))
	claims.NotBefore = jwt.NewNumericDate(time.Now())
	if g.IntN(2) == 0 {
		claims.Task = g.word()
	} else {
		claims.Service = g.word()
	}
	return claims
}

// bindingsOf spells what a token has as [Binding.String] does.
func bindingsOf(token *api.ACLToken) (has []string) {
	for _, identity := range token.ServiceIdentities {
		has = append(has, fmt.Sprintf("service identity %q", identity.ServiceName))
	}
	for _, identity := range token.NodeIdentities {
		has = append(has, fmt.Sprintf("node identity %q", identity.NodeName))
	}
	for _, role := range token.Roles {
		has = append(has, fmt.Sprintf("role %q", role.Name))
	}
	for _, policy := range token.Policies {
		has = append(has, fmt.Sprintf("policy %q", policy.Name))
	}
	for _, policy := range token.TemplatedPolicies {
		text := fmt.Sprintf("templated-policy %q", policy.TemplateName)
		if policy.TemplateVariables != nil {
			text += fmt.Sprintf(" for %q", policy.TemplateVariables.Name)
		}
		has = append(has, text)
	}
	return has
}

func newSigner(t *testing.T) (signer jose.Signer, publicKey string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	must.NoError(t, err)
	signer, err = jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil)
	must.NoError(t, err)
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	must.NoError(t, err)
	return signer, string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
}

func TestAgreesWithConsul(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	acl := consul.Client.ACL()
	g := generator{rand.New(rand.NewPCG(1, 2)), []string{"service", "role", "node"}}
	if consul.AtLeast("1.18") {
		g.bindTypes = append(g.bindTypes, "policy", "templated-policy")
	}
	existing := []string{"web", "db-web"}
	for _, name := range existing {
		_, _, err := acl.RoleCreate(&api.ACLRole{Name: name}, nil)
		must.NoError(t, err)
		_, _, err = acl.PolicyCreate(&api.ACLPolicy{Name: name}, nil)
		must.NoError(t, err)
	}
	signer, publicKey := newSigner(t)
	seen := map[string]int{}
	for round := range 80 {
		config := workloadauth.NomadConfig()
		config.JWTSupportedAlgs, config.JWTValidationPubKeys = []string{"ES256"}, []string{publicKey}
		config.ClaimMappings["/consul_namespace"], config.ClaimMappings["/extra_claims/team"] = "space", "team"
		config.ListClaimMappings = map[string]string{"aud": "audiences", "nomad_task": "tasks"}
		if round%10 == 0 {
			config.ClaimMappings["aud"] = "audience"
		}
		method, err := config.Method(fmt.Sprint("method-", round))
		must.NoError(t, err)
		_, _, err = acl.AuthMethodCreate(method, nil)
		must.NoError(t, err)
		var rules []Rule
		for range 1 + g.IntN(3) {
			rule := g.rule(method.Name)
			stored, _, err := acl.BindingRuleCreate(rule, nil)
			must.NoError(t, err, must.Sprint(rule))
			rules = append(rules, Parse(stored)...)
		}
		for range 10 {
			claims := g.claims()
			extra := struct {
				Claims map[string]string `json:"extra_claims"`
			}{map[string]string{g.pick("team", "other"): g.word()}}
			bearer, err := jwt.Signed(signer).Claims(claims).Claims(extra).Serialize()
			must.NoError(t, err)
			token, _, refusal := acl.Login(&api.ACLLoginParams{AuthMethod: method.Name, BearerToken: bearer}, nil)

			var outcome Outcome
			fields, err := Map(config, claims)
			if err == nil {
				outcome, err = Evaluate(rules, fields)
			}
			var want []string
			for _, binding := range outcome.Bindings {
				if kind := binding.Rule.BindType; kind != "role" && kind != "policy" || slices.Contains(existing, binding.Name) {
					want = append(want, binding.String())
				}
			}
			story := must.Sprintf("rules %s\nsee %s and %v\nConsul said %v, and we said %v", rules, fields, extra, refusal, err)
			switch {
			case err != nil:
				seen["invalid"]++
				must.ErrorContains(t, refusal, "code: 500", story)
			case len(outcome.Unknown) > 0:
				seen["unknown"]++
				if refusal == nil {
					must.SliceContainsSubset(t, bindingsOf(token), want, story)
				}
			case len(want) == 0:
				seen["nothing"]++
				must.ErrorContains(t, refusal, "Permission denied", story)
			default:
				seen["bound"]++
				must.NoError(t, refusal, story)
				must.Eq(t, slices.Compact(slices.Sorted(slices.Values(want))), slices.Sorted(slices.Values(bindingsOf(token))), story)
			}
		}
	}
	t.Log(seen)
	for _, kind := range []string{"invalid", "unknown", "nothing", "bound"} {
		must.Greater(t, 50, seen[kind], must.Sprint(kind))
	}
}
