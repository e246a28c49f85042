package doctor

import (
	"cmp"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

func idsOf(stubs []*api.AllocationListStub) string {
	return strings.Join(mapped(stubs, func(stub *api.AllocationListStub) string { return stub.ID }), " ")
}

func TestWorthALook(t *testing.T) {
	// Each history is the client statuses of one name's allocations, oldest first.
	for history, want := range map[string]string{
		"running":          "running",
		"failed running":   "running",
		"failed complete":  "",
		"failed pending":   "failed pending",
		"complete failed":  "failed",
		"lost unknown":     "unknown",
		"stopping running": "running",
	} {
		var stubs []*api.AllocationListStub
		for i, status := range strings.Fields(history) {
			stub := &api.AllocationListStub{ID: status, ClientStatus: status, DesiredStatus: api.AllocDesiredStatusRun, CreateIndex: uint64(i + 1)}
			if status == "stopping" {
				stub.ClientStatus, stub.DesiredStatus = api.AllocClientStatusRunning, api.AllocDesiredStatusStop
			}
			stubs = append(stubs, stub)
		}
		test.Eq(t, want, idsOf(worthALook(stubs)), test.Sprint(history))
	}
}

func TestASystemJobsFailureIsNotExcusedByAnotherNode(t *testing.T) {
	must.Eq(t, "a b", idsOf(worthALook([]*api.AllocationListStub{
		{ID: "a", NodeID: "a", JobType: api.JobTypeSystem, ClientStatus: api.AllocClientStatusFailed, CreateIndex: 1},
		{ID: "b", NodeID: "b", JobType: api.JobTypeSystem, ClientStatus: api.AllocClientStatusRunning, DesiredStatus: api.AllocDesiredStatusRun, CreateIndex: 2},
	})))
}

func TestSelectingByPrefixAndByJob(t *testing.T) {
	all := []*api.AllocationListStub{
		{ID: "ab1", Namespace: "default", JobID: "shop"},
		{ID: "ab2", Namespace: "default", JobID: "shop/periodic-17"},
		{ID: "c3", Namespace: "team", JobID: "shop"},
		{ID: "d4", Namespace: "default", JobID: "shopping"},
	}
	result := func(s Selection, namespace string) string {
		f := soundFacts()
		f.options.Live, f.env, f.stubs, f.selected = s, environment{"NOMAD_NAMESPACE": namespace}, all, map[string]*allocation{"any": running(t, 0, 100)}
		return cmp.Or(find(checkSelection(f), isError).Message, idsOf(where(all, f.selects)))
	}
	test.Eq(t, "ab1", result(Selection{Alloc: "AB1"}, ""))
	test.StrHasSuffix(t, `begins with "ab": ab1, ab2`, result(Selection{Alloc: "ab"}, ""))
	test.StrContains(t, result(Selection{Alloc: "e"}, ""), "no allocation")
	test.Eq(t, "ab1 ab2 c3", result(Selection{Job: "shop"}, "*"))
	test.Eq(t, "c3", result(Selection{Job: "shop"}, "team"))
	test.StrContains(t, result(Selection{Job: "shopping"}, "team"), "no allocation")
}
