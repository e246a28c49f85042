package bootstrap

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
)

// The names that --rotate and --retire take. An agent's is agentPrefix and its
// node's name, URL-escaped.
const (
	clientToken     = "nomad-client"
	serverToken     = "nomad-server"
	managementToken = "management"
	agentPrefix     = "agent-"
)

// tokenSpec is a token that has one policy, and a file in the out-dir.
type tokenSpec struct {
	name string
	// key begins the names of its entries in [Result.Outputs].
	key         string
	description string
	// firstAccessor is its accessor ID until it is rotated.
	firstAccessor string
	policy        api.ACLPolicy
}

func (t tokenSpec) file() string { return t.name + ".token" }

func (o Options) wantedTokens() []tokenSpec {
	spec := func(name, key string, policy api.ACLPolicy) tokenSpec {
		return tokenSpec{name, key, policy.Description, accessorOf(policy.Name), policy}
	}
	tokens := []tokenSpec{
		spec(clientToken, "nomad_client", newPolicy(namePrefix+clientToken, "Nomad clients", workloadauth.ClientRules)),
		spec(serverToken, "nomad_server", newPolicy(namePrefix+serverToken, "Nomad servers", workloadauth.ServerRules)),
	}
	// Each Nomad has tokens of its own, so that one's rotation does not touch another.
	if o.cluster() != workloadauth.DefaultNomad {
		for i, token := range tokens {
			tokens[i].description += ofMethod(o.cluster())
			tokens[i].firstAccessor = accessorOf(token.policy.Name + ofMethod(o.cluster()))
		}
	}
	for _, node := range o.agents() {
		policy := newPolicy(namePrefix+agentPrefix+slug(node), "Consul agent "+node, workloadauth.AgentRules(node))
		tokens = append(tokens, spec(agentPrefix+url.QueryEscape(node), "agent_"+node, policy))
	}
	return tokens
}

// agents are those of --agent, and those whose token is rotated or retired.
func (o Options) agents() []string {
	nodes := slices.Clone(o.Agents)
	for _, name := range slices.Concat(o.Rotate, o.Retire) {
		escaped, isAgent := strings.CutPrefix(name, agentPrefix)
		if node, err := url.QueryUnescape(escaped); isAgent && err == nil {
			nodes = append(nodes, node)
		}
	}
	return distinct(nodes)
}

// equipAgents makes all that Nomad's and Consul's agents need before Nomad can start.
func (r *run) equipAgents(ctx context.Context) error {
	if err := r.prepareFolder(r.OutDir); err != nil {
		return err
	}
	specs := r.wantedTokens()
	generations, err := r.findGenerations(ctx, specs)
	if err != nil {
		return err
	}
	for _, spec := range specs {
		if err := r.equip(ctx, spec, generations[spec.name]); err != nil {
			return err
		}
	}
	return r.ensureNomadConfig()
}

// generations are the tokens that Consul holds for one [tokenSpec], oldest first.
// The last is the current one, and any others wait for --retire.
type generations []*api.ACLToken

func (g generations) current() *api.ACLToken {
	if len(g) == 0 {
		return nil
	}
	return g[len(g)-1]
}

func (g generations) older() generations { return g[:max(len(g)-1, 0)] }

// olderIn reports whether a file holds one of the older tokens, as it does after
// a rotation that was interrupted or was run with another folder.
func (g generations) olderIn(path string) bool {
	held, _ := textfile.Read(path)
	return slices.ContainsFunc(g.older(), func(token *api.ACLToken) bool { return token.SecretID == strings.TrimSpace(held) })
}

// findGenerations also refuses a rotation or a retirement that must be a mistake.
func (r *run) findGenerations(ctx context.Context, specs []tokenSpec) (map[string]generations, error) {
	// A list by policy would miss a token whose policy was deleted or unlinked.
	all, err := find(ctx, r, r.primary, "the list of tokens", func(client *api.Client, options *api.QueryOptions) ([]*api.ACLTokenListEntry, *api.QueryMeta, error) {
		return client.ACL().TokenList(options)
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(all, func(a, b *api.ACLTokenListEntry) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	accessors := map[string][]string{}
	for _, entry := range all {
		accessors[lineageOf(entry.AccessorID)] = append(accessors[lineageOf(entry.AccessorID)], entry.AccessorID)
	}
	found := map[string]generations{}
	for _, spec := range specs {
		for _, accessor := range accessors[lineageOf(spec.firstAccessor)] {
			token, err := r.findToken(ctx, accessor)
			if err != nil {
				return nil, err
			}
			if token != nil {
				found[spec.name] = append(found[spec.name], token)
			}
		}
		path := filepath.Join(r.OutDir, spec.file())
		switch {
		case found[spec.name] == nil && slices.Contains(slices.Concat(r.Rotate, r.Retire), spec.name):
			return nil, fmt.Errorf("Consul has no token %q to rotate or retire; check the name, and --auth-method", spec.name)
		case slices.Contains(r.Retire, spec.name) && found[spec.name].olderIn(path):
			return nil, fmt.Errorf("%s still holds the old token, so the agents may not have the new one yet. Nothing was deleted.\n"+
				"Run this command without --retire, give the agents the new files, and then retire the old token", path)
		}
	}
	return found, nil
}

// equip makes a token and its files. A token that was deleted comes back with a
// new secret, since deleting it is how a leaked one is revoked.
func (r *run) equip(ctx context.Context, spec tokenSpec, tokens generations) error {
	if err := r.ensurePolicy(ctx, spec.policy); err != nil {
		return err
	}
	path, have, old := filepath.Join(r.OutDir, spec.file()), tokens.current(), tokens.older()
	want := api.ACLToken{AccessorID: spec.firstAccessor, Description: spec.description, Policies: []*api.ACLLink{{Name: spec.policy.Name}}}
	if slices.Contains(r.Rotate, spec.name) && !tokens.olderIn(path) {
		want.AccessorID, have, old = nextAccessor(have.AccessorID), nil, tokens
	} else if have != nil {
		// These cannot be changed, and Consul refuses an update that tries.
		want.AccessorID, want.Local, want.ExpirationTime = have.AccessorID, have.Local, have.ExpirationTime
	}
	secret, err := r.ensureToken(ctx, spec.policy.Name, have, want)
	if err != nil {
		return err
	}
	r.Outputs[spec.key+"_accessor_id"], r.Outputs[spec.key+"_token_file"] = want.AccessorID, path
	// The token file comes last, so it holds the new token only once the settings do.
	if err := r.ensureSettingsOf(spec, secret); err != nil {
		return err
	}
	if err := r.ensureTokenFile(path, secret); err != nil {
		return err
	}
	return r.retireIfAsked(ctx, spec.name, spec.policy.Name, old)
}

// ensureToken returns no secret in a dry run that would create the token.
func (r *run) ensureToken(ctx context.Context, name string, have *api.ACLToken, want api.ACLToken) (redact.Secret, error) {
	err := r.take(ctx, stepsFor(r.primary, kindToken, name, tokenFields(have), tokenFields(&want), func(client *api.Client, options *api.WriteOptions) (err error) {
		if have == nil {
			have, _, err = client.ACL().TokenCreate(&want, options)
		} else {
			_, _, err = client.ACL().TokenUpdate(&want, options)
		}
		return err
	}))
	if err != nil || have == nil {
		return redact.Secret{}, err
	}
	if uuid.Validate(have.SecretID) != nil {
		return redact.Secret{}, fmt.Errorf("Consul did not show the secret of token %q to this run's token: %w", name, errNotManagement)
	}
	return redact.NewSecret(have.SecretID), nil
}
