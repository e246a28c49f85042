package nomad

import (
	"cmp"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"
)

// The states of a task.
const (
	TaskPending = "pending"
	TaskRunning = "running"
	TaskDead    = "dead"
)

// HasEnded reports whether none of an allocation's tasks runs, which a terminal
// status alone does not prove. The servers call an allocation lost without hearing
// from it, and a client calls it failed or complete while its other tasks stop.
func HasEnded(clientStatus string, tasks map[string]*api.TaskState) bool {
	for _, task := range tasks {
		if task != nil && task.State != TaskDead {
			return false
		}
	}
	if clientStatus == api.AllocClientStatusLost {
		return len(tasks) > 0
	}
	return clientStatus == api.AllocClientStatusComplete || clientStatus == api.AllocClientStatusFailed
}

// SetupFailure returns the newest event that says why an allocation could not be set up, or nil. Every task gets the same.
func SetupFailure(tasks map[string]*api.TaskState) (newest *api.TaskEvent) {
	for _, task := range tasks {
		for _, event := range cmp.Or(task, &api.TaskState{}).Events {
			if event.Type == api.TaskSetupFailure && (newest == nil || event.Time > newest.Time) {
				newest = event
			}
		}
	}
	return newest
}

// Window is a stretch of time. The end is zero while it is still to come.
type Window struct{ Start, End time.Time }

// Holds reports whether a time is in the window, give or take a skew.
func (w Window) Holds(t time.Time, skew time.Duration) bool {
	return !t.Before(w.Start.Add(-skew)) && !t.After(w.End.Add(skew))
}

// LoginWindow returns when an allocation made its logins: after its client had received it, and before anything
// else happened to its tasks. It is wider once Nomad has dropped the first events, of which it keeps ten for each task.
func LoginWindow(created int64, tasks map[string]*api.TaskState) Window {
	var received, next []int64
	for _, task := range tasks {
		for i, event := range cmp.Or(task, &api.TaskState{}).Events {
			if event.Type != api.TaskReceived {
				next = append(next, event.Time)
			} else if i == 0 {
				received = append(received, event.Time)
			}
		}
	}
	w := Window{Start: time.Unix(0, created)}
	if len(received) > 0 {
		w.Start = time.Unix(0, slices.Min(received))
	}
	if len(next) > 0 {
		w.End = time.Unix(0, slices.Min(next))
	}
	return w
}

// IsSetUp reports whether a task has an event after "Received", which happens only after the logins.
func IsSetUp(tasks map[string]*api.TaskState) bool { return !LoginWindow(0, tasks).End.IsZero() }

// HoldsTokens reports whether an allocation has made its logins, and has not ended.
func HoldsTokens(clientStatus string, tasks map[string]*api.TaskState) bool {
	return clientStatus == api.AllocClientStatusRunning || clientStatus == api.AllocClientStatusPending && IsSetUp(tasks)
}
