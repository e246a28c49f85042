package doctor

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

// read fills in the keys and the issuer of the client's region.
func (s *signing) read(ctx context.Context, client *nomad.Client) (err error) {
	if s.keys, err = client.Keys(ctx); err != nil {
		return err
	}
	roots, _ := getFrom[[]api.RootKeyMeta](ctx, client, "/v1/operator/keyring/keys") // Without it, every key may be the one.
	s.activeKey = find(roots, func(key api.RootKeyMeta) bool { return key.State == api.RootKeyStateActive }).KeyID
	discovery, err := getFrom[jwks.Discovery](ctx, client, jwks.DiscoveryPath)
	// Nomad serves the document only if it has an oidc_issuer.
	if err != nil && nomad.Status(err) != http.StatusNotFound {
		return err
	}
	s.issuer = &discovery.Issuer
	return nil
}

// readTrust reads the auth methods that Nomad logs in with.
func (g *gatherer) readTrust(ctx context.Context) {
	if !g.consul.hasACLs() {
		return
	}
	byName, byKind := map[string]*method{}, map[widmgr.Kind]*method{}
	for kind, name := range g.methodNames() {
		byName[name] = cmp.Or(byName[name], &method{name: name, signs: g.trust.signs})
		byKind[kind] = byName[name]
	}
	methods := slices.Collect(maps.Values(byName))
	if g.failed(request.ForEach(ctx, methods, g.readMethod), gap{system: Consul, what: "the auth method and its binding rules", needs: "acl:read"}) {
		return
	}
	// Without Nomad's keys there is nothing to compare, and a method's URL is likely down with Nomad.
	if g.trust.methods = byKind; len(g.trust.signs.keys) == 0 {
		return
	}
	// The jobs are read after this, and may have the same time limit.
	ctx, cancel := context.WithTimeout(ctx, g.options.Timeout/3)
	defer cancel()
	var reads []func(context.Context)
	for _, m := range where(methods, (*method).isJWT) {
		reads = append(reads, func(ctx context.Context) { m.trusted, m.source, m.fetchErr = jwks.TrustedBy(ctx, m.config) })
	}
	if slices.ContainsFunc(methods, (*method).copiesKeys) {
		reads = append(reads, g.readKeysOfRegions)
	}
	together(ctx, reads...)
}

func (g *gatherer) readMethod(ctx context.Context, m *method) (err error) {
	if m.stored, err = g.askConsul.AuthMethod(ctx, m.name); err != nil || !m.isJWT() {
		return err
	}
	if m.config, err = workloadauth.ConfigOf(m.stored); err != nil {
		return err
	}
	rules, err := g.askConsul.BindingRules(ctx, m.name)
	slices.SortFunc(rules, func(a, b *consulapi.ACLBindingRule) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	m.rules = bindingrule.Parse(rules...)
	return err
}

// readKeysOfRegions is for a copy of the keys, which may serve several regions.
func (g *gatherer) readKeysOfRegions(ctx context.Context) {
	regions, err := g.askNomad.Regions(ctx)
	g.nomad.keysIn = map[string]jwks.Keys{}
	g.failed(cmp.Or(err, request.ForEach(ctx, regions, func(ctx context.Context, region string) error {
		keys, err := g.askNomad.In(region).Keys(ctx)
		if err == nil {
			g.locked(func() { g.nomad.keysIn[region] = keys })
		}
		return g.askNomad.Explain("reading the keys of region "+quoted([]string{region}), "", err)
	})), gap{system: Nomad, what: "whether the auth method has the keys of each region", remote: true})
}

// probeConsulAddress asks the address in the agent's consul block whether it is `consulhook proxy`.
func (g *gatherer) probeConsulAddress(ctx context.Context) {
	block, p := g.nomad.agent.consul(), &probe{asNomad: !g.env.inTask() && isThisHost(g.nomad.endpoint.url)}
	if !g.nomad.agent.looksForConsul() || isLoopback(block.Addr) && !p.asNomad {
		return
	}
	config := *consulapi.DefaultConfig()
	config.Address, config.Scheme, config.TokenFile, config.HttpAuth = block.Addr, "http", "", nil
	if block.EnableSSL {
		config.Scheme = "https"
	}
	config.TLSConfig.InsecureSkipVerify = block.VerifySSL != nil && !*block.VerifySSL
	if file, err := os.Stat(block.CAFile); p.asNomad && err == nil && file.Mode().IsRegular() {
		config.TLSConfig.CAPem, err = os.ReadFile(block.CAFile)
		p.ownCA = err == nil
	}
	g.probe = p
	client, err := withoutToken(config)
	if p.err = err; err != nil {
		p.err = settingsError{err}
		return
	}
	defer client.Close()
	p.ProxyInfo, p.err = consul.Get[consul.ProxyInfo](ctx, client, consul.ProxyInfoPath)
	if p.isProxy() {
		_, p.consulErr = client.Leader(ctx)
	}
}

// settingsError is a failure of doctor's own TLS files.
type settingsError struct{ error }

// hostOf takes a URL or host:port. It returns "" for a Unix socket.
func hostOf(address string) string {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil || parsed.Scheme == "unix" {
		return ""
	}
	return parsed.Hostname()
}

// isLoopback reports whether an address leads to a different server on each host.
func isLoopback(address string) bool {
	host := hostOf(address)
	ip := net.ParseIP(host)
	return host == "" || host == "localhost" || ip.IsLoopback() || ip.IsUnspecified()
}

func isThisHost(address string) bool {
	own, _ := net.InterfaceAddrs() // Without them, only loopback counts.
	return isLoopback(address) || slices.ContainsFunc(own, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(net.ParseIP(hostOf(address)))
	})
}

// readClients finds the clients that lack Consul, and each client's proxy. It makes no request for each client.
func (g *gatherer) readClients(ctx context.Context) {
	n := &g.nomad
	if !n.accepted() {
		return
	}
	without, err := g.listReady(ctx, "", `"consul.version" not in Attributes`)
	var all []api.NodeListStub
	if len(without) > 0 {
		all, err = g.listReady(ctx, "")
	}
	if g.failed(err, gap{system: Nomad, what: "whether each client has found Consul, and each client's proxy", needs: "node:read"}) {
		return
	}
	if n.withoutConsul, n.readyClients = without, len(all); !g.consul.hasACLs() {
		return
	}
	nodes, err := fleet.List(ctx, g.askConsul.Client, g.askNomad.Client)
	g.failed(err, gap{system: Consul, what: "each client's proxy", needs: "acl:read, node:read and service:read", remote: true, slow: true})
	g.proxies = map[string]fleet.Node{}
	for _, node := range nodes {
		g.proxies[node.ID] = node
	}
}

// readLeftovers counts the tokens without asking whether they are dead: reap needs a grace period for that.
func (g *gatherer) readLeftovers(ctx context.Context) {
	if !g.consul.hasACLs() {
		return
	}
	unchecked := gap{system: Consul, what: "the tokens and instances that outlived their allocation", needs: "acl:read, node:read and service:read", slow: true}
	if g.failed(g.askConsul.CheckFullView(ctx), unchecked) {
		return
	}
	found, err := g.askConsul.Inventory(ctx, slices.AppendSeq(consul.DefaultAuthMethods(), maps.Values(g.methodNames())))
	if g.failed(err, unchecked) {
		return
	}
	g.leftovers = &leftovers{tokens: len(found.Tokens), instances: len(found.Instances)}
	if len(found.Instances) == 0 || len(g.options.Files) > 0 || !g.nomad.accepted() {
		return
	}
	// Nomad is asked after Consul, so that it knows every allocation that has registered.
	stale, err := g.withoutAllocation(ctx, found.Instances)
	if g.failed(err, gap{system: Nomad, what: "the instances that outlived their allocation", needs: nomad.NeedsReadJob, remote: true, slow: true}) || len(stale) == 0 {
		return
	}
	_ = request.Sleep(ctx, secondLookAfter) // If time is up, the next read reports that.
	again, err := g.askConsul.Instances(ctx)
	g.failed(err, unchecked)
	g.leftovers.stale = where(again, func(i consul.Instance) bool { return stale[i.AllocID] && i.Node != "" })
}

// withoutAllocation returns the IDs of those selected allocations that have ended, and yet have an instance.
func (g *gatherer) withoutAllocation(ctx context.Context, instances []consul.Instance) (map[string]bool, error) {
	stubs, err := nomad.List[*api.AllocationListStub](ctx, g.askNomad.Client, "/v1/allocations")
	if err != nil {
		return nil, err
	}
	byID, ended := map[string]*api.AllocationListStub{}, map[string]bool{}
	for _, stub := range stubs {
		byID[stub.ID] = stub
	}
	var unlisted []consul.Instance
	for _, i := range instances {
		switch stub := byID[i.AllocID]; {
		case stub == nil && g.selects(&api.AllocationListStub{ID: i.AllocID}):
			unlisted = append(unlisted, i)
		case stub != nil && g.selects(stub) && nomad.HasEnded(stub.ClientStatus, stub.TaskStates):
			ended[i.AllocID] = true
		}
	}
	if len(unlisted) == 0 {
		return ended, nil
	}
	// An unlisted allocation was purged, unless it is hidden from the token or is another Nomad's.
	if _, err := g.askNomad.CheckFullView(ctx); err != nil {
		return nil, err
	}
	nodes, err := g.readyNodes(ctx, "")
	ours := clientsByAgent(nodes)
	for _, i := range unlisted {
		if len(ours[consulNode{i.Datacenter, i.Node}]) > 0 {
			ended[i.AllocID] = true
		}
	}
	return ended, err
}
