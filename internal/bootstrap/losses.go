package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-bexpr"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

// workload is a running service or task that has a Consul identity.
type workload struct {
	hooks.Login
	namespace, job, allocID string
}

// reportLosses names the running workloads that the plan takes access from. If it
// cannot see them all, it says so.
func (r *run) reportLosses(ctx context.Context, roles []taskRole, methods []*method) {
	var narrowed []string
	lostByNamespace := map[string][]string{}
	for _, role := range roles {
		if lostByNamespace[role.namespace] = role.lost; len(role.lost) > 0 {
			narrowed = append(narrowed, fmt.Sprintf("role %q", role.name))
		}
	}
	for _, m := range methods {
		if m.mayNarrow() {
			narrowed = append(narrowed, fmt.Sprintf("auth method %q", m.name))
		}
	}
	if len(narrowed) == 0 {
		return
	}
	workloads, err := r.runningWorkloads(ctx)
	allocations := map[string][]string{}
	for _, w := range workloads {
		for _, loss := range w.losses(lostByNamespace[w.namespace], methods) {
			line := fmt.Sprintf("%s %q of job %q in namespace %q loses %s", w.Kind, w.Name, w.job, w.namespace, loss)
			allocations[line] = append(allocations[line], fmt.Sprintf("%.8s", w.allocID))
		}
	}
	for _, line := range sortedKeys(allocations) {
		r.Narrowing(fmt.Sprintf("%s (allocations: %s)", line, strings.Join(distinct(allocations[line]), ", ")))
	}
	if err != nil {
		r.Narrowing(fmt.Sprintf("this run narrows %s, and could not check which running workloads lose access: %v", strings.Join(narrowed, ", "), err))
	}
}

// mayNarrow reports whether the plan removes or changes a binding rule, or a claim mapping that a rule may use.
func (m *method) mayNarrow() bool {
	if len(m.rules) == 0 {
		return false
	}
	for claim, name := range m.have.config.ClaimMappings {
		if m.want.config.ClaimMappings[claim] != name {
			return true
		}
	}
	effect := func(rule *consulapi.ACLBindingRule) string { return binding(rule) + "\n" + rule.Selector }
	// The rule for all services takes the place of those that confine them.
	kept := slices.DeleteFunc(slices.Clone(m.rules), func(rule *consulapi.ACLBindingRule) bool {
		_, _, confines := confinementOf(rule.Description)
		return confines && slices.ContainsFunc(m.rulesAfter, func(after *consulapi.ACLBindingRule) bool { return after.Description == serviceRuleDescription })
	})
	return len(without(mapped(kept, effect), mapped(m.rulesAfter, effect))) > 0
}

func (w workload) losses(lostByRole []string, methods []*method) (losses []string) {
	if w.Kind == widmgr.KindTask && len(lostByRole) > 0 {
		losses = append(losses, strings.Join(lostByRole, ", ")+" at once")
	}
	for _, m := range methods {
		if lost := without(w.bindings(m.have.config.ClaimMappings, m.rules), w.bindings(m.want.config.ClaimMappings, m.rulesAfter)); len(lost) > 0 {
			losses = append(losses, strings.Join(distinct(lost), ", ")+" at its next login")
		}
	}
	return losses
}

// bindings names what a login of the workload gets from a set of rules.
func (w workload) bindings(claimMappings map[string]string, rules []*consulapi.ACLBindingRule) (bound []string) {
	claims := map[string]string{
		"nomad_namespace": w.namespace, "nomad_job_id": w.job, "nomad_allocation_id": w.allocID,
		"nomad_" + string(w.Kind): w.Name, "consul_namespace": w.Namespace,
	}
	seen := struct {
		Values map[string]string   `bexpr:"value"`
		Lists  map[string][]string `bexpr:"list"`
	}{Values: map[string]string{}}
	var variables []string
	for claim, name := range claimMappings {
		value := claims[strings.TrimPrefix(claim, "/")]
		if variables = append(variables, "${value."+name+"}", strings.ToLower(value)); value != "" {
			seen.Values[name] = value
		}
	}
	for _, rule := range rules {
		matches := rule.Selector == ""
		// To Consul, a faulty selector matches nothing.
		if selector, err := bexpr.CreateEvaluatorForType(rule.Selector, nil, seen); err == nil {
			matches, _ = selector.Evaluate(seen)
		}
		if matches {
			bound = append(bound, fmt.Sprintf("the binding to %s %q", rule.BindType, strings.NewReplacer(variables...).Replace(rule.BindName)))
		}
	}
	return bound
}

// runningWorkloads returns the workloads that it could see, even with an error.
func (r *run) runningWorkloads(ctx context.Context) (all []workload, err error) {
	if r.nomad == nil {
		return nil, errors.New("set NOMAD_ADDR and NOMAD_TOKEN to have them listed")
	}
	regions, partial := r.nomad.CheckFullView(ctx)
	if partial != nil {
		if !nomad.Refused(partial) {
			return nil, partial
		}
		regions = []string{""}
	}
	for _, region := range regions {
		found, err := workloadsIn(ctx, r.nomad.In(region))
		all, partial = append(all, found...), cmp.Or(partial, err)
	}
	return all, partial
}

func workloadsIn(ctx context.Context, region *nomad.Client) (workloads []workload, err error) {
	stubs, err := nomad.List[api.AllocationListStub](ctx, region, "/v1/allocations")
	if err != nil {
		return nil, region.Explain("listing Nomad's allocations", nomad.NeedsReadJob, err)
	}
	stubs = slices.DeleteFunc(stubs, func(stub api.AllocationListStub) bool {
		return (&api.Allocation{ClientStatus: stub.ClientStatus}).ClientTerminalStatus()
	})
	nodes := map[string]func() (*api.Node, error){}
	for _, stub := range stubs {
		nodes[stub.NodeID] = sync.OnceValues(func() (*api.Node, error) {
			return nomad.Get[*api.Node](ctx, region, "/v1/node/"+stub.NodeID, api.QueryOptions{})
		})
	}
	var mu sync.Mutex
	var unread error
	err = request.ForEach(ctx, stubs, func(ctx context.Context, stub api.AllocationListStub) error {
		found, err := workloadsOf(ctx, region, stub, nodes[stub.NodeID])
		mu.Lock()
		defer mu.Unlock()
		if workloads = append(workloads, found...); err != nil && unread == nil {
			unread = fmt.Errorf("allocation %.8s of job %q: %w", stub.ID, stub.JobID, err)
		}
		return nil
	})
	return workloads, cmp.Or(err, unread)
}

func workloadsOf(ctx context.Context, region *nomad.Client, stub api.AllocationListStub, readNode func() (*api.Node, error)) (workloads []workload, err error) {
	alloc, err := nomad.Get[*api.Allocation](ctx, region, "/v1/allocation/"+stub.ID, api.QueryOptions{Namespace: stub.Namespace})
	if nomad.NotFound(err, "alloc") {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	node, err := readNode()
	if err != nil {
		return nil, err
	}
	plan, err := hooks.Wanted(alloc, node)
	if err != nil {
		return nil, err
	}
	job := alloc.JobID
	if parent := alloc.Job.ParentID; parent != nil && *parent != "" {
		job = *parent
	}
	for _, login := range plan.Logins {
		workloads = append(workloads, workload{login, alloc.Namespace, job, alloc.ID})
	}
	return workloads, nil
}
