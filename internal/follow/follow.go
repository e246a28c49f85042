// Package follow follows an allocation from outside the Nomad client that runs it,
// and calls its hook as that client would. It is for `proxy` and `run`.
package follow

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/widmgr"
)

// Nomad is the client on this machine, as [nomad.Local] reads it.
type Nomad interface {
	Allocation(ctx context.Context, id string, index uint64) (*api.Allocation, error)
	Node(ctx context.Context) (*api.Node, error)
	Signer(*api.Allocation) widmgr.Signer
	KnowsFolders() bool
	HasFolder(id string) bool
}

// Follower is what the followed allocations of one node share.
type Follower struct {
	node  *hooks.Node
	nomad Nomad
	log   hclog.Logger
	// lastNode lets allocations share one copy of the node for as long as it does not change.
	lastNode atomic.Pointer[api.Node]
	// pollRate and polling limit the reads that nobody waits for.
	pollRate *rate.Limiter
	polling  chan struct{}
	warn     rate.Sometimes
}

// New returns a follower that has yet to follow any allocation.
func New(node *hooks.Node, nomad Nomad, log hclog.Logger) *Follower {
	return &Follower{
		node: node, nomad: nomad, log: log, warn: rate.Sometimes{Interval: time.Minute},
		pollRate: rate.NewLimiter(pollsPerSecond, pollsPerSecond), polling: make(chan struct{}, pollsAtOnce),
	}
}

// Host is the command that an allocation is followed for. Its methods are never called concurrently.
type Host interface {
	// Configure completes the settings of the allocation's hook.
	Configure(*hooks.HookConfig)
	// Saw comes after each read, once the hook has been told.
	Saw(Sighting)
}

// Sighting is the result of one read.
type Sighting struct {
	Phase Phase
	// Alloc and Node are set unless Err is.
	Alloc *api.Allocation
	Node  *api.Node
	Err   error
}

// Allocation follows one allocation. It is safe for concurrent use.
type Allocation struct {
	ID       string
	follower *Follower
	host     Host
	// hints carries whether a change is likely, or only a start under way.
	hints chan bool
	hook  atomic.Pointer[hooks.Hook]
	// nomadNode is the node as it was when the hook was made.
	nomadNode atomic.Pointer[api.Node]
	failing   atomic.Pointer[Failure]

	// mu lets one read at a time tell the hook and the host.
	mu    sync.Mutex
	index uint64
	// over says that there is nothing left to follow.
	over bool
}

// Failure says since when, and why, Nomad cannot be read.
type Failure struct {
	Since time.Time
	Err   error
}

var errOver = errors.New("the allocation is no longer followed")

// Allocation does no I/O. With a nil host, the allocation gets no hook, but its end is still acted on.
func (f *Follower) Allocation(id string, host Host) *Allocation {
	return &Allocation{ID: id, follower: f, host: host, hints: make(chan bool, 4)}
}

// Hook returns the allocation's hook, or nil if it has not been seen to run.
func (a *Allocation) Hook() *hooks.Hook { return a.hook.Load() }

// Failure returns nil unless the last read failed.
func (a *Allocation) Failure() *Failure { return a.failing.Load() }

// Read reads the allocation from Nomad now, and acts on what it finds.
func (a *Allocation) Read(ctx context.Context) Sighting {
	defer a.hint(false)
	seen, _ := a.act(a.look(ctx, 0), false)
	return seen
}

func (a *Allocation) look(ctx context.Context, index uint64) (seen Sighting) {
	f := a.follower
	var reading errgroup.Group
	if seen.Node = a.nomadNode.Load(); seen.Node == nil {
		reading.Go(func() (err error) {
			seen.Node, err = f.nomad.Node(ctx)
			return err
		})
	}
	seen.Alloc, seen.Err = f.nomad.Allocation(ctx, a.ID, index)
	seen.Err = cmp.Or(seen.Err, reading.Wait())
	return seen
}

// act tells the hook and the host of a read. If mayQuit is set, it gives up an
// allocation for which nothing is held, unless only an error hides that it runs here.
func (a *Allocation) act(seen Sighting, mayQuit bool) (_ Sighting, over bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	status, recorded := a.follower.node.Manager().Status(a.ID)
	facts := a.factsOf(seen, status, recorded)
	seen.Phase = facts.phase()
	if a.over {
		if seen.Phase != Ended {
			seen = Sighting{Err: errOver}
		}
		return seen, true
	}
	switch seen.Phase {
	case Running, Stopping:
		if seen.Err = a.update(seen); seen.Err != nil {
			seen.Phase = Unknown
		}
	case Ended:
		a.end(seen, status, recorded)
	}
	if hook := a.Hook(); hook != nil && (seen.Phase == Stopping || seen.Phase == Purged) {
		hook.PreKill()
	}
	if seen.Phase != Unknown {
		a.failing.Store(nil)
	} else if before := a.failing.Swap(&Failure{time.Now(), seen.Err}); before != nil {
		a.failing.Store(&Failure{before.Since, seen.Err})
	}
	if a.host != nil {
		a.host.Saw(seen)
	}
	mayRunHere := seen.Phase == Unknown && facts.folder == folderPresent
	a.over = seen.Phase == Ended || mayQuit && a.Hook() == nil && !recorded && !mayRunHere
	return seen, a.over
}

func (a *Allocation) factsOf(seen Sighting, status consultoken.Status, recorded bool) facts {
	f := facts{alloc: seen.Alloc, err: seen.Err, recorded: recorded}
	if seen.Err == nil {
		f.nodeID = seen.Node.ID
	}
	if nomad := a.follower.nomad; nomad.HasFolder(a.ID) {
		f.folder = folderPresent
	} else if nomad.KnowsFolders() {
		f.folder = folderGone
	}
	f.loggedOut = slices.ContainsFunc(status.Tokens, func(t consultoken.TokenStatus) bool { return t.Issued }) &&
		!slices.ContainsFunc(status.Tokens, func(t consultoken.TokenStatus) bool {
			return t.Issued && t.State != consultoken.StateLoggedOut && t.State != consultoken.StateLogoutPending
		})
	return f
}

// update makes the hook, or tells it of an in-place update.
func (a *Allocation) update(seen Sighting) error {
	f, hook, newer := a.follower, a.Hook(), seen.Alloc.AllocModifyIndex > a.index
	a.index = max(a.index, seen.Alloc.AllocModifyIndex)
	if hook != nil && newer && seen.Phase == Running {
		if err := hook.Update(seen.Alloc); err != nil {
			f.log.Warn("an in-place update is missing tokens", "alloc_id", a.ID, "error", err)
		}
	}
	if hook != nil || a.host == nil {
		return nil
	}
	node := seen.Node
	if last := f.lastNode.Load(); last != nil && last.ID == node.ID && last.ModifyIndex == node.ModifyIndex {
		node = last
	}
	f.lastNode.Store(node)
	config := hooks.HookConfig{Alloc: seen.Alloc, Node: node, Signer: f.nomad.Signer(seen.Alloc)}
	a.host.Configure(&config)
	hook, err := f.node.NewHook(config)
	if err == nil {
		a.nomadNode.Store(node)
		a.hook.Store(hook)
	}
	return err
}

// end starts the clean-up, which the node goes on with until it is done.
func (a *Allocation) end(seen Sighting, status consultoken.Status, recorded bool) {
	f := a.follower
	if recorded {
		f.log.Debug("the allocation has ended; removing its services and tokens", "alloc_id", a.ID)
	}
	var want consultoken.Want = consultoken.End{}
	switch hook := a.Hook(); {
	case hook != nil:
		if err := hook.Postrun(); err != nil {
			f.log.Error("could not clean up", "alloc_id", a.ID, "error", err)
		}
		return
	case seen.Err == nil:
		want = consultoken.End{Tenancies: hooks.Tenancies(seen.Alloc, seen.Node)}
	case slices.ContainsFunc(status.Tokens, func(t consultoken.TokenStatus) bool { return t.Issued }):
		// Neither a fallback's token nor one that is logged out says where its service is.
		want = consultoken.End{Tenancies: []consulhttp.Tenancy{{Cluster: consultoken.DefaultCluster}}}
	case !status.Started && len(status.Tokens) == 0:
		// Nothing says that it was ever on this node, so its services are left alone.
		want = consultoken.Revoke{}
	}
	f.node.Manager().Want(a.ID, want)
}
