package doctor

import (
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

func TestPredictingALogin(t *testing.T) {
	w := running(t, 0, 100, "Web").workloads[0]
	claims, err := widmgr.ClaimsOf(w.alloc.Allocation, []widmgr.Handle{w.Handle}, time.Now())
	must.NoError(t, err)
	w.claims = claims[0]
	const service, role = api.BindingRuleBindTypeService, api.BindingRuleBindTypeRole
	f := &facts{acls: acls{objects: map[api.BindingRuleBindType]map[string]aclObject{role: {"shop": {ID: "1"}}}}}
	config := workloadauth.NomadConfig()
	config.ClaimMappings["/extra_claims/team"] = "team"
	for _, c := range []struct {
		rule api.ACLBindingRule
		code Code
		says string
	}{
		{*workloadauth.ServiceRule(""), LoginAllowed, `service identity "web"`},
		{api.ACLBindingRule{BindType: role, BindName: "Shop"}, LoginAllowed, `role "Shop"`},
		{api.ACLBindingRule{BindType: role, BindName: "${value.nomad_namespace}"}, RoleMissing, `no role "default"`},
		{*workloadauth.TaskRule(""), NoRuleMatches, `value.nomad_service = "Web"`},
		{api.ACLBindingRule{Selector: "value.", BindType: service, BindName: "web"}, NoRuleMatches, "`value.`"},
		{api.ACLBindingRule{BindType: service, BindName: "${value.nomad_job_id}.x"}, Code(consultoken.CauseBindName), `"shop.x"`},
		{api.ACLBindingRule{BindType: service, BindName: "${value.unmapped}"}, Code(consultoken.CauseBindName), "value.unmapped"},
		{api.ACLBindingRule{Selector: `value.team == "a"`, BindType: role, BindName: "shop"}, NotChecked, "extra_claims"},
		{api.ACLBindingRule{BindType: role, BindName: "${value.team}"}, NotChecked, "extra_claims"},
	} {
		p := f.predict(&method{name: "m", stored: &api.ACLAuthMethod{Type: "jwt"}, config: config, rules: bindingrule.Parse(&c.rule)}, w)
		test.Eq(t, c.code, p.verdict.Code, test.Sprint(p.verdict))
		test.StrContains(t, p.verdict.Message, c.says)
		test.Eq(t, p.verdict.Level == Info, p.token != nil)
	}
}

func TestOnlyALocalTokenLeavesItsDatacenter(t *testing.T) {
	local, global := workloadToken{grants: grants{Local: true}, datacenter: "dc1"}, workloadToken{datacenter: "dc1"}
	must.True(t, local.leaves("dc2"))
	must.False(t, local.leaves("dc1") || local.leaves("") || global.leaves("dc2"))
}
