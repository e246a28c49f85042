package taskenv

import (
	"fmt"

	"github.com/hashicorp/nomad/api"
)

const (
	maxVariables = 150_000
	maxSteps     = 2_000_000
	bytesPerStep = 64
)

var (
	errTooManyVariables = fmt.Errorf("the environment has more variables than the limit of %d", maxVariables)
	// ErrTooMuchWork reports that a [Budget] has run out.
	ErrTooMuchWork = fmt.Errorf("planning takes more steps than the limit of %d; use fewer or shorter variables, or split the job", maxSteps)
)

// Budget limits the sum of the work that goes into a job. The other limits bound
// one expansion, and a job can ask for any number of those.
//
// Work is counted in steps, so a job gets the same answer on every machine. A
// step is a variable, a reference or 64 bytes of text. The zero value is a full
// budget, and a nil one never runs out. It is not safe for concurrent use.
type Budget struct{ spentBytes int64 }

// Spend counts work. It returns [ErrTooMuchWork] once the budget has run out.
func (b *Budget) Spend(steps, bytes int) error {
	if b == nil {
		return nil
	}
	if b.spentBytes += int64(steps)*bytesPerStep + int64(bytes); b.spentBytes > maxSteps*bytesPerStep {
		return ErrTooMuchWork
	}
	return nil
}

// stepsToDefine counts more for a level that is too large for the processor's cache.
func stepsToDefine(definitions []definition) int {
	const small, factor = 10_000, 3
	if len(definitions) > small {
		return factor * len(definitions)
	}
	return len(definitions)
}

// admit checks the size of an environment before any of it is built.
func (b *Budget) admit(s size) error {
	if s.variables <= maxVariables && s.bytes <= MaxBytes {
		return b.Spend(0, int(s.bytes))
	}
	// Count the work of measuring, since the caller may go on to another group.
	_ = b.Spend(s.variables, 0)
	if s.variables > maxVariables {
		return errTooManyVariables
	}
	return ErrTooLarge
}

// size measures variables before they are expanded.
type size struct {
	variables int
	bytes     int64
}

// How many variables each of these gives.
const (
	metaForms        = 2
	taskPortForms    = 5
	siblingPortForms = 3
	groupPortForms   = 7
	upstreamForms    = 6
)

func (s *size) add(forms int, name, text string) {
	s.variables += forms
	s.bytes += int64(forms) * int64(len(name)+len(text))
}

func (s *size) addMap(forms int, values map[string]string) {
	for name, text := range values {
		s.add(forms, name, "")
		// Forms that have one name also have one value.
		s.bytes += int64(len(text))
	}
}

func (s *size) addDefinitions(definitions []definition) {
	for _, d := range definitions {
		s.add(1, d.name, d.text)
	}
}

// sizeOfAllocation covers all that [Budget.New] builds, except for a dozen
// built-in variables.
func sizeOfAllocation(alloc *api.Allocation, group *api.TaskGroup) (s size) {
	s.addMap(metaForms, alloc.Job.Meta)
	s.addMap(metaForms, group.Meta)
	if dispatch := alloc.Job.ParameterizedJob; dispatch != nil {
		for _, key := range dispatch.MetaOptional {
			s.add(metaForms, key, "")
		}
	}
	for _, upstream := range upstreamsOf(group) {
		s.add(upstreamForms, upstream.DestinationName, "")
	}
	if alloc.AllocatedResources == nil {
		return s
	}
	for _, port := range alloc.AllocatedResources.Shared.Ports {
		s.add(groupPortForms, port.Label, port.HostIP)
	}
	for name, task := range alloc.AllocatedResources.Tasks {
		if s.add(1, name, ""); task == nil {
			continue
		}
		for _, network := range task.Networks {
			for _, port := range portsOf(network) {
				s.add(taskPortForms, port.Label, network.IP)
				s.add(siblingPortForms, port.Label, network.IP)
				s.bytes += siblingPortForms * int64(len(name))
			}
		}
	}
	return s
}
