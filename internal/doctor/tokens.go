package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/widmgr"
)

// findTokens gives the workloads their tokens. It returns findings for what Consul did not show, and an error if Nomad fails.
func (l *look) findTokens(ctx context.Context, live []*allocation) (findings []Finding, err error) {
	if l.consul.holder.standing == aclsOff {
		return nil, nil
	}
	byDatacenter := map[string][]*allocation{}
	for _, a := range live {
		a.hooked = l.nomad.behindProxy && a.NodeID == l.nomad.nodeID
		if len(a.workloads) > 0 {
			byDatacenter[l.datacenterOf(a)] = append(byDatacenter[l.datacenterOf(a)], a)
		}
	}
	for _, datacenter := range slices.Sorted(maps.Keys(byDatacenter)) {
		tokens, err := l.loginTokens(ctx, datacenter)
		if err != nil {
			findings = append(findings, l.uncheckedIn(datacenter, "the allocations' tokens", "acl:read", err))
			continue
		}
		if err := l.match(ctx, byDatacenter[datacenter], tokens); err != nil {
			return nil, err
		}
	}
	return findings, nil
}

// match also reads the allocations that may own the same tokens. All are of one datacenter.
func (l *look) match(ctx context.Context, allocations []*allocation, tokens []*loginToken) error {
	elsewhere := func(a *allocation) bool { return l.datacenterOf(a) != l.datacenterOf(allocations[0]) }
	rivals, err := l.read(ctx, rivalsOf(allocations, l.stubs), nil)
	if err != nil {
		return err
	}
	rivals = slices.DeleteFunc(rivals, func(a *allocation) bool { return elsewhere(a) || !holdsTokens(a.ClientStatus, a.TaskStates) })
	matched := slices.Concat(rivals, allocations)
	matchTokens(matched, tokens)

	// A spare token casts no doubt on a loss if it is that of an allocation which was not looked at.
	var spares []*loginToken
	for _, candidates := range spareTokens(matched, tokens) {
		spares = append(spares, candidates...)
	}
	owners, err := l.read(ctx, ownersOf(spares, matched, l.stubs), nil)
	matchTokens(slices.DeleteFunc(owners, elsewhere), slices.DeleteFunc(slices.Clone(tokens), func(token *loginToken) bool { return !token.isSpare() }))
	for lost := range spareTokens(matched, tokens) {
		lost.doubtful = true
	}
	return err
}

// ownersOf returns the other allocations, ended ones too, that were logging in when one of the tokens was made.
func ownersOf(tokens []*loginToken, known []*allocation, stubs []*api.AllocationListStub) (ids []string) {
	isKnown := map[string]bool{}
	for _, a := range known {
		isKnown[a.ID] = true
	}
	for _, stub := range stubs {
		during := loginWindow(stub.CreateTime, stub.TaskStates)
		if !isKnown[stub.ID] && slices.ContainsFunc(tokens, func(token *loginToken) bool { return during.holds(token.CreateTime, maxSkew) }) {
			ids = append(ids, stub.ID)
		}
	}
	return ids
}

func (l *look) datacenterOf(a *allocation) string {
	return cmp.Or(consulNodeOf(a.node).datacenter, l.consul.datacenter())
}

// uncheckedIn does not blame the agent's datacenter for another that it cannot ask.
func (l *look) uncheckedIn(datacenter, what, permission string, err error) Finding {
	if datacenter == l.consul.datacenter() {
		return l.consul.unchecked(what, permission, err)
	}
	return Consul.notChecked(fmt.Sprintf("datacenter %q did not show them (%s)", datacenter, l.consul.quote(err)), what, "run doctor against an agent of that datacenter")
}

// loginTokens takes those of every auth method that this Nomad may use, since each client names its own.
func (l *look) loginTokens(ctx context.Context, datacenter string) (tokens []*loginToken, err error) {
	listed, err := readIn[[]listedToken](ctx, l.consul, datacenter, "/v1/acl/tokens")
	for _, token := range listed {
		stamp, stamped := consultoken.ParseStamp(token.Description)
		if stamped && token.AuthMethod != "" && l.nomadMayUse(ctx, datacenter, token.AuthMethod) {
			tokens = append(tokens, &loginToken{listedToken: token, stamp: stamp})
		}
	}
	return tokens, err
}

// nomadMayUse is false for the auth method of `consulhook exec`, whose tokens are
// extra ones, and for one that is known to trust only another Nomad's keys.
func (c *checker) nomadMayUse(ctx context.Context, datacenter, name string) bool {
	may, _ := c.usable.get([2]string{datacenter, name}, func() (bool, error) {
		if named := slices.Contains(slices.Collect(maps.Values(c.trust.names)), name); named || strings.HasSuffix(name, workloadauth.ExecSuffix) {
			return named, nil
		}
		stored, err := readIn[consulapi.ACLAuthMethod](ctx, c.consul, datacenter, "/v1/acl/auth-method/"+name)
		if err != nil || len(c.trust.signs.keys) == 0 {
			return true, nil
		}
		config, err := workloadauth.ConfigOf(&stored)
		if err != nil {
			return true, nil
		}
		trusted, _, err := jwks.TrustedBy(ctx, config)
		return err != nil || trusted.Overlap(c.trust.signs.keys), nil
	})
	return may
}

// rivalsOf returns the other allocations that logged in at about the same time, and so may own the same tokens.
func rivalsOf(allocations []*allocation, stubs []*api.AllocationListStub) (ids []string) {
	known := map[string]bool{}
	windows := mapped(allocations, func(a *allocation) window {
		known[a.ID] = true
		return loginWindow(a.CreateTime, a.TaskStates)
	})
	for _, stub := range stubs {
		if known[stub.ID] || !holdsTokens(stub.ClientStatus, stub.TaskStates) {
			continue
		}
		other := loginWindow(stub.CreateTime, stub.TaskStates)
		if slices.ContainsFunc(windows, func(w window) bool { return w.holds(other.start, 2*maxSkew) || other.holds(w.start, 2*maxSkew) }) {
			ids = append(ids, stub.ID)
		}
	}
	return ids
}

// lostTokens reports a loss that several allocations share only for the first of them that is selected.
func (a *allocation) lostTokens(selected map[string]bool) (seen []observation) {
	for _, w := range a.workloads {
		// Stock Nomad logs in for only one of two services that clash, and a new allocation would not mend that.
		if w.loss == nil || w.clash != nil {
			continue
		}
		reported := slices.DeleteFunc(slices.Clone(w.loss.among), func(other *workload) bool {
			return !selected[other.alloc.ID] || !other.alloc.live() || !other.needsToken()
		})
		slices.SortFunc(reported, func(a, b *workload) int {
			return cmp.Or(cmp.Compare(a.alloc.ID, b.alloc.ID), cmp.Compare(a.Task, b.Task), cmp.Compare(a.Identity, b.Identity))
		})
		if len(reported) > 0 && reported[0] == w {
			seen = append(seen, observation{w.lostToken(len(w.loss.among)-len(reported) < w.loss.count), w.Task + " " + w.Identity})
		}
	}
	return seen
}

// lostToken describes a loss. certain says that a workload which the user asked
// about must be among those that lost a token.
func (w *workload) lostToken(certain bool) Finding {
	suspects := distinct(mapped(w.loss.among, func(other *workload) string { return other.alloc.ID }))
	message, fix := fmt.Sprintf("%s has no live token: it was deleted or has expired", w.Key()), "run "+w.alloc.replace()+", since a restart in place makes no new login"
	if len(suspects) > 1 {
		message = fmt.Sprintf("%s may have no live token: Consul lacks %d of the %d tokens of that name that allocations %s got at the same moment, and unmodified Nomad does not record which allocation a token belongs to",
			w.Key(), w.loss.count, len(w.loss.among), firstFew(suspects))
		fix += ", and do the same for the others in turn; behind `consulhook proxy`, each token names its allocation"
	}
	level, effect := Error, "Consul denies the task and its templates"
	switch why := w.usesAgentsToken(); {
	case why != "":
		level, effect = Warning, fmt.Sprintf("Nomad registered it with the agent's token, as %s, so its health in the catalog is stale only if that one is gone too", why)
	case w.Kind == widmgr.KindService:
		effect = "the agent can no longer update the catalog, so the health shown for the service may be stale"
	}
	message += "; " + effect
	if w.loss.doubtful {
		message += "; Consul has a spare token of that name, which belongs to this allocation only if the clocks of Nomad and Consul differ by more than " + maxSkew.String() + ", or if Nomad logged in again"
	}
	if !certain || w.loss.doubtful || w.alloc.historyLost && w.Kind == widmgr.KindService {
		level = Warning
	}
	if w.alloc.hooked {
		fix = "the proxy or the hook replaces a token that it issued at its next check (--check-every), and logs why if it cannot; otherwise " + fix
	}
	return Job.found(level, TokenGone, message, fix)
}
