package fleet

import (
	"cmp"
	"context"
	"regexp"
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
	// workedAt is an index at which the token wrote an entry.
	workedAt := map[string]uint64{}
	var accessors []string
	for _, entry := range entries {
		if accessor := entry.Service.Meta[metaAccessor]; accessorFormat.MatchString(accessor) {
			if _, seen := workedAt[accessor]; !seen {
				accessors = append(accessors, accessor)
			}
			workedAt[accessor] = max(workedAt[accessor], entry.Service.ModifyIndex)
		}
	}
	grants, err := listGrants(ctx, c)
	if err != nil {
		return nil, c.Explain("listing Consul's policies and roles", "acl:read", err)
	}
	var mu sync.Mutex
	works := map[string]bool{}
	err = request.ForEach(ctx, accessors, func(ctx context.Context, accessor string) error {
		token, err := consul.Get[granted](ctx, c, "/v1/acl/token/"+accessor)
		if consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			return nil
		}
		writes := false
		if err == nil {
			writes, err = grants.stillWrites(token, workedAt[accessor], entries[0].Node.Datacenter)
		}
		mu.Lock()
		defer mu.Unlock()
		works[accessor] = writes
		return c.Explain("reading the node token "+accessor, "acl:read", err)
	})
	return works, err
}

// grants are a datacenter's roles and policies, by ID.
type grants struct {
	roles    map[string]granted
	policies map[string]policy
}

// granted is a token or a role.
type granted struct {
	ID          string
	ModifyIndex uint64
	aclrules.Grants
}

type policy struct {
	changedAt uint64
	// read asks Consul at its first call only.
	read func() (api.ACLPolicy, error)
}

func listGrants(ctx context.Context, c *consul.Client) (grants, error) {
	g := grants{map[string]granted{}, map[string]policy{}}
	roles, rolesErr := consul.Get[[]granted](ctx, c, "/v1/acl/roles")
	for _, role := range roles {
		g.roles[role.ID] = role
	}
	policies, err := consul.Get[[]api.ACLPolicyListEntry](ctx, c, "/v1/acl/policies")
	for _, listed := range policies {
		g.policies[listed.ID] = policy{listed.ModifyIndex, sync.OnceValues(func() (api.ACLPolicy, error) {
			return consul.Get[api.ACLPolicy](ctx, c, "/v1/acl/policy/"+listed.ID)
		})}
	}
	return g, cmp.Or(rolesErr, err)
}

// stillWrites reports whether a token that could write an entry at some index still can.
// It reads the token's policies only if something about the token has changed since.
func (g grants) stillWrites(token granted, workedAt uint64, datacenter string) (bool, error) {
	var changedAt uint64
	var policies []policy
	var rules aclrules.Rules
	roles := []granted{token}
	for _, link := range token.Roles {
		roles = append(roles, g.roles[link.ID])
	}
	for _, role := range roles {
		changedAt = max(changedAt, role.ModifyIndex)
		for _, link := range role.Policies {
			listed, found := g.policies[link.ID]
			if !found {
				// It is in another namespace, or newer than the list.
				rules.Incomplete = true
				continue
			}
			policies, changedAt = append(policies, listed), max(changedAt, listed.changedAt)
		}
		rules.AddIdentities(role.Grants, datacenter)
	}
	// Deleting a policy changes no index, so that shows only if it was the last one.
	if changedAt <= workedAt && len(policies) > 0 {
		return true, nil
	}
	for _, listed := range policies {
		full, err := listed.read()
		if consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			// Consul words a policy that was deleted since the list as it does a token.
			continue
		}
		if err == nil {
			err = rules.AddPolicy(full.Rules)
		}
		if err != nil {
			return false, err
		}
	}
	return rules.Incomplete || rules.Allows("service", Service, "write"), nil
}
