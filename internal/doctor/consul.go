package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
)

const oldestConsul = "1.8"

type consulSide struct {
	side
	config api.Config
	client *consul.Client
	// node is the agent's name, if the token may read it.
	node string
	// datacenters are those that the agent reaches, its own first.
	datacenters []string

	objects  memo[api.BindingRuleBindType, map[string]aclObject]
	policies memo[string, api.ACLPolicy]
	keyNames memo[[2]string, []string]
	answered memo[question, bool]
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
	c.config = *config
	c.client, c.setup = newClient(c.config)
	return c
}

func (c *consulSide) close() {
	if c.client != nil {
		c.client.Close()
	}
}

func (c *consulSide) examine(ctx context.Context) []Finding {
	findings := c.connect(ctx)
	if !c.answers {
		return findings
	}
	if c.holder.standing == unknown || c.holder.standing == anonymous {
		// Consul says that it was never bootstrapped only when it looks for an unknown token to authorize a request.
		_, err := consul.Get[[]aclObject](ctx, c.client.As(redact.NewSecret(uuid.NewString())), "/v1/acl/policies")
		if consultoken.Classify(err) == consultoken.CauseNotBootstrapped {
			c.holder = holder{}
			return append(findings, c.failure("asking about the ACLs", err))
		}
	}
	c.datacenters, _ = consul.Get[[]string](ctx, c.client, "/v1/catalog/datacenters") // If the datacenters are not known, none is treated as remote.
	if !c.accepted() {
		return findings
	}
	if c.holder.local && len(c.datacenters) > 1 && c.keeperOfTokens(ctx, "") != "" {
		c.holder = holder{standing: unknown}
		return slices.DeleteFunc(findings, func(f Finding) bool { return f.Code == TokenValid })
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

// datacenter returns the agent's own, or "" if that is not known.
func (c *consulSide) datacenter() string { return cmp.Or(c.datacenters...) }

// readIn reads a path in a datacenter.
func readIn[T any](ctx context.Context, c *consulSide, datacenter, path string) (T, error) {
	return consul.Read(ctx, c.client, func(client *api.Client, options *api.QueryOptions) (result T, meta *api.QueryMeta, err error) {
		options.Datacenter = datacenter
		meta, err = client.Raw().Query(path, &result, options)
		return result, meta, err
	})
}

// keeperOfTokens returns the primary datacenter for a secondary without token replication, and else "".
// Such a secondary holds no local token, and passes every question about a token on to the primary.
func (c *consulSide) keeperOfTokens(ctx context.Context, datacenter string) string {
	status, err := readIn[api.ACLReplicationStatus](ctx, c, datacenter, "/v1/acl/replication")
	if err != nil || !status.Enabled || status.ReplicationType != "policies" {
		return ""
	}
	return status.SourceDatacenter
}

func (c *consulSide) knownElsewhere(ctx context.Context) []Finding {
	if len(c.datacenters) < 2 || unsendable(c.credential.secret) {
		return nil
	}
	found := together(ctx, mapped(c.datacenters[1:], func(datacenter string) func(context.Context) []Finding {
		return func(ctx context.Context) []Finding {
			token, err := readIn[grants](ctx, c, datacenter, "/v1/acl/token/self")
			if err != nil || !token.Local {
				return nil
			}
			datacenter = cmp.Or(c.keeperOfTokens(ctx, ""), c.keeperOfTokens(ctx, datacenter), datacenter)
			return []Finding{Consul.found(Error, TokenLocal,
				fmt.Sprintf("the token in %s is local to datacenter %q, so the agent, which is in %q, does not know it", c.credential.source, datacenter, c.datacenter()),
				fmt.Sprintf("set CONSUL_HTTP_ADDR to an agent in %q, or use a global token: one that `consul acl token create` makes without -local", datacenter))}
		}
	})...)
	return found[:min(len(found), 1)]
}

func (c *consulSide) leader(ctx context.Context) (string, error) {
	return consul.Get[string](ctx, c.client, "/v1/status/leader")
}

func (c *consulSide) isOther(ctx context.Context) bool {
	regions, err := consul.Get[[]string](ctx, c.client, "/v1/regions")
	return err == nil && len(regions) > 0
}

func (c *consulSide) identify(ctx context.Context, secret redact.Secret) (holder, error) {
	if unsendable(secret) {
		return holder{standing: unknown}, nil
	}
	token, err := consul.Get[listedToken](ctx, c.client.As(secret), "/v1/acl/token/self")
	switch cause := consultoken.Classify(err); {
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
	origin := ""
	if token.AuthMethod != "" {
		origin = "from auth method " + quoted([]string{token.AuthMethod})
	}
	return holder{standing: valid, accessor: token.AccessorID, local: token.Local,
		description: describe(token.AccessorID, token.ExpirationTime, origin, token.grants.String())}, nil
}

func (c *consulSide) accessors(ctx context.Context, secret redact.Secret) ([]string, error) {
	tokens, err := consul.Get[[]listedToken](ctx, c.client.As(secret), "/v1/acl/tokens")
	return mapped(tokens, listedToken.accessor), err
}

// listedToken leaves out the secret that newer Consul lists.
type listedToken struct {
	AccessorID, AuthMethod, Description string
	CreateTime                          time.Time
	ExpirationTime                      *time.Time
	grants
}

func (t listedToken) accessor() string { return t.AccessorID }
