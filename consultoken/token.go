// Package consultoken owns Consul ACL tokens from login to logout.
//
// One [Manager] for each node holds the connections and the ledger (the file
// that keeps tokens across restarts), and runs one goroutine for each
// allocation that has work to do. A [Keeper] tells that goroutine which tokens
// are wanted. It logs in for them, publishes them, and replaces those that
// expire or vanish, until [Manager.End] is called. A token that still has to be
// logged out is called owed. The host is the program that uses this package.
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
	Cluster string
	// Service is true for a service's token, and false for a task's.
	Service bool
	// Task is empty for a group service.
	Task string
	// Identity is the name of the workload identity.
	Identity string
	// Workload is the service's or task's name as written, and Name is that interpolated.
	Workload string
	Name     string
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
	AuthMethod string
	// Partition is the admin partition for login, read and logout.
	Partition string
	// Namespace is the Consul namespace that the job asks for. The login itself
	// goes to the client's namespace, where the auth method is.
	Namespace string
	// Node is the name of the Consul agent's node, where known.
	Node string
	// Instance is the ID under which the service is registered, and Port the
	// label of its port. Both are empty for a task.
	Instance string
	Port     string
	Stamp    Stamp
	// KeepReplaced is for a host that may go on using a token after it was handed
	// the next. A replaced token then stays until it expires or the allocation ends.
	KeepReplaced bool
}

// Token is a Consul ACL token that a login gave.
type Token struct {
	Spec       Spec
	AccessorID string
	Secret     redact.Secret
	// Namespace and Partition are where Consul put the token.
	Namespace string
	Partition string
	// Expires is on this machine's clock, and zero for a token without a TTL.
	Expires time.Time
	// Gone says that Consul no longer has the token, and that no login has replaced it yet.
	Gone bool

	order   uint64
	renewAt time.Time
}

func (t Token) place() consulhttp.Tenancy {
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

// Services knows the service instances that depend on an allocation's tokens.
type Services interface {
	// Registered reports whether the agent holds an instance.
	Registered(ctx context.Context, client *Client, place consulhttp.Tenancy, instance string) (bool, error)
	// RemoveGhost takes an instance that the agent no longer holds out of the catalog.
	RemoveGhost(ctx context.Context, client *Client, place consulhttp.Tenancy, instance string) error
	// Remove takes all of an allocation's instances away. An error makes the
	// [Manager] try again, unless it is [Permanent].
	Remove(ctx context.Context, client *Client, allocID string, place consulhttp.Tenancy) error
}

// InstanceRemover is a [Services] that can use the IDs of the instances that the
// allocation has tokens for. The [Manager] calls RemoveInstances in the place of Remove.
type InstanceRemover interface {
	RemoveInstances(ctx context.Context, client *Client, allocID string, place consulhttp.Tenancy, known []string) error
}

// noServices is the [Services] of a host that registers none.
type noServices struct{}

func (noServices) Registered(context.Context, *Client, consulhttp.Tenancy, string) (bool, error) {
	return false, nil
}

func (noServices) RemoveGhost(context.Context, *Client, consulhttp.Tenancy, string) error { return nil }

func (noServices) Remove(context.Context, *Client, string, consulhttp.Tenancy) error { return nil }
