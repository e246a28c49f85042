package doctor

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
)

// Stock (unmodified) Nomad writes only the workload's name into a token. To
// tell which allocation a token belongs to, this file uses its creation time:
// an allocation logs in after its client has received it, and before anything
// else happens to its tasks.

// loginToken is a token that a login gave.
type loginToken struct {
	listedToken
	stamp   consultoken.Stamp
	claimed bool
}

// isSpare reports a token of stock Nomad that no workload has claimed.
func (t *loginToken) isSpare() bool { return !t.claimed && t.stamp.AllocID == "" }

func (t *loginToken) isForService() bool {
	return strings.HasPrefix(t.stamp.RequestedBy, consultoken.Key{Service: true}.RequestedBy())
}

// window is when an allocation made its logins. The end is zero while it is still to come.
type window struct{ start, end time.Time }

// loginWindow is wider once Nomad has dropped the first events. It keeps ten for each task.
func loginWindow(created int64, tasks map[string]*api.TaskState) window {
	var received, next []int64
	for _, task := range tasks {
		for i, event := range cmp.Or(task, &api.TaskState{}).Events {
			if event.Type != api.TaskReceived {
				next = append(next, event.Time)
			} else if i == 0 {
				received = append(received, event.Time)
			}
		}
	}
	w := window{start: time.Unix(0, created)}
	if len(received) > 0 {
		w.start = time.Unix(0, slices.Min(received))
	}
	if len(next) > 0 {
		w.end = time.Unix(0, slices.Min(next))
	}
	return w
}

func (w window) holds(t time.Time, skew time.Duration) bool {
	return !t.Before(w.start.Add(-skew)) && !t.After(w.end.Add(skew))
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

// claim is a workload that looks for its token among those of stock Nomad.
type claim struct {
	*workload
	window
}

func (c claim) fits(token *loginToken, skew time.Duration) bool {
	return c.holds(token.CreateTime, skew) && (token.stamp.NodeID == "" || token.stamp.NodeID == c.alloc.NodeID)
}

// matchTokens gives each workload its token or its loss. The tokens are those of one datacenter.
func matchTokens(allocations []*allocation, tokens []*loginToken) {
	stamped, stock, hookedNodes := map[string][]*loginToken{}, map[string][]*loginToken{}, map[string]bool{}
	slices.SortFunc(tokens, func(a, b *loginToken) int { return a.CreateTime.Compare(b.CreateTime) })
	for _, token := range tokens {
		if id := token.stamp.AllocID; id != "" {
			stamped[id] = append(stamped[id], token)
			// A task's token may be one that `consulhook exec` got, on stock Nomad.
			hookedNodes[token.stamp.NodeID] = hookedNodes[token.stamp.NodeID] || token.isForService()
		} else {
			stock[token.stamp.RequestedBy] = append(stock[token.stamp.RequestedBy], token)
		}
	}
	claims := map[string][]claim{}
	for _, a := range allocations {
		a.hooked = a.hooked || hookedNodes[a.NodeID]
		during := loginWindow(a.CreateTime, a.TaskStates)
		for _, w := range a.workloads {
			switch name := w.Key().RequestedBy(); {
			case !w.hasIdentity || w.takeStamped(stamped[a.ID]):
			case !w.added:
				claims[name] = append(claims[name], claim{w, during})
			// Stock Nomad makes no login for a service that is added in place.
			case a.hooked && len(stamped[a.ID]) > 0:
				w.loss = &loss{count: 1, among: []*workload{w}}
			}
		}
	}
	for name, rivals := range claims {
		matchByTime(rivals, stock[name])
	}
	for _, name := range slices.Sorted(maps.Keys(claims)) {
		for _, c := range claims[name] {
			c.takeOtherName(tokens)
		}
	}
}

func (w *workload) takeStamped(tokens []*loginToken) bool {
	for _, token := range tokens {
		if token.stamp.RequestedBy == w.Key().RequestedBy() && cmp.Or(token.stamp.Identity, w.Identity) == w.Identity {
			w.token, w.oldest, w.grantsSure = token, cmp.Or(w.oldest, token), true
		}
	}
	return w.token != nil
}

// matchByTime shares out the tokens of one name, which are sorted by time. It
// supposes the smallest difference between the clocks that explains the most tokens.
func matchByTime(claims []claim, tokens []*loginToken) {
	slices.SortStableFunc(claims, func(a, b claim) int { return a.end.Compare(b.end) })
	var owners map[*loginToken]claim
	var skew time.Duration
	for _, tried := range skews {
		if found := shareOut(claims, tokens, tried); len(found) > len(owners) {
			owners, skew = found, tried
		}
		if len(owners) == min(len(claims), len(tokens)) {
			break
		}
	}
	granted := map[*loginToken]string{}
	for token, owner := range owners {
		token.claimed, owner.token, granted[token] = true, token, token.grants.String()
	}
	for _, c := range claims {
		c.grantsSure = c.token != nil && !slices.ContainsFunc(tokens, func(other *loginToken) bool {
			return c.fits(other, skew) && granted[other] != granted[c.token]
		})
	}
	for _, c := range claims {
		if c.token == nil {
			c.spreadLoss(tokens, owners, skew)
		}
	}
}

// shareOut serves as many claims as can be served: the one that ends first takes the earliest token that fits.
func shareOut(claims []claim, tokens []*loginToken, skew time.Duration) map[*loginToken]claim {
	owners, free := map[*loginToken]claim{}, slices.Clone(tokens)
	for _, c := range claims {
		if i := slices.IndexFunc(free, func(token *loginToken) bool { return c.fits(token, skew) }); i >= 0 {
			owners[free[i]] = c
			free = slices.Delete(free, i, i+1)
		}
	}
	return owners
}

// spreadLoss records that a claim got no token. The token that is really gone
// may instead be that of any claim whose token would have fitted this one, and
// so on from there.
func (c claim) spreadLoss(tokens []*loginToken, owners map[*loginToken]claim, skew time.Duration) {
	own := &loss{count: 1, among: []*workload{c.workload}}
	c.loss = own
	for queue := []claim{c}; len(queue) > 0; queue = queue[1:] {
		for _, token := range tokens {
			owner, owned := owners[token]
			switch {
			case !owned || owner.loss == own || !queue[0].fits(token, skew):
			case owner.loss == nil:
				owner.loss, own.among, queue = own, append(own.among, owner.workload), append(queue, owner)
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
func (c claim) takeOtherName(tokens []*loginToken) {
	if c.token != nil || c.Name == c.Workload || len(c.loss.among) > 1 {
		return
	}
	for _, token := range tokens {
		if token.isSpare() && token.isForService() && c.fits(token, 0) {
			token.claimed, c.token, c.loss = true, token, nil
			return
		}
	}
}

// spareTokens returns, for each loss, the tokens that nobody claimed and that might
// explain it away: if a clock is wrong, or if an older Nomad logged in again at a restart.
func spareTokens(allocations []*allocation, tokens []*loginToken) map[*loss][]*loginToken {
	byName := groupBy(where(tokens, (*loginToken).isSpare), func(token *loginToken) string { return token.stamp.RequestedBy })
	spares := map[*loss][]*loginToken{}
	for _, a := range allocations {
		during := loginWindow(a.CreateTime, a.TaskStates)
		if a.nomadVersion == "" || nomad.Before(a.nomadVersion, keepsTokensAtRestart) {
			during.end = time.Now()
		}
		for _, w := range a.workloads {
			if w.loss == nil || w.token != nil {
				continue
			}
			for _, token := range byName[w.Key().RequestedBy()] {
				if (claim{w, during}).fits(token, maxDoubtfulSkew) {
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
