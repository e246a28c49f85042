package doctor

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad/bypass"
	"github.com/consulhook/consulhook/internal/request"
)

// hasExpired reports a failure of either side's certificate for its dates.
func hasExpired(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "certificate has expired") || strings.Contains(err.Error(), "expired certificate"))
}

// checkConsulAddress judges what answers at the address in the Nomad agent's consul block.
func checkConsulAddress(f *facts) []Finding {
	p, block := f.probe, f.nomad.agent.consul()
	address := request.WithoutPassword(block.Addr)
	what := fmt.Sprintf("whether %s, the address in the Nomad agent's consul block, is a proxy that works", address)
	switch {
	case !f.nomad.agent.looksForConsul():
		return nil
	case p == nil:
		return []Finding{Nomad.notChecked("only the agent's own host reaches it", what, "run doctor on that host")}
	case p.isProxy():
		return f.judgeProxy(address)
	}
	// Another host's address may look different to Nomad, and a server starts no task.
	level := errorIf(p.asNomad && f.nomad.agent.Client.Enabled)
	broken := func(level Level, code Code, fault, fix string) []Finding {
		return Nomad.one(level, code, fmt.Sprintf("the agent cannot log in or register a service, as the proxy or Consul agent at %s, the address in its consul block, %s: %s",
			address, fault, f.quote(p.err)), fix)
	}
	used, spoken, differ := schemeMismatch(p.err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](p.err)
	switch cause := consultoken.Classify(p.err); {
	case differ:
		return broken(level, WrongScheme, fmt.Sprintf("speaks %s, and that block uses %s", spoken, used),
			fmt.Sprintf("in that block, set `ssl = %t` and write the address as host:port, or give a port that speaks %s; then restart Nomad", spoken == "HTTPS", used))
	case untrusted && hasExpired(p.err):
		return broken(Error, ProxyUnreachable, "has a certificate that has expired or is not yet valid", "renew the certificate in the proxy's --tls-cert, or the Consul agent's")
	case untrusted && p.ownCA:
		return broken(level, ProxyUnreachable, "has a certificate that Nomad refuses",
			"give the proxy's --tls-cert, or the Consul agent, a certificate from the ca_file in that block that names the host in that address")
	case hasExpired(p.err):
		return []Finding{Nomad.notChecked("the certificate in CONSUL_CLIENT_CERT has expired", what, "renew that certificate, and Nomad's cert_file if it is the same").at(Error)}
	case cause == consultoken.CauseTLS:
		return []Finding{Nomad.notChecked("no TLS connection to it could be made ("+f.quote(p.err)+")", what, "set CONSUL_CACERT, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY to the files in that block")}
	case cause == consultoken.CauseRateLimited:
		return broken(level, ProxyUnreachable, "turns requests away", raiseConnectionLimit)
	case cause.Temporary():
		return broken(level, ProxyUnreachable, "is down or failing", "start `consulhook proxy` or the Consul agent that should listen there, or read its log; "+
			"or correct the address and restart Nomad"+ifTooManyConnections(Consul, p.err.Error()))
	}
	if entry := f.proxies[f.nomad.nodeID]; entry.State == fleet.Healthy {
		return Nomad.one(Warning, ProxyBypassed, fmt.Sprintf("a proxy listens at %s on this client, but the agent's consul block has the address %s", entry.Address, address),
			"put the proxy's address in that block, and restart Nomad")
	}
	return nil
}

const seeStatus = "follow what the problem says; `consulhook status` on that node and the proxy's log say more"

func (f *facts) judgeProxy(address string) (findings []Finding) {
	p, timeout := f.probe, f.nomad.agent.consul().Timeout
	for _, problem := range p.Problems {
		findings = append(findings, Nomad.found(Error, ProxyUnhealthy, fmt.Sprintf("the proxy at %s reports: %.600s", address, problem), seeStatus))
	}
	if p.consulErr != nil {
		findings = append(findings, Nomad.found(Error, ProxyUnreachable, fmt.Sprintf("the proxy at %s answers, but Consul does not answer through it: %s", address, f.quote(p.consulErr)),
			"check the Consul agent, and the proxy's CONSUL_HTTP_ADDR and TLS variables; its log says more"+ifTooManyConnections(Consul, p.consulErr.Error())))
	}
	budget := time.Duration(p.BudgetSeconds * float64(time.Second))
	message := fmt.Sprintf("the agent reaches Consul through the proxy at %s, which retries a login for up to %s, and Nomad waits for %s", address, budget, timeout)
	switch {
	case timeout <= budget:
		return append(findings, Nomad.found(Warning, ProxyTimeout, message+", so Nomad fails allocations that the proxy would have saved",
			fmt.Sprintf("set `timeout = \"%dm\"` in the consul block of every Nomad client, and restart them", max(2, int(budget.Minutes())+1))))
	case len(findings) == 0:
		return Nomad.one(Info, Proxy, message, NoFix)
	}
	return findings
}

// checkProxies passes on what each client's proxy has told Consul. A proxy that was asked has already had its say.
func checkProxies(f *facts) (findings []Finding) {
	healthy := 0
	for _, id := range slices.Sorted(maps.Keys(f.proxies)) {
		node := f.proxies[id]
		problems := strings.Join(node.Problems, "; ")
		switch said := node.ID == f.nomad.nodeID && f.probe.isProxy() && len(f.probe.Problems) > 0; {
		case node.State == fleet.Healthy:
			healthy++
		case node.State == fleet.Unhealthy && !said:
			findings = append(findings, Nomad.found(Error, ProxyUnhealthy, fmt.Sprintf("the proxy of client %q (%.8s) is unhealthy: %.1000s", node.Name, node.ID, problems), seeStatus))
		case node.State == fleet.Absent && problems != "":
			findings = append(findings, Nomad.notChecked(fmt.Sprintf("%.600s", problems), "the proxies of clients that have none in this datacenter", "run doctor against an agent of that datacenter"))
		}
	}
	if healthy > 0 {
		findings = append(findings, Nomad.found(Info, Proxy, fmt.Sprintf("the proxy is healthy on %d of %s", healthy, count(len(f.proxies), "ready client")), NoFix))
	}
	return findings
}

// checkConsulFound looks for clients on which Nomad places no service.
func checkConsulFound(f *facts) []Finding {
	n := &f.nomad
	isOwn := func(node api.NodeListStub) bool { return node.ID == n.nodeID }
	without := where(n.withoutConsul, func(node api.NodeListStub) bool { return !isOwn(node) || n.agent.looksForConsul() })
	if len(without) == 0 {
		return nil
	}
	// A client whose settings doctor has not seen may be meant to run without Consul.
	certain := slices.ContainsFunc(without, isOwn) || len(without) == n.readyClients && n.agent.looksForConsul()
	names := distinct(mapped(without, func(node api.NodeListStub) string { return node.Name }))
	return Nomad.one(errorIf(certain), ConsulNotFound,
		fmt.Sprintf("%d of %s have not found a Consul agent (%s), so Nomad places no job with a Consul service there; "+
			"likely cause: the token in their consul block lacks agent:read or is not valid, or nothing answers at the address there", len(without), count(n.readyClients, "ready client"), firstFew(names)),
		"see that this token has agent:read, as `agent_prefix \"\" { policy = \"read\" }` gives; `consulhook doctor --for nomad-client`, run with that token, checks it")
}

// route returns how a client's workloads can reach its proxy, which is zero if it has none.
// The answer of the address that Nomad uses outweighs an entry in Consul.
func (f *facts) route(nodeID string) (route bypass.Node, known bool) {
	entry, listed := f.proxies[nodeID]
	route, known = bypass.Node{Proxy: entry.Address, ProxyGRPC: entry.GRPCAddress}, listed && (entry.State != fleet.Absent || len(entry.Problems) == 0)
	if nodeID != f.nomad.nodeID || nodeID == "" {
		return route, known
	}
	block := f.nomad.agent.consul()
	switch {
	case f.probe.isProxy():
		route.Proxy, route.ProxyGRPC, known = cmp.Or(route.Proxy, block.Addr[strings.LastIndex(block.Addr, "/")+1:]), f.probe.GRPCAddress, true
	case f.probe != nil && consultoken.Classify(f.probe.err) == consultoken.CauseRejected:
		route, known = bypass.Node{}, true
	}
	route.NomadGRPC = &block.GRPCAddr
	return route, known
}

// behindProxy reports whether an allocation's client is known to use the proxy. For a
// job file, that is each client that could run it, or else every client.
func (f *facts) behindProxy(a *allocation) bool {
	ids := f.nodesOf(a)
	return len(ids) > 0 && !slices.ContainsFunc(ids, func(id string) bool {
		route, _ := f.route(id)
		return route.Proxy == ""
	})
}

// nodesOf returns the IDs of the clients that run an allocation or could. Where those are not known, it returns all that are.
func (f *facts) nodesOf(a *allocation) []string {
	switch {
	case len(a.nodeIDs) > 0:
		return a.nodeIDs
	case len(f.proxies) > 0:
		return slices.Sorted(maps.Keys(f.proxies))
	}
	return strings.Fields(f.nomad.nodeID)
}

// expires reports whether the tokens that Nomad gets from a method do. `consulhook exec` replaces those of its own method in time.
func (f *facts) expires(m *method) bool {
	block := f.nomad.agent.consul()
	return m.isJWT() && m.stored.MaxTokenTTL > 0 &&
		(!strings.HasSuffix(m.name, workloadauth.ExecSuffix) || block.ServiceIdentityAuthMethod == m.name || block.TaskIdentityAuthMethod == m.name)
}

func checkTTL(f *facts, m *method) []Finding {
	if !f.expires(m) {
		return nil
	}
	message := fmt.Sprintf("%s has a MaxTokenTTL of %s", m, m.stored.MaxTokenTTL)
	const alone = "; a proxy alone is not enough, as a sidecar, gateway or task that calls Consul past it is cut off after that time"
	if everyClient := new(allocation); f.behindProxy(everyClient) {
		level, fix := Warning, "run `consulhook doctor --all`, which names each such workload, and check each job file before it is submitted"
		// These runs give an error for each such workload.
		if f.options.Live != (Selection{}) || len(f.options.Files) > 0 {
			level, fix = Info, "follow any "+string(ProxyBypassed)+" finding; what a program does without its job showing it cannot be seen"
		}
		return Consul.one(level, MaxTokenTTL, message+alone, fix)
	}
	// Consul's command cannot unset the field, and writing a method replaces all of it.
	curl := `printf 'X-Consul-Token: %s' "$CONSUL_HTTP_TOKEN" | curl -fsS -H @- CONSUL_URL` + word("/v1/acl/auth-method/"+url.PathEscape(m.name))
	return Consul.one(Warning, MaxTokenTTL,
		message+", not every client is known to have the proxy, and unmodified Nomad never replaces a token: after that time tasks get 403s, and services can no longer be updated or removed"+alone,
		fmt.Sprintf("run the proxy on the clients that lack it, and route every workload through it; or save the whole method with `%s -o method.json`, delete only MaxTokenTTL from that file, "+
			"and write it back with `%[1]s -X PUT --data @method.json`, which keeps its other fields, its rules and its tokens", curl))
}

// expires reports whether a workload's token does. One that is held keeps the TTL that it was made with.
func (w *workload) expires(f *facts) bool {
	if w.token != nil {
		return w.token.ExpirationTime != nil
	}
	return w.hasIdentity && f.expires(w.alloc.trust.methods[w.Kind])
}

// checkRoutes finds the workloads whose tokens expire, and that would not get the next one.
func checkRoutes(f *facts, a *allocation) (findings []Finding) {
	expiring := where(a.workloads, func(w *workload) bool { return w.needsToken() && w.expires(f) })
	if len(expiring) == 0 {
		return nil
	}
	const cutOff = "is cut off when its token expires (MaxTokenTTL), since "
	ids, done := f.nodesOf(a), map[bypass.Node]bool{}
	var unknown, without []string
	for _, id := range ids {
		route, known := f.route(id)
		switch name := cmp.Or(f.proxies[id].Name, id); {
		case !known:
			unknown = append(unknown, name)
		// A client that links the hook in has no proxy, and still keeps its services' tokens fresh.
		case route.Proxy == "" && !a.hooked:
			without = append(without, name)
		case !done[route]:
			done[route] = true
			for _, past := range bypass.InGroup(a.group, route) {
				if slices.ContainsFunc(expiring, func(w *workload) bool { return slices.Contains(w.holders(), past.Task) }) {
					findings = append(findings, Job.found(errorIf(!past.Unsure), ProxyBypassed, fmt.Sprintf("%s %s", past, cutOff+past.Reason), past.Fix))
				}
			}
		}
	}
	if len(without) > 0 {
		findings = append(findings, Job.found(Error, ProxyBypassed,
			fmt.Sprintf("each workload of group %q (%s) %sno proxy is known on the Nomad clients %s", a.TaskGroup,
				firstFew(mapped(expiring, func(w *workload) string { return w.Key().String() })), cutOff, firstFew(without)),
			"run `consulhook proxy` there, with --grpc-listen for sidecars and gateways, and put its address in Nomad's consul block"))
	}
	if len(unknown) > 0 || len(ids) == 0 {
		findings = append(findings, Job.notChecked("the clients' proxies could not be read", fmt.Sprintf("whether group %q outlasts MaxTokenTTL", a.TaskGroup),
			"use tokens with which `consulhook status --all` works").at(Warning))
	}
	return findings
}
