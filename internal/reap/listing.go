package reap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/consul"
)

// listing is what one scan found in Consul.
type listing struct {
	consul.Inventory
	methods  []*authMethod
	warnings []string
	// unseen says which namespaces of Consul Enterprise could not be listed.
	unseen error
}

func (r *Reaper) listConsul(ctx context.Context) (l listing, err error) {
	client := r.config.Consul
	var deletes []consul.Permission
	if r.config.Apply {
		deletes = append(deletes, consul.Permission{Resource: "acl", Access: "write"})
	}
	if err := client.CheckFullView(ctx, deletes...); err != nil {
		return l, err
	}
	if l.methods, err = readAuthMethods(ctx, client, r.authMethods()); err != nil {
		return l, err
	}
	// For a misspelt name, Consul lists no tokens and no error.
	for _, name := range r.config.AuthMethods {
		if !slices.ContainsFunc(l.methods, func(m *authMethod) bool { return m.name == name }) {
			return l, fmt.Errorf("Consul has no auth method %q; correct --auth-method, or see `consul acl auth-method list`", name)
		}
	}
	if l.Inventory, err = client.Inventory(ctx, r.authMethods()); err != nil {
		return l, err
	}
	l.addOtherNamespaces(ctx, client, r.authMethods())
	return l, ctx.Err()
}

// addOtherNamespaces is for Consul Enterprise, where an auth method of the
// default namespace can place its tokens in any other.
func (l *listing) addOtherNamespaces(ctx context.Context, client *consul.Client, authMethods []string) {
	if client.Namespace() != consul.DefaultNamespace {
		l.warnings = append(l.warnings, fmt.Sprintf("CONSUL_NAMESPACE limits this pass to the instances and auth methods of namespace %q; "+
			"for tokens that an auth method of the default namespace placed there, run reap without it too", client.Namespace()))
		return
	}
	var bound []string
	for _, method := range l.methods {
		if method.chosen {
			bound = append(bound, method.boundNamespaces...)
		}
	}
	names, err := client.Namespaces(ctx)
	if errors.Is(err, consul.ErrNoNamespaces) && len(bound) == 0 {
		return
	}
	problems := []error{client.Explain("listing the namespaces", "operator:read", err)}
	// A rule may name a namespace that the list hides.
	names = append(names, slices.DeleteFunc(bound, func(name string) bool { return strings.Contains(name, "${") })...)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if name == consul.DefaultNamespace {
			continue
		}
		if err := l.addNamespace(ctx, client.In(name), name, authMethods); err != nil {
			problems = append(problems, fmt.Errorf("namespace %q: %w", name, err))
		}
	}
	if err := errors.Join(problems...); err != nil {
		l.unseen = fmt.Errorf("the pass is not complete, since reap cannot see the tokens and instances of every Consul namespace:\n%w", err)
	}
}

func (l *listing) addNamespace(ctx context.Context, client *consul.Client, name string, authMethods []string) error {
	_, denied, err := client.Authorize(ctx, consul.Permission{Resource: "acl", Access: "read"}, consul.Permission{Resource: "service", Access: "read"})
	if err != nil {
		return client.Explain("checking the Consul token's permissions", "", err)
	}
	if len(denied) > 0 {
		return consul.LacksError{Missing: denied}
	}
	for _, method := range authMethods {
		own, err := client.AuthMethod(ctx, method)
		if err != nil {
			return client.Explain(fmt.Sprintf("reading auth method %q", method), "acl:read", err)
		}
		if own != nil && own.Namespace == name {
			l.warnings = append(l.warnings, fmt.Sprintf("Consul namespace %q has its own auth method %q, whose tokens this pass does not see; "+
				"run reap with CONSUL_NAMESPACE=%[1]s too", name, method))
		}
	}
	found, err := client.Inventory(ctx, authMethods)
	if err != nil {
		return err
	}
	l.Tokens = append(l.Tokens, slices.DeleteFunc(found.Tokens, func(t consul.Token) bool { return t.Namespace != name })...)
	l.Instances = append(l.Instances, slices.DeleteFunc(found.Instances, func(i consul.Instance) bool { return i.Namespace != name })...)
	return nil
}
