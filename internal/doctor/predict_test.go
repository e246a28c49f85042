package doctor

import (
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

func TestPredictingALogin(t *testing.T) {
	w := running(t, 0, 100, "Web").workloads[0]
	claims, err := widmgr.ClaimsOf(w.alloc.Allocation, []widmgr.Handle{w.Handle}, time.Now())
	must.NoError(t, err)
	const service, role = api.BindingRuleBindTypeService, api.BindingRuleBindTypeRole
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
		{api.ACLBindingRule{BindType: service, BindName: "${value.nomad_job_id}.x"}, BindName, `"shop.x"`},
		{api.ACLBindingRule{BindType: service, BindName: "${value.unmapped}"}, BindName, "value.unmapped"},
	} {
		m := &method{name: "m", stored: &api.ACLAuthMethod{}, config: workloadauth.NomadConfig(), rules: []rule{newRule(&c.rule)},
			existing: map[api.BindingRuleBindType]map[string]aclObject{role: {"shop": {ID: "1"}}}}
		token, finding := m.predict(w.Login, claims[0], "dc1")
		test.Eq(t, c.code, finding.Code, test.Sprint(finding))
		test.StrContains(t, finding.Message, c.says)
		test.Eq(t, c.code == LoginAllowed, token != nil)
	}
}

func TestOnlyALocalTokenLeavesItsDatacenter(t *testing.T) {
	local, global := workloadToken{grants: grants{Local: true}, datacenter: "dc1"}, workloadToken{datacenter: "dc1"}
	must.True(t, local.leaves("dc2"))
	must.False(t, local.leaves("dc1") || local.leaves("") || global.leaves("dc2"))
}
