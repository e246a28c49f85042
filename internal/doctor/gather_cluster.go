package doctor

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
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
	names, byName := g.methodNames(), map[string]*method{}
	read := func(ctx context.Context, name string) (*method, error) {
		return g.readMethod(ctx, g.askConsul.Client, name)
	}
	unchecked := gap{system: Consul, what: "the auth method and its binding rules", needs: "acl:read"}
	if !g.consul.hasACLs() || g.failed(readInto(ctx, byName, slices.Collect(maps.Values(names)), read), unchecked) {
		return
	}
	service, task := byName[names[widmgr.KindService]], byName[names[widmgr.KindTask]]
	g.trust.methods = map[widmgr.Kind]*method{widmgr.KindService: service, widmgr.KindTask: task}
	if len(g.trust.signs.keys) > 0 && (service.copiesKeys() || task.copiesKeys()) {
		g.readKeysOfRegions(ctx)
	}
}

func (g *gatherer) readMethod(ctx context.Context, client *consul.Client, name string) (m *method, err error) {
	m = &method{name: name, signs: g.trust.signs}
	if m.stored, err = client.AuthMethod(ctx, name); err != nil || !m.isJWT() {
		return m, err
	}
	if m.config, err = workloadauth.ConfigOf(m.stored); err != nil {
		return m, err
	}
	rules, err := client.BindingRules(ctx, name)
	slices.SortFunc(rules, func(a, b *consulapi.ACLBindingRule) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	m.rules = bindingrule.Parse(rules...)
	// Without Nomad's keys there is nothing to compare, and the method's URL is likely down with Nomad.
	if err == nil && len(m.signs.keys) > 0 {
		// The jobs are read afterwards, and may have the same time limit.
		ctx, cancel := context.WithTimeout(ctx, g.options.Timeout/3)
		defer cancel()
		m.trusted, m.source, m.fetchErr = jwks.TrustedBy(ctx, m.config)
	}
	return m, err
}

// readKeysOfRegions is for a copy of the keys, which may serve several regions.
func (g *gatherer) readKeysOfRegions(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, g.options.Timeout/3)
	defer cancel()
	regions, err := g.askNomad.Regions(ctx)
	g.nomad.keysIn = map[string]jwks.Keys{}
	g.failed(cmp.Or(err, readInto(ctx, g.nomad.keysIn, regions, func(ctx context.Context, region string) (jwks.Keys, error) {
		keys, err := g.askNomad.In(region).Keys(ctx)
		return keys, g.askNomad.In(region).Explain("reading the keys", "", err)
	})), gap{system: Nomad, what: "whether the auth method has the keys of each region", remote: true})
}

// probeConsulAddress asks the address in the agent's consul block whether it is `consulhook proxy`.
func (g *gatherer) probeConsulAddress(ctx context.Context) {
	block, p := g.nomad.agent.consul(), &probe{asNomad: !g.env.inTask() && request.IsThisMachine(request.Host(g.nomad.endpoint.url))}
	if !g.nomad.agent.looksForConsul() || request.IsLoopback(request.Host(block.Addr)) && !p.asNomad {
		return
	}
	config := consulapi.DefaultConfig()
	config.Address, config.Scheme, config.HttpAuth = block.Addr, "http", nil
	config.Token, config.TokenFile = consul.AnonymousSecret, ""
	if block.EnableSSL {
		config.Scheme = "https"
	}
	// Like Nomad, judge the certificate by that block alone, whatever CONSUL_TLS_SERVER_NAME and CONSUL_CACERT say here.
	config.TLSConfig.Address = net.JoinHostPort(request.Host(block.Addr), "")
	config.TLSConfig.InsecureSkipVerify = block.VerifySSL != nil && !*block.VerifySSL
	if file, err := os.Stat(block.CAFile); p.asNomad && err == nil && file.Mode().IsRegular() {
		if _, err := os.ReadFile(block.CAFile); err == nil {
			config.TLSConfig.CAFile, p.ownCA = block.CAFile, true
		}
	}
	g.probe = p
	client, err := consul.New(config, request.Retry{})
	if err != nil {
		// Doctor's own TLS files cannot be used.
		p.err = consultoken.WithCause(consultoken.CauseTLS, err)
		return
	}
	ctx = consul.WithoutToken(ctx)
	p.ProxyInfo, p.err = consul.Get[consul.ProxyInfo](ctx, client, consul.ProxyInfoPath)
	if p.isProxy() {
		_, p.consulErr = client.Leader(ctx)
	}
}

// readClients finds the clients that lack Consul, and each client's proxy. It makes no request for each client.
func (g *gatherer) readClients(ctx context.Context) {
	n := &g.nomad
	if !n.accepted() {
		return
	}
	without, err := g.listReady(ctx, "", `"consul.version" not in Attributes`)
	all, allErr := g.listReady(ctx, "")
	if g.failed(cmp.Or(err, allErr), gap{system: Nomad, what: "whether each client has found Consul, and each client's proxy", needs: "node:read"}) {
		return
	}
	if n.withoutConsul, n.readyClients = without, len(all); !g.consul.hasACLs() {
		return
	}
	nodes, err := fleet.List(ctx, g.askConsul.Client, g.askNomad.Client)
	g.failed(err, gap{system: Consul, what: "each client's proxy", needs: "acl:read, node:read and service:read", remote: true, slow: true})
	g.proxies = keyBy(nodes, func(node fleet.Node) string { return node.ID })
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
	ended := groupBy(stale, func(i consul.Instance) string { return i.AllocID })
	g.leftovers.stale = where(again, func(i consul.Instance) bool { return ended[i.AllocID] != nil && i.Node != "" })
}

// withoutAllocation returns the instances of those selected allocations that have ended.
func (g *gatherer) withoutAllocation(ctx context.Context, instances []consul.Instance) ([]consul.Instance, error) {
	stubs, err := nomad.List[*api.AllocationListStub](ctx, g.askNomad.Client, "/v1/allocations")
	byID := keyBy(stubs, stubID)
	ended := where(instances, func(i consul.Instance) bool {
		stub := byID[i.AllocID]
		return stub != nil && g.selects(stub) && nomad.HasEnded(stub.ClientStatus, stub.TaskStates)
	})
	unlisted := where(instances, func(i consul.Instance) bool {
		return byID[i.AllocID] == nil && g.selects(&api.AllocationListStub{ID: i.AllocID})
	})
	if err != nil || len(unlisted) == 0 {
		return ended, err
	}
	// An unlisted allocation was purged, unless it is hidden from the token or is another Nomad's.
	if _, err := g.askNomad.CheckFullView(ctx); err != nil {
		return nil, err
	}
	nodes, err := g.readyNodes(ctx, "")
	ours := clientsByAgent(nodes)
	return append(ended, where(unlisted, func(i consul.Instance) bool { return ours[consulNode{i.Datacenter, i.Node}] != nil })...), err
}
