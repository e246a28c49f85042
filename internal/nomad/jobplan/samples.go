package jobplan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad/submit"
	"github.com/consulhook/consulhook/taskenv"
)

// sampler makes up the values that only placement determines.
type sampler struct {
	job *api.Job
	// node is nil unless the user gave one.
	node      *api.Node
	ownRegion bool
	// nodeVariables are the attr.* and meta.* that a sample node needs.
	nodeVariables map[string]bool
}

// newSampler must see the job before it has its defaults.
func newSampler(job *api.Job, node *api.Node) sampler {
	return sampler{job: job, node: node, ownRegion: job.Region != nil && *job.Region != ""}
}

// placement is one set of samples. Every sample differs between variants 0 and 1.
type placement struct {
	variant int
	job     *api.Job
	node    *api.Node
	// planner holds the limits that the job's groups share.
	planner *hooks.JobPlanner
}

func (p placement) pick(first, second string) string { return []string{first, second}[p.variant] }

func (p placement) word() string { return p.pick("sample", "simple") }

// id is the same on every run, so that plans can be compared.
func (p placement) id(of string) string {
	return uuid.NewSHA1(uuid.Nil, []byte(p.word()+of)).String()
}

func (p placement) alloc(group *api.TaskGroup) *api.Allocation {
	alloc := submit.Place(submit.WithOnly(p.job, group), group, p.id("group "+*group.Name), p.variant)
	alloc.NodeID = p.node.ID
	return alloc
}

func (s sampler) placement(variant int, budget *taskenv.Budget) placement {
	p := placement{variant: variant, job: new(*s.job), node: s.node, planner: hooks.NewJobPlanner(budget)}
	if !s.ownRegion {
		p.job.Region = new(p.pick(api.GlobalRegion, "region"))
	}
	p.launchChild()
	if p.node == nil {
		p.node = p.sampleNode(s.nodeVariables)
	}
	return p
}

// launchChild stands in for a periodic launch or a dispatch, since only the
// children of such a job have allocations.
func (p placement) launchChild() {
	job, suffix := p.job, p.pick("1700000000", "1700000001")
	switch {
	case job.ParentID != nil && *job.ParentID != "":
		return
	case job.ParameterizedJob != nil:
		suffix = "/dispatch-" + suffix + "-" + p.id("dispatch")[:8]
		meta := make(map[string]string, len(job.Meta))
		maps.Copy(meta, job.Meta)
		for _, key := range slices.Concat(job.ParameterizedJob.MetaRequired, job.ParameterizedJob.MetaOptional) {
			meta[key] = p.pick(cmp.Or(meta[key], p.word()), p.word())
		}
		job.Dispatched, job.Meta = true, meta
	case job.Periodic != nil:
		suffix = "/periodic-" + suffix
	default:
		return
	}
	child := *job.ID + suffix
	job.ParentID, job.ID, job.Name = job.ID, &child, &child
}

func (p placement) sampleNode(variables map[string]bool) *api.Node {
	node := &api.Node{
		ID:         p.id("node"),
		Name:       p.word() + "-node",
		Datacenter: p.pick("dc1", "dc2"),
		NodeClass:  p.word(),
		NodePool:   api.NodePoolDefault,
		Attributes: map[string]string{},
		Meta:       map[string]string{},
	}
	if dcs := p.job.Datacenters; len(dcs) > 0 && !strings.Contains(dcs[0], "*") && (len(dcs) == 1 || p.variant == 0) {
		node.Datacenter = dcs[0]
	} else if len(dcs) > 1 {
		node.Datacenter = p.word()
	}
	if pool := p.job.NodePool; pool != nil && *pool != "" && *pool != api.NodePoolAll {
		node.NodePool = *pool
	} else if p.variant != 0 {
		node.NodePool = p.word()
	}
	for name := range variables {
		if key, ok := strings.CutPrefix(name, "attr."); ok {
			node.Attributes[key] = p.word()
		} else if key, ok := strings.CutPrefix(name, "meta."); ok {
			node.Meta[key] = p.word()
		}
	}
	return node
}

const maxNodeVariables = 100_000

// findNodeVariables leaves constraints out: they test attributes, such as
// consul.partition, that the hook must not take for real.
func (s *sampler) findNodeVariables(budget *taskenv.Budget) error {
	s.nodeVariables = map[string]bool{}
	for _, text := range textsOutsideConstraints(s.job) {
		if !strings.Contains(text, "${attr.") && !strings.Contains(text, "${meta.") {
			continue
		}
		if err := budget.Spend(strings.Count(text, "$"), len(text)); err != nil {
			return err
		}
		for _, name := range taskenv.References(text) {
			if strings.HasPrefix(name, "attr.") || strings.HasPrefix(name, "meta.") {
				s.nodeVariables[name] = true
			}
			if len(s.nodeVariables) > maxNodeVariables {
				return fmt.Errorf("the job uses more node variables than the limit of %d", maxNodeVariables)
			}
		}
	}
	return nil
}

func textsOutsideConstraints(job *api.Job) []string {
	texts := slices.Collect(maps.Values(job.Meta))
	addNames := func(services []*api.Service) {
		for _, service := range services {
			texts = append(texts, service.Name)
		}
	}
	for _, group := range job.TaskGroups {
		texts = slices.AppendSeq(texts, maps.Values(group.Meta))
		addNames(group.Services)
		for _, task := range group.Tasks {
			texts = slices.AppendSeq(slices.AppendSeq(texts, maps.Values(task.Meta)), maps.Values(task.Env))
			addNames(task.Services)
		}
	}
	return texts
}

// warnings compares the logins of two placements, which are in the same order.
func (s sampler) warnings(shown, other []hooks.Login) (warnings []string) {
	if len(shown) != len(other) {
		return nil
	}
	for i, login := range shown {
		if login.Name == other[i].Name {
			continue
		}
		warning := fmt.Sprintf("%s is a sample: its name %q depends on a value that only placement or dispatch gives", login.Key(), login.Workload)
		if s.node == nil && login.DependsOnNode() {
			warning += "; use --node-file to supply a real node's values"
		}
		warnings = append(warnings, warning)
	}
	return warnings
}
