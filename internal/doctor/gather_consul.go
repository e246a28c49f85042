package doctor

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

func (g *gatherer) setUpConsul() {
	c, config := &g.consul, api.DefaultConfig()
	c.system, c.credential = Consul, g.consulCredential().withLookupFile(g.options.ConsulLookupFile, g.hidden)
	address := config.Address
	// CONSUL_HTTP_SSL outweighs "http://".
	if !strings.Contains(address, "://") || strings.HasPrefix(address, "http://") {
		address = config.Scheme + "://" + strings.TrimPrefix(address, "http://")
	}
	c.endpoint = endpoint{address, consulAddressVariable, g.env[consulAddressVariable]}
	config.Token, config.TokenFile = c.credential.sendable(), ""
	// Given no token, the client would take the faulty one from the environment.
	if config.Token == "" && (g.env[consulTokenVariable] != "" || c.credential.fileErr != nil || c.credential.fileHasStrays || !c.credential.empty()) {
		config.Token = consul.AnonymousSecret
	}
	g.consulConfig = *config
	g.askConsul.Client, c.setupErr = newClient(*config)
}

func newClient(config api.Config) (*consul.Client, error) {
	client, err := consul.New(&config, request.Retry{})
	if err != nil {
		return nil, err
	}
	// Consul's client prefers the environment's token file to a token that equals the environment's token.
	return client.As(redact.NewSecret(config.Token)), nil
}

// withoutToken returns a client that sends no token, whatever the environment holds.
func withoutToken(config api.Config) (*consul.Client, error) {
	// This fills in the HTTP client, with its TLS settings or socket.
	config.Token = consul.AnonymousSecret
	if _, err := api.NewClient(&config); err != nil {
		return nil, err
	}
	config.HttpClient = &http.Client{Transport: dropToken{config.HttpClient.Transport}}
	return newClient(config)
}

type dropToken struct{ next http.RoundTripper }

func (t dropToken) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Del("X-Consul-Token")
	r.Close = true
	return t.next.RoundTrip(r)
}

func (g *gatherer) readConsul(ctx context.Context) {
	c, client := &g.consul, g.askConsul.Client
	if c.connect(ctx, g.askConsul); !c.answers() {
		return
	}
	if c.holder.standing == unknown || c.holder.standing == anonymous {
		// Consul says that it was never bootstrapped only when it looks for an unknown token to authorize
		// a request. A secondary datacenter says so too, since only the primary is ever bootstrapped.
		_, err := consul.Get[[]aclObject](ctx, client.As(redact.NewSecret(uuid.NewString())), "/v1/acl/policies")
		if consultoken.Classify(err) == consultoken.CauseNotBootstrapped && !g.replication(ctx, "").Enabled {
			c.holder, c.tokenErr = holder{}, err
			return
		}
	}
	var err error
	c.datacenters, err = consul.Get[[]string](ctx, client, "/v1/catalog/datacenters")
	if !c.accepted() || g.failed(err, gap{system: Consul, what: "Consul's datacenters"}) {
		return
	}
	if c.holder.local && len(c.datacenters) > 1 && g.primaryWithTokens(ctx, "") != "" {
		c.holder = holder{standing: unknown}
		return
	}
	agent, err := consul.Get[struct {
		Config struct{ NodeName, Version string }
	}](ctx, client, "/v1/agent/self")
	g.failed(err, gap{system: Consul, what: "Consul's version", needs: "agent:read"})
	c.node, c.version = agent.Config.NodeName, agent.Config.Version
}

// readIn reads a path in a datacenter, which is the agent's own if it is empty.
func readIn[T any](ctx context.Context, g *gatherer, datacenter, path string) (T, error) {
	return consul.Read(ctx, g.askConsul.Client, func(client *api.Client, options *api.QueryOptions) (result T, meta *api.QueryMeta, err error) {
		options.Datacenter = datacenter
		meta, err = client.Raw().Query(path, &result, options)
		return result, meta, err
	})
}

// gapIn is for a read in a datacenter.
func (g *gatherer) gapIn(datacenter, what, needs string) gap {
	if datacenter == "" || datacenter == g.consul.datacenter() {
		return gap{system: Consul, what: what, needs: needs}
	}
	return gap{system: Consul, what: what + " in datacenter " + quoted([]string{datacenter}), needs: needs, remote: true}
}

// replication is enabled only in a secondary datacenter. The read needs no valid token.
func (g *gatherer) replication(ctx context.Context, datacenter string) api.ACLReplicationStatus {
	status, _ := readIn[api.ACLReplicationStatus](ctx, g, datacenter, "/v1/acl/replication") // It only refines an error.
	return status
}

// primaryWithTokens returns the primary datacenter for a secondary without token replication, and else "".
// Such a secondary holds no local token, and passes every question about a token on to the primary.
func (g *gatherer) primaryWithTokens(ctx context.Context, datacenter string) string {
	if status := g.replication(ctx, datacenter); status.Enabled && status.ReplicationType == "policies" {
		return status.SourceDatacenter
	}
	return ""
}

// findLocalToken looks for an unknown token in the other datacenters.
func (g *gatherer) findLocalToken(ctx context.Context) {
	c := &g.consul
	if c.holder.standing != unknown || len(c.datacenters) < 2 || unsendable(c.credential.secret) {
		return
	}
	// Whatever fails here, the token is reported as unknown.
	_ = request.ForEach(ctx, c.datacenters[1:], func(ctx context.Context, datacenter string) error {
		if token, _ := readIn[grants](ctx, g, datacenter, "/v1/acl/token/self"); token.Local {
			home := cmp.Or(g.primaryWithTokens(ctx, ""), g.primaryWithTokens(ctx, datacenter), datacenter)
			g.locked(func() { c.localTo = home })
		}
		return nil
	})
}

// everyName asks for a permission on all resources of a kind.
const everyName = ""

func needs(resource, name, access string) consul.Permission {
	return consul.Permission{Resource: resource, Segment: name, Access: access}
}

// readConsulAccess asks which common reads, and which uses, the token is good for.
func (g *gatherer) readConsulAccess(ctx context.Context) {
	c := &g.consul
	authorize := func(asked ...consul.Permission) (allowed, denied consul.Permissions, ok bool) {
		if !c.hasACLs() {
			return nil, nil, c.accepted()
		}
		allowed, denied, err := g.askConsul.Authorize(ctx, asked...)
		return allowed, denied, !g.failed(err, gap{system: Consul, what: "what the token may do"})
	}
	allowed, denied, ok := authorize(needs("service", everyName, "read"), needs("node", everyName, "read"), needs("key", everyName, "read"),
		needs("agent", c.node, "read"), needs("acl", everyName, "read"))
	if !ok {
		return
	}
	c.allowed, c.denied, c.uses = mapped(allowed, consul.Permission.String), mapped(denied, consul.Permission.String), map[Use]error{}
	for _, use := range g.options.Uses {
		_, denied, ok := authorize(map[Use]consul.Permissions{
			UseNomadClient: {needs("agent", c.node, "read"), needs("node", c.node, "read"), needs("service", everyName, "write")},
			UseReaper:      {needs("acl", everyName, "write"), needs("node", everyName, "write"), needs("service", everyName, "write")},
		}[use]...)
		switch {
		case !ok:
		case len(denied) > 0:
			c.uses[use] = lackingRules(denied)
		case use == UseReaper && c.hasACLs():
			c.uses[use] = g.askConsul.CheckFullView(ctx)
		default:
			c.uses[use] = nil
		}
	}
}

// lackingRules are permissions that one more policy would give.
type lackingRules consul.Permissions

func (l lackingRules) Error() string {
	return consultoken.CausePermissionDenied.Explain().Why + ": " + consul.Permissions(l).String()
}

type consulServer struct{ *consul.Client }

func (c consulServer) leader(ctx context.Context) (string, error) {
	return consul.Get[string](ctx, c.Client, "/v1/status/leader")
}

func (c consulServer) isOther(ctx context.Context) bool {
	regions, err := consul.Get[[]string](ctx, c.Client, "/v1/regions")
	return err == nil && len(regions) > 0
}

// isUnknownToken takes a secondary datacenter's word for it too.
func isUnknownToken(err error) bool {
	cause := consultoken.Classify(err)
	return cause == consultoken.CauseTokenNotFound || cause == consultoken.CauseNotBootstrapped
}

func (c consulServer) identify(ctx context.Context, secret redact.Secret) (holder, error) {
	if unsendable(secret) {
		return holder{standing: unknown}, nil
	}
	token, err := consul.Get[listedToken](ctx, c.As(secret), "/v1/acl/token/self")
	switch {
	case consultoken.Classify(err) == consultoken.CauseACLsDisabled:
		return holder{standing: aclsOff}, nil
	case token.AccessorID == consul.AnonymousAccessor, secret.Reveal() == "" && (isUnknownToken(err) || Consul.denied(err)):
		return holder{standing: anonymous}, nil
	case isUnknownToken(err):
		return holder{standing: unknown}, nil
	case err != nil:
		return holder{}, err
	}
	origin := labelled("from auth method", strings.Fields(token.AuthMethod), strings.Clone)
	return holder{valid, token.AccessorID, describe(token.AccessorID, token.ExpirationTime, origin, token.grants.String()), token.Local}, nil
}

func (c consulServer) accessors(ctx context.Context, secret redact.Secret) ([]string, error) {
	tokens, err := consul.Get[[]listedToken](ctx, c.As(secret), "/v1/acl/tokens")
	return mapped(tokens, func(token listedToken) string { return token.AccessorID }), err
}

// listedToken leaves out the secret that newer Consul lists.
type listedToken struct {
	AccessorID, AuthMethod, Description string
	CreateTime                          time.Time
	CreateIndex                         uint64
	ExpirationTime                      *time.Time
	grants
}
