package main

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/services"
)

const (
	// soakSettle outlasts the longest pause of a template, and Consul's slowest sync with its catalog.
	soakSettle = 3 * time.Minute
	// inFlight is how long before or after a crash a request can have been under way.
	inFlight = 2 * time.Second
)

// check compares Consul with the jobs that run, then with their services dead, and then with no job.
func (s *soak) check() {
	s.setKey(s.t, soakKey, "last")
	s.settle("with the jobs running", consulapi.HealthPassing)
	live := s.live()
	for _, job := range s.jobs {
		job.die()
	}
	// Only a live token carries a new status to the catalog.
	if !s.t.Failed() {
		s.settle("with their services dead", consulapi.HealthCritical)
	}
	s.noteFailures()
	for len(s.jobs) > 0 {
		s.stopJob(0, false)
	}
	s.settle("with all jobs stopped", "")
	s.noteFailures()

	fmt.Printf("\n%d allocations ran at the end, and %d had failed.\n", len(live), len(s.failed))
	must.SliceNotEmpty(s.t, live, must.Sprint("nothing was left to compare"))
	for _, alloc := range s.failed {
		s.judgeFailure(alloc)
	}
	for _, token := range s.consul.LoginTokens(s.t) {
		if s.answerWasLost(token) {
			fmt.Println("Left for reap, since a crash lost the answer to its login: the token of", workloadOf(token.Description))
		}
	}
}

func (s *soak) settle(when, health string) {
	s.record("settled "+when, "", func() {
		deadline := time.Now().Add(soakSettle)
		for err := s.compare(health); err != nil; err = s.compare(health) {
			if time.Now().After(deadline) {
				s.t.Errorf("%s:\n%v", when, err)
				return
			}
			time.Sleep(time.Second)
		}
	})
}

func (s *soak) live() []*api.AllocationListStub {
	return slices.DeleteFunc(s.allocations(), func(alloc *api.AllocationListStub) bool {
		return alloc.ClientStatus != api.AllocClientStatusRunning && alloc.ClientStatus != api.AllocClientStatusPending
	})
}

// compare returns each difference between what Consul holds and what the live allocations need.
func (s *soak) compare(health string) error {
	var wrong []error
	want, got := map[string]int{}, map[string]int{}
	s.countInstances(got)
	for _, alloc := range s.live() {
		i := slices.IndexFunc(s.jobs, func(job *soakJob) bool { return job.name == alloc.JobID })
		if i < 0 || s.jobs[i].batch || alloc.ClientStatus == api.AllocClientStatusPending {
			wrong = append(wrong, fmt.Errorf("allocation %s of %s is still %s", alloc.ID, alloc.JobID, alloc.ClientStatus))
			continue
		}
		job := s.jobs[i]
		for _, service := range append([]string{"web"}, job.services...) {
			name := job.name + "-" + service
			// As on stock, Nomad cannot bring a dropped service back with a secret that was deleted.
			if service != "web" && s.deleted[soakWorkload{alloc.ID, "service_" + name}] && got[fmt.Sprint("instance on the agent ", soakWorkload{alloc.ID, name})] == 0 {
				continue
			}
			want[fmt.Sprint("token ", soakWorkload{alloc.ID, "service_" + name})]++
			want[fmt.Sprint("instance in the catalog ", soakWorkload{alloc.ID, name})]++
			want[fmt.Sprint("instance on the agent ", soakWorkload{alloc.ID, name})]++
		}
		want[fmt.Sprint(health, " check ", soakWorkload{alloc.ID, job.name + "-web"})]++
		// Deleting a task's token revokes it for good.
		if task := (soakWorkload{alloc.ID, "task_" + job.name}); !s.deleted[task] {
			want[fmt.Sprint("token ", task)]++
			if value := s.taskFile(&api.Allocation{ID: alloc.ID, JobID: job.name}, "local/value"); job.task != "" && value != "last" {
				wrong = append(wrong, fmt.Errorf("the template of %v still shows %q", task, value))
			}
		}
	}
	for _, token := range s.consul.LoginTokens(s.t) {
		if !s.answerWasLost(token) {
			got[fmt.Sprint("token ", workloadOf(token.Description))]++
		}
	}
	all := maps.Clone(want)
	maps.Copy(all, got)
	for _, thing := range slices.Sorted(maps.Keys(all)) {
		if got[thing] != want[thing] {
			wrong = append(wrong, fmt.Errorf("%s: %d, not %d", thing, got[thing], want[thing]))
		}
	}
	if status, page := s.page(s.t, "/health"); status != http.StatusOK {
		wrong = append(wrong, errors.New("the proxy is not healthy: "+page))
	}
	if status := s.health(s.t, fleet.Service); status != consulapi.HealthPassing {
		wrong = append(wrong, errors.New("the proxy's own entry is "+status))
	}
	return errors.Join(wrong...)
}

func (s *soak) countInstances(got map[string]int) {
	count := func(what, instance, name string) {
		if allocID, ok := services.AllocationOf(instance); ok {
			got[fmt.Sprint(what, " ", soakWorkload{allocID, name})]++
		}
	}
	node, _, err := s.consul.Client.Catalog().NodeServiceList(s.consul.NodeName, nil)
	must.NoError(s.t, err)
	for _, service := range node.Services {
		count("instance in the catalog", service.ID, service.Service)
	}
	held, err := s.consul.Client.Agent().Services()
	must.NoError(s.t, err)
	for _, service := range held {
		count("instance on the agent", service.ID, service.Service)
	}
	checks, _, err := s.consul.Client.Health().Node(s.consul.NodeName, nil)
	must.NoError(s.t, err)
	for _, check := range checks {
		count(check.Status+" check", check.ServiceID, check.ServiceName)
	}
}

// answerWasLost reports whether a token was made as Consul or the proxy was killed,
// and the proxy never heard of it. No node can log such a token out.
func (s *soak) answerWasLost(token *consulapi.ACLTokenListEntry) bool {
	from, to := token.CreateTime, token.CreateTime.Add(inFlight)
	return (s.during(proxyCrash, from, to) || s.during(consulCrash, from, to)) && !strings.Contains(s.proxyLog(), token.AccessorID)
}

// judgeFailure accepts a failed allocation only if a fault that no proxy can hide explains it.
func (s *soak) judgeFailure(alloc *api.AllocationListStub) {
	var events string
	failedAt := time.Unix(0, alloc.ModifyTime)
	for _, event := range alloc.TaskStates[alloc.JobID].Events {
		at := time.Unix(0, event.Time)
		events += fmt.Sprintf("\n  %s %s: %s", at.Format("15:04:05.000"), event.Type, strings.Join(strings.Fields(event.DisplayMessage), " "))
		if event.FailsTask && at.Before(failedAt) {
			failedAt = at
		}
	}
	var excuse string
	switch {
	case s.deleted[soakWorkload{alloc.ID, "task_" + alloc.JobID}] && strings.Contains(events, "Template failed"):
		excuse = "its template's token was deleted"
	// Nomad reports a login that was cut off only after it has made the others.
	case s.during(proxyCrash, failedAt.Add(-inFlight), failedAt), s.during(proxyCrash, time.Unix(0, alloc.CreateTime), failedAt) && strings.Contains(events, s.address):
		excuse = "the proxy was killed"
	case strings.Contains(events, consultoken.ErrStopped.Error()):
		excuse = "its job was stopped while its logins waited for Consul"
	case strings.Contains(events, "unable to find token for workload"):
		// That happens before Nomad asks Consul anything.
		excuse = "a restarted Nomad has no identity for a service that was added in place"
	case s.during(clientCrash, failedAt.Add(-inFlight), failedAt) && !strings.Contains(events, s.address):
		excuse = "the Nomad client was killed"
	default:
		s.t.Errorf("allocation %s of %s failed, and no crash or deletion explains it:%s", alloc.ID, alloc.JobID, events)
		return
	}
	fmt.Printf("Allocation %s failed, as %s:%s\n", alloc.ID, excuse, events)
}
