package reap

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/jobfile"
	"github.com/consulhook/consulhook/testutil"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// simulated is an allocation as it truly is, with all that it put in Consul.
type simulated struct {
	alloc *api.Allocation
	// home is "ours" or "theirs", and names its cluster's key, node and Consul datacenter.
	home string
	// status is what Nomad says at each look; it has forgotten the allocation if that is "".
	status    [2]string
	alive     bool
	tokens    []Token
	instances []Instance
}

func simulate(t *testing.T, r *rand.Rand, sole bool) simulated {
	name := func() string {
		return pick(r, "web", "api-${NOMAD_META_env}", "${NOMAD_GROUP_NAME}-x", "${TIER}", "db-${meta.rack}", "N${NOMAD_ALLOC_INDEX}", "x-${NOMAD_META_via}")
	}
	task := testutil.Task(pick(r, "app", "log"), name())
	task.Env, task.Meta = map[string]string{"TIER": pick(r, "gold", "${NOMAD_META_env}")}, map[string]string{pick(r, "env", "other"): "task"}
	group := testutil.Group(testutil.Services(pick(r, "web", "api-${NOMAD_META_env}", "g-${node.datacenter}")), task)
	group.Meta = map[string]string{"env": pick(r, "prod", "test", "dev"), "via": "${meta.rack}"}
	s := simulated{alloc: testutil.Alloc(t, group), home: "ours", alive: r.IntN(2) == 0}
	s.alloc.ID = fmt.Sprintf("%08x-0000-0000-0000-000000000000", r.Uint32())
	if !sole {
		s.home = pick(r, "ours", "theirs")
	}
	for look := range s.status {
		if s.status[look] = pick(r, "complete", "failed", "lost", ""); s.alive {
			s.status[look] = pick(r, "pending", "running", "unknown", "invented-later")
		}
	}
	// A live allocation may be purged and still shutting down, or have seemed dead before.
	if s.alive && r.IntN(3) == 0 {
		s.status[r.IntN(2)] = pick(r, "", "lost")
	}
	plan, err := hooks.Wanted(s.alloc, testutil.Node())
	must.NoError(t, err)
	for _, login := range plan.Logins {
		stock := consultoken.Stamp{RequestedBy: login.Key().RequestedBy()}
		ours := stock
		ours.AllocID, ours.KeyID, ours.NodeID, ours.Region = s.alloc.ID, pick(r, "", "rotated", s.home), pick(r, "", s.home), pick(r, "", "global")
		s.tokens = append(s.tokens, Token{Stamp: stock}, Token{Stamp: ours})
		s.instances = append(s.instances, Instance{AllocID: s.alloc.ID, Datacenter: s.home, Node: pick(r, "", "node1", "NODE1")})
	}
	return s
}

// lookAt sees a live allocation by its list or by its ID, or else fails to ask.
func lookAt(r *rand.Rand, look int, all []simulated) cluster {
	c := cluster{
		regions: []string{"global"}, status: map[string]string{}, notFound: map[string]bool{},
		keyIDs: map[string]bool{"ours": true, "": true}, nodeIDs: map[string]bool{"ours": true, "": true},
		consulNodes: map[consulNode]bool{{"ours", "node1"}: true, {"theirs", ""}: true},
	}
	var asks []ask
	complete := true
	for _, s := range all {
		switch status := s.status[look]; {
		case r.IntN(20) == 0:
			complete = false
		case s.home != "ours" || status == "":
			c.notFound[s.alloc.ID] = true
		default:
			if c.status[s.alloc.ID] = status; !terminal(status) {
				asks = append(asks, asksOf(s.alloc, nil)...)
			}
		}
	}
	if complete {
		c.names = newNameIndex(asks)
	}
	return c
}

func TestNothingOfALiveAllocationIsCondemned(t *testing.T) {
	t.Parallel()
	condemned := map[string]int{}
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 0))
		sole := r.IntN(2) == 0
		all := make([]simulated, 1+r.IntN(5))
		for i := range all {
			all[i] = simulate(t, r, sole)
		}
		first, second := lookAt(r, 0, all), lookAt(r, 1, all)
		for _, s := range all {
			check := func(kind string, before, after verdict) {
				if final := atBothLooks(before.outcome == Dead, after); final.outcome == Dead {
					must.False(t, s.alive || s.home != "ours", must.Sprintf("seed %d: %s of %q in %s: %s", seed, kind, s.status, s.home, final.reason))
					condemned[kind]++
				}
			}
			for _, token := range s.tokens {
				check(fmt.Sprint("token, stock: ", token.stock()), first.judgeToken(token, sole), second.judgeToken(token, sole))
			}
			for _, instance := range s.instances {
				check("instance", first.judgeInstance(instance, sole), second.judgeInstance(instance, sole))
			}
		}
	}
	// A verdict that kept everything would have passed so far.
	must.MapLen(t, 3, condemned)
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
		index := newNameIndex(asksOf(alloc, nil))
		plan, _ := hooks.Wanted(alloc, node)
		for _, login := range plan.Logins {
			for _, name := range []string{login.Name, login.Workload} {
				_, found := index.asker(consultoken.Key{Service: login.Key().Service, Name: name}.RequestedBy())
				must.True(t, found, must.Sprint(file, " ", name))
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
	index := newNameIndex(asksOf(alloc, nil))
	for name, want := range map[string]bool{
		"service_web": true, "service_webs": false, "task_web": false,
		"service_t-gold": true, "service_t-tin": true, "service_t-lead": false,
		"service_app.v1": true, "service_app-v1": false,
		"service_r-anything": true, "service_u-": true, "service_native": false,
		"task_app": true, "task_plain": false,
	} {
		_, found := index.asker("nomad_" + name)
		must.Eq(t, want, found, must.Sprint(name))
	}

	alloc.Job = nil
	_, found := newNameIndex(asksOf(alloc, nil)).asker("nomad_task_any")
	must.True(t, found)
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
