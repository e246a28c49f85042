package taskenv

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/nomad/api"
)

func groupMeta(job *api.Job, group *api.TaskGroup) []definition {
	leftOut := map[string]string{}
	if job.Dispatched && job.ParameterizedJob != nil {
		for _, key := range job.ParameterizedJob.MetaOptional {
			leftOut[key] = ""
		}
	}
	return slices.Concat(metaDefinitions(leftOut), metaDefinitions(job.Meta), metaDefinitions(group.Meta))
}

// metaDefinitions gives each key in upper case and as written. The written
// forms come last, so "TIER" beats the upper-case form of "tier".
func metaDefinitions(meta map[string]string) []definition {
	definitions := make([]definition, metaForms*len(meta))
	for i, d := range sortedDefinitions(meta) {
		definitions[i] = definition{"NOMAD_META_" + strings.ToUpper(d.name), d.text}
		definitions[len(meta)+i] = definition{"NOMAD_META_" + d.name, d.text}
	}
	return definitions
}

func merged(levels ...map[string]string) map[string]string {
	all := map[string]string{}
	for _, level := range levels {
		maps.Copy(all, level)
	}
	return all
}

// ambiguousMeta finds the variables to which two meta keys give different values.
// Nomad lets a later level replace only the very same key, and takes the others in
// random order. Few names use meta, so the work waits until one does.
func ambiguousMeta(group, task map[string]string) func() map[string]bool {
	return sync.OnceValue(func() map[string]bool {
		values, ambiguous := map[string]string{}, map[string]bool{}
		for key, value := range merged(group, task) {
			for _, form := range []string{key, strings.ToUpper(key)} {
				name := exportedName("NOMAD_META_" + form)
				if other, taken := values[name]; taken && other != value {
					ambiguous[name] = true
				}
				values[name] = value
			}
		}
		return ambiguous
	})
}
