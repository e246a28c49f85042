package reap

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/consul"
)

// isStock reports whether the token came from stock (unmodified) Nomad, whose
// stamp holds only a name and, from 2.0.5, a node.
func isStock(token consul.Token) bool {
	s := token.Stamp
	return s.AllocID+s.JobID+s.Namespace+s.Region+s.Identity+s.KeyID == "" &&
		(strings.HasPrefix(s.RequestedBy, servicePrefix) || strings.HasPrefix(s.RequestedBy, taskPrefix))
}

// undecided says how a suspected token of stock Nomad counts toward the surplus.
type undecided int

const (
	notCounted undecided = iota
	// maybeInUse is a token that some live allocation could have asked for.
	maybeInUse
	// unusedHere is a token that no live allocation of this cluster could have asked for.
	unusedHere
)

func (e *evidence) judgeStock(token consul.Token) verdict {
	const stock = "this token from unmodified Nomad does not name its allocation"
	method, owner := e.methods[token.AuthMethod], e.ownerOfToken(token)
	switch {
	case e.names == nil || method == nil:
		return verdict{outcome: Suspected, reason: stock + ", and the live allocations or its auth method could not be read"}
	case !owner.ours && method.trust == trustsNone:
		return verdict{outcome: Suspected, reason: stock + ", and " + method.doubt}
	}
	switch found, host := e.findHolder(token, method), e.cutOffHost("", token.Stamp.NodeID); {
	case found.holder != nil:
		reason := fmt.Sprintf("%s, and live allocation %s could have asked for it", stock, found.holder.alloc.ID)
		if found.holder.doubt != "" {
			reason += ", since " + found.holder.doubt
		}
		if holder := *found.holder.alloc; !holder.terminalSince.IsZero() {
			reason += "; if so, " + e.judgeListed(holder).reason
		}
		return verdict{Suspected, reason, maybeInUse}
	case found.rolesChanged:
		return verdict{Suspected, stock + "; its role rules out every live allocation, but a role or a binding rule has changed since its login", maybeInUse}
	case !owner.ours:
		return verdict{Suspected, stock + "; no live allocation in this cluster could have asked for it, but " + owner.evidence, unusedHere}
	case host != "":
		return verdict{outcome: Suspected, reason: stock + ", and one that Nomad has forgotten may still run: " + host}
	case found.onlyYounger:
		return verdict{outcome: Dead, reason: fmt.Sprintf("%s, and it is more than %s older than every live allocation that asks for its name", stock, e.margin+method.leeway)}
	}
	return verdict{outcome: Dead, reason: stock + ", and no live allocation could have asked for it"}
}

// holderSearch is the result of looking for a live allocation that may hold a token.
type holderSearch struct {
	holder *asker
	// onlyYounger says that an allocation was ruled out by its age alone.
	onlyYounger bool
	// rolesChanged says that an allocation was ruled out by the token's role alone, and not for certain.
	rolesChanged bool
}

// findHolder rules an allocation out by its node, since only that node logs in for it,
// and by its age, since a token cannot be older than its allocation. The two times are on
// different clocks, but Consul accepts a JWT only within its leeway (60 s by default) of
// when Nomad signed it. Had Consul's clock been further behind, the login would have failed.
func (e *evidence) findHolder(token consul.Token, method *judgedMethod) (found holderSearch) {
	scope := method.scopeOf(token)
	latest := token.Created.Add(e.margin).Add(method.leeway)
	for _, group := range e.names.askersOf(token.Stamp.RequestedBy) {
		candidates := group.oldestOn[token.Stamp.NodeID]
		for i, candidate := range candidates {
			inScope := len(scope.namespaces) == 0 || slices.Contains(scope.namespaces, candidate.namespace)
			switch tooYoung := !token.Created.IsZero() && candidate.alloc.created().After(latest); {
			case tooYoung:
				found.onlyYounger = found.onlyYounger || inScope
			case !inScope:
				found.rolesChanged = found.rolesChanged || !method.roles.wouldHaveRole(token, scope.rule, candidate.namespace)
			case candidate.doubt == "":
				return holderSearch{holder: &candidates[i]}
			default:
				// An allocation that surely asks for the name makes a better reason.
				found.holder = &candidates[i]
			}
		}
	}
	return found
}

// scopeOf is empty for a token in another Consul namespace, which has other roles.
func (m *authMethod) scopeOf(token consul.Token) roleScope {
	if token.Namespace != m.namespace {
		return roleScope{}
	}
	return m.roles.scopeOf(token)
}

// countUndecided returns a count for each name, the largest surplus first.
func (e *evidence) countUndecided(byName map[string]map[undecided]int) (counts []NameCount) {
	for name, tokens := range byName {
		allocs, usable := e.names.count(name)
		counts = append(counts, NameCount{
			Name: name, Tokens: tokens[maybeInUse] + tokens[unusedHere], LiveAllocations: allocs,
			Surplus: max(tokens[maybeInUse]-usable, 0) + tokens[unusedHere],
		})
	}
	slices.SortFunc(counts, func(a, b NameCount) int {
		return cmp.Or(cmp.Compare(b.Surplus, a.Surplus), cmp.Compare(a.Name, b.Name))
	})
	return counts
}
