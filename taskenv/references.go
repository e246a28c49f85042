package taskenv

import (
	"regexp"
	"slices"
)

var referencePattern = regexp.MustCompile(`\$\{[A-Za-z0-9_.-]+\}`)

func referenceName(reference string) string {
	return reference[len("${") : len(reference)-len("}")]
}

// References returns the name in each ${name} of s, in order.
func References(s string) []string {
	names := referencePattern.FindAllString(s, -1)
	for i, reference := range names {
		names[i] = referenceName(reference)
	}
	return names
}

// substitute expands s, and gives up before the result grows past limit.
func substitute(s string, limit int, find func(name string) *variable) (expanded string, fits bool) {
	inserted := 0
	expanded = referencePattern.ReplaceAllStringFunc(s, func(reference string) string {
		v := find(referenceName(reference))
		if v == nil {
			return reference
		}
		if inserted += len(v.value); inserted > limit {
			return ""
		}
		return v.value
	})
	if inserted > limit || len(expanded) > limit {
		return "", false
	}
	return expanded, true
}

// Trace says where the expansion of a string comes from.
type Trace struct {
	// Variables are those that it uses, directly or through others, sorted.
	Variables []string
	// Unordered are those among them that refer to a variable of their own
	// level (meta to meta, env to env). Nomad expands such values in random
	// order, so it may arrive at another result.
	Unordered []string
}

// Trace follows the references in s.
func (e Env) Trace(s string) Trace {
	var trace Trace
	seen := map[*variable]bool{}
	var visit func(*variable)
	visit = func(v *variable) {
		if v == nil || seen[v] {
			return
		}
		seen[v] = true
		trace.Variables = append(trace.Variables, v.name)
		if v.unordered {
			trace.Unordered = append(trace.Unordered, v.name)
		}
		for _, used := range v.uses {
			visit(used)
		}
	}
	for _, name := range References(s) {
		visit(e.find(name))
	}
	slices.Sort(trace.Variables)
	slices.Sort(trace.Unordered)
	trace.Variables = slices.Compact(trace.Variables)
	return trace
}
