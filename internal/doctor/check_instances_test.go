package doctor

import (
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

func TestWhereTheAgentAndTheCatalogDisagree(t *testing.T) {
	check := func(status string) map[string][]*consulapi.HealthCheck {
		return map[string][]*consulapi.HealthCheck{"web": {{CheckID: "c", Name: "alive", Status: status, Output: strings.ToUpper(status)}}}
	}
	differ := func(own, listed map[string][]*consulapi.HealthCheck) string {
		return (&agentView{own: own, listed: listed}).disagreement("web")
	}
	test.Eq(t, "", differ(check("critical"), check("critical")))
	test.Eq(t, `check "alive" is critical on the agent, but passing in the catalog`, differ(check("critical"), check("passing")))
	test.StrContains(t, differ(nil, check("passing")), "absent on the agent")
	test.StrContains(t, differ(check("passing"), nil), "absent in the catalog")
}

func TestAnInterpolatedNameTakesOnlyAnInstanceThatIsNoOthers(t *testing.T) {
	a := running(t, 0, 100, "plain", "${NOMAD_GROUP_NAME}-api")
	plain, interpolated := a.workloads[0], a.workloads[1]
	overridden := strings.Replace(interpolated.Instance, "web-api", "shop-api", 1)
	a.catalog = &consulapi.CatalogNodeServiceList{Services: []*consulapi.AgentService{{ID: plain.Instance}}}
	must.Eq(t, []string{interpolated.Instance}, interpolated.instances())
	a.catalog = &consulapi.CatalogNodeServiceList{Services: []*consulapi.AgentService{{ID: plain.Instance}, {ID: overridden}}}
	must.Eq(t, []string{overridden}, interpolated.instances())
	a.catalog = &consulapi.CatalogNodeServiceList{Services: []*consulapi.AgentService{{ID: overridden}}}
	must.Eq(t, []string{plain.Instance}, plain.instances())
}

func TestClientsShareAnAgentOnlyInOneDatacenter(t *testing.T) {
	client := func(name, datacenter, agent string) *api.Node {
		return &api.Node{Name: name, Attributes: map[string]string{"consul.datacenter": datacenter, "unique.consul.name": agent}}
	}
	byAgent := clientsByAgent([]*api.Node{client("a", "dc1", "c"), client("b", "dc1", "c"), client("c", "dc2", "c"), client("d", "", ""), client("e", "", "")})
	must.MapLen(t, 2, byAgent)
	must.Len(t, 2, byAgent[consulNode{"dc1", "c"}])
}

func TestASharedAgentIsAnErrorOnceItHasServices(t *testing.T) {
	f, a := soundFacts(), running(t, 0, 100, "web")
	a.agent = consulNode{"dc1", "shared"}
	f.sharers = map[consulNode][]string{a.agent: {"one", "two"}, {"dc1", "own"}: {"three"}}
	test.Eq(t, "", faults(checkSharedAgents(f)))
	f.options.Live.All = true
	test.Eq(t, "warning agent-shared", faults(checkSharedAgents(f)))
	f.options.Live.All, f.selected = false, map[string]*allocation{a.ID: a}
	must.Eq(t, "error agent-shared", faults(checkSharedAgents(f)))
	test.StrContains(t, checkSharedAgents(f)[0].Message, a.ID)
}
