// Package hooks gives a Nomad allocation its Consul tokens, and takes them back.
//
// [Wanted] says which logins an allocation wants. A [Hook] makes them and keeps
// them, and on teardown removes the allocation's services and then its tokens.
// Hooks are cheap values made from the one [Node] of a Nomad client, and
// [NewNomadHook] gives one the methods that the client looks for.
package hooks

import (
	"cmp"
	"context"
	"net/http"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
)

// DefaultAuthMethod is the auth method that Nomad uses unless told otherwise.
const DefaultAuthMethod = "nomad-workloads"

// Cluster is one Consul cluster, as a consul block of Nomad's agent describes it.
type Cluster struct {
	// Config holds the address and the agent's token.
	Config *consulapi.Config
	// The auth methods default to [DefaultAuthMethod].
	ServiceAuthMethod string
	TaskAuthMethod    string
}

// Config configures a [Node]. Only Clusters is required; the other fields are
// those of [consultoken.Config], with the same defaults.
type Config struct {
	Clusters    map[string]Cluster
	LedgerPath  string
	MaxInFlight int
	Budget      time.Duration
	CheckEvery  time.Duration
	OnEvent     func(consultoken.Event)
	Logger      hclog.Logger
}

// Node is what the hooks of one Nomad client share: the ledger, the connections
// to Consul, and the clean-up that outlives an allocation.
type Node struct {
	tokens   *consultoken.Manager
	clusters map[string]Cluster
	log      hclog.Logger
}

// Open reads the ledger, the file that keeps tokens across restarts, and
// resumes any unfinished clean-up that it records.
func Open(config Config) (*Node, error) {
	n := &Node{clusters: map[string]Cluster{}, log: cmp.Or(config.Logger, hclog.NewNullLogger())}
	clients := map[string]*consulapi.Config{}
	for name, cluster := range config.Clusters {
		n.clusters[name], clients[name] = cluster, cluster.Config
	}
	var err error
	n.tokens, err = consultoken.Open(consultoken.Config{
		Clusters:    clients,
		LedgerPath:  config.LedgerPath,
		MaxInFlight: config.MaxInFlight,
		Budget:      config.Budget,
		CheckEvery:  config.CheckEvery,
		Services:    instances{},
		OnEvent:     config.OnEvent,
		Logger:      n.log,
	})
	if err != nil {
		return nil, err
	}
	return n, nil
}

// Transport returns what to put under Nomad's Consul client for a cluster, in the
// place of next. It sends each service and check registration with the current token
// for that name, and repeats the registration when that token is replaced.
// Without it, a service's health in the catalog freezes once its first token is gone.
func (n *Node) Transport(cluster string, next http.RoundTripper) http.RoundTripper {
	return n.tokens.Transport(consultoken.TransportConfig{Cluster: cluster, Next: cmp.Or(next, http.DefaultTransport), Allocation: InstanceAllocation})
}

// Manager returns the manager of the node's tokens, for a program such as the
// proxy, which answers Nomad's own calls to Consul.
func (n *Node) Manager() *consultoken.Manager { return n.tokens }

// Allocations returns the IDs of the allocations that have tokens or unfinished
// clean-up, sorted.
func (n *Node) Allocations() []string { return n.tokens.Allocations() }

// Tokens returns the tokens that are held for an allocation, oldest first.
func (n *Node) Tokens(allocID string) []consultoken.Token { return n.tokens.Held(allocID) }

// End cleans up after an allocation that has ended and will get no [Hook], from
// what the ledger knows of it. It waits until ctx ends; see [consultoken.ErrOwed].
func (n *Node) End(ctx context.Context, allocID string) error { return n.tokens.End(ctx, allocID) }

// Drain waits until all clean-up has finished, or ctx ends.
func (n *Node) Drain(ctx context.Context) error { return n.tokens.Drain(ctx) }

// Close stops all work and keeps all tokens. Call it after the hooks' Shutdown.
func (n *Node) Close() error { return n.tokens.Close() }

func (n *Node) spec(login Login, alloc *api.Allocation, node *api.Node) consultoken.Spec {
	cluster := n.clusters[login.Cluster]
	where := placeOf(node, login.Cluster, login.Namespace)
	spec := consultoken.Spec{
		Key:        login.Key(),
		AuthMethod: cmp.Or(cluster.TaskAuthMethod, DefaultAuthMethod),
		Partition:  where.Partition,
		Namespace:  where.Namespace,
		Node:       where.Node,
		Instance:   login.Instance,
		Port:       login.Port,
		Stamp:      consultoken.Stamp{AllocID: alloc.ID, NodeID: cmp.Or(alloc.NodeID, node.ID), JobID: alloc.JobID, Namespace: alloc.Namespace},
	}
	if spec.Service {
		spec.AuthMethod = cmp.Or(cluster.ServiceAuthMethod, DefaultAuthMethod)
	}
	if alloc.Job.Region != nil {
		spec.Stamp.Region = *alloc.Job.Region
	}
	return spec
}

// placeOf reads what Nomad has found out about a cluster's agent on this node.
func placeOf(node *api.Node, cluster, namespace string) consulhttp.Tenancy {
	place := consulhttp.Tenancy{Cluster: cluster, Namespace: namespace}
	if cluster == consultoken.DefaultCluster {
		place.Partition, place.Node = node.Attributes["consul.partition"], node.Attributes["unique.consul.name"]
	} else {
		place.Partition = cmp.Or(node.Attributes["consul."+cluster+".partition"], node.Attributes["consul.partition"])
		place.Node = node.Attributes["unique.consul."+cluster+".name"]
	}
	return place
}
