package jobplan

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
)

// candidates returns the nodes on which Nomad could place the group, by their
// datacenter, pool and drivers and by the job's constraints. It ignores free
// resources, and takes a version constraint as met. The result means nothing if
// the budget runs out.
func (g Group) candidates(nodes []*api.Node, budget *taskenv.Budget) []*api.Node {
	fitting := slices.DeleteFunc(slices.Clone(nodes), func(node *api.Node) bool { return !g.fits(node, budget) })
	// Nomad keeps services off the nodes that have no Consul. If no node has
	// Consul, they may still get it later.
	withConsul := slices.DeleteFunc(slices.Clone(fitting), func(node *api.Node) bool { return node.Attributes["consul.version"] == "" })
	if len(withConsul) > 0 {
		return withConsul
	}
	return fitting
}

func (g Group) fits(node *api.Node, budget *taskenv.Budget) bool {
	job, group := g.Alloc.Job, g.Spec()
	if budget.Spend(1+len(job.Datacenters)+len(group.Tasks), 0) != nil {
		return false
	}
	inDatacenter := len(job.Datacenters) == 0 || slices.ContainsFunc(job.Datacenters, func(pattern string) bool {
		matches, _ := path.Match(pattern, node.Datacenter)
		return matches || pattern == node.Datacenter
	})
	pool := cmp.Or(*cmp.Or(job.NodePool, new("")), api.NodePoolDefault)
	if !inDatacenter || pool != api.NodePoolAll && pool != cmp.Or(node.NodePool, api.NodePoolDefault) {
		return false
	}
	constraints := slices.Concat(job.Constraints, group.Constraints)
	for _, task := range group.Tasks {
		if driver := node.Drivers[task.Driver]; task.Driver != "" && (driver == nil || !driver.Detected) {
			return false
		}
		constraints = append(constraints, task.Constraints...)
	}
	for _, c := range present(constraints) {
		steps := 2
		if c.Operand == api.ConstraintRegex {
			// It is compiled each time.
			steps = 10 + len(c.RTarget)
		}
		if budget.Spend(steps, len(c.LTarget)+len(c.RTarget)) != nil {
			return false
		}
	}
	if len(constraints) == 0 {
		return true
	}
	env, err := budget.New(g.Alloc, node)
	return err != nil || !slices.ContainsFunc(present(constraints), func(c *api.Constraint) bool { return !meets(env, c) })
}

// spendOnChecks counts the steps of checking the group's logins and templates
// once more. Planning has already counted the first check.
func (g Group) spendOnChecks(budget *taskenv.Budget) error {
	const stepsPerLogin = 80
	if err := budget.Spend(stepsPerLogin*len(g.Logins), 0); err != nil || g.skipsTemplates {
		return err
	}
	return spendOnTemplates(budget, g.Spec())
}

func meets(env taskenv.Env, c *api.Constraint) bool {
	resolve := func(target string) (value string, set bool) {
		value, err := env.Expand(target)
		return value, err == nil && len(taskenv.References(value)) == 0
	}
	left, leftSet := resolve(c.LTarget)
	right, rightSet := resolve(c.RTarget)
	set := leftSet && rightSet
	lacks := func(member string) bool { return !slices.Contains(members(left), member) }
	switch c.Operand {
	case "", "=", "==", "is":
		return set && left == right
	case "!=", "not":
		return !set || left != right
	case api.ConstraintAttributeIsSet:
		return leftSet
	case api.ConstraintAttributeIsNotSet:
		return !leftSet
	case "<", "<=", ">", ">=":
		return set && strings.Contains(c.Operand, []string{"<", "=", ">"}[order(left, right)+1])
	case api.ConstraintRegex:
		matches, _ := regexp.MatchString(right, left)
		return set && matches
	case api.ConstraintSetContains, api.ConstraintSetContainsAll:
		return set && !slices.ContainsFunc(members(right), lacks)
	case api.ConstraintSetContainsAny:
		return set && len(slices.DeleteFunc(members(right), lacks)) > 0
	}
	return true
}

func members(list string) (all []string) {
	for member := range strings.SplitSeq(list, ",") {
		all = append(all, strings.TrimSpace(member))
	}
	return all
}

// order compares two numbers as numbers, and anything else as text.
func order(left, right string) int {
	l, leftErr := strconv.ParseFloat(left, 64)
	r, rightErr := strconv.ParseFloat(right, 64)
	if leftErr == nil && rightErr == nil {
		return cmp.Compare(l, r)
	}
	return cmp.Compare(left, right)
}
