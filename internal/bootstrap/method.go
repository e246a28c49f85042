package bootstrap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

const (
	kindMethod = "auth method"
	methodPath = "/v1/acl/auth-method"
)

// methodSettings are the parts of an auth method that bootstrap may change.
type methodSettings struct {
	description string
	ttl         time.Duration
	config      workloadauth.JWTConfig
}

// method is an auth method that bootstrap manages, or is about to create.
type method struct {
	name string
	// stored is the whole method as Consul sent it, and nil if there is none.
	// A write replaces the whole, so it must repeat even fields that are unknown here.
	stored     json.RawMessage
	have, want methodSettings
	// rules are the binding rules now, and rulesAfter those that ruleSteps leave.
	rules, rulesAfter []*api.ACLBindingRule
	ruleSteps         []step
}

func (r *run) readMethods(ctx context.Context) (methods []*method, err error) {
	for _, name := range []string{string(r.cluster()), r.cluster().ExecMethod()} {
		m, ours, err := r.readMethod(ctx, name)
		switch {
		case err != nil:
			return nil, err
		case !ours:
			// Its binding rules belong to its owner too. Adding one would widen
			// what it grants.
			r.leaveAlone(kindMethod, name, fmt.Sprintf("its binding rules are left alone too, and no option applies to it%s. To let bootstrap manage it, put %q in its description",
				r.ifConfined(", not even --confine-services"), mark))
		// An exec method that the run does not name is updated all the same.
		// Otherwise, a login through it could bypass new keys or a new
		// confinement.
		case m.stored != nil, r.setsUp(PartAuthMethods) && (name == string(r.cluster()) || r.ExecTokenTTL != 0):
			methods = append(methods, m)
		}
	}
	if len(methods) == 0 && !r.setsUp(PartAuthMethods) {
		return nil, fmt.Errorf("--only keys found no auth method %q that bootstrap manages. Check --auth-method, set the method up with --only auth-methods, "+
			"or let bootstrap manage it by putting %q in its description", r.cluster(), mark)
	}
	return methods, nil
}

func (r *run) readMethod(ctx context.Context, name string) (m *method, ours bool, err error) {
	m = &method{name: name}
	m.stored, err = find(ctx, r, here, kindMethod+" "+name, func(client *api.Client, options *api.QueryOptions) (stored json.RawMessage, meta *api.QueryMeta, err error) {
		meta, err = client.Raw().Query(methodPath+"/"+name, &stored, options)
		return stored, meta, err
	})
	if err != nil || m.stored == nil {
		return m, true, err
	}
	var known api.ACLAuthMethod
	if err := json.Unmarshal(m.stored, &known); err != nil {
		return nil, false, fmt.Errorf("reading %s %s: %w", kindMethod, name, err)
	}
	if !isOurs(known.Description) || known.Type != "jwt" {
		return m, false, nil
	}
	m.have = methodSettings{description: known.Description, ttl: known.MaxTokenTTL}
	if m.have.config, err = workloadauth.ConfigOf(&known); err != nil {
		return nil, false, err
	}
	m.want = m.have
	m.rules, err = r.admin.BindingRules(ctx, name)
	return m, true, r.admin.Explain("reading the binding rules of "+name, "", err)
}

// fitToNomad adds what Nomad's identities need to the method, and removes nothing.
func (r *run) fitToNomad(m *method) {
	m.want.description = marked("Nomad workload identities")
	if m.name == r.cluster().ExecMethod() {
		m.want.description += ", for tokens that expire"
		if r.ExecTokenTTL != 0 {
			m.want.ttl = r.ExecTokenTTL
		}
	} else if m.have.ttl != 0 {
		r.warn("auth method %q has a MaxTokenTTL, which is kept; without consulhook, Nomad never renews a token, so its workloads lose access after %s", m.name, m.have.ttl)
	}
	needed, config := workloadauth.NomadConfig(), &m.want.config
	config.BoundAudiences = slices.Concat(config.BoundAudiences, without(needed.BoundAudiences, config.BoundAudiences))
	config.JWTSupportedAlgs = slices.Concat(config.JWTSupportedAlgs, without(needed.JWTSupportedAlgs, config.JWTSupportedAlgs))
	// Consul refuses two claims that are mapped to one name.
	for claim, name := range m.have.config.ClaimMappings {
		if needed.ClaimMappings[claim] == "" && needed.ClaimMappings[name] != name {
			needed.ClaimMappings[claim] = name
		}
	}
	config.ClaimMappings = needed.ClaimMappings
}

// steps updates in place: deleting an auth method deletes its tokens.
func (m *method) steps() []step {
	path, have := methodPath+"/"+m.name, m.have.fields()
	if m.stored == nil {
		path, have = methodPath, nil
	}
	return stepsFor(here, kindMethod, m.name, have, m.want.fields(), func(client *api.Client, options *api.WriteOptions) error {
		body, err := m.encode()
		if err == nil {
			_, err = client.Raw().Write(path, body, nil, options)
		}
		return err
	})
}

func (s methodSettings) fields() fields {
	c := s.config
	described := fields{
		"description":          s.description,
		"JWKSURL":              withoutPassword(c.JWKSURL),
		"JWKSCACert":           describeCA(c.JWKSCACert),
		"JWTValidationPubKeys": lines(mapped(c.JWTValidationPubKeys, describeKey)),
		"OIDCDiscoveryURL":     withoutPassword(c.OIDCDiscoveryURL),
		"OIDCDiscoveryCACert":  describeCA(c.OIDCDiscoveryCACert),
		"JWTSupportedAlgs":     lines(c.JWTSupportedAlgs),
		"BoundAudiences":       lines(c.BoundAudiences),
		"ClaimMappings": lines(mapped(sortedKeys(c.ClaimMappings), func(claim string) string {
			return claim + " as " + c.ClaimMappings[claim]
		})),
	}
	if s.ttl != 0 {
		described["MaxTokenTTL"] = s.ttl.String()
	}
	return described
}

func withoutPassword(address string) string {
	if parsed, err := url.Parse(address); err == nil && parsed.User != nil {
		return parsed.Redacted()
	}
	return address
}

func describeCA(certificates string) string {
	if certificates == "" {
		return ""
	}
	return "certificates whose text has the SHA-256 " + fingerprint(certificates) + "..."
}

type jsonObject map[string]json.RawMessage

// encode lays the wanted settings over the stored method.
func (m *method) encode() (body jsonObject, err error) {
	var stored struct{ Config jsonObject }
	if m.stored != nil {
		if err := errors.Join(json.Unmarshal(m.stored, &body), json.Unmarshal(m.stored, &stored)); err != nil {
			return nil, err
		}
	}
	// Consul ignores the case of these names, so an old spelling must not stay beside the new.
	own := sortedKeys(m.want.fields())
	maps.DeleteFunc(stored.Config, func(name string, _ json.RawMessage) bool {
		return slices.ContainsFunc(own, func(field string) bool { return strings.EqualFold(field, name) })
	})
	config := m.want.config
	// These are not ours, and stay as they are stored.
	config.BoundIssuer, config.ListClaimMappings = "", nil
	if err := overlay(&stored.Config, config); err != nil {
		return nil, err
	}
	err = overlay(&body, struct {
		Name, Type, Description, MaxTokenTTL string
		Config                               jsonObject
	}{m.name, "jwt", m.want.description, m.want.ttl.String(), stored.Config})
	return body, err
}

// overlay sets each of a value's JSON fields in an object, and keeps the object's others.
func overlay[T any](object *jsonObject, value T) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return json.Unmarshal(encoded, object)
}
