// Package workloadauth describes the auth method and binding rules by which
// Consul trusts Nomad's workload identities.
package workloadauth

import (
	"encoding/json"
	"fmt"

	"github.com/hashicorp/consul/api"
)

// Audience is the "aud" that identities for Consul usually carry.
const Audience = "consul.io"

// ExecMethod is the auth method whose tokens expire. It is stored in users' clusters.
const ExecMethod = "nomad-workloads-exec"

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

// TaskRule gives each task the [TaskRole] of its Nomad namespace.
func TaskRule(method string) *api.ACLBindingRule {
	return &api.ACLBindingRule{
		AuthMethod: method,
		Selector:   `"nomad_service" not in value`,
		BindType:   api.BindingRuleBindTypeRole,
		BindName:   TaskRole("${value.nomad_namespace}"),
	}
}

// TaskRole names the role for the tasks of a Nomad namespace.
func TaskRole(namespace string) string { return "nomad-" + namespace + "-tasks" }
