package reap

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"
)

// nameIndex finds the live allocations that could have asked for a name, in a
// time that does not grow with their number.
type nameIndex struct {
	exact map[string]*askers
	// byPart holds each pattern with a wildcard under its rarest literal part.
	byPart      map[string][]*askers
	partLengths []int
	// found and unions remember earlier answers.
	found  map[string][]*askers
	unions union
}

// askers are the live allocations that could have asked for the names of one
// pattern.
type askers struct {
	pattern string
	// parts are the pattern's literal parts, between its wildcards.
	parts  []string
	allocs map[string]bool
	// tokens is how many tokens they can hold together under one name.
	tokens int
	// oldestOn holds the oldest asker of each namespace, by node ID and under anyNode.
	oldestOn map[string][]asker
}

const anyNode = ""

type asker struct {
	alloc *allocation
	// namespace is the allocation's, in lower case.
	namespace string
	doubt     string
}

func newNameIndex(asks map[allocation][]ask) *nameIndex {
	type place struct {
		group           *askers
		node, namespace string
	}
	groups, taken := map[string]*askers{}, map[place]bool{}
	oldestFirst := slices.SortedFunc(maps.Keys(asks), func(a, b allocation) int {
		return cmp.Or(cmp.Compare(a.CreateTime, b.CreateTime), cmp.Compare(a.ID, b.ID))
	})
	for i := range oldestFirst {
		alloc := &oldestFirst[i]
		namespace := strings.ToLower(alloc.Namespace)
		for _, a := range asks[*alloc] {
			group := groups[a.pattern]
			if group == nil {
				group = &askers{pattern: a.pattern, parts: strings.Split(a.pattern, anything), allocs: map[string]bool{}, oldestOn: map[string][]asker{}}
				groups[a.pattern] = group
			}
			group.allocs[alloc.ID] = true
			group.tokens += a.tokens
			for _, node := range []string{anyNode, alloc.NodeID} {
				if at := (place{group, node, namespace}); !taken[at] {
					taken[at], group.oldestOn[node] = true, append(group.oldestOn[node], asker{alloc, namespace, a.doubt})
				}
			}
		}
	}
	return indexPatterns(groups)
}

func indexPatterns(groups map[string]*askers) *nameIndex {
	index := &nameIndex{exact: map[string]*askers{}, byPart: map[string][]*askers{}, found: map[string][]*askers{}}
	uses, lengths := map[string]int{}, map[int]bool{}
	for _, group := range groups {
		for _, part := range group.parts {
			uses[part]++
		}
	}
	// The empty part is in every name, so it is the last resort.
	uses[""] = math.MaxInt
	for pattern, group := range groups {
		if len(group.parts) == 1 {
			index.exact[pattern] = group
			continue
		}
		rarest := slices.MinFunc(group.parts, func(a, b string) int { return cmp.Compare(uses[a], uses[b]) })
		index.byPart[rarest], lengths[len(rarest)] = append(index.byPart[rarest], group), true
	}
	index.partLengths = slices.Collect(maps.Keys(lengths))
	return index
}

// askersOf returns the groups whose pattern matches the name, largest first.
func (n *nameIndex) askersOf(requestedBy string) []*askers {
	name := strings.ToLower(requestedBy)
	found, known := n.found[name]
	if known {
		return found
	}
	if group := n.exact[name]; group != nil {
		found = append(found, group)
	}
	tried := map[string]bool{}
	for _, length := range n.partLengths {
		for start := 0; start+length <= len(name); start++ {
			part := name[start : start+length]
			groups := n.byPart[part]
			if groups == nil || tried[part] {
				continue
			}
			tried[part] = true
			for _, group := range groups {
				if matches(group.parts, name) {
					found = append(found, group)
				}
			}
		}
	}
	slices.SortFunc(found, func(a, b *askers) int {
		return cmp.Or(cmp.Compare(len(b.allocs), len(a.allocs)), cmp.Compare(a.pattern, b.pattern))
	})
	n.found[name] = found
	return found
}

// matches reports whether the name is the parts in order, with any text between them.
func matches(parts []string, name string) bool {
	rest, ok := strings.CutPrefix(name, parts[0])
	if !ok || len(parts) == 1 {
		return ok && rest == ""
	}
	for _, part := range parts[1 : len(parts)-1] {
		if _, rest, ok = strings.Cut(rest, part); !ok {
			return false
		}
	}
	return strings.HasSuffix(rest, parts[len(parts)-1])
}

// union is the number of allocations in a list of groups, and the unions of longer lists.
// Many names share their largest groups, which are then counted only once.
type union struct {
	allocs int
	with   map[*askers]*union
}

// count returns how many live allocations ask for a name, and the most tokens that they can hold under it.
func (n *nameIndex) count(requestedBy string) (allocs, tokens int) {
	groups, sofar := n.askersOf(requestedBy), &n.unions
	for i, group := range groups {
		tokens += group.tokens
		if sofar.with[group] == nil {
			next := &union{allocs: sofar.allocs}
			for id := range group.allocs {
				if !slices.ContainsFunc(groups[:i], func(earlier *askers) bool { return earlier.allocs[id] }) {
					next.allocs++
				}
			}
			if sofar.with == nil {
				sofar.with = map[*askers]*union{}
			}
			sofar.with[group] = next
		}
		sofar = sofar.with[group]
	}
	return sofar.allocs, tokens
}
