package doctor

import (
	"cmp"
	"context"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

func (g *gatherer) setUpConsul() {
	c, config := &g.consul, api.DefaultConfig()
	c.uses = map[Use]error{}
	c.system, c.credential = Consul, g.consulCredential().withLookupFile(g.options.ConsulLookupFile, &g.hidden)
	address := config.Address
	// CONSUL_HTTP_SSL outweighs "http://".
	if !strings.Contains(address, "://") || strings.HasPrefix(address, "http://") {
		address = config.Scheme + "://" + strings.TrimPrefix(address, "http://")
	}
	c.endpoint = endpoint{address, consulAddressVariable, g.env[consulAddressVariable]}
	config.Token, config.TokenFile = c.credential.secret.Reveal(), ""
	// Given no token, the client would take the faulty one from the environment.
	if config.Token == "" && (g.env[consulTokenVariable] != "" || c.credential.fileErr != nil || c.credential.fileHasStrays) {
		config.Token = consul.AnonymousSecret
	}
	g.askConsul.Client, c.setupErr = consul.New(config, request.Retry{})
	if c.setupErr == nil {
		// Consul's client prefers the environment's token file to a token that equals the environment's token.
		g.askConsul.Client = g.askConsul.As(redact.NewSecret(config.Token))
	}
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

// gapIn is for a read in a datacenter.
func (g *gatherer) gapIn(datacenter, what, needs string) gap {
	if datacenter == "" || datacenter == g.consul.datacenter() {
		return gap{system: Consul, what: what, needs: needs}
	}
	return gap{system: Consul, what: what + " in datacenter " + quoted([]string{datacenter}), needs: needs, remote: true}
}

// replication is enabled only in a secondary datacenter. The read needs no valid token.
func (g *gatherer) replication(ctx context.Context, datacenter string) api.ACLReplicationStatus {
	status, _ := consul.Get[api.ACLReplicationStatus](ctx, g.askConsul.InDatacenter(datacenter), "/v1/acl/replication") // It only refines an error.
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
	c, local := &g.consul, map[string]bool{}
	if c.holder.standing != unknown || len(c.datacenters) < 2 {
		return
	}
	// Whatever fails here, the token is reported as unknown.
	_ = readInto(ctx, local, c.datacenters[1:], func(ctx context.Context, datacenter string) (bool, error) {
		token, _ := g.askConsul.InDatacenter(datacenter).Self(ctx)
		return token.Local, nil
	})
	if home := find(c.datacenters, func(datacenter string) bool { return local[datacenter] }); home != "" {
		c.localTo = cmp.Or(g.primaryWithTokens(ctx, ""), g.primaryWithTokens(ctx, home), home)
	}
}

// everyName asks for a permission on all resources of a kind.
const everyName = ""

func needs(resource, name, access string) consul.Permission {
	return consul.Permission{Resource: resource, Segment: name, Access: access}
}

// readConsulAccess asks which common reads, and which uses, the token is good for.
func (g *gatherer) readConsulAccess(ctx context.Context) {
	c := &g.consul
	if c.hasACLs() {
		allowed, denied, err := g.askConsul.Authorize(ctx, needs("service", everyName, "read"), needs("node", everyName, "read"),
			needs("key", everyName, "read"), needs("agent", c.node, "read"), needs("acl", everyName, "read"))
		if g.failed(err, gap{system: Consul, what: "what the token may do"}) {
			return
		}
		c.allowed, c.denied = mapped(allowed, consul.Permission.String), mapped(denied, consul.Permission.String)
	}
	for _, use := range g.options.Uses {
		if c.accepted() {
			err := g.tryConsulUse(ctx, use)
			g.tried(&c.side, use, err, Consul.denied(err))
		}
	}
}

func (g *gatherer) tryConsulUse(ctx context.Context, use Use) error {
	switch {
	case !g.consul.hasACLs():
		return nil
	case use == UseReaper:
		return g.askConsul.CheckFullView(ctx, needs("acl", everyName, "write"), needs("node", everyName, "write"), needs("service", everyName, "write"))
	}
	_, denied, err := g.askConsul.Authorize(ctx, needs("agent", g.consul.node, "read"), needs("node", g.consul.node, "read"), needs("service", everyName, "write"))
	if err == nil && len(denied) > 0 {
		return consul.LacksError{Missing: denied}
	}
	return err
}

type consulServer struct{ *consul.Client }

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
	token, err := consul.Get[consulToken](ctx, c.As(secret), "/v1/acl/token/self")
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
	tokens, err := consul.Get[[]consulToken](ctx, c.As(secret), "/v1/acl/tokens")
	return mapped(tokens, func(token consulToken) string { return token.AccessorID }), err
}
