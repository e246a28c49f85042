package fleet

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"sync"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/request"
)

var accessorFormat = regexp.MustCompile(`^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$`)

// workingTokens says, for each accessor that the entries name, whether its token can still write an entry.
func workingTokens(ctx context.Context, c *consul.Client, entries []*api.ServiceEntry) (map[string]bool, error) {
	var accessors []string
	for _, entry := range entries {
		if accessor := entry.Service.Meta[metaAccessor]; accessorFormat.MatchString(accessor) {
			accessors = append(accessors, accessor)
		}
	}
	slices.Sort(accessors)
	known, err := listACLs(ctx, c)
	if err != nil {
		return nil, c.Explain("listing Consul's policies and roles", "acl:read", err)
	}
	var mu sync.Mutex
	works := map[string]bool{}
	err = request.ForEach(ctx, slices.Compact(accessors), func(ctx context.Context, accessor string) error {
		token, err := consul.Get[aclrules.Grants](ctx, c, "/v1/acl/token/"+accessor)
		if consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			return nil
		}
		var rules aclrules.Rules
		if err == nil {
			rules, err = known.rulesOf(token, entries[0].Node.Datacenter)
		}
		mu.Lock()
		defer mu.Unlock()
		works[accessor] = rules.Incomplete || rules.Allows("service", Service, "write")
		return c.Explain("reading the node token "+accessor, "acl:read", err)
	})
	return works, err
}

// acls are a datacenter's roles and policies, by ID. A policy is read at its first use only.
type acls struct {
	roles    map[string]aclrules.Grants
	policies map[string]func() (api.ACLPolicy, error)
}

func listACLs(ctx context.Context, c *consul.Client) (acls, error) {
	type object struct {
		ID string
		aclrules.Grants
	}
	a := acls{map[string]aclrules.Grants{}, map[string]func() (api.ACLPolicy, error){}}
	roles, rolesErr := consul.Get[[]object](ctx, c, "/v1/acl/roles")
	for _, role := range roles {
		a.roles[role.ID] = role.Grants
	}
	policies, err := consul.Get[[]object](ctx, c, "/v1/acl/policies")
	for _, listed := range policies {
		a.policies[listed.ID] = sync.OnceValues(func() (api.ACLPolicy, error) {
			return consul.Get[api.ACLPolicy](ctx, c, "/v1/acl/policy/"+listed.ID)
		})
	}
	return a, cmp.Or(rolesErr, err)
}

func (a acls) rulesOf(token aclrules.Grants, datacenter string) (rules aclrules.Rules, _ error) {
	links := token.Policies
	rules.AddIdentities(token, datacenter)
	for _, role := range token.Roles {
		links = append(links, a.roles[role.ID].Policies...)
		rules.AddIdentities(a.roles[role.ID], datacenter)
	}
	for _, link := range links {
		read, listed := a.policies[link.ID]
		if !listed {
			// It is in another namespace, or newer than the list.
			rules.Incomplete = true
			continue
		}
		policy, err := read()
		if consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			// Consul words a policy that was deleted since the list as it does a token.
			continue
		}
		if err == nil && aclrules.ValidIn(datacenter, policy.Datacenters) {
			err = rules.AddPolicy(policy.Rules)
		}
		if err != nil {
			return rules, err
		}
	}
	return rules, nil
}
