package aclrules

import (
	"fmt"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// Need is an access, such as "read", to one name of a resource, or to the names under a prefix.
type Need struct {
	Resource, Name, Access string
	Prefix                 bool
}

// Rule returns the policy rule that meets the need.
func (n Need) Rule() string {
	if n.Prefix {
		n.Resource += "_prefix"
	}
	return fmt.Sprintf("%s %s { policy = %q }", n.Resource, workloadauth.QuoteHCL(n.Name), n.Access)
}

// Meets reports whether the rules allow some of the names of a need, and whether they allow all.
func (r Rules) Meets(need Need) (some, all bool) {
	if need.Prefix {
		return r.AllowsUnder(need.Resource, need.Name, need.Access)
	}
	allowed := r.Allows(need.Resource, need.Name, need.Access)
	return allowed, allowed
}
