// Package run drives the hook for one allocation of an unmodified Nomad client,
// from outside that client.
package run

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
)

// exitWait is how long a process that was asked to exit waits for its logouts.
const exitWait = 20 * time.Second

// Options say what to follow, and how.
type Options struct {
	// AllocID may be a prefix.
	AllocID string
	Nomad   *nomad.Local
	Consul  hooks.Cluster
	// StateDir and TokenDir may be empty.
	StateDir, TokenDir string
	CheckEvery         time.Duration
	Once               bool
	Logger             hclog.Logger
	// Ready is called once, when the allocation has its tokens.
	Ready func(allocID string, tokens []Published) error
}

// Published is a token and its file, if it has one.
type Published struct {
	consultoken.Token
	File string
}

type follower struct {
	Options
	nomadNode *api.Node
	node      *hooks.Node
	files     *tokenDir
	hook      *hooks.Hook
	// latest is what the hook last published.
	latest atomic.Pointer[[]Published]
}

// Run follows the allocation until it ends or ctx does. It revokes the tokens
// either way, unless ctx ended and a StateDir keeps them for the next start.
func Run(ctx context.Context, options Options) (err error) {
	f := &follower{Options: options}
	if f.nomadNode, err = f.Nomad.Node(ctx); err != nil {
		return err
	}
	if f.AllocID, err = f.fullID(ctx, f.AllocID); err != nil {
		return err
	}
	config := hooks.Config{Clusters: map[string]hooks.Cluster{consultoken.DefaultCluster: f.Consul}, CheckEvery: f.CheckEvery, Logger: f.Logger}
	if f.StateDir != "" {
		config.LedgerPath = filepath.Join(f.StateDir, "ledger.db")
	}
	if f.node, err = hooks.Open(config); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.node.Close()) }()

	recorded := f.node.Allocations()
	f.endOthers(ctx, recorded)
	defer func() { f.files.close() }()
	state, err := f.firstLook(ctx, slices.Contains(recorded, f.AllocID))
	if err != nil {
		return errors.Join(err, f.drain(ctx, true))
	}
	defer f.hook.Shutdown()
	if state.fate == running {
		state.fate, err = f.serve(ctx, state.alloc)
	} else if f.Once {
		err = fmt.Errorf("allocation %s has ended", f.AllocID)
	}
	return errors.Join(err, f.leave(ctx, state.fate, err != nil))
}

// endOthers cleans up after the allocations of earlier runs that have ended since.
func (f *follower) endOthers(ctx context.Context, recorded []string) {
	noWait, cancel := context.WithCancel(ctx)
	cancel()
	for _, id := range recorded {
		if id == f.AllocID {
			continue
		}
		alloc, err := f.Nomad.Allocation(ctx, id, 0)
		if err == nil && f.Nomad.HasEnded(alloc) || errors.Is(err, nomad.ErrUnknownAlloc) && !f.Nomad.HasFolder(id) {
			_ = f.node.End(noWait, id) // It goes on in the background, and drain reports it.
		} else {
			f.Logger.Warn("keeping the recorded tokens of another allocation, which may still be running", "alloc_id", id)
		}
	}
}

type firstState struct {
	alloc *api.Allocation
	fate  fate
}

// firstLook reads the allocation and makes its hook.
func (f *follower) firstLook(ctx context.Context, inLedger bool) (state firstState, err error) {
	switch state.alloc, err = f.Nomad.Allocation(ctx, f.AllocID, 0); {
	case errors.Is(err, nomad.ErrUnknownAlloc) && inLedger:
		state = firstState{&api.Allocation{ID: f.AllocID}, forgotten}
	case err != nil:
		return state, err
	case state.alloc.NodeID != f.nomadNode.ID:
		return state, fmt.Errorf("allocation %s is on node %q, but --nomad-data-dir belongs to node %q", f.AllocID, state.alloc.NodeName, f.nomadNode.Name)
	case f.Nomad.HasEnded(state.alloc):
		state.fate = ended
	}
	if f.files, err = openTokenDir(f.TokenDir, f.node.Tokens(f.AllocID)); err != nil {
		return state, err
	}
	f.hook, err = f.node.NewHook(hooks.HookConfig{Alloc: state.alloc, Node: f.nomadNode, Signer: f.Nomad.Signer(state.alloc), Publish: f.publish})
	return state, err
}

func (f *follower) publish(tokens []consultoken.Token) error {
	tokens = slices.DeleteFunc(tokens, func(token consultoken.Token) bool { return token.Gone })
	if err := f.files.sync(tokens); err != nil {
		return err
	}
	f.Logger.Info("published Consul tokens", "alloc_id", f.AllocID, "count", len(tokens))
	published := make([]Published, len(tokens))
	for i, token := range tokens {
		published[i] = Published{token, f.files.fileOf(token)}
	}
	f.latest.Store(&published)
	return nil
}

// leave does what the allocation's fate calls for. It touches services only
// when the tasks are known to have ended.
func (f *follower) leave(ctx context.Context, fate fate, failed bool) error {
	if fate == forgotten {
		f.Logger.Info("Nomad has forgotten the allocation; waiting for its tasks to end", "alloc_id", f.AllocID)
		if f.awaitTasksEnd(ctx) {
			fate = ended
		}
	}
	var err error
	switch keep := f.StateDir != "" && !f.Once && (fate == running || ctx.Err() != nil); {
	case fate == ended:
		f.Logger.Info("the allocation has ended; removing its services and tokens", "alloc_id", f.AllocID)
		err = f.hook.Postrun()
	case keep && (!failed || len(f.node.Tokens(f.AllocID)) > 0):
		f.Logger.Info("keeping the tokens for the next start", "alloc_id", f.AllocID)
		return nil
	default:
		f.Logger.Info("revoking the tokens", "alloc_id", f.AllocID)
		err = f.hook.Revoke()
	}
	return errors.Join(err, f.files.sync(nil), f.drain(ctx, fate == running || f.Once))
}

// drain waits until every logout is done. It has no time limit, unless the
// process is exiting or is asked to.
func (f *follower) drain(ctx context.Context, hurry bool) error {
	if !hurry && (f.node.Drain(ctx) == nil || f.StateDir != "") {
		return nil
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), exitWait)
	defer cancel()
	err := f.node.Drain(last)
	switch {
	case err == nil:
		return nil
	case f.StateDir != "":
		return fmt.Errorf("%w; the next run with this --state-dir finishes it", err)
	}
	return fmt.Errorf("%w; `consulhook reap` removes the rest once the allocation has ended", err)
}
