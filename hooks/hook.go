package hooks

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// holdLimit is how long Nomad is kept waiting for anything but a start. The [Node] does the rest in the background.
const holdLimit = 3 * time.Second

// HookConfig describes the allocation that a [Hook] serves. Alloc, Node and Signer are required.
type HookConfig struct {
	Alloc *api.Allocation
	// The hook reads Node later on, so it must not be changed.
	Node   *api.Node
	Signer widmgr.Signer
	// These are those of [consultoken.Claim]. Publish must not call the hook.
	Publish      func([]consultoken.Token) error
	KeepReplaced bool
	OnDemand     bool
}

// Hook tells the node what one allocation wants, at each step of its life. Its
// methods may be called concurrently.
type Hook struct {
	node       *Node
	allocID    string
	nomadNode  *api.Node
	onDemand   bool
	identities *signedIdentities
	log        hclog.Logger

	// mu guards what is kept of the allocation's newest version. It is never held while Consul or Nomad is asked.
	mu        sync.Mutex
	index     uint64
	refusal   error
	tenancies []consulhttp.Tenancy
}

// NewHook returns the hook for an allocation, in the place of any earlier one. It does no I/O.
func (n *Node) NewHook(config HookConfig) (*Hook, error) {
	if config.Alloc == nil || config.Alloc.ID == "" || config.Node == nil || config.Signer == nil {
		return nil, errors.New("a Consul hook needs an allocation with an ID, a node and a signer")
	}
	h := &Hook{node: n, allocID: config.Alloc.ID, nomadNode: config.Node, onDemand: config.OnDemand, log: n.log.With("alloc_id", config.Alloc.ID)}
	h.identities = &signedIdentities{manager: widmgr.NewManager(config.Alloc, config.Signer, h.log)}
	n.unclaimed.claim(h.allocID)
	claim := consultoken.Claim{JWTs: h.identities, Publish: config.Publish, KeepReplaced: config.KeepReplaced, OnDemand: config.OnDemand}
	if err := h.want(claim)(context.Background()); err != nil {
		return nil, err
	}
	_, _ = h.plan(config.Alloc) // Prerun reports a refusal.
	return h, nil
}

func (h *Hook) want(want consultoken.Want) consultoken.Wait {
	return h.node.tokens.Want(h.allocID, want)
}

// Prerun gets and publishes the allocation's tokens. The first time, it is all
// or nothing. After a restart, when an error would kill running tasks, it goes
// on with the tokens in the ledger whatever Consul does.
func (h *Hook) Prerun() error {
	h.node.unclaimed.restored()
	h.mu.Lock()
	refusal := h.refusal
	h.mu.Unlock()
	if refusal != nil {
		if status, _ := h.node.tokens.Status(h.allocID); !status.Started {
			return refusal
		}
		h.log.Error("going on with the tokens in the ledger", "error", refusal)
	}
	err := h.want(consultoken.Start{})(context.Background())
	if err != nil && !errors.Is(err, consultoken.ErrStopped) {
		_ = briefly(func(ctx context.Context) error { return h.node.tokens.Drain(ctx, h.allocID) }) // The logouts go on.
	}
	return err
}

// Update follows an in-place update. New names get tokens, the others keep
// theirs, and a dropped service's token is logged out once the service is
// deregistered. An error takes no token away, and the hook goes on trying.
//
// Nomad cannot stop the allocation while Update runs. So Update never waits for a
// Prerun, and waits at most 3 s for Consul; see [consultoken.ErrStillTrying].
func (h *Hook) Update(alloc *api.Allocation) error {
	if alloc == nil || alloc.ID != h.allocID {
		return errors.New("the update is not for this hook's allocation")
	}
	wait, refusal := h.plan(alloc)
	return errors.Join(refusal, briefly(wait))
}

// PreKill ends a Prerun or Update that is waiting for Consul. Published tokens
// stay, and are still replaced, for the tasks that drain or run after the stop.
func (h *Hook) PreKill() { h.want(consultoken.Stop{}) }

// Postrun removes the allocation's services, and then logs its tokens out. Work
// that is not done within 3 s is left to the [Node], and is not an error.
func (h *Hook) Postrun() error {
	h.Shutdown()
	h.mu.Lock()
	wait := h.want(consultoken.End{Tenancies: h.tenancies})
	h.mu.Unlock()
	err := briefly(wait)
	if errors.Is(err, consultoken.ErrCleanUpPending) {
		// Nomad before 1.10.5 skips the remaining hooks after an error.
		h.log.Warn("clean-up goes on in the background", "error", err)
		return nil
	}
	return err
}

// Destroy does what [Hook.Postrun] does. Either may come first, twice, or with no Prerun.
func (h *Hook) Destroy() error { return h.Postrun() }

// Shutdown stops the hook's work and keeps its tokens, for the next start.
func (h *Hook) Shutdown() {
	_ = h.want(consultoken.Pause{})(context.Background()) // A closed node has done so itself.
	h.identities.manager.Close()
}

// plan tells the node what an allocation needs, unless it knows a newer version. Even with a
// refusal, that is the tokens for the names that can work, and those that it holds for any others.
func (h *Hook) plan(alloc *api.Allocation) (consultoken.Wait, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if alloc.AllocModifyIndex < h.index {
		return func(context.Context) error { return nil }, nil
	}
	var plan Plan
	plan, h.refusal = partialPlan(alloc, h.nomadNode)
	h.index, h.tenancies = alloc.AllocModifyIndex, Tenancies(alloc, h.nomadNode)
	for _, warning := range plan.Warnings {
		h.log.Warn(warning)
	}
	var specs []consultoken.Spec
	planned := map[[2]string]Login{}
	for _, login := range plan.Logins {
		specs = append(specs, h.node.spec(login, alloc, h.nomadNode))
		planned[[2]string{login.Task, login.Identity}] = login
	}
	for _, token := range h.node.tokens.Tokens(h.allocID) {
		login, isPlanned := planned[[2]string{token.Spec.Task, token.Spec.Identity}]
		if h.refusal != nil && !isPlanned || h.hasOlderName(login, token) {
			specs = append(specs, token.Spec)
		}
	}
	h.identities.track(specs)
	return h.want(consultoken.Update{Specs: specs}), h.refusal
}

// hasOlderName is for a host outside Nomad, whose restart may find the node changed. Nomad
// has not restarted, and keeps a service under the name that the node gave it before.
func (h *Hook) hasOlderName(login Login, token consultoken.Token) bool {
	if !h.onDemand || login.Name == token.Spec.Name || !login.DependsOnNode() {
		return false
	}
	status, _ := h.node.tokens.Status(h.allocID)
	return slices.Contains(status.Instances, token.Spec.ID)
}

func briefly(wait consultoken.Wait) error {
	ctx, cancel := context.WithTimeout(context.Background(), holdLimit)
	defer cancel()
	return wait(ctx)
}

// Tenancies returns where an allocation's job registers services, with or without a token.
func Tenancies(alloc *api.Allocation, node *api.Node) (tenancies []consulhttp.Tenancy) {
	group, err := taskenv.Group(alloc)
	if err != nil {
		return nil // The ledger still knows those of the tokens.
	}
	for _, s := range scopesOf(group) {
		for _, service := range s.consulServices() {
			tenancies = append(tenancies, tenancyOf(node, cmp.Or(service.Cluster, s.cluster()), s.namespace()))
		}
	}
	return slices.Compact(tenancies)
}
