package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/jwks"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

const oldestNomad = "1.7"

type nomadSide struct {
	side
	client *nomad.Client
	// consul is the agent's block for its default cluster, if the token may read it.
	consul *consulBlock
	signs  signing
}

// signing is what is known of the JWTs that Nomad signs.
type signing struct {
	// keys is empty if Nomad gave none.
	keys jwks.Keys
	// issuer is nil if it is not known, and empty if Nomad sets none.
	issuer *string
	// defaults is nil if they are not known. A kind that has none is nil in it.
	defaults map[widmgr.Kind]*defaultIdentity
}

type defaultIdentity struct {
	Audience []string
	TTL      time.Duration
}

type consulBlock struct {
	Name                                              string
	ServiceIdentity, TaskIdentity                     *defaultIdentity
	ServiceIdentityAuthMethod, TaskIdentityAuthMethod string
}

func newNomadSide(hidden *secrets, lookupFile string) *nomadSide {
	n := &nomadSide{side: side{system: Nomad, hidden: hidden, credential: fromVariable(Nomad, nomadTokenVariable, hidden)}}
	n.server = n
	n.credential.addLookupFile(Nomad, lookupFile, hidden)
	n.endpoint = endpoint{api.DefaultConfig().Address, nomadAddressVariable}
	if !slices.ContainsFunc([]string{"http://", "https://", "unix://"}, func(scheme string) bool { return strings.HasPrefix(strings.ToLower(n.endpoint.url), scheme) }) {
		n.setup = errors.New("the address must begin with http://, https:// or unix://")
		return n
	}
	config := api.DefaultConfig()
	config.SecretID = sendable(n.credential.secret)
	n.client, n.setup = nomad.New(config, request.Retry{})
	return n
}

func (n *nomadSide) close() {
	if n.client != nil {
		n.client.Close()
	}
}

func (n *nomadSide) examine(ctx context.Context) []Finding {
	findings := n.connect(ctx)
	if !n.answers {
		return findings
	}
	return append(findings, together(ctx, n.readAgent, n.readKeys, n.readIssuer)...)
}

// leader reads stale, since Nomad otherwise holds the request while it has none.
func (n *nomadSide) leader(ctx context.Context) (string, error) {
	return nomad.Get[string](ctx, n.client, "/v1/status/leader", api.QueryOptions{AllowStale: true})
}

func (n *nomadSide) isOther(ctx context.Context) bool {
	datacenters, err := nomad.Get[[]string](ctx, n.client, "/v1/catalog/datacenters", api.QueryOptions{})
	return err == nil && len(datacenters) > 0
}

func (n *nomadSide) identify(ctx context.Context, secret consultoken.Secret) (holder, error) {
	if unsendable(secret) {
		return holder{standing: unknown}, nil
	}
	token, err := nomad.Get[api.ACLToken](ctx, n.client, "/v1/acl/token/self", api.QueryOptions{AuthToken: secret.Reveal()})
	switch {
	case nomad.ACLsOff(token, err):
		return holder{standing: aclsOff}, nil
	case token.AccessorID == "anonymous":
		return holder{standing: anonymous}, nil
	case err == nil:
		return holder{valid, token.AccessorID, describe(token.AccessorID, token.ExpirationTime, "type "+token.Type,
			grant("policies", token.Policies, strings.Clone),
			grant("roles", token.Roles, func(role *api.ACLTokenRoleLink) string { return role.Name }),
		)}, nil
	case secret.Reveal() == "" && nomad.Status(err) == http.StatusUnauthorized:
		return holder{standing: shutOut}, nil
	case secret.Reveal() == "" && nomad.Refused(err):
		return holder{standing: anonymous}, nil
	case nomad.Classify(err) == consultoken.CauseJWTExpired:
		return holder{standing: expired}, nil
	case nomad.Refused(err):
		return n.identifyWorkload(ctx, secret)
	}
	return holder{}, err
}

// identifyWorkload asks again, since a workload identity is valid but no token.
func (n *nomadSide) identifyWorkload(ctx context.Context, secret consultoken.Secret) (holder, error) {
	claims, ok := widmgr.NewJWT(secret.Reveal()).UnverifiedClaims()
	if !ok {
		return holder{standing: unknown}, nil
	}
	policies, err := nomad.Get[[]api.ACLPolicyListStub](ctx, n.client, "/v1/acl/policies", api.QueryOptions{AuthToken: secret.Reveal()})
	switch denied := nomad.Refused(err); {
	case denied && claims.Expiry != nil && claims.Expiry.Time().Before(time.Now()):
		return holder{standing: expired}, nil
	case denied:
		return holder{standing: unknown}, nil
	case err != nil:
		return holder{}, err
	}
	return holder{standing: valid, description: fmt.Sprintf("the workload identity of %q in job %q of namespace %q; policies %s",
		claims.Task+claims.Service, claims.JobID, claims.Namespace,
		quoted(mapped(policies, func(policy api.ACLPolicyListStub) string { return policy.Name })))}, nil
}

func (n *nomadSide) accessors(ctx context.Context, secret consultoken.Secret) ([]string, error) {
	tokens, err := nomad.Get[[]listedToken](ctx, n.client, "/v1/acl/tokens", api.QueryOptions{AuthToken: secret.Reveal()})
	return mapped(tokens, listedToken.accessor), err
}

func (n *nomadSide) readAgent(ctx context.Context) []Finding {
	if !n.accepted() {
		return nil
	}
	agent, err := nomad.Get[struct {
		Config struct {
			Version struct{ Version string }
			Server  struct{ Enabled bool }
			Consuls []consulBlock
		}
	}](ctx, n.client, "/v1/agent/self", api.QueryOptions{})
	if err != nil {
		return []Finding{n.unchecked("Nomad's version, default identities and auth method names", "agent:read", err)}
	}
	findings := []Finding{n.checkVersion(agent.Config.Version.Version, oldestNomad, "workload identities for Consul")}
	index := slices.IndexFunc(agent.Config.Consuls, func(block consulBlock) bool { return block.Name == consultoken.DefaultCluster })
	if index < 0 {
		return findings
	}
	n.consul = &agent.Config.Consuls[index]
	if !agent.Config.Server.Enabled {
		return append(findings, Nomad.found(Info, NotChecked,
			"not checked, as the agent is no server: the default identities", "to check that too, set NOMAD_ADDR to a server's address"))
	}
	n.signs.defaults = map[widmgr.Kind]*defaultIdentity{widmgr.KindService: n.consul.ServiceIdentity, widmgr.KindTask: n.consul.TaskIdentity}
	for _, kind := range kinds {
		if n.signs.defaults[kind] == nil {
			findings = append(findings, Nomad.found(Warning, NoDefaultIdentity,
				fmt.Sprintf("the server has no %s_identity, so a %[1]s gets a Consul token of its own only if its job gives it an identity", kind), addDefaultIdentity(kind)))
		}
	}
	return findings
}

func addDefaultIdentity(kind widmgr.Kind) string {
	return fmt.Sprintf(`add a %s_identity block with aud = ["consul.io"] and ttl = "1h" to the consul block of every Nomad server, and restart them`, kind)
}

func (n *nomadSide) readKeys(ctx context.Context) []Finding {
	keys, err := n.client.Keys(ctx)
	// The keys are public. Where a socket refuses them, the token's fault is already reported.
	if err != nil && n.accepted() {
		return []Finding{n.failure("reading the signing keys", err)}
	}
	n.signs.keys = keys
	return nil
}

func (n *nomadSide) readIssuer(ctx context.Context) []Finding {
	discovery, err := nomad.Get[jwks.Discovery](ctx, n.client, jwks.DiscoveryPath, api.QueryOptions{})
	// Nomad serves the document only if it has an oidc_issuer.
	if err == nil || nomad.Status(err) == http.StatusNotFound {
		n.signs.issuer = &discovery.Issuer
	}
	return nil
}
