package bootstrap

import (
	"context"
	"errors"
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

// tokenSpec is a token that has a policy of its own, and a file in the out-dir.
type tokenSpec struct {
	name string
	// key begins the names of its entries in [Result.Outputs].
	key string
	// firstAccessor is its accessor ID until it is rotated.
	firstAccessor          string
	policy, purpose, rules string
	description            string
}

func (t tokenSpec) file() string { return t.name + ".token" }

// withGrantsOf returns a new token that has its policy, and all that an operator has given another.
func (t tokenSpec) withGrantsOf(other *api.ACLToken) *api.ACLToken {
	token := &api.ACLToken{
		AccessorID: t.firstAccessor, SecretID: uuid.NewString(), Description: t.description, Policies: other.Policies, Roles: other.Roles,
		TemplatedPolicies: other.TemplatedPolicies, ServiceIdentities: other.ServiceIdentities, NodeIdentities: other.NodeIdentities,
	}
	if !slices.Contains(linkNames(token.Policies), t.policy) {
		token.Policies = append(slices.Clone(token.Policies), &api.ACLLink{Name: t.policy})
	}
	return token
}

func (o Options) tokenSpecs() (specs []tokenSpec) {
	add := func(name, key, policy, purpose, rules, owner string) {
		specs = append(specs, tokenSpec{name, key, accessorOf(namePrefix + policy + owner), namePrefix + policy, purpose, rules, marked(purpose + owner)})
	}
	// Each Nomad has tokens of its own, so that one's rotation does not touch another.
	add(clientToken, "nomad_client", clientToken, "Nomad clients", workloadauth.ClientRules, ofMethod(o.cluster()))
	add(serverToken, "nomad_server", serverToken, "Nomad servers", workloadauth.ServerRules, ofMethod(o.cluster()))
	for _, node := range o.agents() {
		add(agentPrefix+url.QueryEscape(node), "agent_"+node, agentPrefix+slug(node), "Consul agent "+node, workloadauth.AgentRules(node), "")
	}
	return specs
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

// wantTokens wants all that Nomad's and Consul's agents need before Nomad can start.
func (r *run) wantTokens(ctx context.Context) error {
	if err := r.prepareFolder(r.OutDir); err != nil {
		return err
	}
	for _, spec := range r.tokenSpecs() {
		if err := r.wantToken(ctx, spec); err != nil {
			return err
		}
	}
	return errors.Join(r.wantFile(nomadConfigFile, "nomad_config_file", fmt.Sprintf(nomadConfig, r.cluster(), workloadauth.Audience)), r.wantManagementToken(ctx))
}

// wantToken wants a token and its files. A token that was deleted comes back with a
// new secret, since deleting it is how a leaked one is revoked.
func (r *run) wantToken(ctx context.Context, spec tokenSpec) error {
	path, old := filepath.Join(r.OutDir, spec.file()), r.have.tokens[spec.policy]
	held, _ := textfile.Read(path)
	// The file holds an older token after a rotation that was interrupted, or was run with another folder.
	fileIsBehind := slices.ContainsFunc(old[:max(len(old)-1, 0)], func(token *api.ACLToken) bool { return token.SecretID == strings.TrimSpace(held) })
	have := &api.ACLToken{Description: spec.description}
	if len(old) > 0 {
		have = old[len(old)-1]
	}
	want := spec.withGrantsOf(have)
	switch {
	case len(old) == 0 && slices.Contains(slices.Concat(r.Rotate, r.Retire), spec.name):
		return fmt.Errorf("Consul has no token %q to rotate or retire; check the name, and --auth-method", spec.name)
	case !isOurs(have.Description) && slices.Contains(slices.Concat(r.Rotate, r.Retire), spec.name):
		return fmt.Errorf("token %q is not managed by bootstrap, so it cannot be rotated or retired. %s", spec.policy, howToManage)
	case !isOurs(have.Description):
		r.leaveAlone(kindToken, spec.policy, "its files still get its secret. "+howToManage)
		want, old = have, old[:len(old)-1]
	case fileIsBehind && slices.Contains(r.Retire, spec.name):
		return fmt.Errorf("%s still holds the old token, so the agents may not have the new one yet. Nothing was deleted.\n"+
			"Run this command without --retire, give the agents the new files, and then retire the old token", path)
	case !fileIsBehind && slices.Contains(r.Rotate, spec.name):
		want.AccessorID = nextAccessor(have.AccessorID)
	case len(old) > 0:
		// These cannot be changed, and Consul refuses an update that tries.
		want.AccessorID, want.SecretID, want.Local, want.ExpirationTime, old = have.AccessorID, have.SecretID, have.Local, have.ExpirationTime, old[:len(old)-1]
	}
	if uuid.Validate(want.SecretID) != nil {
		return fmt.Errorf("Consul did not show the secret of token %q to this run's token: %w", spec.policy, errNotManagement)
	}
	r.wantPolicy(spec.policy, spec.purpose, spec.rules)
	var replaced, handedOver []*api.ACLToken
	for _, token := range old {
		if isOurs(token.Description) {
			replaced = append(replaced, token)
		} else {
			handedOver = append(handedOver, token)
			r.leaveAlone(kindToken, token.AccessorID, "--retire does not delete it")
		}
	}
	r.want.tokens[spec.policy] = append(append(handedOver, r.unretired(spec.name, replaced)...), want)
	r.Outputs[spec.key+"_accessor_id"] = want.AccessorID
	// The token file comes last, so it holds the new token only once the settings do.
	return errors.Join(r.wantSettingsOf(ctx, spec, redact.NewSecret(want.SecretID)), r.wantFile(spec.file(), spec.key+"_token_file", want.SecretID))
}

// unretired returns the replaced tokens that stay valid: all of them, or with --retire none.
func (r *run) unretired(name string, old []*api.ACLToken) []*api.ACLToken {
	switch {
	case !slices.Contains(r.Retire, name):
		for _, token := range old {
			r.warn("the old token %s (accessor ID %s) is still valid; once all its users have the new one, delete it with --retire %[1]s", name, token.AccessorID)
		}
		return slices.Clone(old)
	case len(old) == 0:
		r.warn("there is no old token %s to retire; --retire deletes only a token that --rotate has replaced", name)
	default:
		r.warn("services that were registered with the old token %s must be registered again, or their health in the catalog stops changing; "+
			"for a service that Nomad registered, run `consul services deregister -id ID` on its node, and Nomad registers it again", name)
	}
	return nil
}

// wantManagementToken rotates or retires the management token, if asked. A new one
// has the rights of the present one, and an accessor ID that derives from the present
// one's. So if a run was cut off before it saved the secret, the next run finds it.
func (r *run) wantManagementToken(ctx context.Context) error {
	present, all := r.management, r.have.tokens[managementToken]
	at := slices.IndexFunc(all, func(token *api.ACLToken) bool { return token.AccessorID == present.AccessorID })
	switch rotates := slices.Contains(r.Rotate, managementToken); {
	case rotates && (at < 0 || present.Local && r.primary != ""):
		return errors.New("the management token is local to this secondary datacenter, so it cannot be rotated; use a global one")
	case at < 0:
		return nil
	case !rotates:
		r.want.tokens[managementToken] = append(r.unretired(managementToken, all[:at]), all[at:]...)
		return nil
	}
	want := &api.ACLToken{
		AccessorID: successorOf(present.AccessorID), SecretID: uuid.NewString(), Description: successorDescription(present.AccessorID),
		Policies: present.Policies, Roles: present.Roles, Local: present.Local,
	}
	if last := all[len(all)-1]; last.AccessorID == want.AccessorID {
		want.SecretID = last.SecretID
	}
	r.want.tokens[managementToken], r.Outputs["management_accessor_id"] = append(r.unretired(managementToken, all[:at+1]), want), want.AccessorID
	r.fileSteps = append(r.fileSteps, step{Change{Update, kindSecretFile, r.store.Path, "it holds the new token: back it up", nil}, func() error {
		// The old secret is overwritten only by one that is seen to work here.
		secret := redact.NewSecret(want.SecretID)
		if err := r.awaitUse(ctx, secret); err != nil {
			return err
		}
		return r.store.Write(r.store.Path, secret)
	}})
	return nil
}
