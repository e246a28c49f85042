package taskenv

import (
	"cmp"
	"slices"
	"strings"
)

// cutReference cuts s around its first ${name}. The name is empty if there is none.
func cutReference(s string) (before, name, after string) {
	for rest, found := s, true; found; {
		_, rest, found = strings.Cut(rest, "${")
		end := strings.IndexFunc(rest, func(c rune) bool { return !isShellSafe(c) && c != '-' })
		if end > 0 && rest[end] == '}' {
			return s[:len(s)-len(rest)-len("${")], rest[:end], rest[end+1:]
		}
	}
	return s, "", ""
}

// References returns the name in each ${name} of s, in order.
func References(s string) (names []string) {
	for _, name, rest := cutReference(s); name != ""; _, name, rest = cutReference(rest) {
		names = append(names, name)
	}
	return names
}

// substitute expands s, and gives up before the result grows past limit.
func (b *Budget) substitute(s string, limit int, find func(name string) *variable) (string, error) {
	if err := b.Spend(1+strings.Count(s, "$"), len(s)); err != nil {
		return "", err
	}
	var expanded strings.Builder
	for {
		before, name, after := cutReference(s)
		value := s[len(before) : len(s)-len(after)]
		if name != "" {
			if v := find(name); v != nil {
				value = v.value
			}
		}
		switch {
		case expanded.Len()+len(before)+len(value) > limit:
			return "", cmp.Or(b.Spend(0, expanded.Len()), ErrTooLarge)
		case name == "" && expanded.Len() == 0:
			return before, nil
		}
		expanded.WriteString(before)
		expanded.WriteString(value)
		if s = after; s == "" {
			return expanded.String(), b.Spend(0, expanded.Len())
		}
	}
}

// Trace says where the expansion of a string comes from.
type Trace struct {
	// Variables are those that it uses, directly or through others, sorted.
	Variables []string
	// Unordered are those among them that refer to a variable of their own
	// level (meta to meta, env to env). Nomad expands such values in random
	// order, so it may arrive at another result.
	Unordered []string
	// Ambiguous are those among them that two meta keys give different values, as
	// "A" and "a" can. Nomad picks one of the values at random.
	Ambiguous []string
}

// Trace follows the references in s. It stops early if a [Budget] runs out.
func (e Env) Trace(s string) Trace {
	var trace Trace
	seen := map[*variable]bool{}
	// Visiting a variable and sorting its name cost about as much as defining three.
	const steps = 3
	var visit func(*variable)
	visit = func(v *variable) {
		if v == nil || e.budget().Spend(steps, len(v.name)) != nil || seen[v] {
			return
		}
		seen[v] = true
		trace.Variables = append(trace.Variables, v.name)
		if v.unordered {
			trace.Unordered = append(trace.Unordered, v.name)
		}
		if slices.ContainsFunc(e.layers, func(l layer) bool { return l.ambiguous != nil && l.exported[v.name] == v && l.ambiguous()[v.name] }) {
			trace.Ambiguous = append(trace.Ambiguous, v.name)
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
	slices.Sort(trace.Ambiguous)
	trace.Variables = slices.Compact(trace.Variables)
	return trace
}
