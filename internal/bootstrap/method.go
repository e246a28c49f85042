package bootstrap

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
)

// method is an auth method with its binding rules.
type method struct {
	name, description string
	// foreign is set if bootstrap does not manage it.
	foreign bool
	ttl     time.Duration
	config  workloadauth.JWTConfig
	rules   []*api.ACLBindingRule
	// stored is the whole method as Consul sent it, and nil if there is none.
	// A write replaces the whole, so it must repeat even fields that are unknown here.
	stored json.RawMessage
}

// wantTrust lets Nomad's workloads log in.
func (r *run) wantTrust(ctx context.Context) error {
	// Nomad may be waiting for its token before it can start. While it has no auth method
	// and no role, no workload has access to lose, so that write need not wait for Nomad.
	_, hasMethod := r.have.methods[string(r.cluster())]
	hasRole := slices.ContainsFunc(sortedKeys(r.have.roles), regexp.MustCompile("^"+r.cluster().TaskRole("[^_]+")+"$").MatchString)
	writesEarly := !hasMethod && !hasRole && r.TokenTTL == nil && len(r.lostByAgents()) == 0
	names, err := r.managedMethods()
	if err == nil && writesEarly {
		err = r.writeDifference(ctx)
	}
	if err := cmp.Or(err, r.connectNomad()); err != nil {
		return err
	}
	if err := r.wantKeys(ctx, names); err != nil || !r.setsUpAccess() {
		return err
	}
	for _, name := range names {
		r.want.methods[name] = r.fitToNomad(r.want.methods[name])
	}
	// Only Consul may be able to tell when Nomad is up, and can be asked for its namespaces.
	if writesEarly && r.Nomad == nil && len(r.Namespaces) == 0 {
		if err := r.writeDifference(ctx); err != nil {
			return err
		}
	}
	return r.wantAccess(ctx, names)
}

// managedMethods names the auth methods that the run creates or updates.
func (r *run) managedMethods() (names []string, err error) {
	main, mainExists := r.have.methods[string(r.cluster())]
	if r.Outputs["auth_method"] = string(r.cluster()); r.ExecTokenTTL != 0 {
		r.Outputs["exec_auth_method"] = r.cluster().ExecMethod()
	}
	for _, name := range r.methodNames() {
		switch m, exists := r.have.methods[name]; {
		case m.foreign:
			// Its binding rules belong to its owner too. Adding one would widen what it grants.
			r.leaveAlone(kindMethod, name, "its binding rules are left alone too, and no option applies to it, not even --confine-services. "+howToManage)
		// An exec method that the run does not name is updated all the same. Otherwise,
		// a login through it could bypass new keys or a new confinement.
		case exists, r.setsUpAccess() && (name == string(r.cluster()) || r.ExecTokenTTL != 0):
			names = append(names, name)
		}
	}
	switch {
	case len(names) == 0 && !r.setsUpAccess():
		return nil, fmt.Errorf("--only keys found no auth method %q that bootstrap manages. Check --auth-method, or set the method up with --only auth-methods. %s", r.cluster(), howToManage)
	case !mainExists && !r.Trusts():
		return nil, fmt.Errorf("Consul has no auth method %q yet; check --auth-method, or add --jwks-url or --copy-keys", r.cluster())
	case main.foreign && (r.TokenTTL != nil || len(r.JobKeys) > 0):
		return nil, fmt.Errorf("--token-ttl and --job-keys change auth method %q, which was not made by bootstrap. %s", r.cluster(), howToManage)
	}
	return names, nil
}

// fitToNomad adds what Nomad's identities need to the method, and removes nothing.
func (r *run) fitToNomad(m method) method {
	m.description = marked("Nomad workload identities")
	if m.name == r.cluster().ExecMethod() {
		m.description, m.ttl = m.description+", for tokens that expire", cmp.Or(r.ExecTokenTTL, m.ttl)
	} else if r.TokenTTL != nil {
		m.ttl = *r.TokenTTL
	}
	needed, config := workloadauth.NomadConfig(), &m.config
	config.BoundAudiences = slices.Concat(config.BoundAudiences, without(needed.BoundAudiences, config.BoundAudiences))
	config.JWTSupportedAlgs = slices.Concat(config.JWTSupportedAlgs, without(needed.JWTSupportedAlgs, config.JWTSupportedAlgs))
	// Consul refuses two claims that are mapped to one name.
	for claim, name := range config.ClaimMappings {
		if needed.ClaimMappings[claim] == "" && needed.ClaimMappings[name] != name {
			needed.ClaimMappings[claim] = name
		}
	}
	config.ClaimMappings = needed.ClaimMappings
	return m
}

func (m method) fields() fields {
	c := m.config
	described := fields{
		"description":          m.description,
		"JWKSURL":              request.WithoutPassword(c.JWKSURL),
		"JWKSCACert":           describeCA(c.JWKSCACert),
		"JWTValidationPubKeys": lines(mapped(c.JWTValidationPubKeys, jwks.DescribeCopy)),
		"OIDCDiscoveryURL":     request.WithoutPassword(c.OIDCDiscoveryURL),
		"OIDCDiscoveryCACert":  describeCA(c.OIDCDiscoveryCACert),
		"JWTSupportedAlgs":     lines(c.JWTSupportedAlgs),
		"BoundAudiences":       lines(c.BoundAudiences),
		"ClaimMappings":        lines(mapped(sortedKeys(c.ClaimMappings), func(claim string) string { return claim + " as " + c.ClaimMappings[claim] })),
	}
	if m.ttl != 0 {
		described["MaxTokenTTL"] = m.ttl.String()
	}
	return described
}

func describeCA(certificates string) string {
	if certificates == "" {
		return ""
	}
	return "certificates whose text has the SHA-256 " + fingerprint(certificates) + "..."
}

type jsonObject map[string]json.RawMessage

// MarshalJSON lays the method's settings over the stored method.
func (m method) MarshalJSON() ([]byte, error) {
	var body, config jsonObject
	var unread error
	if m.stored != nil {
		unread = cmp.Or(json.Unmarshal(m.stored, &body), json.Unmarshal(body["Config"], &config))
	}
	// Consul ignores the case of these names, so an old spelling must not stay beside the new.
	for field := range m.fields() {
		maps.DeleteFunc(config, func(name string, _ json.RawMessage) bool { return strings.EqualFold(field, name) })
	}
	// These are not ours, and stay as they are stored.
	m.config.BoundIssuer, m.config.ListClaimMappings = "", nil
	own := map[string]string{"Name": m.name, "Type": "jwt", "Description": m.description, "MaxTokenTTL": m.ttl.String()}
	if err := cmp.Or(unread, overlay(&config, m.config), overlay(&body, own), overlay(&body, map[string]*jsonObject{"Config": &config})); err != nil {
		return nil, err
	}
	return json.Marshal(body)
}

// overlay sets each of a value's JSON fields in an object, and keeps the object's others.
func overlay[T any](object *jsonObject, value T) error {
	encoded, err := json.Marshal(value)
	return cmp.Or(err, json.Unmarshal(encoded, object))
}
