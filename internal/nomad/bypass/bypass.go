// Package bypass finds the workloads of a job that send their Consul token past
// the proxy. A workload keeps its first token, and only the proxy swaps that for
// the current one, so these are cut off when an auth method's MaxTokenTTL runs out.
package bypass

import (
	"fmt"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// Node is what is known of the node that runs the job. Its zero value is a node with no proxy.
type Node struct {
	// Proxy and ProxyGRPC are the proxy's --listen and --grpc-listen, if it has them.
	Proxy, ProxyGRPC string
	// NomadGRPC is grpc_address in Nomad's consul block: empty if it is not set, and nil if it could not be read.
	NomadGRPC *string
}

// Kind is what a workload is.
type Kind string

// The kinds.
const (
	Sidecar Kind = "sidecar"
	Gateway Kind = "gateway"
	Task    Kind = "task"
)

// Workload is a task whose token does not, or may not, go through the proxy.
type Workload struct {
	Group, Task string
	Kind        Kind
	// Reason completes the sentence "The workload would be cut off, since ...".
	// Fix says how to route it through the proxy.
	Reason, Fix string
	// Unsure says that it depends on something that is not known, which Reason names.
	Unsure bool
}

// String names the workload, such as `gateway "connect-ingress-door" of group "edge"`.
func (w Workload) String() string { return fmt.Sprintf("%s %q of group %q", w.Kind, w.Task, w.Group) }

// Find returns the job's workloads that go past the proxy, in the job's order. The
// job must be as Nomad's servers store it, with Connect's tasks and the implicit
// identities; submit.Register makes a job file so. What a program does without
// its job showing it cannot be found. It takes the address in Nomad's consul block
// to be the proxy's, so it never lists what Nomad itself sends for a template or a check.
func Find(job *api.Job, node Node) (found []Workload) {
	for _, group := range job.TaskGroups {
		found = append(found, InGroup(group, node)...)
	}
	return found
}

// InGroup is [Find] for one group, such as that of an allocation.
func InGroup(group *api.TaskGroup, node Node) (found []Workload) {
	for _, task := range group.Tasks {
		w := Workload{Task: task.Name, Kind: kindOf(task)}
		if group.Name != nil {
			w.Group = *group.Name
		}
		route := node.ofEnvoy
		if w.Kind == Task {
			route = node.ofTask
		}
		if v := route(group, task); v != throughProxy {
			w.Reason, w.Fix, w.Unsure = v.reason, v.fix, v.unsure
			found = append(found, w)
		}
	}
	return found
}

// verdict says why a token goes past the proxy.
type verdict struct {
	reason, fix string
	unsure      bool
}

var throughProxy verdict

func kindOf(task *api.Task) Kind {
	switch role, _, _ := strings.Cut(task.Kind, ":"); role {
	case "connect-proxy":
		return Sidecar
	case "connect-ingress", "connect-terminating", "connect-mesh":
		return Gateway
	}
	return Task
}

// hostNetwork reports whether the group shares its node's network.
func hostNetwork(group *api.TaskGroup) bool {
	return len(group.Networks) == 0 || group.Networks[0].Mode == "" || group.Networks[0].Mode == "host"
}
