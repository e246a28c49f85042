package aclrules

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
)

// otherRule matches the start of a rule for a resource that is not evaluated here.
var otherRule = regexp.MustCompile(`(?m)(?:^|[{},])\s*"?(acl|event|identity|keyring|mesh|namespace|operator|partition|peering|query|session)(?:_prefix)?"?\s*[=:"]`)

// AddOpaque adds grants that are known only by name. [Rules.Beyond] compares each as a whole.
func (r *Rules) AddOpaque(names ...string) { r.opaque = append(r.opaque, names...) }

// Beyond describes, sorted, each access that these rules give and the others do not.
func (r Rules) Beyond(others Rules) []string {
	found := slices.DeleteFunc(slices.Clone(r.opaque), func(name string) bool { return slices.Contains(others.opaque, name) })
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
