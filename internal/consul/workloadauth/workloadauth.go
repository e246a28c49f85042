// Package workloadauth describes the auth method, binding rules and policies by
// which Consul trusts Nomad's workload identities.
package workloadauth

import (
	"encoding/json"
	"fmt"

	"github.com/hashicorp/consul/api"
)

// Audience is the "aud" that identities for Consul usually carry.
const Audience = "consul.io"

// ExecMethod is the [Nomad.ExecMethod] of [DefaultNomad].
const ExecMethod = string(DefaultNomad) + ExecSuffix

// JWTConfig is the Config of an auth method of type jwt.
type JWTConfig struct {
	JWKSURL              string            `json:",omitempty"`
	JWKSCACert           string            `json:",omitempty"`
	JWTValidationPubKeys []string          `json:",omitempty"`
	JWTSupportedAlgs     []string          `json:",omitempty"`
	OIDCDiscoveryURL     string            `json:",omitempty"`
	OIDCDiscoveryCACert  string            `json:",omitempty"`
	BoundIssuer          string            `json:",omitempty"`
	BoundAudiences       []string          `json:",omitempty"`
	ClaimMappings        map[string]string `json:",omitempty"`
	ListClaimMappings    map[string]string `json:",omitempty"`
}

// NomadConfig returns the settings that fit what Nomad signs, less the keys.
func NomadConfig() JWTConfig {
	mappings := map[string]string{}
	for _, claim := range []string{"nomad_namespace", "nomad_job_id", "nomad_task", "nomad_service"} {
		mappings[claim] = claim
	}
	return JWTConfig{JWTSupportedAlgs: []string{"RS256"}, BoundAudiences: []string{Audience}, ClaimMappings: mappings}
}

// Method returns an auth method with this configuration.
func (c JWTConfig) Method(name string) (*api.ACLAuthMethod, error) {
	method := &api.ACLAuthMethod{Name: name, Type: "jwt"}
	encoded, err := json.Marshal(c)
	if err == nil {
		err = json.Unmarshal(encoded, &method.Config)
	}
	return method, err
}

// ConfigOf reads the configuration of an auth method of type jwt.
func ConfigOf(method *api.ACLAuthMethod) (JWTConfig, error) {
	var config JWTConfig
	encoded, err := json.Marshal(method.Config)
	if err == nil {
		err = json.Unmarshal(encoded, &config)
	}
	if err != nil {
		return JWTConfig{}, fmt.Errorf("reading the configuration of auth method %q: %w", method.Name, err)
	}
	return config, nil
}

// ServiceRule gives each service the identity of its own name.
func ServiceRule(method string) *api.ACLBindingRule {
	return &api.ACLBindingRule{
		AuthMethod: method,
		Selector:   `"nomad_service" in value`,
		BindType:   api.BindingRuleBindTypeService,
		BindName:   "${value.nomad_service}",
	}
}

// TaskRule is the [Nomad.TaskRule] of [DefaultNomad].
func TaskRule(method string) *api.ACLBindingRule { return DefaultNomad.TaskRule(method) }

// TaskRole is the [Nomad.TaskRole] of [DefaultNomad].
func TaskRole(namespace string) string { return DefaultNomad.TaskRole(namespace) }
