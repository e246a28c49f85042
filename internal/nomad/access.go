package nomad

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// The permissions for a full view of Nomad, worded for [Client.Explain].
const (
	NeedsReadJob  = `read-job on namespace "*"`
	NeedsNodeRead = "node:read"
)

// LacksError lists the permissions that a token needs in a region, and does not have.
type LacksError struct {
	Region  string
	Missing []string
}

func (e LacksError) Error() string {
	return fmt.Sprintf("Nomad shows only a part of region %q: the Nomad token (NOMAD_TOKEN) lacks %s", e.Region, strings.Join(e.Missing, ", "))
}

// Regions returns the regions that the agent can reach, sorted.
func (c *Client) Regions(ctx context.Context) ([]string, error) {
	regions, err := Get[[]string](ctx, c, "/v1/regions", api.QueryOptions{})
	if err == nil && len(regions) == 0 {
		return nil, errors.New("Nomad's list of regions is empty; check NOMAD_ADDR")
	}
	slices.Sort(regions)
	return regions, c.Explain("listing Nomad's regions", NeedsReadJob, err)
}

// CheckFullView returns all regions, if each one answers and the client's token
// sees all its namespaces and nodes. Nomad filters a list without saying so, so
// call this before trusting one. A missing permission gives a [LacksError].
func (c *Client) CheckFullView(ctx context.Context) (regions []string, err error) {
	if regions, err = c.Regions(ctx); err != nil {
		return nil, err
	}
	for _, region := range regions {
		if err := c.In(region).checkToken(ctx); err != nil {
			return nil, err
		}
	}
	return c.complete(ctx, regions)
}

// AllRegions is [Client.Regions], but fails if a region cannot be reached. It needs node:read.
func (c *Client) AllRegions(ctx context.Context) ([]string, error) {
	regions, err := c.Regions(ctx)
	if err != nil {
		return nil, err
	}
	return c.complete(ctx, regions)
}

// complete returns the regions if none is missing. A region whose servers are
// cut off drops out of Nomad's list while its tasks run on.
func (c *Client) complete(ctx context.Context, regions []string) ([]string, error) {
	servers, err := Get[api.ServerMembers](ctx, c, "/v1/agent/members", api.QueryOptions{})
	if err != nil {
		return nil, c.Explain("listing Nomad's servers", NeedsNodeRead, err)
	}
	for _, server := range servers.Members {
		if region := server.Tags["region"]; server.Status != "left" && !slices.Contains(regions, region) {
			return nil, fmt.Errorf("Nomad's list of regions is incomplete: no server of region %q can be reached; "+
				"if that region is gone for good, run `nomad server force-leave` for %q", region, server.Name)
		}
	}
	return regions, nil
}

// rules is a policy as Nomad itself has parsed it.
type rules struct {
	Namespaces []struct {
		Name, Policy string
		Capabilities []string
	}
	Node struct{ Policy string }
}

func (c *Client) checkToken(ctx context.Context) error {
	policies, all, err := c.ownPolicies(ctx)
	if err != nil || all {
		return c.Explain("checking the Nomad token's permissions", NeedsReadJob+" and "+NeedsNodeRead, err)
	}
	if missing := missingFrom(policies); len(missing) > 0 {
		return LacksError{c.region, missing}
	}
	return nil
}

// ownPolicies returns the token's policies, or sets all if the token may do
// anything.
func (c *Client) ownPolicies(ctx context.Context) (policies []rules, all bool, err error) {
	self, err := Get[api.ACLToken](ctx, c, "/v1/acl/token/self", api.QueryOptions{})
	switch {
	case self.Type == "management", ACLsOff(self, err):
		return nil, true, nil
	// A workload identity has policies, but is not an ACL token.
	case err != nil && Status(err) != http.StatusNotFound:
		return nil, false, err
	}
	stubs, err := Get[[]struct{ Name string }](ctx, c, "/v1/acl/policies", api.QueryOptions{})
	for _, stub := range stubs {
		policy, err := Get[struct{ RulesJSON *rules }](ctx, c, "/v1/acl/policy/"+url.PathEscape(stub.Name), api.QueryOptions{})
		if err == nil && policy.RulesJSON == nil {
			err = fmt.Errorf("%w: policy %q came without its rules", ErrUnexpected, stub.Name)
		}
		if err != nil {
			return nil, false, err
		}
		policies = append(policies, *policy.RulesJSON)
	}
	return policies, false, err
}

// missingFrom merges policies as Nomad does: rules for one name add up, a deny
// beats them, and only the closest name applies to a namespace.
func missingFrom(policies []rules) (missing []string) {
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
		missing = append(missing, NeedsNodeRead)
	}
	return missing
}
