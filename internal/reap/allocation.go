package reap

import (
	"encoding/json"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
)

// allocation is the part of an allocation that a scan needs.
type allocation struct {
	ID, Namespace, JobID, NodeID, NodeName string
	ClientStatus                           string
	JobVersion, CreateIndex                uint64
	// CreateTime is in Unix nanoseconds, on Nomad's clock.
	CreateTime int64

	region string
	// ended says that none of its tasks runs.
	ended bool
	// terminalSince is zero unless its status is terminal. A status that a later
	// Nomad adds is not, and so counts as alive.
	terminalSince time.Time
}

// UnmarshalJSON keeps of the tasks' states only what follows from them.
func (a *allocation) UnmarshalJSON(encoded []byte) error {
	type fields allocation
	whole := struct {
		*fields
		TaskStates map[string]*api.TaskState
		ModifyTime int64
	}{fields: (*fields)(a)}
	if err := json.Unmarshal(encoded, &whole); err != nil {
		return err
	}
	a.ended = nomad.HasEnded(a.ClientStatus, whole.TaskStates)
	if (&api.Allocation{ClientStatus: a.ClientStatus}).ClientTerminalStatus() {
		a.terminalSince = time.Unix(0, whole.ModifyTime)
	}
	return nil
}

func (a *allocation) created() time.Time { return time.Unix(0, a.CreateTime) }
