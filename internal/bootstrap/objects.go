package bootstrap

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

// drift says of each part of an object whether it differs from what is wanted.
type drift map[string]bool

// String lists the parts that differ.
func (d drift) String() string {
	return strings.Join(slices.DeleteFunc(slices.Sorted(maps.Keys(d)), func(part string) bool { return !d[part] }), ", ")
}

// changeFor returns the write that an object needs, if any.
func changeFor(kind, name string, exists bool, compare func() drift) (Change, bool) {
	if !exists {
		return Change{Create, kind, name, ""}, true
	}
	parts := compare().String()
	return Change{Update, kind, name, parts}, parts != ""
}

func (r *run) ensurePolicy(ctx context.Context, want api.ACLPolicy) error {
	const kind = "policy"
	have, err := find(ctx, r, kind+" "+want.Name, func(acl *api.ACL, options *api.QueryOptions) (*api.ACLPolicy, *api.QueryMeta, error) {
		return acl.PolicyReadByName(want.Name, options)
	})
	if err != nil {
		return err
	}
	if have != nil && !isOurs(have.Description) {
		r.leaveAlone(kind, want.Name, "its rules apply in place of the usual ones")
		return nil
	}
	change, needed := changeFor(kind, want.Name, have != nil, func() drift {
		return drift{"description": have.Description != want.Description, "rules": have.Rules != want.Rules, "datacenters": len(have.Datacenters) > 0}
	})
	if !needed {
		return nil
	}
	return r.write(ctx, change, func(acl *api.ACL, options *api.WriteOptions) (err error) {
		if have == nil {
			_, _, err = acl.PolicyCreate(&want, options)
		} else {
			want.ID = have.ID
			_, _, err = acl.PolicyUpdate(&want, options)
		}
		return err
	})
}

// ensureRole makes a role that has one policy, and nothing else.
func (r *run) ensureRole(ctx context.Context, name string, policy api.ACLPolicy) error {
	const kind = "role"
	have, err := find(ctx, r, kind+" "+name, func(acl *api.ACL, options *api.QueryOptions) (*api.ACLRole, *api.QueryMeta, error) {
		return acl.RoleReadByName(name, options)
	})
	if err != nil {
		return err
	}
	if have != nil && !isOurs(have.Description) {
		r.leaveAlone(kind, name, fmt.Sprintf("tasks get what it grants, in place of policy %q", policy.Name))
		return nil
	}
	change, needed := changeFor(kind, name, have != nil, func() drift {
		return drift{
			"description": have.Description != policy.Description,
			"policies":    !linksOnly(have.Policies, policy) || len(have.TemplatedPolicies) > 0,
			"identities":  len(have.ServiceIdentities)+len(have.NodeIdentities) > 0,
		}
	})
	if !needed {
		return nil
	}
	want := api.ACLRole{Name: name, Description: policy.Description, Policies: []*api.ACLLink{{Name: policy.Name}}}
	return r.write(ctx, change, func(acl *api.ACL, options *api.WriteOptions) (err error) {
		if have == nil {
			_, _, err = acl.RoleCreate(&want, options)
		} else {
			want.ID = have.ID
			_, _, err = acl.RoleUpdate(&want, options)
		}
		return err
	})
}

// ensureToken makes the token that has one policy and nothing else, and returns
// its secret. A token that was deleted comes back with a new secret, since
// deleting it is how a leaked one is revoked.
func (r *run) ensureToken(ctx context.Context, policy api.ACLPolicy) (consultoken.Secret, error) {
	const kind = "token"
	want := api.ACLToken{AccessorID: accessorOf(policy.Name), Description: policy.Description, Policies: []*api.ACLLink{{Name: policy.Name}}}
	have, err := find(ctx, r, kind+" "+policy.Name, func(acl *api.ACL, options *api.QueryOptions) (*api.ACLToken, *api.QueryMeta, error) {
		return acl.TokenRead(want.AccessorID, options)
	})
	if err != nil {
		return consultoken.Secret{}, err
	}
	change, needed := changeFor(kind, policy.Name, have != nil, func() drift {
		return drift{
			"description": have.Description != want.Description,
			"policies":    !linksOnly(have.Policies, policy) || len(have.TemplatedPolicies) > 0,
			"roles":       len(have.Roles) > 0,
			"identities":  len(have.ServiceIdentities)+len(have.NodeIdentities) > 0,
		}
	})
	if needed {
		err = r.write(ctx, change, func(acl *api.ACL, options *api.WriteOptions) (err error) {
			if have == nil {
				have, _, err = acl.TokenCreate(&want, options)
			} else {
				// These cannot be changed, and Consul refuses an update that tries.
				want.Local, want.ExpirationTime = have.Local, have.ExpirationTime
				_, _, err = acl.TokenUpdate(&want, options)
			}
			return err
		})
	}
	if err != nil || have == nil {
		return consultoken.Secret{}, err
	}
	if uuid.Validate(have.SecretID) != nil {
		return consultoken.Secret{}, fmt.Errorf("Consul did not show the secret of token %q to this run's token: %w", policy.Name, errNotManagement)
	}
	return consultoken.NewSecret(have.SecretID), nil
}

func linksOnly(links []*api.ACLLink, policy api.ACLPolicy) bool {
	return len(links) == 1 && strings.EqualFold(links[0].Name, policy.Name)
}
