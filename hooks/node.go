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
	"errors"
	"net/http"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/services"
	"github.com/consulhook/consulhook/internal/transport"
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

// Config configures a [Node]. Only LedgerPath is required.
type Config struct {
	// Clusters is for a host that has no Consul client of Nomad's to give to [Node.Attach].
	Clusters map[string]Cluster
	// KeepUnclaimed is for a host that finds out by itself which allocations have ended.
	// Otherwise the node ends those in the ledger that get no hook when the client starts.
	KeepUnclaimed bool

	// The rest are those of [consultoken.Config], with the same defaults.
	LedgerPath  string
	MaxInFlight int
	Budget      time.Duration
	CheckEvery  time.Duration
	SwapDeleted bool
	OnEvent     func(consultoken.Event)
	Logger      hclog.Logger
}

// Node is what the hooks of one Nomad client share: the ledger, the connections
// to Consul, and the clean-up that outlives an allocation.
//
// An agent that is no client has a nil Node, on which Attach, Close and [NewNomadHook] do nothing.
type Node struct {
	tokens    *consultoken.Manager
	unclaimed unclaimed
	log       hclog.Logger

	mu       sync.Mutex
	clusters map[string]Cluster
}

// Open reads the ledger, the folder that keeps tokens across restarts, and
// resumes any unfinished clean-up that it records.
func Open(config Config) (_ *Node, err error) {
	n := &Node{clusters: map[string]Cluster{}, log: cmp.Or(config.Logger, hclog.NewNullLogger())}
	n.tokens, err = consultoken.Open(consultoken.Config{
		LedgerPath: config.LedgerPath, MaxInFlight: config.MaxInFlight, Budget: config.Budget, CheckEvery: config.CheckEvery,
		SwapDeleted: config.SwapDeleted, Services: services.Agent{}, OnEvent: config.OnEvent, Logger: n.log,
	})
	if err != nil {
		return nil, err
	}
	for name, cluster := range config.Clusters {
		if err := n.add(name, cluster); err != nil {
			return nil, errors.Join(err, n.Close())
		}
	}
	if !config.KeepUnclaimed {
		n.unclaimed.watch(n)
	}
	return n, nil
}

// Attach adds a Consul cluster, and puts the node's [Node.Transport] under the Consul
// client that was made from config. Call it after consul/api's NewClient, before that client is used.
func (n *Node) Attach(cluster string, config *consulapi.Config, serviceAuthMethod, taskAuthMethod string) error {
	if n == nil {
		return nil
	}
	if config == nil || config.HttpClient == nil {
		return errors.New("Attach needs the settings that consul/api's NewClient has filled in, so call it after that")
	}
	if err := n.add(cluster, Cluster{config, serviceAuthMethod, taskAuthMethod}); err != nil {
		return err
	}
	config.HttpClient.Transport = n.Transport(cluster, config.HttpClient.Transport)
	return nil
}

func (n *Node) add(name string, cluster Cluster) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.tokens.AddCluster(name, cluster.Config); err != nil {
		return err
	}
	n.clusters[name] = cluster
	return nil
}

// Transport returns what to put under Nomad's Consul client for a cluster, in the
// place of next. It sends each service and check registration with the current token
// for that name, and repeats the registration when that token is replaced.
// Without it, a service's health in the catalog freezes once its first token is gone.
func (n *Node) Transport(cluster string, next http.RoundTripper) http.RoundTripper {
	return &transport.Transport{Tokens: n.tokens, Cluster: cluster, Next: cmp.Or(next, http.DefaultTransport)}
}

// Manager returns the manager of the node's tokens.
func (n *Node) Manager() *consultoken.Manager { return n.tokens }

// Allocations returns the IDs of the allocations that have tokens or unfinished
// clean-up, sorted.
func (n *Node) Allocations() (allocIDs []string) {
	for _, status := range n.tokens.Statuses() {
		allocIDs = append(allocIDs, status.ID)
	}
	return allocIDs
}

// End cleans up after an allocation that has ended and has no [Hook], from what the
// ledger knows of it. It waits until ctx ends; see [consultoken.ErrCleanUpPending].
func (n *Node) End(ctx context.Context, allocID string) error {
	return n.tokens.Want(allocID, consultoken.End{})(ctx)
}

// Tokens returns the tokens that are held for an allocation, oldest first.
func (n *Node) Tokens(allocID string) []consultoken.Token { return n.tokens.Tokens(allocID) }

// Drain waits until all clean-up has finished, or ctx ends.
func (n *Node) Drain(ctx context.Context) error { return n.tokens.Drain(ctx) }

// Close stops all work and keeps all tokens. Call it after the hooks' Shutdown.
func (n *Node) Close() error {
	if n == nil {
		return nil
	}
	n.unclaimed.stop()
	return n.tokens.Close()
}

func (n *Node) spec(login Login, alloc *api.Allocation, node *api.Node) consultoken.Spec {
	n.mu.Lock()
	cluster := n.clusters[login.Cluster]
	n.mu.Unlock()
	where := tenancyOf(node, login.Cluster, login.Namespace)
	spec := consultoken.Spec{
		Key:        login.Key(),
		AuthMethod: cmp.Or(cluster.TaskAuthMethod, DefaultAuthMethod),
		Partition:  where.Partition,
		Namespace:  where.Namespace,
		Node:       where.Node,
		Instance:   consultoken.Instance{ID: login.Instance, Port: login.Port, ForTask: login.ForTask},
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

// tenancyOf reads what Nomad has found out about a cluster's agent on this node.
func tenancyOf(node *api.Node, cluster, namespace string) consulhttp.Tenancy {
	tenancy := consulhttp.Tenancy{Cluster: cluster, Namespace: namespace}
	if cluster == consultoken.DefaultCluster {
		tenancy.Partition, tenancy.Node = node.Attributes["consul.partition"], node.Attributes["unique.consul.name"]
	} else {
		tenancy.Partition = cmp.Or(node.Attributes["consul."+cluster+".partition"], node.Attributes["consul.partition"])
		tenancy.Node = node.Attributes["unique.consul."+cluster+".name"]
	}
	return tenancy
}
