package follow

import (
	"errors"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
)

// Phase is where an allocation is in Nomad.
type Phase int

// The phases of an allocation.
const (
	// Unknown: Nomad cannot be read, which proves nothing about the allocation.
	Unknown Phase = iota
	// Elsewhere: it is another node's.
	Elsewhere
	// Running: it is meant to run, though its tasks may have yet to start.
	Running
	// Stopping: it is no longer meant to run, but a task still does.
	Stopping
	// Purged: Nomad's servers have forgotten it, but its tasks may still run.
	Purged
	// Ended: none of its tasks runs.
	Ended
)

// folder says whether the client has the allocation's folder, which it keeps until the tasks have ended.
type folder int

const (
	folderUnknown folder = iota
	folderPresent
	folderGone
)

// facts are all that can be known of an allocation at one time.
type facts struct {
	// alloc and nodeID are set unless err is.
	alloc  *api.Allocation
	nodeID string
	err    error
	folder folder
	// recorded says that the ledger has the allocation.
	recorded bool
	// loggedOut says that every secret that Nomad was handed has been logged out.
	loggedOut bool
}

func (f facts) phase() Phase {
	switch purged := errors.Is(f.err, nomad.ErrUnknownAlloc); {
	case purged && (f.folder == folderGone || f.folder == folderUnknown && f.loggedOut):
		return Ended
	case purged:
		return Purged
	case f.err != nil && f.folder == folderGone && f.loggedOut:
		return Ended
	case f.err != nil:
		return Unknown
	}
	switch ended := nomad.HasEnded(f.alloc.ClientStatus, f.alloc.TaskStates); {
	case f.alloc.NodeID != f.nodeID && (!ended || !f.recorded):
		return Elsewhere
	case ended || f.alloc.ClientTerminalStatus() && f.folder == folderGone:
		return Ended
	case f.alloc.ServerTerminalStatus() || f.alloc.ClientTerminalStatus():
		return Stopping
	}
	return Running
}
