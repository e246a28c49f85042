package doctor

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
)

// Stock (unmodified) Nomad writes only the workload's name into a token. To
// tell which allocation a token belongs to, this file uses its creation time.

// consulToken is a token as Consul lists it, less the secret that newer Consul includes.
type consulToken struct {
	AccessorID, AuthMethod, Description string
	CreateTime                          time.Time
	CreateIndex                         uint64
	ExpirationTime                      *time.Time
	grants
	// stamp is from its description. claimed is set once a workload has it.
	stamp   consultoken.Stamp
	claimed bool
}

func (t *consulToken) name() string { return t.stamp.RequestedBy }

// isSpare reports a token of stock Nomad that no workload has claimed.
func (t *consulToken) isSpare() bool { return !t.claimed && t.stamp.AllocID == "" }

func (t *consulToken) isForService() bool {
	return strings.HasPrefix(t.name(), consultoken.Key{Service: true}.RequestedBy())
}

// skews are the differences between Nomad's and Consul's clocks that are tried, in turn.
var skews = []time.Duration{0, 100 * time.Millisecond, 500 * time.Millisecond, maxSkew}

const (
	maxSkew = 2 * time.Second
	// maxDoubtfulSkew is how far from a login a token may have been made, and still be its own if a clock is wrong.
	maxDoubtfulSkew = time.Minute
)

// loss describes tokens that are gone.
type loss struct {
	count int
	// among are the workloads whose tokens they may be. If there are as many as count, each has lost its own.
	among []*workload
	// doubtful is set if Consul has a token of the name that fits no allocation's time.
	doubtful bool
}

// fits reports whether a token of stock Nomad may be one that the allocation got at that time.
func (t *consulToken) fits(a *allocation, during nomad.Window, skew time.Duration) bool {
	return during.Holds(t.CreateTime, skew) && (t.stamp.NodeID == "" || t.stamp.NodeID == a.NodeID)
}

func (w *workload) fits(token *consulToken, skew time.Duration) bool {
	return token.fits(w.alloc, w.alloc.logins, skew)
}

// matchTokens gives each workload its token or its loss. The tokens are those of one datacenter.
func matchTokens(allocations []*allocation, tokens []*consulToken) {
	slices.SortFunc(tokens, func(a, b *consulToken) int { return a.CreateTime.Compare(b.CreateTime) })
	byAlloc := groupBy(tokens, func(token *consulToken) string { return token.stamp.AllocID })
	// A task's token may be one that `consulhook exec` got, on stock Nomad.
	fromHook := where(tokens, func(token *consulToken) bool { return token.stamp.AllocID != "" && token.isForService() })
	hookedNodes := groupBy(fromHook, func(token *consulToken) string { return token.stamp.NodeID })
	var unstamped []*workload
	for _, a := range allocations {
		a.hooked = a.hooked || hookedNodes[a.NodeID] != nil
		for _, w := range a.workloads {
			switch {
			case !w.hasIdentity || w.takeStamped(byAlloc[a.ID]):
			case !w.added:
				unstamped = append(unstamped, w)
			// Stock Nomad makes no login for a service that is added in place.
			case a.hooked && len(byAlloc[a.ID]) > 0:
				w.loss = &loss{count: 1, among: []*workload{w}}
			}
		}
	}
	stock := groupBy(byAlloc[""], (*consulToken).name)
	for name, rivals := range groupBy(unstamped, func(w *workload) string { return w.Key().RequestedBy() }) {
		matchByTime(rivals, stock[name])
	}
	for _, w := range unstamped {
		w.takeOtherName(tokens)
	}
}

func (w *workload) takeStamped(tokens []*consulToken) bool {
	for _, token := range tokens {
		if token.name() == w.Key().RequestedBy() && cmp.Or(token.stamp.Identity, w.Identity) == w.Identity {
			w.token, w.oldest, w.grantsSure = token, cmp.Or(w.oldest, token), true
		}
	}
	return w.token != nil
}

// matchByTime shares out the tokens of one name, which are sorted by time. It
// supposes the smallest difference between the clocks that explains the most tokens.
func matchByTime(workloads []*workload, tokens []*consulToken) {
	slices.SortStableFunc(workloads, func(a, b *workload) int { return a.alloc.logins.End.Compare(b.alloc.logins.End) })
	var owners map[*consulToken]*workload
	var skew time.Duration
	for _, tried := range skews {
		if found := shareOut(workloads, tokens, tried); len(found) > len(owners) {
			owners, skew = found, tried
		}
		if len(owners) == min(len(workloads), len(tokens)) {
			break
		}
	}
	granted := map[*consulToken]string{}
	for token, owner := range owners {
		token.claimed, owner.token, granted[token] = true, token, token.grants.String()
	}
	for _, w := range workloads {
		w.grantsSure = w.token != nil && !slices.ContainsFunc(tokens, func(other *consulToken) bool {
			return w.fits(other, skew) && granted[other] != granted[w.token]
		})
		if w.token == nil {
			w.spreadLoss(tokens, owners, skew)
		}
	}
}

// shareOut serves as many workloads as can be served: the one that ends first takes the earliest token that fits.
func shareOut(workloads []*workload, tokens []*consulToken, skew time.Duration) map[*consulToken]*workload {
	owners, free := map[*consulToken]*workload{}, slices.Clone(tokens)
	for _, w := range workloads {
		if i := slices.IndexFunc(free, func(token *consulToken) bool { return w.fits(token, skew) }); i >= 0 {
			owners[free[i]] = w
			free = slices.Delete(free, i, i+1)
		}
	}
	return owners
}

// spreadLoss records that a workload got no token. The token that is really gone
// may instead be that of any workload whose token would have fitted this one, and
// so on from there.
func (w *workload) spreadLoss(tokens []*consulToken, owners map[*consulToken]*workload, skew time.Duration) {
	own := &loss{count: 1, among: []*workload{w}}
	w.loss = own
	for queue := []*workload{w}; len(queue) > 0; queue = queue[1:] {
		for _, token := range tokens {
			owner, owned := owners[token]
			switch {
			case !owned || owner.loss == own || !queue[0].fits(token, skew):
			case owner.loss == nil:
				owner.loss, own.among, queue = own, append(own.among, owner), append(queue, owner)
			default:
				own.absorb(owner.loss)
			}
		}
	}
}

func (l *loss) absorb(other *loss) {
	l.count, l.among = l.count+other.count, append(l.among, other.among...)
	for _, w := range other.among {
		w.loss = l
	}
}

// takeOtherName looks among the tokens that nobody claimed, since stock Nomad may
// interpolate a name differently for the login than for the registration.
func (w *workload) takeOtherName(tokens []*consulToken) {
	if w.token != nil || w.Name == w.Workload || len(w.loss.among) > 1 {
		return
	}
	if token := find(tokens, func(t *consulToken) bool { return t.isSpare() && t.isForService() && w.fits(t, 0) }); token != nil {
		token.claimed, w.token, w.loss = true, token, nil
	}
}

// spareTokens returns, for each loss, the tokens that nobody claimed and that might
// explain it away: if a clock is wrong, or if an older Nomad logged in again at a restart.
func spareTokens(allocations []*allocation, tokens []*consulToken) map[*loss][]*consulToken {
	byName := groupBy(where(tokens, (*consulToken).isSpare), (*consulToken).name)
	spares := map[*loss][]*consulToken{}
	for _, a := range allocations {
		during := a.logins
		if a.nomadVersion == "" || nomad.Before(a.nomadVersion, keepsTokensAtRestart) {
			during.End = time.Now()
		}
		for _, w := range a.workloads {
			for _, token := range byName[w.Key().RequestedBy()] {
				if w.loss != nil && w.token == nil && token.fits(a, during, maxDoubtfulSkew) {
					spares[w.loss] = append(spares[w.loss], token)
				}
			}
		}
	}
	return spares
}

// keepsTokensAtRestart is the first Nomad whose clients do not log in again when they restart.
const keepsTokensAtRestart = "1.10.5"

// ownersOf returns the other allocations, ended ones too, that were logging in when one of the tokens was made.
func ownersOf(tokens []*consulToken, known []*allocation, stubs []*api.AllocationListStub) []string {
	return othersThan(known, stubs, func(_ *api.AllocationListStub, logins nomad.Window) bool {
		return slices.ContainsFunc(tokens, func(token *consulToken) bool { return logins.Holds(token.CreateTime, maxSkew) })
	})
}

// rivalsOf returns the other allocations that logged in at about the same time, and so may own the same tokens.
func rivalsOf(known []*allocation, stubs []*api.AllocationListStub) []string {
	return othersThan(known, stubs, func(stub *api.AllocationListStub, logins nomad.Window) bool {
		return nomad.HoldsTokens(stub.ClientStatus, stub.TaskStates) && slices.ContainsFunc(known, func(a *allocation) bool {
			return a.logins.Holds(logins.Start, 2*maxSkew) || logins.Holds(a.logins.Start, 2*maxSkew)
		})
	})
}

func othersThan(known []*allocation, stubs []*api.AllocationListStub, fits func(*api.AllocationListStub, nomad.Window) bool) []string {
	byID := keyBy(known, allocationID)
	return mapped(where(stubs, func(stub *api.AllocationListStub) bool {
		return byID[stub.ID] == nil && fits(stub, nomad.LoginWindow(stub.CreateTime, stub.TaskStates))
	}), stubID)
}
