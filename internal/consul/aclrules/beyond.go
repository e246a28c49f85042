package aclrules

import (
	"fmt"
	"maps"
	"slices"
)

// Beyond describes, sorted, each access that these rules give and the others do not.
func (r Rules) Beyond(others Rules) []string {
	var found []string
	for _, t := range slices.AppendSeq(slices.Collect(maps.Keys(r.levels)), maps.Keys(others.levels)) {
		name, kind := t.name, t.resource
		if t.prefix {
			// No rule ends in this, so it stands for the names under the prefix that have no rule of their own.
			name, kind = name+"\x00", kind+"_prefix"
		}
		for _, access := range []string{"write", "list", "read"} {
			if r.Allows(t.resource, name, access) && !others.Allows(t.resource, name, access) {
				found = append(found, fmt.Sprintf("%s on %s %q", access, kind, t.name))
				break
			}
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}
