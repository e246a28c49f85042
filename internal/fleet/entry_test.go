package fleet

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

func TestEntryNamesTheMetricsAddress(t *testing.T) {
	t.Parallel()
	for bound, want := range map[string]api.AgentServiceRegistration{
		"":              {},
		"[::]:9465":     {Port: 9465, Tags: []string{metricsTag}},
		"0.0.0.0:9465":  {Port: 9465, Tags: []string{metricsTag}},
		"10.0.0.7:9465": {Port: 9465, Tags: []string{metricsTag}, Address: "10.0.0.7"},
		"[::1]:9465":    {Port: 9465, Tags: []string{metricsTag}, Address: "::1"},
	} {
		got := entry{}.registration(Proxy{MetricsAddress: bound})
		test.Eq(t, want, api.AgentServiceRegistration{Port: got.Port, Tags: got.Tags, Address: got.Address}, test.Sprint(bound))
	}
}

func TestProblemsTakeOneLineEachWithinALimit(t *testing.T) {
	t.Parallel()
	must.Eq(t, "a: b\nc", asLines([]string{"a:\r\n b\n", "c"}))
	long := asLines([]string{strings.Repeat("€", maxProblems)})
	must.Between(t, maxProblems-2, len(long), maxProblems)
	must.True(t, utf8.ValidString(long))
}

func TestOnlyAPassingCheckOnALiveAgentIsHealthy(t *testing.T) {
	t.Parallel()
	agent := &api.HealthCheck{CheckID: agentCheck, Status: api.HealthPassing}
	own := func(status, notes, output string) *api.HealthCheck {
		return &api.HealthCheck{CheckID: checkID("id"), Status: status, Notes: notes, Output: output}
	}
	passing := own(api.HealthPassing, "", "")
	for name, c := range map[string]struct {
		checks  api.HealthChecks
		problem string
	}{
		"a failing check of the node": {api.HealthChecks{agent, {CheckID: "disk", Status: api.HealthCritical}, passing}, ""},
		"a problem that is over":      {api.HealthChecks{agent, own(api.HealthPassing, "old", "old")}, ""},
		"an agent that is down":       {api.HealthChecks{{CheckID: agentCheck, Status: api.HealthCritical}, passing}, "the Consul agent host is down"},
		"no agent":                    {api.HealthChecks{passing}, "the Consul agent host is down"},
		"no check":                    {api.HealthChecks{agent}, "stopped reporting"},
		"silence after a problem":     {api.HealthChecks{agent, own(api.HealthCritical, "old", "TTL expired")}, "stopped reporting"},
		"notes and an older output":   {api.HealthChecks{agent, own(api.HealthWarning, "new", "old")}, "new"},
		"notes that have yet to come": {api.HealthChecks{agent, own(api.HealthWarning, "", "new")}, "new"},
		"an agent that drops outputs": {api.HealthChecks{agent, own(api.HealthWarning, "", "")}, "has a problem"},
	} {
		node := Node{ID: "id"}.with(&api.ServiceEntry{Node: &api.Node{Node: "host"}, Service: &api.AgentService{}, Checks: c.checks}, true)
		test.Eq(t, c.problem == "", node.State == Healthy, test.Sprint(name))
		test.Eq(t, c.problem == "", len(node.Problems) == 0, test.Sprint(name))
		test.StrContains(t, strings.Join(node.Problems, "\n"), c.problem, test.Sprint(name))
	}
}
