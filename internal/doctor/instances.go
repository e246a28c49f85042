package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
)

// instance is a service instance in the catalog or on the agent.
type instance struct{ ID, Service string }

// agentView is what the agent at CONSUL_HTTP_ADDR holds, and what the catalog says of its checks.
type agentView struct {
	node     consulNode
	services map[string]instance
	// own and listed hold the checks by the ID of their instance.
	own, listed map[string][]*api.HealthCheck
}

// filtered accepts an answer that shows only what the token may read. Anything
// missing from it is then requested by name.
func filtered(err error) error {
	if errors.Is(err, consul.ErrFiltered) {
		return nil
	}
	return err
}

// readAgent returns nil if none of the allocations is known to use the agent.
func (l *look) readAgent(ctx context.Context, live []*allocation) (*agentView, []Finding) {
	const what = "whether the agent and the catalog agree on the health of services"
	own, err := consul.Get[map[string]*api.HealthCheck](ctx, l.consul.client, "/v1/agent/checks")
	view := &agentView{node: consulNode{l.consul.datacenter(), l.consul.node}, own: map[string][]*api.HealthCheck{}, listed: map[string][]*api.HealthCheck{}}
	for _, id := range slices.Sorted(maps.Keys(own)) {
		view.node.name, view.own[own[id].ServiceID] = own[id].Node, append(view.own[own[id].ServiceID], own[id])
	}
	if filtered(err) == nil {
		view.services, err = consul.Get[map[string]instance](ctx, l.consul.client, "/v1/agent/services")
	}
	var listed []*api.HealthCheck
	if filtered(err) == nil && view.node.name != "" {
		listed, err = consul.Get[[]*api.HealthCheck](ctx, l.consul.client, "/v1/health/node/"+view.node.name)
	}
	if filtered(err) != nil {
		return nil, []Finding{l.consul.unchecked(what, "node:read and service:read", err)}
	}
	for _, check := range listed {
		view.listed[check.ServiceID] = append(view.listed[check.ServiceID], check)
	}
	var elsewhere []string
	for _, a := range live {
		if !view.serves(a) && slices.ContainsFunc(a.workloads, (*workload).isRegistered) {
			elsewhere = append(elsewhere, a.NodeName)
		}
	}
	if len(elsewhere) == 0 {
		return view, nil
	}
	return view, []Finding{Consul.notChecked("doctor asks only the agent at "+consulAddressVariable, what+" on the Nomad clients "+firstFew(distinct(elsewhere)),
		"run doctor against their Consul agents, with a token that has agent:read")}
}

func (v *agentView) serves(a *allocation) bool {
	if v == nil || v.node.name == "" {
		return false
	}
	return v.node == consulNodeOf(a.node) || slices.ContainsFunc(a.workloads, func(w *workload) bool { return v.holds(w.Instance) })
}

func (v *agentView) holds(id string) bool { return v != nil && id != "" && v.services[id].ID == id }

// disagreement describes the first check of an instance that the agent and the catalog differ on.
func (v *agentView) disagreement(id string) string {
	status := func(checks []*api.HealthCheck, of *api.HealthCheck) string {
		if i := slices.IndexFunc(checks, func(check *api.HealthCheck) bool { return check.CheckID == of.CheckID }); i >= 0 {
			return checks[i].Status
		}
		return "absent"
	}
	for _, check := range slices.Concat(v.own[id], v.listed[id]) {
		if own, listed := status(v.own[id], check), status(v.listed[id], check); own != listed {
			return fmt.Sprintf("check %q is %s on the agent, but %s in the catalog", check.Name, own, listed)
		}
	}
	return ""
}

func (l *look) checkInstances(ctx context.Context, a *allocation, agent *agentView) (seen []observation) {
	services := slices.DeleteFunc(slices.Clone(a.workloads), func(w *workload) bool { return !w.isRegistered() })
	node := consulNodeOf(a.node)
	if node.name == "" && agent.serves(a) {
		node = agent.node
	}
	switch {
	case len(services) == 0 || !l.consul.accepted():
		return nil
	case node.name == "" || !consul.FitsInURL(node.name):
		return []observation{lasting(Job.notChecked("the Consul node of client "+a.NodeName+" is not known", "its services in the catalog",
			"use a Nomad token that has node:read, and see that the client is up and reaches Consul"))}
	}
	listed, err := l.catalog.get(node, func() ([]*instance, error) {
		list, err := readIn[struct{ Services []*instance }](ctx, l.consul, node.datacenter, "/v1/catalog/node-services/"+node.name)
		return list.Services, filtered(err)
	})
	if err != nil {
		return []observation{lasting(l.uncheckedIn(node.datacenter, "the allocations' services", "node:read and service:read", err))}
	}
	for _, w := range services {
		for _, id := range w.instances(listed) {
			found := slices.ContainsFunc(listed, func(i *instance) bool { return i.ID == id && (w.clash == nil || i.Service != w.clash.Name) })
			w.inCatalog = w.inCatalog || found
			if !found {
				seen = append(seen, l.missing(ctx, w, id, node, agent))
				break
			}
			if agent.serves(a) && agent.disagreement(id) != "" {
				seen = append(seen, observation{w.frozen(agent.disagreement(id), agent.holds(id)), id})
			}
		}
	}
	return seen
}

// instances returns the IDs of the service and of its sidecar. A template can
// change an interpolated name, so such a service takes an instance that no
// other service has claimed.
func (w *workload) instances(listed []*instance) []string {
	id := w.Instance
	if w.Name != w.Workload && !slices.ContainsFunc(listed, func(i *instance) bool { return i.ID == id }) {
		owner := strings.TrimSuffix(id, w.Name+"-"+w.Port)
		for _, i := range listed {
			taken := slices.ContainsFunc(w.alloc.workloads, func(other *workload) bool { return other.Instance == i.ID })
			if !taken && strings.HasPrefix(i.ID, owner) && strings.HasSuffix(i.ID, "-"+w.Port) {
				id = i.ID
			}
		}
	}
	if w.hasSidecar {
		return []string{id, id + sidecarSuffix}
	}
	return []string{id}
}

const (
	sidecarSuffix = "-sidecar-proxy"
	readSyncLog   = "read the Consul agent's log for \"blocked by ACLs\" or a failed sync, and check that `consul members` shows the servers"
)

func (w *workload) frozen(disagreement string, onAgent bool) Finding {
	cause, fix := "the agent cannot write to the catalog", readSyncLog+"; if the service's token is dead, run "+w.alloc.replace()
	switch {
	case w.loss != nil:
		cause, fix = "the token that the agent updates the catalog with is gone", "run "+w.alloc.replace()
	case !onAgent:
		cause = "the agent no longer holds the service, and could not take it out of the catalog"
	}
	return Job.found(Error, HealthFrozen, fmt.Sprintf("%s: %s, which is what DNS and other services see; likely cause: %s", w.Key(), disagreement, cause), fix)
}

// missing first makes sure that the instance is not merely hidden from doctor's token.
func (l *look) missing(ctx context.Context, w *workload, id string, node consulNode, agent *agentView) observation {
	name, what := w.Name, w.Key().String()
	if id != w.Instance && w.hasSidecar {
		name, what = name+sidecarSuffix, "the sidecar of "+what
	}
	for _, permission := range []consul.Permission{needs("node", node.name, "read"), needs("service", name, "read")} {
		allowed, err := l.consul.may(ctx, ownToken, node.datacenter, permission)
		if err != nil {
			return lasting(l.uncheckedIn(node.datacenter, "the allocations' services", permission.String(), err))
		}
		if !allowed {
			return lasting(l.consul.lacks("the allocations' services in the catalog", permission.String()))
		}
	}
	cause, fix := l.whyMissing(ctx, w, name, agent.holds(id))
	return observation{Job.found(Error, InstanceMissing, fmt.Sprintf("%s is not in the catalog, on Consul node %q; likely cause: %s", what, node.name, cause), fix), id}
}

func (l *look) whyMissing(ctx context.Context, w *workload, name string, onAgent bool) (cause, fix string) {
	switch why := w.usesAgentsToken(); {
	case w.clash != nil:
		return fmt.Sprintf("its name and port label join into the same instance ID and identity as those of %s", w.clash.Key()), "rename one of the two services or port labels, and run the job again"
	case len(l.sharersOf(ctx, w.alloc.node)) > 1:
		return "another Nomad client uses the same Consul agent, and removes it", ownAgentFix
	case why == "" && w.loss != nil:
		return "its token is gone, so it cannot be registered again", "run " + w.alloc.replace()
	case onAgent:
		return "the agent holds it, but has not written it to the catalog", readSyncLog + "; a healthy agent writes it at its next full sync, within minutes"
	case why != "":
		return fmt.Sprintf("Nomad registers it with the agent's token, as %s, and that token lacks service:write on it or is not valid", why),
			fmt.Sprintf("give the Nomad client's Consul token %s; `consulhook doctor --for nomad-client` checks that token", rulesFor(needs("service", name, "write")))
	}
	if token := l.tokenOf(w); token != nil {
		if rules, err := l.consul.rulesOf(ctx, token.grants, token.datacenter); err == nil && !rules.Allows("service", name, "write") {
			return fmt.Sprintf("its token (%s) cannot register that name", token.grants), wrongNameFix(w.Login, *token) + ", then run " + w.alloc.replace()
		}
	}
	return "it was deregistered, perhaps by a client of another Nomad that uses the same agent; or the agent lost it; or the Nomad client cannot reach the agent",
		"Nomad registers it again within 30 s if it can; if it stays away, read the Nomad client's log for \"failed to update services in Consul\""
}
