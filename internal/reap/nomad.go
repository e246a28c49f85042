package reap

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/clients"
)

const (
	nomadInFlight   = 32
	nomadPolicyHint = "give it the policy in examples/reap/nomad-policy.hcl"
	needsReadJob    = `read-job on namespace "*"`
	needsNodeRead   = "node:read"
)

// nomad reads from the leader of one region, or of the agent's own if region is empty.
type nomad struct {
	client  *api.Client
	timeout time.Duration
	region  string
}

func (n nomad) in(region string) nomad {
	n.region = region
	return n
}

// get never allows a stale read, and never inherits NOMAD_NAMESPACE.
func get[T any](ctx context.Context, n nomad, path string, options api.QueryOptions) (T, *api.QueryMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, n.timeout)
	defer cancel()
	options.Region = n.region
	if options.Namespace == "" {
		options.Namespace = api.AllNamespacesNamespace
	}
	return clients.NomadGet[T](ctx, n.client, path, options)
}

// Nomad answers 500 for an allocation that the token may not see and for a
// token that is no UUID, and 1.7 for any bad token.
var refusedAs500 = regexp.MustCompile(`Unknown allocation|failed to parse signed token|acl token lookup failed|ACL token not found`)

func (n nomad) failure(doing, needs string, err error) error {
	if n.region != "" {
		doing += fmt.Sprintf(" in region %q", n.region)
	}
	answer, answered := errors.AsType[api.UnexpectedResponseError](err)
	if !answered {
		return fmt.Errorf("%s: no usable answer from Nomad: %w; check that it runs, and NOMAD_ADDR and the TLS variables", doing, err)
	}
	next := "read the logs of its servers, and of any proxy before them"
	if answer.StatusCode() == http.StatusForbidden || refusedAs500.MatchString(answer.Body()) {
		next = fmt.Sprintf("the Nomad token (NOMAD_TOKEN) is not valid there, or lacks %s; %s", needs, nomadPolicyHint)
	}
	return fmt.Errorf("%s: %w; %s", doing, err, next)
}

// CheckNomad returns nil if every region answers, and the client's token sees
// all namespaces and nodes in each. Its error names the missing permission.
func CheckNomad(ctx context.Context, client *api.Client) error {
	_, err := nomad{client: client, timeout: clients.NomadTimeout}.visibleRegions(ctx)
	return err
}

// visibleRegions returns all regions, or an error if any part of one is hidden.
func (n nomad) visibleRegions(ctx context.Context) ([]string, error) {
	regions, _, err := get[[]string](ctx, n, "/v1/regions", api.QueryOptions{})
	if err == nil && len(regions) == 0 {
		err = errors.New("the list is empty")
	}
	if err != nil {
		return nil, n.failure("listing the regions", needsReadJob, err)
	}
	slices.Sort(regions)
	for _, region := range regions {
		if err := n.in(region).checkToken(ctx); err != nil {
			return nil, err
		}
	}
	// A region whose servers are cut off drops out of that list while its tasks run on.
	servers, _, err := get[api.ServerMembers](ctx, n, "/v1/agent/members", api.QueryOptions{})
	if err != nil {
		return nil, n.failure("listing the servers", needsNodeRead, err)
	}
	for _, server := range servers.Members {
		if region := server.Tags["region"]; server.Status != "left" && !slices.Contains(regions, region) {
			return nil, fmt.Errorf("Nomad shows only a part of itself: no server of region %q can be reached; "+
				"if that region is gone for good, run `nomad server force-leave` for %q", region, server.Name)
		}
	}
	return regions, nil
}

// nomadRules is a policy as Nomad itself has parsed it.
type nomadRules struct {
	Namespaces []struct {
		Name, Policy string
		Capabilities []string
	}
	Node struct{ Policy string }
}

// checkToken reads the token's policies, since a list gives no sign of what it leaves out.
func (n nomad) checkToken(ctx context.Context) error {
	const doing, needs = "checking the token's permissions", needsReadJob + " and " + needsNodeRead
	self, _, err := get[api.ACLToken](ctx, n, "/v1/acl/token/self", api.QueryOptions{})
	switch status := clients.NomadStatus(err); {
	case err == nil && self.Type == "management", clients.NomadACLsOff(self, err):
		return nil
	// A workload identity has policies, but is no token.
	case err != nil && status != http.StatusNotFound:
		return n.failure(doing, needs, err)
	}
	names, _, err := get[[]struct{ Name string }](ctx, n, "/v1/acl/policies", api.QueryOptions{})
	if err != nil {
		return n.failure(doing, needs, err)
	}
	var policies []nomadRules
	for _, stub := range names {
		policy, _, err := get[struct{ RulesJSON *nomadRules }](ctx, n, "/v1/acl/policy/"+url.PathEscape(stub.Name), api.QueryOptions{})
		if err == nil && policy.RulesJSON == nil {
			err = fmt.Errorf("policy %q came without its rules", stub.Name)
		}
		if err != nil {
			return n.failure(doing, needs, err)
		}
		policies = append(policies, *policy.RulesJSON)
	}
	if missing := missingFrom(policies); len(missing) > 0 {
		return fmt.Errorf("Nomad shows only a part of region %q: the Nomad token (NOMAD_TOKEN) lacks %s; %s, and no narrower namespace rule",
			n.region, strings.Join(missing, ", "), nomadPolicyHint)
	}
	return nil
}

// missingFrom merges policies as Nomad does: rules for one name add up, a deny
// beats them, and only the closest name applies to a namespace.
func missingFrom(policies []nomadRules) (missing []string) {
	namespaces := map[string][]string{"*": nil}
	var nodes []string
	for _, policy := range policies {
		nodes = append(nodes, policy.Node.Policy)
		for _, rule := range policy.Namespaces {
			namespaces[rule.Name] = append(append(namespaces[rule.Name], rule.Policy), rule.Capabilities...)
		}
	}
	reads := func(grants []string) bool {
		return !slices.Contains(grants, "deny") &&
			slices.ContainsFunc(grants, func(grant string) bool { return grant == "read" || grant == "write" || grant == "read-job" })
	}
	for _, name := range slices.Sorted(maps.Keys(namespaces)) {
		if !reads(namespaces[name]) {
			missing = append(missing, fmt.Sprintf("read-job on namespace %q", name))
		}
	}
	if !reads(nodes) {
		missing = append(missing, needsNodeRead)
	}
	return missing
}
