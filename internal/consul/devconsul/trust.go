package devconsul

import (
	"context"
	"fmt"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
)

// NodeRules are the permissions of a Nomad client's own token.
const NodeRules = workloadauth.ClientRules

// Trust creates an auth method with the usual binding rules, and a task role
// for each of the Nomad namespaces that has none yet. The roles grant what
// those of `consulhook bootstrap` grant.
func (a *Agent) Trust(ctx context.Context, method *api.ACLAuthMethod, namespaces ...string) error {
	client, err := api.NewClient(a.Config(a.Management))
	if err != nil {
		return err
	}
	acl, write := client.ACL(), new(api.WriteOptions).WithContext(ctx)
	if _, _, err := acl.AuthMethodCreate(method, write); err != nil {
		return fmt.Errorf("creating auth method %q in Consul: %w", method.Name, err)
	}
	for _, rule := range []*api.ACLBindingRule{workloadauth.ServiceRule(method.Name), workloadauth.TaskRule(method.Name)} {
		if _, _, err := acl.BindingRuleCreate(rule, write); err != nil {
			return fmt.Errorf("creating a binding rule in Consul: %w", err)
		}
	}
	for _, namespace := range namespaces {
		if err := addTaskRole(ctx, acl, namespace); err != nil {
			return fmt.Errorf("creating the role for namespace %q in Consul: %w", namespace, err)
		}
	}
	return nil
}

func addTaskRole(ctx context.Context, acl *api.ACL, namespace string) error {
	name, rules := workloadauth.TaskRole(namespace), workloadauth.DefaultNomad.TaskPolicyRules(namespace)
	if role, _, err := acl.RoleReadByName(name, new(api.QueryOptions).WithContext(ctx)); err != nil || role != nil {
		return err
	}
	write := new(api.WriteOptions).WithContext(ctx)
	policy, _, err := acl.PolicyCreate(&api.ACLPolicy{Name: name, Rules: rules}, write)
	if err != nil {
		return err
	}
	_, _, err = acl.RoleCreate(&api.ACLRole{Name: name, Policies: []*api.ACLRolePolicyLink{{ID: policy.ID}}}, write)
	return err
}

// NewToken creates a policy with the given name and rules, and a token that has it.
func (a *Agent) NewToken(ctx context.Context, name, rules string) (redact.Secret, error) {
	client, err := api.NewClient(a.Config(a.Management))
	if err != nil {
		return redact.Secret{}, err
	}
	write := new(api.WriteOptions).WithContext(ctx)
	policy, _, err := client.ACL().PolicyCreate(&api.ACLPolicy{Name: name, Rules: rules}, write)
	if err != nil {
		return redact.Secret{}, fmt.Errorf("creating policy %q in Consul: %w", name, err)
	}
	token, _, err := client.ACL().TokenCreate(&api.ACLToken{Description: name, Policies: []*api.ACLTokenPolicyLink{{ID: policy.ID}}}, write)
	if err != nil {
		return redact.Secret{}, fmt.Errorf("creating token %q in Consul: %w", name, err)
	}
	return redact.NewSecret(token.SecretID), nil
}
