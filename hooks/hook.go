package hooks

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// holdLimit is how long Update, Postrun and Destroy keep Nomad waiting. The
// [Node] does the rest in the background.
const holdLimit = 3 * time.Second

// ErrStopped is returned by a first Prerun that a stop cut short, or that came after one.
var ErrStopped = errors.New("the allocation is stopping")

// HookConfig describes the allocation that a [Hook] serves. All fields but KeepReplaced are required.
type HookConfig struct {
	// The hook reads Alloc and Node later on, so they must not be changed.
	Alloc  *api.Allocation
	Node   *api.Node
	Signer widmgr.Signer
	// Publish is handed all of the allocation's tokens whenever they change. It is
	// never called concurrently, and must not call the hook.
	Publish func([]consultoken.Token) error
	// KeepReplaced is [consultoken.Spec.KeepReplaced] for all of the allocation's tokens.
	KeepReplaced bool
}

// Hook owns the Consul tokens of one allocation. Its methods may be called
// concurrently.
type Hook struct {
	node    *Node
	allocID string
	config  HookConfig
	log     hclog.Logger

	// stopping ends at PreKill, and with it any wait in Prerun or Update.
	stopping context.Context
	stop     context.CancelCauseFunc
	// running says that Prerun has succeeded.
	running    atomic.Bool
	identities *signedIdentities

	// mu is never held while Consul or Nomad is asked.
	mu     sync.Mutex
	alloc  *api.Allocation
	keeper *consultoken.Keeper
	closed bool
}

// NewHook returns the hook for an allocation. It does no I/O.
func (n *Node) NewHook(config HookConfig) (*Hook, error) {
	if config.Alloc == nil || config.Alloc.ID == "" || config.Node == nil || config.Signer == nil || config.Publish == nil {
		return nil, errors.New("a Consul hook needs an allocation with an ID, a node, a signer and a publish function")
	}
	h := &Hook{node: n, allocID: config.Alloc.ID, config: config, alloc: config.Alloc, log: n.log.With("alloc_id", config.Alloc.ID)}
	h.identities = &signedIdentities{manager: widmgr.NewManager(config.Alloc, config.Signer, h.log)}
	h.stopping, h.stop = context.WithCancelCause(context.Background())
	return h, nil
}

// Prerun gets and publishes the allocation's tokens. The first time, it is all
// or nothing. After a restart, when an error would kill running tasks, it goes
// on with the tokens in the ledger whatever Consul does.
func (h *Hook) Prerun() error {
	restored := h.node.tokens.Started(h.allocID)
	if restored && h.running.Load() {
		return nil
	}
	if !restored && h.stopping.Err() != nil {
		return ErrStopped
	}
	keeper, err := h.keep()
	if err != nil {
		return err
	}
	if refusal := h.want(keeper); refusal != nil && !restored {
		return refusal
	} else if refusal != nil {
		h.log.Error("going on with the tokens in the ledger", "error", refusal)
	}
	err = keeper.Await(h.stopping)
	h.running.Store(err == nil)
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
	h.mu.Lock()
	if alloc.AllocModifyIndex >= h.alloc.AllocModifyIndex {
		h.alloc = alloc
	}
	keeper := h.keeper
	h.mu.Unlock()
	if keeper == nil || h.stopping.Err() != nil {
		return nil
	}
	refusal := h.want(keeper)
	if !h.running.Load() {
		return refusal
	}
	ctx, cancel := context.WithTimeout(h.stopping, holdLimit)
	defer cancel()
	return errors.Join(refusal, keeper.Await(ctx))
}

// PreKill ends a Prerun or Update that is waiting for Consul. Published tokens
// stay, and are still replaced, for the tasks that drain or run after the stop.
func (h *Hook) PreKill() { h.stop(ErrStopped) }

// Postrun removes the allocation's services, and then logs its tokens out. Work
// that is not done within 3 s is left to the [Node], and is not an error.
func (h *Hook) Postrun() error {
	h.Shutdown()
	return h.tearDown(func(ctx context.Context) error { return h.node.tokens.End(ctx, h.allocID, h.places()...) })
}

// Destroy does what [Hook.Postrun] does. Either may come first, twice, or with no Prerun.
func (h *Hook) Destroy() error { return h.Postrun() }

// Revoke logs the tokens out and leaves the services alone. It is for a caller
// that gives up an allocation which still runs.
func (h *Hook) Revoke() error {
	h.Shutdown()
	return h.tearDown(func(ctx context.Context) error { return h.node.tokens.Revoke(ctx, h.allocID) })
}

// Shutdown stops the hook's work and keeps its tokens, for the next start.
func (h *Hook) Shutdown() {
	h.PreKill()
	h.mu.Lock()
	h.closed = true
	keeper := h.keeper
	h.mu.Unlock()
	if keeper != nil {
		keeper.Close()
	}
	h.identities.manager.Close()
}

// tearDown does not report unfinished clean-up as an error, because Nomad
// before 1.10.5 skips the remaining hooks after an error.
func (h *Hook) tearDown(giveUp func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), holdLimit)
	defer cancel()
	err := giveUp(ctx)
	if errors.Is(err, consultoken.ErrOwed) {
		h.log.Warn("clean-up goes on in the background", "error", err)
		return nil
	}
	return err
}

// want tells the [consultoken.Keeper] what the newest version of the allocation
// needs. Even with an error, that is the tokens for the names that can work,
// and those that it holds for any others.
func (h *Hook) want(keeper *consultoken.Keeper) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	plan, refusal := partialPlan(h.alloc, h.config.Node)
	for _, warning := range plan.Warnings {
		h.log.Warn(warning)
	}
	var want []consultoken.Spec
	planned := map[[2]string]bool{}
	for _, login := range plan.Logins {
		want = append(want, h.node.spec(login, h.alloc, h.config.Node))
		planned[[2]string{login.Task, login.Identity}] = true
	}
	if refusal != nil {
		for _, token := range h.node.tokens.Held(h.allocID) {
			if !planned[[2]string{token.Spec.Task, token.Spec.Identity}] {
				want = append(want, token.Spec)
			}
		}
	}
	for i := range want {
		want[i].KeepReplaced = h.config.KeepReplaced
	}
	h.identities.track(want)
	keeper.Want(want)
	return refusal
}

func (h *Hook) keep() (keeper *consultoken.Keeper, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return nil, ErrStopped
	}
	if h.keeper == nil {
		h.keeper, err = h.node.tokens.Keep(h.allocID, h.identities, h.config.Publish)
	}
	return h.keeper, err
}

// places returns where the job registers services, with or without a token.
func (h *Hook) places() []consulhttp.Tenancy {
	h.mu.Lock()
	defer h.mu.Unlock()
	group, err := taskenv.Group(h.alloc)
	if err != nil {
		return nil // The ledger still knows the places of the tokens.
	}
	var places []consulhttp.Tenancy
	for _, s := range scopesOf(group) {
		for _, service := range s.consulServices() {
			places = append(places, placeOf(h.config.Node, cmp.Or(service.Cluster, s.cluster()), s.namespace()))
		}
	}
	return places
}
