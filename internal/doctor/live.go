package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

// secondLookAfter gives Nomad and Consul time to catch up with each other.
const secondLookAfter = 2 * time.Second

// observation is a finding about an allocation.
type observation struct {
	Finding
	// changing is set for a fault that also shows for a moment while an allocation
	// starts or stops, and says what the fault is about. It counts only if it is seen twice.
	changing string
}

func (o observation) key() [3]string { return [3]string{o.Allocation, string(o.Code), o.changing} }

// checkLive compares the selected allocations with Consul.
func (c *checker) checkLive(ctx context.Context, options Options) []Finding {
	if options.Live == (Selection{}) {
		return nil
	}
	if !c.nomad.accepted() {
		return []Finding{Job.notChecked("Nomad could not be asked", "the allocations", "follow the fixes for Nomad")}
	}
	first := &look{checker: c, progress: options.Progress}
	if err := first.list(ctx); err != nil {
		return []Finding{c.unlisted(err)}
	}
	selected, findings := first.choose(ctx, options.Live)
	if slices.ContainsFunc(findings, isError) {
		return findings
	}
	seen, err := first.observe(ctx, selected)
	if err == nil {
		seen, err = first.confirm(ctx, seen)
	}
	if err != nil {
		return append(findings, c.unlisted(err))
	}
	findings = slices.Concat(findings, []Finding{first.summary()}, first.checkSharedAgents(ctx, options.Live))
	said := map[Finding]bool{}
	for _, o := range seen {
		if !said[o.Finding] {
			said[o.Finding], findings = true, append(findings, o.Finding)
		}
	}
	return findings
}

// unlisted is an error even if only a permission is missing, since nothing was
// checked.
func (c *checker) unlisted(err error) Finding {
	finding := c.nomad.unchecked("the allocations", "read-job", err)
	finding.Level = Error
	return finding
}

// look is one reading of Nomad, and then of Consul.
type look struct {
	*checker
	progress func(done, total int)
	// stubs are all allocations that the token may see.
	stubs []*api.AllocationListStub
	// selected holds the IDs that the user asked about.
	selected    map[string]bool
	allocations []*allocation

	versions memo[[2]string, []*api.Job]
	sharers  memo[struct{}, map[consulNode][]string]
	catalog  memo[consulNode, []*instance]
}

func (l *look) list(ctx context.Context) (err error) {
	l.stubs, err = nomad.List[*api.AllocationListStub](ctx, l.nomad.client, "/v1/allocations")
	for _, stub := range l.stubs {
		stub.ClientStatus = settledStatus(stub.ClientStatus, stub.TaskStates)
	}
	slices.SortFunc(l.stubs, func(a, b *api.AllocationListStub) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.JobID, b.JobID), cmp.Compare(a.Name, b.Name), cmp.Compare(a.CreateIndex, b.CreateIndex))
	})
	return err
}

// observe fails only if Nomad does. What Consul does not answer becomes a finding.
func (l *look) observe(ctx context.Context, ids []string) (seen []observation, err error) {
	if l.allocations, err = l.read(ctx, ids, l.progress); err != nil {
		return nil, err
	}
	live := slices.DeleteFunc(slices.Clone(l.allocations), func(a *allocation) bool { return !a.live() })
	var general []Finding
	var agent *agentView
	if _, err := l.nomad.readyNodes(ctx, ""); err != nil {
		general = append(general, l.nomad.unchecked("the allocations' services in the catalog, and shared Consul agents", "node:read", err))
	}
	switch {
	case len(live) == 0:
	case !l.consul.accepted():
		general = append(general, Job.notChecked("Consul could not be asked", "the allocations' tokens and services", "follow the fixes for Consul"))
	default:
		unmatched, err := l.findTokens(ctx, live)
		if err != nil {
			return nil, err
		}
		var unread []Finding
		agent, unread = l.readAgent(ctx, live)
		general = slices.Concat(general, unmatched, unread)
	}
	var mu sync.Mutex
	byAllocation := map[*allocation][]observation{}
	err = request.ForEach(ctx, l.allocations, func(ctx context.Context, a *allocation) error {
		found := l.observeOne(ctx, a, agent)
		mu.Lock()
		defer mu.Unlock()
		byAllocation[a] = found
		return nil
	})
	seen = mapped(general, lasting)
	for _, a := range l.allocations {
		seen = append(seen, byAllocation[a]...)
	}
	return seen, err
}

func lasting(finding Finding) observation { return observation{Finding: finding} }

func (l *look) observeOne(ctx context.Context, a *allocation, agent *agentView) []observation {
	seen := slices.Concat(mapped(l.explainFailure(a), lasting), l.checkTasks(ctx, a))
	if a.live() {
		seen = slices.Concat(seen, a.lostTokens(l.selected), mapped(a.restartRisks(), lasting), l.checkInstances(ctx, a, agent))
	}
	// Without its node, a name that uses a value of the node would be refused for that alone.
	if a.node.Datacenter != "" && (a.live() || a.ClientStatus == api.AllocClientStatusFailed) {
		seen = append(seen, mapped(a.refusals, lasting)...)
	} else if len(a.refusals) > 0 && a.live() {
		seen = append(seen, lasting(Job.notChecked("its node could not be read", "the services whose names depend on the node", "use a Nomad token that has node:read, and see that the client is up")))
	}
	if a.unplanned != nil && a.live() {
		unchecked := Job.notChecked("its names cannot be worked out ("+a.unplanned.Error()+")", "its tokens and services", "change the job until `consulhook plan JOBFILE` accepts it")
		unchecked.Level = Warning
		seen = append(seen, lasting(unchecked))
	}
	for i, o := range seen {
		switch {
		// A failure of Consul or Nomad is reported once, and not for each allocation.
		case o.System != Job:
		// So is what holds for every allocation of a job.
		case o.Level == Info:
			seen[i].Finding = o.about(fmt.Sprintf("job %q, group %q", a.JobID, a.TaskGroup))
		default:
			seen[i].Finding = a.name(o.Finding)
		}
	}
	return seen
}

// confirm reads again the allocations whose fault may be temporary.
func (l *look) confirm(ctx context.Context, seen []observation) ([]observation, error) {
	suspected, suspects := map[[3]string]bool{}, map[string]bool{}
	for _, o := range seen {
		if o.changing != "" && o.Allocation != "" {
			suspected[o.key()], suspects[o.Allocation] = true, true
		}
	}
	if len(suspects) == 0 {
		return seen, nil
	}
	second := &look{checker: l.checker, progress: l.progress, selected: l.selected}
	if err := cmp.Or(request.Sleep(ctx, secondLookAfter), second.list(ctx)); err != nil {
		return nil, err
	}
	ids := slices.DeleteFunc(mapped(l.allocations, func(a *allocation) string { return a.ID }), func(id string) bool { return !suspects[id] })
	again, err := second.observe(ctx, ids)
	return append(
		slices.DeleteFunc(seen, func(o observation) bool { return suspects[o.Allocation] }),
		slices.DeleteFunc(again, func(o observation) bool { return o.changing != "" && !suspected[o.key()] })...), err
}

func (l *look) summary() Finding {
	var live, failed, others, tokens, services int
	for _, a := range l.allocations {
		switch {
		case a.live():
			live++
		case a.ClientStatus == api.AllocClientStatusFailed:
			failed++
		default:
			others++
		}
		for _, w := range a.workloads {
			if w.token != nil {
				tokens++
			}
			if w.inCatalog {
				services++
			}
		}
	}
	message := fmt.Sprintf("looked at %s, and found %s and %s of theirs in Consul", count(live, "live allocation"), count(tokens, "token"), count(services, "service"))
	if failed+others > 0 {
		message += fmt.Sprintf("; of %d that failed and %d that are starting, stopping, complete or out of reach, only the events were read", failed, others)
	}
	return Job.found(Info, Allocations, message, NoFix)
}
