package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

var nomadSchemes = regexp.MustCompile(`(?i)^(https?|unix)://`)

func (g *gatherer) setUpNomad() {
	n, config := &g.nomad, api.DefaultConfig()
	n.system, n.credential = Nomad, g.credentialIn("NOMAD_TOKEN").withLookupFile(g.options.NomadLookupFile, &g.hidden)
	n.endpoint, config.SecretID = endpoint{config.Address, nomadAddressVariable, g.env[nomadAddressVariable]}, n.credential.secret.Reveal()
	n.setupErr = errors.New("the address must begin with http://, https:// or unix://")
	if nomadSchemes.MatchString(config.Address) {
		g.askNomad.Client, n.setupErr = nomad.New(config, request.Retry{})
	}
}

func getFrom[T any](ctx context.Context, client *nomad.Client, path string) (T, error) {
	return nomad.Get[T](ctx, client, path, api.QueryOptions{})
}

func (g *gatherer) readNomad(ctx context.Context) {
	n, signs := &g.nomad, &g.trust.signs
	if n.connect(ctx, g.askNomad); !n.answers() {
		return
	}
	together(ctx, g.readNomadAgent, func(ctx context.Context) {
		// The keys are public. Where a socket refuses them, the token's fault is already reported.
		if err := signs.read(ctx, g.askNomad.Client); n.accepted() {
			g.failed(err, gap{system: Nomad, what: "the signing keys"})
		}
	})
}

func (g *gatherer) readNomadAgent(ctx context.Context) {
	n, signs := &g.nomad, &g.trust.signs
	if !n.accepted() {
		return
	}
	self, err := getFrom[struct {
		Config agentConfig
		Stats  map[string]map[string]string
	}](ctx, g.askNomad.Client, "/v1/agent/self")
	if g.failed(err, gap{system: Nomad, what: "Nomad's version, default identities, auth method names and Consul address", needs: "agent:read"}) {
		return
	}
	n.agent, n.nodeID, n.version = self.Config, self.Stats["client"]["node_id"], self.Config.Version.Version
	signs.region = cmp.Or(g.env["NOMAD_REGION"], n.agent.Region)
	if n.agent.TLSConfig.EnableHTTP && n.agent.TLSConfig.VerifyHTTPSClient {
		signs.guardedAt = strings.TrimSuffix(n.endpoint.url, "/")
	}
	if block := n.agent.consul(); block.Name != "" && n.agent.Server.Enabled && signs.region == n.agent.Region {
		signs.defaults = map[widmgr.Kind]*api.WorkloadIdentity{widmgr.KindService: block.ServiceIdentity, widmgr.KindTask: block.TaskIdentity}
	}
	g.probeConsulAddress(ctx)
}

// readServerVersion finds the version that decides which default identities a job gets, unless the agent is one of those servers.
func (g *gatherer) readServerVersion(ctx context.Context) {
	n := &g.nomad
	if !n.accepted() || g.trust.signs.defaults != nil {
		return
	}
	servers, err := getFrom[api.ServerMembers](ctx, g.askNomad.Client, "/v1/agent/members")
	g.failed(err, gap{system: Nomad, what: "the version of Nomad's servers", needs: "node:read"})
	for _, server := range servers.Members {
		if server.Status == "alive" && server.Tags["region"] == cmp.Or(g.trust.signs.region, servers.ServerRegion) {
			n.serverVersion = server.Tags["build"]
		}
	}
}

// readNomadAccess tries the common reads. A Nomad client needs no Nomad token, so the only use is the reaper's.
func (g *gatherer) readNomadAccess(ctx context.Context) {
	n := &g.nomad
	if n.accepted() && slices.Contains(g.options.Uses, UseReaper) {
		_, err := g.askNomad.CheckFullView(ctx)
		n.uses = map[Use]error{}
		g.tried(&n.side, UseReaper, err, nomad.Refused(err))
	}
	if !n.hasACLs() {
		return
	}
	in := fmt.Sprintf(" in namespace %q", cmp.Or(g.env["NOMAD_NAMESPACE"], api.DefaultNamespace))
	var allowed, denied []string
	for _, read := range []struct{ path, permission string }{
		{"/v1/jobs", "list-jobs" + in}, {"/v1/allocations", "read-job" + in}, {"/v1/services", "reading Nomad's services" + in},
		{"/v1/nodes", "node:read"}, {"/v1/agent/self", "agent:read"},
	} {
		switch _, err := nomad.Get[json.RawMessage](ctx, g.askNomad.Client, read.path, api.QueryOptions{PerPage: 1}); {
		case nomad.Refused(err):
			denied = append(denied, read.permission)
		case g.failed(err, gap{system: Nomad, what: read.permission}):
			return
		default:
			allowed = append(allowed, read.permission)
		}
	}
	n.allowed, n.denied = allowed, denied
}

// listReady lists the ready clients of a region that also pass the filters. An empty region is the one that is asked by default.
func (g *gatherer) listReady(ctx context.Context, region string, filters ...string) ([]api.NodeListStub, error) {
	filter := strings.Join(append(filters, `Status == "ready"`), " and ")
	return nomad.List[api.NodeListStub](ctx, g.askNomad.In(region), "/v1/nodes?filter="+url.QueryEscape(filter))
}

// readyNodes reads each ready client of a region, once in a run.
func (g *gatherer) readyNodes(ctx context.Context, region string) ([]*api.Node, error) {
	g.nodesMu.Lock()
	defer g.nodesMu.Unlock()
	if region == g.trust.signs.region {
		region = ""
	}
	if nodes, read := g.nodes[region]; read {
		return nodes, nil
	}
	stubs, err := g.listReady(ctx, region)
	if err != nil {
		return nil, err
	}
	nodes, err := readEach[api.Node](ctx, g.askNomad.In(region), "node", "/v1/node/", mapped(stubs, func(stub api.NodeListStub) string { return stub.ID }), unreported)
	if err == nil {
		g.nodes[region] = nodes
	}
	return nodes, err
}

// readEach reads objects by their IDs, in order, and leaves out those that are gone. It reports its progress after each.
func readEach[T any](ctx context.Context, client *nomad.Client, thing, path string, ids []string, progress func(done, total int)) ([]*T, error) {
	var done atomic.Int64
	byID := map[string]*T{}
	err := readInto(ctx, byID, ids, func(ctx context.Context, id string) (*T, error) {
		one, err := nomad.Get[*T](ctx, client, path+url.PathEscape(id), api.QueryOptions{Namespace: api.AllNamespacesNamespace})
		progress(int(done.Add(1)), len(ids))
		if nomad.NotFound(err, thing) {
			return nil, nil
		}
		return one, err
	})
	return where(mapped(ids, func(id string) *T { return byID[id] }), isSet), err
}

func unreported(int, int) {}

type nomadServer struct{ *nomad.Client }

var errNoLeader = consultoken.WithCause(consultoken.CauseNoLeader, errors.New("the agent does not name one"))

// Leader reads stale, since Nomad otherwise holds the request while it has none.
func (n nomadServer) Leader(ctx context.Context) (string, error) {
	leader, err := nomad.Get[string](ctx, n.Client, "/v1/status/leader", api.QueryOptions{AllowStale: true})
	switch {
	// A task's API socket wants a token for every path.
	case nomad.Refused(err):
		return "", nil
	case err == nil && leader == "":
		return "", errNoLeader
	}
	return leader, err
}

func (n nomadServer) isOther(ctx context.Context) bool {
	datacenters, err := getFrom[[]string](ctx, n.Client, "/v1/catalog/datacenters")
	return err == nil && len(datacenters) > 0
}

func (n nomadServer) identify(ctx context.Context, secret redact.Secret) (holder, error) {
	token, err := nomad.Get[api.ACLToken](ctx, n.Client, "/v1/acl/token/self", api.QueryOptions{AuthToken: secret.Reveal()})
	switch {
	case nomad.ACLsOff(token, err):
		return holder{standing: aclsOff}, nil
	case secret.Reveal() == "" && nomad.Status(err) == http.StatusUnauthorized:
		return holder{standing: shutOut}, nil
	case token.AccessorID == "anonymous", secret.Reveal() == "" && nomad.Refused(err):
		return holder{standing: anonymous}, nil
	case err == nil:
		return holder{standing: valid, accessor: token.AccessorID, description: describe(token.AccessorID, token.ExpirationTime, "type "+token.Type,
			labelled("policies", token.Policies, strings.Clone),
			labelled("roles", token.Roles, func(role *api.ACLTokenRoleLink) string { return role.Name }),
		)}, nil
	case nomad.Classify(err) == consultoken.CauseJWTExpired:
		return holder{standing: expired}, nil
	case nomad.Refused(err):
		return n.identifyWorkload(ctx, secret)
	}
	return holder{}, err
}

// identifyWorkload asks again, since a workload identity is valid but is not an ACL token.
func (n nomadServer) identifyWorkload(ctx context.Context, secret redact.Secret) (holder, error) {
	claims, ok := widmgr.NewJWT(secret.Reveal()).UnverifiedClaims()
	if !ok {
		return holder{standing: unknown}, nil
	}
	policies, err := nomad.Get[[]api.ACLPolicyListStub](ctx, n.Client, "/v1/acl/policies", api.QueryOptions{AuthToken: secret.Reveal()})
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

func (n nomadServer) accessors(ctx context.Context, secret redact.Secret) ([]string, error) {
	tokens, err := nomad.Get[[]api.ACLTokenListStub](ctx, n.Client, "/v1/acl/tokens", api.QueryOptions{AuthToken: secret.Reveal()})
	return mapped(tokens, func(token api.ACLTokenListStub) string { return token.AccessorID }), err
}
