package workloadauth

import (
	"strings"

	"github.com/hashicorp/consul/api"
)

// Nomad is one of the Nomad clusters that share a Consul. Its value is the name
// of its auth method. The names that derive from it are stored in users'
// clusters, so none of them may change.
type Nomad string

// DefaultNomad uses the auth method that Nomad's agents use by default.
const DefaultNomad Nomad = "nomad-workloads"

// ExecSuffix ends the name of an auth method whose tokens expire.
const ExecSuffix = "-exec"

// ExecMethod names the auth method whose tokens expire.
func (n Nomad) ExecMethod() string { return string(n) + ExecSuffix }

// TaskRole names the role for the tasks of a Nomad namespace. No namespace has
// "_" in its name, so two Nomads never share a role.
func (n Nomad) TaskRole(namespace string) string {
	if n == DefaultNomad {
		return "nomad-" + namespace + "-tasks"
	}
	return string(n) + "_" + namespace + "_tasks"
}

// KVPrefix begins the keys that belong to a Nomad namespace.
func (n Nomad) KVPrefix(namespace string) string {
	if n == DefaultNomad {
		return namespace + "/"
	}
	return string(n) + "_" + namespace + "/"
}

// JobKVPrefix begins the keys that belong to one job and its dispatched and periodic
// children: "jobs/NAMESPACE/JOB/" for [DefaultNomad]. It reports false for an ID
// that is no single segment of a path, as that job's keys could be another's.
func (n Nomad) JobKVPrefix(namespace, job string) (prefix string, ok bool) {
	return n.KVPrefix("jobs") + namespace + "/" + job + "/", job != "" && job != "." && job != ".." && !strings.Contains(job, "/")
}

// TaskRule gives each task the [Nomad.TaskRole] of its Nomad namespace.
func (n Nomad) TaskRule(method string) *api.ACLBindingRule {
	return &api.ACLBindingRule{
		AuthMethod: method,
		Selector:   `"nomad_service" not in value`,
		BindType:   api.BindingRuleBindTypeRole,
		BindName:   n.TaskRole("${value.nomad_namespace}"),
	}
}

// JobRule gives a role to the tasks of one job. For a dispatched or periodic job,
// Nomad signs the ID of its parent, so the rule covers those children too.
func JobRule(method, namespace, job, role string) *api.ACLBindingRule {
	rule := TaskRule(method)
	rule.Selector += " and value.nomad_namespace == " + QuoteSelector(namespace) + " and value.nomad_job_id == " + QuoteSelector(job)
	rule.BindName = role
	return rule
}
