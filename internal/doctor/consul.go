package doctor

import (
	"context"
	"os"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/request"
)

const oldestConsul = "1.8"

type consulSide struct {
	side
	client *consul.Client
	// node is the agent's name, if the token may read it.
	node string
}

func newConsulSide(hidden *secrets, lookupFile string) *consulSide {
	c := &consulSide{side: side{system: Consul, hidden: hidden, credential: consulCredential(hidden)}}
	c.server = c
	c.credential.addLookupFile(Consul, lookupFile, hidden)

	config := api.DefaultConfig()
	address, hasScheme := config.Address, strings.Contains(config.Address, "://")
	// CONSUL_HTTP_SSL outweighs "http://".
	if !hasScheme || strings.HasPrefix(address, "http://") {
		address = config.Scheme + "://" + strings.TrimPrefix(address, "http://")
	}
	c.endpoint = endpoint{address, consulAddressVariable}
	config.Token, config.TokenFile = sendable(c.credential.secret), ""
	// Given no token, the client would take the faulty one from the environment.
	if config.Token == "" && (os.Getenv(consulTokenVariable) != "" || c.credential.faultyFile) {
		config.Token = consul.AnonymousSecret
	}
	c.client, c.setup = consul.New(config, request.Retry{})
	return c
}

func (c *consulSide) close() {
	if c.client != nil {
		c.client.Close()
	}
}

func (c *consulSide) examine(ctx context.Context) []Finding {
	findings := c.connect(ctx)
	if !c.accepted() {
		return findings
	}
	agent, err := consul.Get[struct {
		Config struct{ NodeName, Version string }
	}](ctx, c.client, "/v1/agent/self")
	if err != nil {
		return append(findings, c.unchecked("Consul's version", "agent:read", err))
	}
	c.node = agent.Config.NodeName
	return append(findings, c.checkVersion(agent.Config.Version, oldestConsul, "jwt auth method"))
}

func (c *consulSide) leader(ctx context.Context) (string, error) {
	return consul.Get[string](ctx, c.client, "/v1/status/leader")
}

func (c *consulSide) isOther(ctx context.Context) bool {
	regions, err := consul.Get[[]string](ctx, c.client, "/v1/regions")
	return err == nil && len(regions) > 0
}

func (c *consulSide) identify(ctx context.Context, secret consultoken.Secret) (holder, error) {
	if unsendable(secret) {
		return holder{standing: unknown}, nil
	}
	token, err := c.client.As(secret).Self(ctx)
	switch cause := consul.Classify(err); {
	case cause == consultoken.CauseACLsDisabled:
		return holder{standing: aclsOff}, nil
	case err == nil && token.AccessorID == consul.AnonymousAccessor,
		secret.Reveal() == "" && (cause == consultoken.CauseTokenNotFound || cause == consultoken.CausePermissionDenied):
		return holder{standing: anonymous}, nil
	case cause == consultoken.CauseTokenNotFound:
		return holder{standing: unknown}, nil
	case err != nil:
		return holder{}, err
	}
	linked := func(link *api.ACLLink) string { return link.Name }
	origin := ""
	if token.AuthMethod != "" {
		origin = "from auth method " + quoted([]string{token.AuthMethod})
	}
	return holder{valid, token.AccessorID, describe(token.AccessorID, token.ExpirationTime, origin,
		grant("policies", token.Policies, linked),
		grant("roles", token.Roles, linked),
		grant("service identities", token.ServiceIdentities, func(id *api.ACLServiceIdentity) string { return id.ServiceName }),
		grant("node identities", token.NodeIdentities, func(id *api.ACLNodeIdentity) string { return id.NodeName }),
		grant("templated policies", token.TemplatedPolicies, func(p *api.ACLTemplatedPolicy) string { return p.TemplateName }),
	)}, nil
}

func (c *consulSide) accessors(ctx context.Context, secret consultoken.Secret) ([]string, error) {
	tokens, err := consul.Get[[]listedToken](ctx, c.client.As(secret), "/v1/acl/tokens")
	return mapped(tokens, listedToken.accessor), err
}

// listedToken leaves out the secret that newer Consul lists.
type listedToken struct{ AccessorID string }

func (t listedToken) accessor() string { return t.AccessorID }
