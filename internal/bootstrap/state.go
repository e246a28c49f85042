package bootstrap

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// state is the part of Consul's ACLs that a run concerns, either as it exists or as
// it is wanted. Two states share objects, so replace an object instead of editing it.
type state struct {
	// Policies and roles are under their names in lower case, as Consul ignores case in them.
	policies map[string]*api.ACLPolicy
	roles    map[string]*api.ACLRole
	methods  map[string]method
	// tokens are oldest first. The last of a name is in use, and any others wait for --retire.
	tokens map[string][]*api.ACLToken
}

func (s state) clone() state {
	return state{maps.Clone(s.policies), maps.Clone(s.roles), maps.Clone(s.methods), maps.Clone(s.tokens)}
}

// readState reads what exists.
func (r *run) readState(ctx context.Context) (err error) {
	r.have = state{map[string]*api.ACLPolicy{}, map[string]*api.ACLRole{}, map[string]method{}, map[string][]*api.ACLToken{}}
	for _, read := range []func(context.Context) error{r.readTokens, r.readMethods, r.readRoles, r.readPolicies} {
		if r.admin != nil && err == nil {
			err = read(ctx)
		}
	}
	r.want = r.have.clone()
	return err
}

// here is the agent's own datacenter, which holds its own auth methods and
// binding rules. Tokens, policies and roles are read and written in the primary,
// as a secondary's copy of them lags.
const here = ""

// find reads a path under /v1/acl, and returns the zero value if there is no such object.
func find[T any](ctx context.Context, r *run, datacenter, path string) (T, error) {
	found, err := consul.Read(ctx, r.admin, func(client *api.Client, options *api.QueryOptions) (found T, meta *api.QueryMeta, err error) {
		options.Datacenter = datacenter
		meta, err = client.Raw().Query("/v1/acl/"+path, &found, options)
		return found, meta, err
	})
	// Consul says "ACL not found" for every kind of missing object, or else answers 404. A list is never missing.
	answer, _ := errors.AsType[api.StatusError](err)
	if strings.Contains(path, "/") && (unknownToken(err) || answer.Code == http.StatusNotFound) {
		return found, nil
	}
	return found, r.admin.Explain("reading /v1/acl/"+path, "", err)
}

func (r *run) readTokens(ctx context.Context) error {
	if !r.setsUpAll() {
		return nil
	}
	// A list by policy would miss a token whose policy was deleted or unlinked.
	listed, err := find[[]api.ACLTokenListEntry](ctx, r, r.primary, "tokens")
	if err != nil {
		return err
	}
	slices.SortFunc(listed, func(a, b api.ACLTokenListEntry) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	// names has a lineage for each token of an agent, and whole accessor IDs for the management tokens.
	names := map[string]string{r.management.AccessorID: managementToken, successorOf(r.management.AccessorID): managementToken}
	for _, spec := range r.tokenSpecs() {
		names[lineageOf(spec.firstAccessor)] = spec.policy
	}
	for _, entry := range slices.Backward(listed) {
		if replaced, ok := predecessorOf(entry); ok && names[entry.AccessorID] == managementToken {
			names[replaced] = managementToken
		}
	}
	for _, entry := range listed {
		if name := cmp.Or(names[entry.AccessorID], names[lineageOf(entry.AccessorID)]); name != "" {
			token, err := find[*api.ACLToken](ctx, r, r.primary, "token/"+entry.AccessorID)
			if err != nil {
				return err
			} else if token != nil {
				r.have.tokens[name] = append(r.have.tokens[name], token)
			}
		}
	}
	return nil
}

func (r *run) readMethods(ctx context.Context) (err error) {
	if !r.setsUpMethods() {
		return nil
	}
	for _, name := range r.methodNames() {
		var m method
		if m.stored, err = find[json.RawMessage](ctx, r, here, "auth-method/"+name); err != nil {
			return err
		} else if m.stored == nil {
			continue
		}
		var known api.ACLAuthMethod
		if err := json.Unmarshal(m.stored, &known); err != nil {
			return fmt.Errorf("reading auth method %q: %w", name, err)
		}
		m.name, m.description, m.ttl, m.foreign = name, known.Description, known.MaxTokenTTL, !isOurs(known.Description) || known.Type != "jwt"
		if m.config, err = workloadauth.ConfigOf(&known); err != nil {
			return err
		}
		if m.rules, err = r.admin.BindingRules(ctx, name); err != nil {
			return r.admin.Explain("reading the binding rules of "+name, "", err)
		}
		r.have.methods[name] = m
	}
	return nil
}

func (r *run) readRoles(ctx context.Context) error {
	if !r.setsUpAccess() {
		return nil
	}
	roles, err := find[[]*api.ACLRole](ctx, r, r.primary, "roles")
	for _, role := range roles {
		r.have.roles[strings.ToLower(role.Name)] = role
	}
	return err
}

// readPolicies reads those that the run may write, and those of the roles, which a task may lose.
func (r *run) readPolicies(ctx context.Context) error {
	needed := map[string]bool{reapPolicyName: true}
	for _, spec := range r.tokenSpecs() {
		needed[spec.policy] = true
	}
	for _, role := range r.have.roles {
		for _, name := range linkNames(role.Policies) {
			needed[name] = true
		}
	}
	listed, err := find[[]api.ACLPolicyListEntry](ctx, r, r.primary, "policies")
	listed = slices.DeleteFunc(listed, func(entry api.ACLPolicyListEntry) bool {
		forTasks := strings.HasPrefix(entry.Name, taskPolicyPrefix) || strings.HasPrefix(entry.Name, jobPrefix)
		return !needed[strings.ToLower(entry.Name)] && (!forTasks || !r.setsUpAccess())
	})
	var policies []*api.ACLPolicy
	unread := gather(ctx, &policies, listed, func(entry api.ACLPolicyListEntry) ([]*api.ACLPolicy, error) {
		policy, err := find[*api.ACLPolicy](ctx, r, r.primary, "policy/"+entry.ID)
		return []*api.ACLPolicy{policy}, err
	})
	for _, policy := range policies {
		if policy != nil {
			r.have.policies[strings.ToLower(policy.Name)] = policy
		}
	}
	return cmp.Or(err, unread)
}
