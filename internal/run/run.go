// Package run drives the hook for one allocation of an unmodified Nomad client,
// from outside that client.
package run

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/follow"
	"github.com/consulhook/consulhook/internal/ledger"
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

// runner is the [follow.Host] of the allocation.
type runner struct {
	Options
	tokens *consultoken.Manager
	files  *tokenDir
	// latest is what the hook last published.
	latest atomic.Pointer[[]Published]
	// phase is what Nomad last said. stopWatching ends the reads.
	phase        follow.Phase
	stopWatching context.CancelFunc
}

// Run follows the allocation until it ends or ctx does. It revokes the tokens
// either way, unless ctx ended and a StateDir keeps them for the next start.
func Run(ctx context.Context, options Options) (err error) {
	r := &runner{Options: options}
	if r.AllocID, err = fullID(ctx, r.Nomad, r.AllocID); err != nil {
		return err
	}
	config := hooks.Config{
		Clusters:   map[string]hooks.Cluster{consultoken.DefaultCluster: r.Consul},
		LedgerPath: consultoken.InMemory, KeepUnclaimed: true, CheckEvery: r.CheckEvery, Logger: r.Logger,
	}
	if r.StateDir != "" {
		config.LedgerPath = filepath.Join(r.StateDir, ledger.Name)
	}
	node, err := hooks.Open(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, node.Close()) }()
	r.tokens = node.Manager()
	follower := follow.New(node, r.Nomad, r.Logger)
	for _, id := range node.Allocations() {
		if id != r.AllocID && follower.Allocation(id, nil).Read(ctx).Phase != follow.Ended {
			r.Logger.Warn("keeping the recorded tokens of another allocation, which may still be running", "alloc_id", id)
		}
	}

	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	r.stopWatching = stopWatching
	allocation, earlier := follower.Allocation(r.AllocID, r), r.tokens.Tokens(r.AllocID)
	if err = r.refusal(allocation.Read(ctx), len(earlier) > 0); err == nil {
		r.files, err = openTokenDir(r.TokenDir, earlier)
	}
	if err != nil {
		return errors.Join(err, r.drain(ctx, true))
	}
	defer r.files.close()
	if r.phase == follow.Ended && r.Once {
		err = fmt.Errorf("allocation %s has ended", r.AllocID)
	} else if r.phase != follow.Ended {
		err = r.serve(watching, allocation)
	}
	return errors.Join(err, r.leave(ctx, err != nil))
}

func (r *runner) refusal(first follow.Sighting, inLedger bool) error {
	if first.Phase == follow.Elsewhere {
		return fmt.Errorf("allocation %s is on node %q, but --nomad-data-dir belongs to node %q", r.AllocID, first.Alloc.NodeName, first.Node.Name)
	}
	if errors.Is(first.Err, nomad.ErrUnknownAlloc) && inLedger {
		return nil
	}
	return first.Err
}

// Configure implements [follow.Host].
func (r *runner) Configure(config *hooks.HookConfig) { config.Publish = r.publish }

// Saw implements [follow.Host].
func (r *runner) Saw(seen follow.Sighting) {
	switch {
	case seen.Phase == follow.Unknown:
		return
	case seen.Phase == follow.Stopping:
		r.Logger.Debug("the allocation is stopping", "alloc_id", r.AllocID, "client_status", seen.Alloc.ClientStatus)
	case seen.Phase == follow.Purged && !r.Nomad.KnowsFolders():
		r.stopWatching() // Nothing will show when its tasks have ended.
	case seen.Phase == follow.Purged && r.phase != follow.Purged:
		r.Logger.Info("Nomad has forgotten the allocation; waiting for its tasks to end", "alloc_id", r.AllocID)
	}
	r.phase = seen.Phase
}

// serve gets the tokens, and keeps them until the allocation or ctx ends.
func (r *runner) serve(ctx context.Context, allocation *follow.Allocation) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { allocation.Watch(ctx) })
	hook := allocation.Hook()
	if hook == nil {
		return nil
	}
	defer context.AfterFunc(ctx, hook.PreKill)()
	err := hook.Prerun()
	switch {
	case err == nil:
		err = r.Ready(r.AllocID, *r.latest.Load())
	case errors.Is(err, consultoken.ErrStopped) && !r.Once:
		err = nil
	}
	if err != nil || r.Once {
		r.stopWatching()
	}
	watching.Wait()
	hook.Shutdown()
	return err
}

func (r *runner) publish(tokens []consultoken.Token) error {
	tokens = slices.DeleteFunc(tokens, func(token consultoken.Token) bool { return token.Gone })
	if err := r.files.sync(tokens); err != nil {
		return err
	}
	published := make([]Published, len(tokens))
	for i, token := range tokens {
		published[i] = Published{token, r.files.fileOf(token)}
	}
	r.latest.Store(&published)
	return nil
}

// leave keeps or revokes the tokens of an allocation that has not ended. It leaves its services alone.
func (r *runner) leave(ctx context.Context, failed bool) error {
	running := r.phase == follow.Running || r.phase == follow.Stopping
	switch keep := r.StateDir != "" && !r.Once && (running || ctx.Err() != nil); {
	case r.phase == follow.Ended:
		r.Logger.Info("the allocation has ended; removing its services and tokens", "alloc_id", r.AllocID)
	case keep && (!failed || len(r.tokens.Tokens(r.AllocID)) > 0):
		r.Logger.Info("keeping the tokens for the next start", "alloc_id", r.AllocID)
		return nil
	default:
		r.tokens.Want(r.AllocID, consultoken.Revoke{})
	}
	return errors.Join(r.files.sync(nil), r.drain(ctx, running || r.Once))
}

// drain waits until every logout is done. It has no time limit, unless the
// process is exiting or is asked to.
func (r *runner) drain(ctx context.Context, exiting bool) error {
	if !exiting && (r.tokens.Drain(ctx) == nil || r.StateDir != "") {
		return nil
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), exitWait)
	defer cancel()
	err := r.tokens.Drain(last)
	switch {
	case err == nil:
		return nil
	case r.StateDir != "":
		return fmt.Errorf("%w; the next run with this --state-dir finishes it", err)
	}
	return fmt.Errorf("%w; `consulhook reap` removes the rest once the allocation has ended", err)
}
