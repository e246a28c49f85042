package reap

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/hcl"

	"github.com/consulhook/consulhook/consultoken"
)

const consulPolicyHint = "give it the policy in examples/reap/consul-policy.hcl"

// read makes one consistent read, and refuses an answer that Consul marks as filtered.
func read[T any](ctx context.Context, client *consultoken.Client, doing, needs string,
	call func(*api.Client, *api.QueryOptions) (T, *api.QueryMeta, error),
) (result T, err error) {
	var meta *api.QueryMeta
	err = client.Do(ctx, func(ctx context.Context, c *api.Client) (err error) {
		result, meta, err = call(c, (&api.QueryOptions{RequireConsistent: true}).WithContext(ctx))
		return err
	})
	if err == nil && meta != nil && meta.ResultsFilteredByACLs {
		return result, fmt.Errorf("%s: Consul shows only a part, as the token lacks %s; %s", doing, needs, consulPolicyHint)
	}
	return result, consulError(doing, needs, err)
}

func consulError(doing, needs string, err error) error {
	if err == nil {
		return nil
	}
	switch cause := consultoken.Classify(err); cause {
	case consultoken.CausePermissionDenied:
		return fmt.Errorf("%s: %w; the Consul token lacks %s; %s", doing, err, needs, consulPolicyHint)
	case consultoken.CauseTokenNotFound:
		return fmt.Errorf("%s: %w; %s; set CONSUL_HTTP_TOKEN to one that has %s", doing, err, cause.Explain().Why, needs)
	default:
		return fmt.Errorf("%s: %w; %s", doing, err, cause.Explain())
	}
}

// CheckConsul returns nil if the client's token sees every token, node and
// service. Its error names the missing permission.
func CheckConsul(ctx context.Context, client *consultoken.Client) error {
	return checkConsul(ctx, client, false)
}

// checkConsul reads the token's policies, since older Consul filters a list without a sign.
func checkConsul(ctx context.Context, client *consultoken.Client, deletes bool) error {
	ids, err := ownPolicies(ctx, client)
	if err != nil {
		return err
	}
	var all consulRules
	for _, id := range ids {
		policy, err := read(ctx, client, "reading the token's policies", "acl:read",
			func(c *api.Client, q *api.QueryOptions) (*api.ACLPolicy, *api.QueryMeta, error) {
				return c.ACL().PolicyRead(id, q)
			})
		if err != nil {
			return err
		}
		var rules consulRules
		if err := hcl.Decode(&rules, policy.Rules); err != nil {
			return fmt.Errorf("reading Consul policy %q: %w", policy.Name, err)
		}
		all.add(rules)
	}
	missing := slices.Concat(unreadable("node", all.NodePrefixes, all.Nodes), unreadable("service", all.ServicePrefixes, all.Services))
	switch {
	case deletes && all.ACL != "write":
		missing = append(missing, "acl:write")
	case len(ids) == 0:
		missing = append(missing, "acl:read")
	}
	if len(missing) > 0 {
		return fmt.Errorf("the Consul token (CONSUL_HTTP_TOKEN) lacks %s; %s, and no rule that denies", strings.Join(missing, ", "), consulPolicyHint)
	}
	return nil
}

func ownToken(ctx context.Context, client *consultoken.Client) (*api.ACLToken, error) {
	return read(ctx, client, "reading the token that reap runs with", "acl:read",
		func(c *api.Client, q *api.QueryOptions) (*api.ACLToken, *api.QueryMeta, error) {
			return c.ACL().TokenReadSelf(q)
		})
}

func ownPolicies(ctx context.Context, client *consultoken.Client) (ids []string, err error) {
	self, err := ownToken(ctx, client)
	if err != nil {
		return nil, err
	}
	links := self.Policies
	for _, link := range self.Roles {
		role, err := read(ctx, client, "reading the token's roles", "acl:read",
			func(c *api.Client, q *api.QueryOptions) (*api.ACLRole, *api.QueryMeta, error) {
				return c.ACL().RoleRead(link.ID, q)
			})
		if err != nil {
			return nil, err
		}
		if role != nil {
			links = append(links, role.Policies...)
		}
	}
	for _, link := range links {
		ids = append(ids, link.ID)
	}
	return ids, nil
}

type consulRule struct {
	Name   string `hcl:",key"`
	Policy string `hcl:"policy"`
}

// consulRules is the part of a policy that decides what reap sees.
type consulRules struct {
	ACL             string       `hcl:"acl"`
	Nodes           []consulRule `hcl:"node,expand"`
	NodePrefixes    []consulRule `hcl:"node_prefix,expand"`
	Services        []consulRule `hcl:"service,expand"`
	ServicePrefixes []consulRule `hcl:"service_prefix,expand"`
}

func (r *consulRules) add(other consulRules) {
	if strings.EqualFold(other.ACL, "write") {
		r.ACL = "write"
	}
	r.Nodes = append(r.Nodes, other.Nodes...)
	r.NodePrefixes = append(r.NodePrefixes, other.NodePrefixes...)
	r.Services = append(r.Services, other.Services...)
	r.ServicePrefixes = append(r.ServicePrefixes, other.ServicePrefixes...)
}

// unreadable names what the rules for one resource leave hidden.
func unreadable(resource string, prefixes, exact []consulRule) (missing []string) {
	if !slices.ContainsFunc(prefixes, func(rule consulRule) bool { return rule.Name == "" }) {
		missing = append(missing, fmt.Sprintf("%s:read on every %[1]s", resource))
	}
	for _, rule := range slices.Concat(prefixes, exact) {
		if strings.EqualFold(rule.Policy, "deny") {
			missing = append(missing, fmt.Sprintf("%s:read on %q", resource, rule.Name))
		}
	}
	return missing
}
