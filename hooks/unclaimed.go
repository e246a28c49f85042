package hooks

import (
	"sync"
	"time"

	"github.com/consulhook/consulhook/consultoken"
)

// A Nomad client makes the hooks of all allocations that it restores, and only then
// runs any. So after the first Prerun, an allocation that has no hook is lost to the client.
const (
	// afterRestore lets Nomad's servers send such an allocation again first, so that it keeps its tokens.
	afterRestore = 30 * time.Second
	// withoutHooks is for a client that has no allocation left. Nomad itself gives
	// up on the services of allocations that it does not know after one minute.
	withoutHooks = 10 * time.Minute
)

// unclaimed ends the allocations in the ledger that get no hook.
type unclaimed struct {
	mu       sync.Mutex
	allocIDs map[string]bool
	timer    *time.Timer
	// sure says that the client has restored all that it will.
	sure bool
}

func (u *unclaimed) watch(n *Node) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.allocIDs = map[string]bool{}
	for _, allocID := range n.Allocations() {
		u.allocIDs[allocID] = true
	}
	u.timer = time.AfterFunc(withoutHooks, func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		for allocID := range u.allocIDs {
			if _, recorded := n.tokens.Status(allocID); recorded {
				n.log.Info("the client no longer knows an allocation; removing its services and tokens", "alloc_id", allocID)
				n.tokens.Want(allocID, consultoken.End{})
			}
		}
		clear(u.allocIDs)
	})
}

func (u *unclaimed) claim(allocID string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.allocIDs, allocID)
	if u.timer != nil && !u.sure {
		u.timer.Reset(withoutHooks)
	}
}

func (u *unclaimed) restored() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.timer != nil && !u.sure {
		u.timer.Reset(afterRestore)
	}
	u.sure = true
}

func (u *unclaimed) stop() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.timer != nil {
		u.timer.Stop()
	}
	u.timer = nil
	clear(u.allocIDs)
}
