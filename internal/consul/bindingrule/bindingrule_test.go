package bindingrule

import (
	"fmt"
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

func roleRule(selector, name string) Rule {
	return Parse(&api.ACLBindingRule{Selector: selector, BindType: api.BindingRuleBindTypeRole, BindName: name})[0]
}

func TestAnUnknownClaimMattersOnlyWhereItDecides(t *testing.T) {
	t.Parallel()
	config := workloadauth.NomadConfig()
	config.ClaimMappings["/extra_claims/team"] = "team"
	fields, err := Map(config, widmgr.Claims{Namespace: "Prod", Task: "app"})
	must.NoError(t, err)
	const bound, unmatched, unknown = "1 0 0", "0 1 0", "0 0 1"
	for _, c := range []struct{ selector, name, want string }{
		{`value.team == a`, "x", unknown},
		{`team not in value`, "x", unknown},
		{`value.nomad_task == app and not value.team == a`, "x", unknown},
		{`value.nomad_task == other and value.team == a`, "x", unmatched},
		{`value.nomad_task == app or value.team == a`, "x", bound},
		{`value.nomad_task == app`, "${value.team}", unknown},
		{`value.nomad_task == other`, "${value.team}", unmatched},
		{`value.teams != a`, "${value.nomad_namespace}", bound},
		{`not a selector`, "x", unmatched},
		{`not other.team == a`, "x", unmatched},
	} {
		got, err := Evaluate([]Rule{roleRule(c.selector, c.name)}, fields)
		must.NoError(t, err)
		must.Eq(t, c.want, fmt.Sprint(len(got.Bindings), len(got.Unmatched), len(got.Unknown)), must.Sprint(c))
	}
}

func TestNameParts(t *testing.T) {
	t.Parallel()
	for name, want := range map[string]string{
		"plain":                        `["plain"] []`,
		"a-${ value.ns }-b":            `["a-" "-b"] ["value.ns"]`,
		"${value.ns}${value.job}":      `["" "" ""] ["value.ns" "value.job"]`,
		`a${true ? value.ns : "b"}end`: `["a" "end"] [""]`,
	} {
		texts, variables := roleRule("", name).NameParts()
		must.Eq(t, want, fmt.Sprintf("%q %q", texts, variables))
	}
}

func TestEffectAndVariables(t *testing.T) {
	t.Parallel()
	rule := roleRule(`"a" in value and list.b is empty`, "${value.c}")
	must.Eq(t, []string{"value.a", "list.b", "value.c"}, rule.Variables())
	must.Eq(t, rule.Effect(), roleRule(`(a  in value) and list.b is empty`, "${value.c}").Effect())
	must.NotEq(t, rule.Effect(), roleRule(`a in value or list.b is empty`, "${value.c}").Effect())
}
