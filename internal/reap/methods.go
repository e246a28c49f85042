package reap

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
)

// authMethod is an auth method that some Nomad cluster logs in with.
type authMethod struct {
	name, namespace string
	// chosen says that --auth-method names it, so that its tokens are judged.
	chosen bool

	// keys are the keys that the method trusts. If they could not be read,
	// keysErr says why.
	keys    jwks.Keys
	keysErr error
	// keysURL is empty if the method holds a copy of its keys.
	keysURL string

	// leeway is how early, beyond Consul's default, the method accepts a JWT.
	leeway time.Duration
	roles  roleRules
	// boundNamespaces are the Consul namespaces that its namespace rules name.
	boundNamespaces []string
}

// readAuthMethods returns the chosen auth methods that exist, and every other
// auth method for Nomad. The others show whether another cluster uses this
// Consul.
func readAuthMethods(ctx context.Context, client *consul.Client, chosen []string) ([]*authMethod, error) {
	listed, err := consul.Get[[]api.ACLAuthMethodListEntry](ctx, client, "/v1/acl/auth-methods")
	if err != nil {
		return nil, client.Explain("listing the auth methods", "acl:read", err)
	}
	methods, indexes := make([]*authMethod, len(listed)), []int{}
	for i, entry := range listed {
		if entry.Type == "jwt" || slices.Contains(chosen, entry.Name) {
			indexes = append(indexes, i)
		}
	}
	err = request.ForEach(ctx, indexes, func(ctx context.Context, i int) (err error) {
		name := listed[i].Name
		methods[i], err = readAuthMethod(ctx, client, name, slices.Contains(chosen, name))
		return client.Explain(fmt.Sprintf("reading auth method %q", name), "acl:read", err)
	})
	return slices.DeleteFunc(methods, func(m *authMethod) bool { return m == nil }), err
}

func readAuthMethod(ctx context.Context, client *consul.Client, name string, chosen bool) (*authMethod, error) {
	stored, err := client.AuthMethod(ctx, name)
	if err != nil || stored == nil {
		return nil, err
	}
	m := &authMethod{name: name, namespace: stored.Namespace, chosen: chosen}
	for _, rule := range stored.NamespaceRules {
		m.boundNamespaces = append(m.boundNamespaces, rule.BindNamespace)
	}
	if stored.Type != "jwt" {
		return m, nil
	}
	config, err := workloadauth.ConfigOf(stored)
	if err != nil || !chosen && !isForNomad(config) {
		return nil, err
	}
	if m.leeway, err = leewayOf(stored); err != nil {
		return nil, err
	}
	if chosen {
		if m.roles, err = readRoleRules(ctx, client, name, config); err != nil {
			return nil, err
		}
	}
	m.keysURL = cmp.Or(config.JWKSURL, config.OIDCDiscoveryURL)
	if m.keysErr = jwks.CheckSameFromHere(ctx, client, config); m.keysErr != nil {
		return m, nil
	}
	var source string
	if m.keys, source, err = jwks.TrustedBy(ctx, config); err != nil {
		m.keysErr = fmt.Errorf("its %s gives: %w", source, err)
	}
	return m, nil
}

func isForNomad(config workloadauth.JWTConfig) bool {
	return slices.Contains(config.BoundAudiences, workloadauth.Audience) ||
		slices.ContainsFunc(slices.Collect(maps.Keys(config.ClaimMappings)), func(claim string) bool { return strings.Contains(claim, "nomad_") })
}

// leewayOf adds up the settings that let Consul accept a JWT before its time.
func leewayOf(method *api.ACLAuthMethod) (time.Duration, error) {
	var config struct{ ClockSkewLeeway, NotBeforeLeeway consulDuration }
	encoded, err := json.Marshal(method.Config)
	if err == nil {
		err = json.Unmarshal(encoded, &config)
	}
	// A negative value turns a leeway off.
	return time.Duration(max(config.ClockSkewLeeway, 0) + max(config.NotBeforeLeeway, 0)), err
}

// consulDuration is a number of nanoseconds, with or without quotes. It may also be written as "5m".
type consulDuration time.Duration

func (d *consulDuration) UnmarshalJSON(encoded []byte) error {
	var number json.Number
	if json.Unmarshal(encoded, &number) == nil {
		nanoseconds, _ := number.Float64() // null is 0.
		*d = consulDuration(nanoseconds)
		return nil
	}
	parsed, err := time.ParseDuration(strings.Trim(string(encoded), `"`))
	*d = consulDuration(parsed)
	return err
}
