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
	// agentOf holds, by allocation, the Consul node that has its instances.
	agentOf map[string]consulNode
	// silentSince holds since when no Nomad client has been heard on a Consul node.
	// It is carried from scan to scan, so that it outlasts Nomad's own record.
	silentSince map[consulNode]time.Time
	// anyCutOff and forgottenCutOff describe one machine that may run tasks unknown
	// to Nomad: among all machines, and among those whose client Nomad has forgotten.
	anyCutOff, forgottenCutOff string
}

// locate works out which machines are cut off. It is pure.
func (e *evidence) locate(found consul.Inventory, earlier map[consulNode]time.Time) {
	e.clientsOn, e.agentOf, e.silentSince = map[consulNode][]client{}, map[string]consulNode{}, map[consulNode]time.Time{}
	var silent []client
	for _, id := range slices.Sorted(maps.Keys(e.clients)) {
		c := e.clients[id]
		if c.agent != (consulNode{}) {
			e.clientsOn[c.agent] = append(e.clientsOn[c.agent], c)
		}
		if !c.ready() {
			silent = append(silent, c)
		}
	}
	for _, c := range silent {
		if mayRun, why := e.judgeMachine(c, c.statusSince()); mayRun {
			e.anyCutOff = why
		}
		if !slices.ContainsFunc(e.clientsOn[c.agent], client.ready) && c.statusSince().After(e.silentSince[c.agent]) {
			e.silentSince[c.agent] = c.statusSince()
		}
	}
	// An instance on a Consul node that no client uses is the only trace of a forgotten client.
	ours := map[string]bool{}
	for _, token := range found.Tokens {
		ours[token.Stamp.AllocID] = ours[token.Stamp.AllocID] || e.ownerOfToken(token).ours
	}
	for _, instance := range found.Instances {
		agent := newConsulNode(instance.Datacenter, instance.Node)
		if agent == (consulNode{}) {
			continue
		}
		e.agentOf[instance.AllocID] = agent
		alloc, known := e.allocs[instance.AllocID]
		traceOfOurs := known && !alloc.ended && !e.hasNode(alloc.NodeID) || !known && (ours[instance.AllocID] || e.flagCoversInstances())
		if !traceOfOurs || e.clientsOn[agent] != nil {
			continue
		}
		e.silentSince[agent] = cmp.Or(earlier[agent], alloc.terminalSince, e.now.Truncate(time.Second))
		if mayRun, why := e.judgeMachine(client{agent: agent}, e.silentSince[agent]); mayRun {
			e.anyCutOff, e.forgottenCutOff = why, why
		}
	}
}

// judgeUnfinished is for an allocation that is terminal, though some of its tasks were last seen running.
func (m *machines) judgeUnfinished(alloc allocation) verdict {
	status := "its allocation is " + alloc.ClientStatus
	own, known := m.clients[alloc.NodeID]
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
	if namesake := newConsulNode(m.datacenter, alloc.NodeName); !known && m.alive[namesake] {
		own.agent = cmp.Or(own.agent, namesake)
	}
	mayRun, why := m.forgottenCutOff != "", cmp.Or(m.forgottenCutOff, "its node was purged from Nomad and has left no trace in Consul")
	if known || own.agent != (consulNode{}) {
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
	own, known := m.clients[nodeID]
	agent, located := m.agentOf[allocID]
	hosts := m.clientsOn[agent]
	switch {
	case known:
		own.agent = cmp.Or(own.agent, agent)
		hosts = []client{own}
	case !located && nodeID != "":
		return m.forgottenCutOff
	case !located:
		return m.anyCutOff
	case hosts == nil:
		hosts = []client{{agent: agent, StatusUpdatedAt: cmp.Or(m.silentSince[agent], m.now).Unix()}}
	}
	for _, host := range hosts {
		if host.ready() {
			continue
		}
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
	limit := fmt.Sprintf("--lost-after (%s)", m.lostAfter)
	switch {
	case replaced:
		return false, fmt.Sprintf("another Nomad client has taken over Consul node %q", name)
	case visible && !m.alive[silent.agent]:
		return false, fmt.Sprintf("the Consul agent of node %q has failed or left", name)
	case max(m.now.Sub(since), 0) >= m.lostAfter:
		return false, "its Nomad client has been silent for longer than " + limit
	case !visible:
		return true, fmt.Sprintf("Nomad client %.8s is silent, no agent of this Consul is known to run beside it, and %s has not passed", silent.ID, limit)
	case silent.ID == "":
		return true, fmt.Sprintf("the Consul agent of node %q is alive, and Nomad has forgotten the client there; if that is gone for good, run reap with --lost-after 0", name)
	}
	return true, fmt.Sprintf("the Nomad client on node %q is silent, but its Consul agent is alive, and %s has not passed", name, limit)
}
