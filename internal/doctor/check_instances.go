package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
)

const (
	sidecarSuffix = "-sidecar-proxy"
	healthAgrees  = "whether the agent and the catalog agree on the health of services"
	readSyncLog   = "read the Consul agent's log for \"blocked by ACLs\" or a failed sync, and check that `consul members` shows the servers"
	ownAgentFix   = "give each Nomad client a Consul agent of its own, in its consul block's address, and restart it"
	// Nomad lists the agent's services with its own token before it changes any, and removes them with it.
	deadNomadToken  = "the token in the Nomad client's consul block was deleted or lacks service:write"
	checkNomadToken = "check that token by running `consulhook doctor --for nomad-client` with it"
)

// agentView is what the agent at CONSUL_HTTP_ADDR holds, and what the catalog says of its checks.
type agentView struct {
	node     consulNode
	services map[string]*api.AgentService
	// own and listed hold the checks by the ID of their instance.
	own, listed map[string][]*api.HealthCheck
}

func (v *agentView) holds(id string) bool { return v != nil && v.services[id] != nil }

// disagreement describes the first check of an instance that the agent and the catalog differ on.
func (v *agentView) disagreement(id string) string {
	status := func(checks []*api.HealthCheck, of *api.HealthCheck) string {
		return cmp.Or(find(checks, func(check *api.HealthCheck) bool { return check.CheckID == of.CheckID }), &api.HealthCheck{Status: "absent"}).Status
	}
	for _, check := range slices.Concat(v.own[id], v.listed[id]) {
		if own, listed := status(v.own[id], check), status(v.listed[id], check); own != listed {
			return fmt.Sprintf("check %q is %s on the agent, but %s in the catalog", check.Name, own, listed)
		}
	}
	return ""
}

// firstRegistered returns the index at which the catalog got the oldest of the allocation's instances, or 0.
func (a *allocation) firstRegistered() (first uint64) {
	for _, i := range cmp.Or(a.catalog, &api.CatalogNodeServiceList{}).Services {
		if strings.Contains(i.ID, a.ID) && (first == 0 || i.CreateIndex < first) {
			first = i.CreateIndex
		}
	}
	return first
}

// instances returns the IDs that a service and its sidecar should have in a catalog that was read. A template
// can change an interpolated name, so such a service takes an instance that no other service has claimed.
func (w *workload) instances() []string {
	if w.alloc.catalog == nil || !w.isRegistered() {
		return nil
	}
	id := w.Instance
	if w.Name != w.Workload && !w.listed(id) {
		owner := strings.TrimSuffix(id, w.Name+"-"+w.Port)
		renamed := find(w.alloc.catalog.Services, func(i *api.AgentService) bool {
			return strings.HasPrefix(i.ID, owner) && strings.HasSuffix(i.ID, "-"+w.Port) &&
				!slices.ContainsFunc(w.alloc.workloads, func(other *workload) bool { return other.Instance == i.ID })
		})
		id = cmp.Or(renamed, &api.AgentService{ID: id}).ID
	}
	if connect := w.service.Connect; connect != nil && connect.SidecarService != nil {
		return []string{id, id + sidecarSuffix}
	}
	return []string{id}
}

func (w *workload) listed(id string) bool {
	return slices.ContainsFunc(w.alloc.catalog.Services, func(i *api.AgentService) bool { return i.ID == id && (w.clash == nil || i.Service != w.clash.Name) })
}

// nameOf returns the name under which one of the service's instances is registered.
func (w *workload) nameOf(id string) string {
	if id != w.instances()[0] {
		return w.Name + sidecarSuffix
	}
	return w.Name
}

// maySee asks whether the catalog shows an instance to doctor's token.
func (w *workload) maySee(id string) []question {
	return ownToken.asks(w.alloc.agent.datacenter,
		aclrules.Need{Resource: "node", Name: w.alloc.agent.name, Access: "read"}, aclrules.Need{Resource: "service", Name: w.nameOf(id), Access: "read"})
}

func checkInstances(f *facts, w *workload) (findings []Finding) {
	a := w.alloc
	if w.isRegistered() && f.consul.accepted() && !a.hasAgent() {
		return []Finding{Job.notChecked("the Consul node of client "+a.NodeName+" is not known", "its services in the catalog",
			"use a Nomad token that has node:read, and see that the client is up and reaches Consul")}
	}
	for _, id := range w.instances() {
		if !w.listed(id) {
			return append(findings, f.missing(w, id)...)
		}
		if disagreement := cmp.Or(a.view, &agentView{}).disagreement(id); disagreement != "" {
			findings = append(findings, w.frozen(disagreement, a.view.holds(id)).ifSeenTwice(id))
		}
	}
	return findings
}

func (w *workload) frozen(disagreement string, onAgent bool) Finding {
	cause, fix := "the agent cannot write to the catalog", readSyncLog+"; if the service's token is dead, "+w.alloc.replace()
	switch {
	case w.loss != nil:
		cause, fix = "the token that the agent updates the catalog with is gone", w.alloc.replace()
	case !onAgent:
		cause = "the agent no longer holds the service, and could not take it out of the catalog"
	}
	return Job.found(Error, HealthFrozen, fmt.Sprintf("%s: %s, which is what DNS and other services see; likely cause: %s", w.Key(), disagreement, cause), fix)
}

// missing first makes sure that the instance is not merely hidden from doctor's token.
func (f *facts) missing(w *workload, id string) []Finding {
	for _, q := range w.maySee(id) {
		if allowed, answered := f.acls.allowed[q]; !answered {
			return nil
		} else if !allowed {
			return []Finding{f.consul.lacks("the allocations' services in the catalog", q.permission().String())}
		}
	}
	what := w.Key().String()
	if w.nameOf(id) != w.Name {
		what = "the sidecar of " + what
	}
	cause, fix := f.whyMissing(w, w.nameOf(id), w.alloc.view.holds(id))
	return []Finding{Job.found(Error, InstanceMissing, fmt.Sprintf("%s is not in the catalog, on Consul node %q; likely cause: %s", what, w.alloc.agent.name, cause), fix).ifSeenTwice(id)}
}

func (f *facts) whyMissing(w *workload, name string, onAgent bool) (cause, fix string) {
	a := w.alloc
	denies := func(token *workloadToken) bool {
		rules := f.acls.rulesOf(cmp.Or(token, &workloadToken{mayGetMore: true}), a.datacenter)
		return !rules.Incomplete && !rules.Allows("service", name, "write")
	}
	switch why := w.usesAgentsToken(); {
	case w.clash != nil:
		return fmt.Sprintf("its name and port label join into the same instance ID and identity as those of %s", w.clash.Key()), "rename one of the two services or port labels, and run the job again"
	case len(f.sharers[a.agent]) > 1:
		return "another Nomad client uses the same Consul agent, and removes it", ownAgentFix
	case why == "" && (w.loss != nil || w.replaced() && !f.behindProxy(a)):
		return "its token is gone, so it cannot be registered again", a.replace()
	case onAgent:
		return "the agent holds it, but has not written it to the catalog", readSyncLog + "; a healthy agent writes it at its next full sync, within minutes"
	case why != "":
		return fmt.Sprintf("Nomad registers it with the agent's token, as %s, and %s", why, deadNomadToken),
			fmt.Sprintf("%s; it needs `%s`", checkNomadToken, needs("service", name, "write").Rule())
	case denies(w.held()):
		cause = fmt.Sprintf("its token (%s) cannot register that name", w.held().grants)
		if w.login.token != nil && !denies(w.login.token) {
			return cause, "a new login could, so " + a.replace()
		}
		return cause, w.wrongNameFix() + ", then " + a.replace()
	}
	return deadNomadToken + ", so that Nomad changes no service at all; or the Nomad client cannot reach the agent; or the instance was deregistered, perhaps by a client of another Nomad",
		checkNomadToken + ", and read the Nomad client's log for \"failed to update services in Consul\"; if that shows failed connections, " + raiseConnectionLimit
}

// checkSharedAgents only warns of an agent that has no service yet.
func checkSharedAgents(f *facts) (findings []Finding) {
	users := groupBy(where(f.allocations(), func(a *allocation) bool { return a.live() && a.hasServices() }), func(a *allocation) consulNode { return a.agent })
	for _, agent := range slices.SortedFunc(maps.Keys(f.sharers), func(a, b consulNode) int { return cmp.Compare(a.name, b.name) }) {
		if ids := mapped(users[agent], allocationID); len(f.sharers[agent]) > 1 && (len(ids) > 0 || f.options.Live.All) {
			findings = append(findings, Nomad.found(errorIf(len(ids) > 0), AgentShared,
				fmt.Sprintf("the Nomad clients %s use one Consul agent, %q, and each removes the services of the others from it; allocations with services there: %s",
					firstFew(f.sharers[agent]), agent.name, cmp.Or(firstFew(ids), "none yet")), ownAgentFix))
		}
	}
	return findings
}

func checkLeftovers(f *facts) []Finding {
	const reap = "`consulhook reap` shows what has outlived its allocation, and removes it if it is given --apply"
	l, fix := f.leftovers, NoFix
	if l == nil {
		return nil
	}
	if l.tokens+l.instances > 0 {
		fix = reap
	}
	counted := Consul.one(Info, Leftovers, fmt.Sprintf("reap would look at %s and %s, those of live allocations included", count(l.tokens, "login token"), count(l.instances, "service instance")), fix)
	return append(counted, mapped(l.stale, func(i consul.Instance) Finding {
		cause, fix := deadNomadToken+", or the client is down", checkNomadToken+"; "+reap
		switch {
		case i.OnAgent:
		case i.Node == f.consul.node:
			cause, fix = "the agent has dropped it, but could not tell the catalog, as the service's token was gone", reap
		default:
			cause += ", or the service's token was gone before its Consul agent had told the catalog"
		}
		finding := Consul.found(Warning, InstanceStale, fmt.Sprintf("service %q is still in the catalog on Consul node %q, though its allocation %s has ended; likely cause: %s", i.Service, i.Node, i.AllocID, cause), fix)
		finding.Allocation = i.AllocID
		return finding
	})...)
}
