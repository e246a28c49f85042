// Package consultoken owns Consul ACL tokens from login to logout.
//
// A node has one [Manager], which holds the connections to Consul and the ledger
// (the folder that keeps tokens across restarts). The host, which is the program
// that uses this package, says what an allocation wants with [Manager.Want], and
// may wait for that. One goroutine for each allocation then logs in, publishes
// the tokens, replaces those that expire or are deleted, and logs out at the end.
package consultoken

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

// DefaultCluster names the only Consul cluster that Community Nomad has.
const DefaultCluster = "default"

// Key identifies a token among those of one allocation. It is comparable, and
// safe to log.
type Key struct {
	Cluster string `json:"cluster"`
	// Service is true for a service's token, and false for a task's.
	Service bool `json:"service,omitempty"`
	// Task is empty for a group service.
	Task string `json:"task,omitempty"`
	// Identity is the name of the workload identity.
	Identity string `json:"identity"`
	// Workload is the service's or task's name as written, and Name is that interpolated.
	Workload string `json:"workload"`
	Name     string `json:"name"`
}

// String names the workload as an operator knows it.
func (k Key) String() string {
	switch {
	case !k.Service:
		return fmt.Sprintf("task %q", k.Name)
	case k.Task == "":
		return fmt.Sprintf("service %q", k.Name)
	}
	return fmt.Sprintf("service %q of task %q", k.Name, k.Task)
}

// Spec describes a wanted token.
type Spec struct {
	Key
	AuthMethod string `json:"auth_method"`
	// Partition is the admin partition for login, read and logout.
	Partition string `json:"partition,omitempty"`
	// Namespace is the Consul namespace that the job asks for. The login itself
	// goes to the client's namespace, where the auth method is.
	Namespace string `json:"namespace,omitempty"`
	// Node is the name of the Consul agent's node, where known.
	Node string `json:"node,omitempty"`
	Instance
	Stamp Stamp `json:"stamp"`
}

// Instance describes a service as Nomad registers it. It is zero for a task. An
// in-place update can change it while the [Key], and so the token, stays.
type Instance struct {
	// ID is the service's ID in Consul.
	ID string `json:"instance,omitempty"`
	// Port is the label of its port.
	Port string `json:"port,omitempty"`
	// ForTask is the task that a group service names, if any.
	ForTask string `json:"for_task,omitempty"`
}

// Token is a Consul ACL token that a login gave.
type Token struct {
	Spec       Spec          `json:"spec"`
	AccessorID string        `json:"accessor_id"`
	Secret     redact.Secret `json:"-"`
	// Namespace and Partition are where Consul put the token.
	Namespace string `json:"namespace,omitempty"`
	Partition string `json:"partition,omitempty"`
	// Expires is on this machine's clock, and zero for a token without a TTL.
	Expires time.Time `json:"expires,omitzero"`
	// RenewAt is when a token with a TTL is replaced.
	RenewAt time.Time `json:"renew_at,omitzero"`
	// Gone says that Consul no longer has the token.
	Gone bool `json:"gone,omitempty"`
}

func (t Token) tenancy() consulhttp.Tenancy {
	return consulhttp.Tenancy{
		Cluster:   t.Spec.Cluster,
		Partition: t.Spec.Partition,
		Namespace: cmp.Or(t.Spec.Namespace, t.Namespace),
		Node:      t.Spec.Node,
	}
}

// JWTSource supplies the JWTs that are exchanged for tokens. Its methods are
// called concurrently.
type JWTSource interface {
	// JWT returns the workload's JWT. An error is retried unless it is [Permanent].
	JWT(ctx context.Context, key Key) (redact.Secret, error)
	// Expired says that Consul found the JWT expired, so the next should be newer.
	Expired(key Key, jwt redact.Secret)
}
