package testutil

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
)

// Submit registers a job that is written in HCL, and returns it as the server stored it.
func (n *Nomad) Submit(t testing.TB, hcl string) *api.Job {
	t.Helper()
	job, err := n.Client.Jobs().ParseHCL(hcl, false)
	must.NoError(t, err)
	_, _, err = n.Client.Jobs().Register(job, nil)
	must.NoError(t, err)
	query := &api.QueryOptions{}
	if job.Namespace != nil {
		query.Namespace = *job.Namespace
	}
	stored, _, err := n.Client.Jobs().Info(*job.ID, query)
	must.NoError(t, err)
	return stored
}

// Run submits a job and returns its newest allocation, once that runs.
func (n *Nomad) Run(t testing.TB, hcl string) *api.Allocation {
	t.Helper()
	return n.AwaitAlloc(t, n.Submit(t, hcl), api.AllocClientStatusRunning)
}

// AwaitAlloc waits until the newest allocation of this version of the job has
// the given client status, and returns it. It fails at once if that fails instead.
// An allocation counts as running once all its tasks but poststop ones have started.
func (n *Nomad) AwaitAlloc(t testing.TB, job *api.Job, status string) *api.Allocation {
	t.Helper()
	query := &api.QueryOptions{Namespace: *job.Namespace}
	var alloc *api.Allocation
	Eventually(t, func() error {
		allocs, _, err := n.Client.Jobs().Allocations(*job.ID, false, query)
		switch {
		case err != nil:
			return err
		case len(allocs) == 0 || allocs[0].JobVersion < *job.Version:
			return errors.New("the job has no allocation yet")
		}
		alloc, _, err = n.Client.Allocations().Info(allocs[0].ID, query)
		switch {
		case err != nil || alloc.ClientStatus == api.AllocClientStatusFailed:
			return err
		case alloc.ClientStatus != status:
			return fmt.Errorf("the allocation is %s%s", alloc.ClientStatus, taskEvents(alloc))
		case status == api.AllocClientStatusRunning && slices.ContainsFunc(alloc.GetTaskGroup().Tasks, yetToStart(alloc)):
			// Nomad says "running" as soon as one task does.
			return fmt.Errorf("a task has not started%s", taskEvents(alloc))
		}
		return nil
	})
	must.Eq(t, status, alloc.ClientStatus, must.Sprint(taskEvents(alloc)))
	return alloc
}

func yetToStart(alloc *api.Allocation) func(*api.Task) bool {
	return func(task *api.Task) bool {
		if task.Lifecycle != nil && task.Lifecycle.Hook == api.TaskLifecycleHookPoststop {
			return false
		}
		state := alloc.TaskStates[task.Name]
		return state == nil || state.StartedAt.IsZero()
	}
}

func taskEvents(alloc *api.Allocation) (events string) {
	for task, state := range alloc.TaskStates {
		for _, event := range state.Events {
			events += fmt.Sprintf("\n%s: %s: %s", task, event.Type, event.DisplayMessage)
		}
	}
	return events
}

// Stop stops the allocation's job, and waits until the allocation has ended.
func (n *Nomad) Stop(t testing.TB, alloc *api.Allocation) {
	t.Helper()
	_, _, err := n.Client.Jobs().Deregister(alloc.JobID, false, &api.WriteOptions{Namespace: alloc.Namespace})
	must.NoError(t, err)
	Eventually(t, func() error {
		current, _, err := n.Client.Allocations().Info(alloc.ID, &api.QueryOptions{Namespace: alloc.Namespace})
		if err == nil && !current.ClientTerminalStatus() {
			return fmt.Errorf("the allocation is %s", current.ClientStatus)
		}
		return err
	})
}

// NewToken returns the secret of a new client token that has the given rules.
func (n *Nomad) NewToken(t testing.TB, rules string) string {
	t.Helper()
	name := "test-" + rand.Text()
	_, err := n.Client.ACLPolicies().Upsert(&api.ACLPolicy{Name: name, Rules: rules}, nil)
	must.NoError(t, err)
	token, _, err := n.Client.ACLTokens().Create(&api.ACLToken{Name: name, Type: "client", Policies: []string{name}}, nil)
	must.NoError(t, err)
	return token.SecretID
}
