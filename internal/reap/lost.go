package reap

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul"
)

// Nomad's servers give an allocation up when its client falls silent, though its
// tasks may go on serving. They forget the allocation an hour later and the client
// a day later, or both at once at `nomad system gc`. This file decides whether such
// tasks may still run, mostly by the Consul agent on the same machine.

// client is a Nomad client node.
type client struct {
	ID, Status  string
	CreateIndex uint64
	// StatusUpdatedAt is in Unix seconds.
	StatusUpdatedAt int64

	region string
	// agent is the Consul node that it uses. It is zero if that is not known.
	agent consulNode
}

func (c client) ready() bool { return c.Status == api.NodeStatusReady }

func (c client) statusSince() time.Time { return time.Unix(c.StatusUpdatedAt, 0) }

// consulNode has its datacenter, since a name is unique only within one.
type consulNode struct{ datacenter, name string }

func newConsulNode(datacenter, name string) consulNode {
	if name == "" {
		return consulNode{}
	}
	return consulNode{strings.ToLower(datacenter), strings.ToLower(name)}
}

// machines is what a scan knows of the machines that run allocations.
type machines struct {
	now       time.Time
	lostAfter time.Duration

	// clients holds the clients of all regions, by ID.
	clients map[string]client
	// clientsOn holds those of the regions that are proved to use this Consul.
	clientsOn map[consulNode][]client
	// datacenter is Consul's, and alive holds its agents that have not failed or left.
	datacenter string
	alive      map[consulNode]bool
	// entries holds the catalog's entries of Nomad clients and of their proxies.
	entries []clientEntry
	// agentOf holds, by allocation, the Consul node that has its instances.
	agentOf map[string]consulNode
	// forgotten holds the clients that Nomad no longer lists, by ID.
	forgotten map[string]client
	// silentOn holds the clients that are not ready, forgotten or not. One that is
	// known only from a trace on its Consul node has no ID.
	silentOn map[consulNode][]client
	// anyCutOff and forgottenCutOff describe one machine that may run tasks unknown
	// to Nomad: among all machines, and among those whose client Nomad has forgotten.
	anyCutOff, forgottenCutOff string
}

// clientEntry shows that a Nomad client has used a Consul node. Only a proxy's entry says which client.
type clientEntry struct {
	nodeID string
	agent  consulNode
}

func (m *machines) hasNode(id string) bool { return m.clients[id].ID != "" }

// locate works out which machines are cut off. It is pure. What the earlier scan
// knew of a client outlasts Nomad's own record.
func (e *evidence) locate(found consul.Inventory, earlier machines) {
	e.clientsOn, e.silentOn, e.agentOf = map[consulNode][]client{}, map[consulNode][]client{}, map[string]consulNode{}
	for _, c := range e.clients {
		if c.agent != (consulNode{}) {
			e.clientsOn[c.agent] = append(e.clientsOn[c.agent], c)
		}
	}
	for _, instance := range found.Instances {
		if instance.Node != "" {
			e.agentOf[instance.AllocID] = newConsulNode(instance.Datacenter, instance.Node)
		}
	}
	e.findForgotten(found.Tokens, earlier)
	for _, clients := range []map[string]client{e.clients, e.forgotten} {
		for _, id := range slices.Sorted(maps.Keys(clients)) {
			if !clients[id].ready() {
				e.noteSilent(clients[id])
			}
		}
	}
	for _, agent := range e.agentsWithTraces(found) {
		if e.clientsOn[agent] != nil || e.silentOn[agent] != nil {
			continue
		}
		var since int64
		for _, before := range earlier.silentOn[agent] {
			since = max(since, before.StatusUpdatedAt)
		}
		e.noteSilent(client{agent: agent, StatusUpdatedAt: cmp.Or(since, e.now.Unix())})
	}
}

func (m *machines) noteSilent(c client) {
	m.silentOn[c.agent] = append(m.silentOn[c.agent], c)
	if mayRun, why := m.judgeMachine(c, c.statusSince()); mayRun {
		m.anyCutOff = why
		if !m.hasNode(c.ID) {
			m.forgottenCutOff = why
		}
	}
}

// findForgotten collects the clients that Nomad does not list, but that the earlier
// scan, an allocation or a token names.
func (e *evidence) findForgotten(tokens []consul.Token, earlier machines) {
	proxyOf, named := map[string]consulNode{}, map[string]consulNode{}
	for _, entry := range e.entries {
		// A machine that was renamed has an entry under each name.
		if !e.alive[proxyOf[entry.nodeID]] {
			proxyOf[entry.nodeID] = entry.agent
		}
	}
	for _, token := range tokens {
		if stamp := token.Stamp; !e.allocs[stamp.AllocID].ended && e.ownerOfToken(token).ours {
			named[stamp.NodeID] = cmp.Or(named[stamp.NodeID], e.agentOf[stamp.AllocID])
		}
	}
	e.forgotten = map[string]client{}
	note := func(id string, agent consulNode, since time.Time) {
		if id == "" || e.hasNode(id) {
			return
		}
		c := cmp.Or(e.forgotten[id], earlier.forgotten[id], earlier.clients[id], client{ID: id, StatusUpdatedAt: cmp.Or(since, e.now).Unix()})
		if c.ready() {
			c.Status, c.StatusUpdatedAt = api.NodeStatusDown, e.now.Unix()
		}
		c.agent = cmp.Or(c.agent, proxyOf[id], agent)
		e.forgotten[id] = c
	}
	for id := range earlier.clients {
		note(id, consulNode{}, e.now)
	}
	for id, c := range earlier.forgotten {
		if e.now.Sub(c.statusSince()) < e.lostAfter {
			note(id, consulNode{}, e.now)
		}
	}
	for _, alloc := range e.allocs {
		agent := cmp.Or(proxyOf[alloc.NodeID], e.agentOf[alloc.ID])
		if _, isNamed := named[alloc.NodeID]; !alloc.ended && (isNamed || agent != consulNode{}) {
			note(alloc.NodeID, agent, alloc.terminalSince)
		}
	}
	for id, agent := range named {
		note(id, agent, e.now)
	}
	if e.everyAgentIsTaken() {
		maps.DeleteFunc(e.forgotten, func(_ string, c client) bool { return c.agent == consulNode{} })
	}
}

// everyAgentIsTaken reports that no live agent is left for a client whose own is not known.
func (m *machines) everyAgentIsTaken() bool {
	for _, c := range m.clients {
		// The agents of another datacenter cannot be seen from this one.
		if c.agent.datacenter != m.datacenter {
			return false
		}
	}
	for agent := range m.alive {
		if !slices.ContainsFunc(m.clientsOn[agent], client.ready) {
			return false
		}
	}
	return true
}

// agentsWithTraces returns the Consul nodes that a client of this cluster seems to have used.
func (e *evidence) agentsWithTraces(found consul.Inventory) (agents []consulNode) {
	ours := map[string]bool{}
	for _, token := range found.Tokens {
		ours[token.Stamp.AllocID] = ours[token.Stamp.AllocID] || e.ownerOfToken(token).ours
	}
	for _, instance := range found.Instances {
		if _, listed := e.allocs[instance.AllocID]; !listed && instance.Node != "" && (ours[instance.AllocID] || e.flagCoversInstances()) {
			agents = append(agents, newConsulNode(instance.Datacenter, instance.Node))
		}
	}
	// Every client of another cluster would look like one that this Nomad has forgotten.
	if e.shared == "" {
		for _, entry := range e.entries {
			agents = append(agents, entry.agent)
		}
	}
	return agents
}

// judgeUnfinished is for an allocation that is terminal, though some of its tasks were last seen running.
func (m *machines) judgeUnfinished(alloc allocation) verdict {
	status := "its allocation is " + alloc.ClientStatus
	own := cmp.Or(m.clients[alloc.NodeID], m.forgotten[alloc.NodeID])
	switch {
	case own.ready() && alloc.ClientStatus == api.AllocClientStatusLost:
		// A client that ran the allocation would have reported a status of its own.
		return verdict{outcome: Dead, reason: status + ", and its Nomad client has come back without it"}
	case own.ready():
		return verdict{outcome: Kept, reason: status + ", but one of its tasks has not stopped yet"}
	}
	own.region, own.CreateIndex = alloc.region, max(own.CreateIndex, alloc.CreateIndex)
	own.agent = cmp.Or(own.agent, m.agentOf[alloc.ID])
	// Both agents are named after the host by default. This guess can only keep more.
	if namesake := newConsulNode(m.datacenter, alloc.NodeName); !m.hasNode(own.ID) && m.alive[namesake] {
		own.agent = cmp.Or(own.agent, namesake)
	}
	mayRun, why := m.forgottenCutOff != "", cmp.Or(m.forgottenCutOff, "its node was purged from Nomad and has left no trace in Consul")
	if own.ID != "" || own.agent != (consulNode{}) {
		mayRun, why = m.judgeMachine(own, alloc.terminalSince)
	}
	if mayRun {
		return verdict{outcome: Suspected, reason: status + ", but its tasks may still run: " + why}
	}
	return verdict{outcome: Dead, reason: status + ", and " + why}
}

// cutOffHost describes a machine that may still run an allocation which Nomad
// has forgotten, or is empty. Either ID may be unknown.
func (m *machines) cutOffHost(allocID, nodeID string) string {
	own := cmp.Or(m.clients[nodeID], m.forgotten[nodeID])
	agent, located := m.agentOf[allocID]
	hosts := m.silentOn[agent]
	switch {
	case own.ready():
		return ""
	case own.ID != "":
		own.agent = cmp.Or(own.agent, agent)
		hosts = []client{own}
	case !located && nodeID != "":
		return m.forgottenCutOff
	case !located:
		return m.anyCutOff
	}
	for _, host := range hosts {
		if mayRun, why := m.judgeMachine(host, host.statusSince()); mayRun {
			return why
		}
	}
	return ""
}

// judgeMachine says whether tasks may still run on the machine of a client that is silent, and why.
func (m *machines) judgeMachine(silent client, since time.Time) (mayRun bool, why string) {
	name, visible := silent.agent.name, silent.agent.name != "" && silent.agent.datacenter == m.datacenter
	// A client that was there before shares the agent, and has not replaced anything.
	// Only one region's indexes can be compared.
	replaced := slices.ContainsFunc(m.clientsOn[silent.agent], func(other client) bool {
		sameRegion := other.region == silent.region
		return other.ID != silent.ID && (sameRegion && other.CreateIndex > silent.CreateIndex || !sameRegion && other.ready())
	})
	const ifGone = "if that client is gone for good, run reap with --lost-after 0"
	limit := fmt.Sprintf("--lost-after (%s)", m.lostAfter)
	switch {
	case replaced:
		return false, fmt.Sprintf("another Nomad client has taken over Consul node %q", name)
	case visible && !m.alive[silent.agent]:
		return false, fmt.Sprintf("the Consul agent of node %q has failed or left", name)
	case max(m.now.Sub(since), 0) >= m.lostAfter:
		return false, "its Nomad client has been silent for longer than " + limit
	case !visible && !m.hasNode(silent.ID):
		return true, fmt.Sprintf("Nomad has forgotten client %.8s, and its Consul agent may be alive; %s", silent.ID, ifGone)
	case !visible:
		return true, fmt.Sprintf("Nomad client %.8s is silent, no agent of this Consul is known to run beside it, and %s has not passed", silent.ID, limit)
	case !m.hasNode(silent.ID):
		return true, fmt.Sprintf("the Consul agent of node %q is alive, and Nomad has forgotten the client there; %s", name, ifGone)
	}
	return true, fmt.Sprintf("the Nomad client on node %q is silent, but its Consul agent is alive, and %s has not passed", name, limit)
}
