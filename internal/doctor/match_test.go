package doctor

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/testutil"
)

var epoch = time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC)

func at(milliseconds int) time.Time { return epoch.Add(time.Duration(milliseconds) * time.Millisecond) }

// running returns an allocation with the group services, which logged in between two times in milliseconds.
func running(t *testing.T, from, to int, services ...string) *allocation {
	t.Helper()
	alloc, node := testutil.Alloc(t, testutil.Group(testutil.Services(services...), &api.Task{Name: "app"})), testutil.Node()
	node.Attributes["nomad.version"] = "1.11.3"
	alloc.NodeID, alloc.CreateTime = node.ID, at(from-10).UnixNano()
	alloc.DesiredStatus, alloc.ClientStatus = api.AllocDesiredStatusRun, api.AllocClientStatusRunning
	alloc.TaskStates = map[string]*api.TaskState{"app": {State: nomad.TaskRunning, Events: []*api.TaskEvent{
		{Type: api.TaskReceived, Time: at(from).UnixNano()}, {Type: api.TaskSetup, Time: at(to).UnixNano()},
	}}}
	a := newAllocation(alloc, node)
	must.NoError(t, a.unplanned)
	return a
}

func stockToken(service string, made int) *consulToken {
	return &consulToken{CreateTime: at(made), stamp: consultoken.Stamp{RequestedBy: "nomad_service_" + service}}
}

func stampedToken(a *allocation, requestedBy string) *consulToken {
	return &consulToken{stamp: consultoken.Stamp{RequestedBy: requestedBy, AllocID: a.ID, NodeID: a.NodeID}}
}

func lossesOf(a *allocation, selected ...*allocation) []Finding {
	f := &facts{selected: map[string]*allocation{a.ID: a}}
	for _, other := range selected {
		f.selected[other.ID] = other
	}
	return slices.Concat(mapped(a.workloads, func(w *workload) []Finding { return checkLostToken(f, w) })...)
}

func TestALossIsPinnedOnTheAllocationOfThatTime(t *testing.T) {
	early, late := running(t, 0, 100, "web"), running(t, 1000, 1100, "web")
	matchTokens([]*allocation{early, late}, []*consulToken{stockToken("web", 1050), stockToken("other", 50)})
	must.SliceEmpty(t, lossesOf(late))
	lost := lossesOf(early)
	must.Len(t, 1, lost)
	must.Eq(t, Error, lost[0].Level)
	must.StrContains(t, lost[0].Message, "may be stale")
}

func TestALossAmongSimultaneousLoginsNamesThemAll(t *testing.T) {
	one, other := running(t, 0, 100, "web"), running(t, 10, 110, "web")
	matchTokens([]*allocation{one, other}, []*consulToken{stockToken("web", 50)})
	both := append(lossesOf(one, other), lossesOf(other, one)...)
	must.Len(t, 1, both)
	must.Eq(t, Error, both[0].Level)
	for _, a := range []*allocation{one, other} {
		must.StrContains(t, both[0].Message, a.ID)
		must.Eq(t, Warning, lossesOf(a)[0].Level, must.Sprint("asked about alone, it may be the sound one"))
	}
}

// Whatever the overlaps and the difference between the clocks, as many tokens count as lost as are gone.
func TestEveryTokenThatIsThereIsFound(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 200 {
		var allocations []*allocation
		var tokens []*consulToken
		skew, gone := random.IntN(4000)-2000, 0
		for range 1 + random.IntN(8) {
			from, length := random.IntN(10_000), 1+random.IntN(3000)
			allocations = append(allocations, running(t, from, from+length, "web"))
			if round%2 == 1 && random.IntN(3) == 0 {
				gone++
			} else {
				tokens = append(tokens, stockToken("web", from+random.IntN(length)+skew))
			}
		}
		matchTokens(allocations, tokens)
		losses, counted := map[*loss]bool{}, 0
		for _, a := range allocations {
			if lost := a.workloads[0].loss; lost != nil && !losses[lost] {
				losses[lost], counted = true, counted+lost.count
			}
		}
		must.Eq(t, gone, counted, must.Sprint("round ", round))
	}
}

func TestATokenOfAnotherNodeDoesNotCount(t *testing.T) {
	a, token := running(t, 0, 100, "web"), stockToken("web", 50)
	token.stamp.NodeID = "another"
	matchTokens([]*allocation{a}, []*consulToken{token})
	must.Len(t, 1, lossesOf(a))
}

func TestAStampedTokenServesOnlyItsAllocation(t *testing.T) {
	owner, other := running(t, 0, 100, "web"), running(t, 0, 100, "web")
	matchTokens([]*allocation{owner, other}, []*consulToken{stampedToken(owner, "nomad_service_web")})
	must.SliceEmpty(t, lossesOf(owner))
	must.Eq(t, Error, lossesOf(other)[0].Level)
}

func TestAServiceAddedInPlaceNeedsATokenOnlyBehindTheHook(t *testing.T) {
	for requestedBy, want := range map[string]int{"nomad_service_web": 1, "nomad_task_app": 0} {
		a := running(t, 0, 100, "web", "added")
		a.workloads[1].added = true
		matchTokens([]*allocation{a}, []*consulToken{stampedToken(a, requestedBy), stockToken("web", 50)})
		test.Len(t, want, lossesOf(a), test.Sprint(requestedBy))
	}
}

func TestWhichSpareTokensCastDoubt(t *testing.T) {
	const minute = 60_000
	for _, c := range []struct {
		version string
		made    int
		doubt   bool
	}{
		{"1.11.3", 10_000, true}, {"1.11.3", -10_000, true}, {"1.11.3", 5 * minute, false}, {"1.11.3", -5 * minute, false},
		{"1.9.7", 5 * minute, true}, {"1.9.7", -5 * minute, false},
	} {
		all, tokens := []*allocation{running(t, 0, 100, "web")}, []*consulToken{stockToken("web", c.made)}
		all[0].nomadVersion = c.version
		matchTokens(all, tokens)
		test.Eq(t, c.doubt, len(spareTokens(all, tokens)) > 0, test.Sprint(c))
	}
}

func TestTheLoginWindowWidensOnceEventsAreDropped(t *testing.T) {
	a := running(t, 1000, 1100, "web")
	must.True(t, nomad.LoginWindow(a.CreateTime, a.TaskStates).Start.Equal(at(1000)))
	a.TaskStates["app"].Events = []*api.TaskEvent{{Type: api.TaskRestarting, Time: at(9000).UnixNano()}, {Type: api.TaskReceived, Time: at(9500).UnixNano()}}
	during := nomad.LoginWindow(a.CreateTime, a.TaskStates)
	must.True(t, during.Start.Equal(at(990)) && during.End.Equal(at(9000)), must.Sprint(during))
}

func TestARefusedNameHidesNoOtherService(t *testing.T) {
	a := running(t, 0, 100, "a-${typo}", "web", "b-${typo}")
	must.Len(t, 1, a.workloads)
	must.Eq(t, "warning name-refused, warning name-refused", faults(checkNames(nil, a)))
}
