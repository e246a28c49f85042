package follow

import (
	"errors"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"

	"github.com/consulhook/consulhook/internal/nomad"
)

func TestPhase(t *testing.T) {
	read := func(desired, client, task string) facts {
		alloc := &api.Allocation{NodeID: "here", DesiredStatus: desired, ClientStatus: client, TaskStates: map[string]*api.TaskState{"app": {State: task}}}
		return facts{alloc: alloc, nodeID: "here", folder: folderPresent}
	}
	with := func(f facts, change func(*facts)) facts {
		change(&f)
		return f
	}
	noFolder, otherNode := func(f *facts) { f.folder = folderGone }, func(f *facts) { f.nodeID = "there" }
	denied := errors.New("Permission denied")
	for name, c := range map[string]struct {
		facts facts
		want  Phase
	}{
		"pending, with no folder yet":            {with(read("run", "pending", "pending"), noFolder), Running},
		"cut off from the servers":               {read("run", "unknown", "running"), Running},
		"asked to stop":                          {read("stop", "running", "running"), Stopping},
		"failed, with a task that still stops":   {read("run", "failed", "running"), Stopping},
		"lost, with a task that runs":            {read("stop", "lost", "running"), Stopping},
		"lost, and the client has let go":        {with(read("stop", "lost", "running"), noFolder), Ended},
		"complete":                               {read("run", "complete", "dead"), Ended},
		"another node's":                         {with(read("run", "running", "running"), otherNode), Elsewhere},
		"another node's, ended":                  {with(read("run", "complete", "dead"), otherNode), Elsewhere},
		"another node's, ended, with a token":    {with(read("run", "complete", "dead"), func(f *facts) { f.nodeID, f.recorded = "there", true }), Ended},
		"purged":                                 {facts{err: nomad.ErrUnknownAlloc, folder: folderPresent, loggedOut: true}, Purged},
		"purged, and the client has let go":      {facts{err: nomad.ErrUnknownAlloc, folder: folderGone}, Ended},
		"purged, and the folders are unknown":    {facts{err: nomad.ErrUnknownAlloc}, Purged},
		"that, and Nomad has logged out":         {facts{err: nomad.ErrUnknownAlloc, loggedOut: true}, Ended},
		"unreadable, with no folder":             {facts{err: denied, folder: folderGone}, Unknown},
		"unreadable, and a task has logged out":  {facts{err: denied, folder: folderPresent, loggedOut: true}, Unknown},
		"unreadable, logged out, with no folder": {facts{err: denied, folder: folderGone, loggedOut: true}, Ended},
	} {
		test.Eq(t, c.want, c.facts.phase(), test.Sprint(name))
	}
}
