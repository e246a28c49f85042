package reap

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad/jobfile"
	"github.com/consulhook/consulhook/testutil"
)

func indexOf(alloc *api.Allocation) *nameIndex {
	return newNameIndex(map[allocation][]ask{{ID: alloc.ID}: asksOf(alloc, nil)})
}

func TestAsksCoverTheRecordedJobs(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob("../../testdata/cases/*/alloc.json")
	must.NoError(t, err)
	must.SliceNotEmpty(t, files)
	for _, file := range files {
		alloc, err := jobfile.ReadAllocation(file)
		must.NoError(t, err)
		node, err := jobfile.ReadNode(filepath.Join(filepath.Dir(file), "node.json"))
		must.NoError(t, err)
		index := indexOf(alloc)
		plan, _ := hooks.Wanted(alloc, node)
		for _, login := range plan.Logins {
			for _, name := range []string{login.Name, login.Workload} {
				must.SliceNotEmpty(t, index.askersOf(consultoken.Key{Service: login.Key().Service, Name: name}.RequestedBy()), must.Sprint(file, " ", name))
			}
		}
	}
}

func TestAsks(t *testing.T) {
	t.Parallel()
	task := testutil.Task("app", "t-${NOMAD_META_app_tier}", "${NOMAD_TASK_NAME}.v1")
	task.Meta = map[string]string{"app-tier": "gold"}
	group := testutil.Group(append(testutil.Services("Web", "r-${meta.rack}", "u-${UNKNOWN}"), &api.Service{Name: "native", Provider: "nomad"}), task, &api.Task{Name: "plain"})
	group.Meta = map[string]string{"app_tier": "tin"}
	alloc := testutil.Alloc(t, group)
	_, err := hooks.Wanted(alloc, testutil.Node())
	must.Error(t, err)
	index := indexOf(alloc)
	for name, want := range map[string]bool{
		"service_web": true, "service_webs": false, "task_web": false,
		"service_t-gold": true, "service_t-tin": true, "service_t-lead": false,
		"service_app.v1": true, "service_app-v1": false,
		"service_r-anything": true, "service_u-": true, "service_native": false,
		"task_app": true, "task_plain": false,
	} {
		must.Eq(t, want, len(index.askersOf("nomad_"+name)) > 0, must.Sprint(name))
	}

	alloc.Job = nil
	must.SliceNotEmpty(t, indexOf(alloc).askersOf("nomad_task_any"))
}

func TestReachesCreation(t *testing.T) {
	t.Parallel()
	var jobs []*api.Job
	for version := range uint64(5) {
		jobs = append(jobs, &api.Job{Version: new(version), JobModifyIndex: new(10 * version)})
	}
	// It was placed under version 2, and now runs version 4.
	alloc := &api.Allocation{CreateIndex: 25, Job: jobs[4]}
	must.True(t, reachesCreation(alloc, jobs[2:]))
	must.False(t, reachesCreation(alloc, jobs[3:]))
	must.False(t, reachesCreation(alloc, slices.Delete(jobs, 3, 4)))
}

func TestANameWithManyReferences(t *testing.T) {
	t.Parallel()
	group := testutil.Group(testutil.Services(strings.Repeat("${NOMAD_META_a}", 40)))
	group.Meta = map[string]string{"a": "x"}
	alloc := testutil.Alloc(t, group)
	must.LessEq(t, maxSpellings, len(asksOf(alloc, nil)))
	must.SliceNotEmpty(t, indexOf(alloc).askersOf(servicePrefix+strings.Repeat("x", 40)))
}

func TestTheIndexAgreesWithRegularExpressions(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(1, 0))
	text := func(letters ...string) (s string) {
		for range r.IntN(6) {
			s += pick(r, letters...)
		}
		return s
	}
	for range 100 {
		asks := map[allocation][]ask{}
		for i := range 8 {
			first := text("a", "b", anything)
			asks[allocation{ID: fmt.Sprint(i)}] = []ask{{pattern: first, tokens: 1}, {pattern: first + "b" + text("a", anything), tokens: 2}}
		}
		index := newNameIndex(asks)
		for range 10 {
			name := text("a", "b", "A")
			var wantAllocs, wantTokens int
			for _, own := range asks {
				before := wantTokens
				for _, a := range own {
					if regexp.MustCompile("(?i)^" + strings.ReplaceAll(a.pattern, anything, ".*") + "$").MatchString(name) {
						wantTokens += a.tokens
					}
				}
				wantAllocs += min(wantTokens-before, 1)
			}
			allocs, tokens := index.count(name)
			must.Eq(t, [2]int{wantAllocs, wantTokens}, [2]int{allocs, tokens}, must.Sprint(name, asks))
		}
	}
}
