package reap

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consulhttp"
)

var (
	scanTime   = time.Unix(2e9, 0)
	workerNode = consulNode{"dc1", "worker"}
	onWorker   = consul.Inventory{Instances: []consul.Instance{{AllocID: "a", Datacenter: "DC1", Tenancy: consulhttp.Tenancy{Node: "Worker"}}}}
)

// silentWorker has one client, "n", that has been silent for an hour beside a live Consul agent.
func silentWorker() *evidence {
	e := &evidence{soleCluster: true, allocs: map[string]allocation{}, notFound: map[string]bool{"a": true}, pairing: pairing{proven: map[string]bool{"": true}}}
	e.machines = machines{
		now: scanTime, lostAfter: 24 * time.Hour, datacenter: "dc1", alive: map[consulNode]bool{workerNode: true},
		clients: map[string]client{"n": {ID: "n", Status: "down", CreateIndex: 5, StatusUpdatedAt: scanTime.Add(-time.Hour).Unix(), agent: workerNode}},
	}
	return e
}

func TestWhetherTasksMayStillRun(t *testing.T) {
	t.Parallel()
	edit := func(change func(*client)) func(*evidence) {
		return func(e *evidence) {
			c := e.clients["n"]
			change(&c)
			e.clients["n"] = c
		}
	}
	neighbour := func(index uint64, region string) func(*evidence) {
		return func(e *evidence) {
			e.clients["m"] = client{ID: "m", Status: "ready", CreateIndex: index, region: region, agent: workerNode}
		}
	}
	back, purged := edit(func(c *client) { c.Status = "ready" }), func(e *evidence) { clear(e.clients) }
	for name, c := range map[string]struct {
		status, task, nodeName string
		change                 func(*evidence)
		noInstance             bool
		want                   Outcome
		reason                 string
	}{
		"lost":                        {status: "lost", task: "running", want: Suspected, reason: "Consul agent is alive"},
		"lost after its tasks ended":  {status: "lost", task: "dead", want: Dead},
		"complete while it drains":    {status: "complete", task: "running", change: back, want: Kept, reason: "has not stopped"},
		"failed, and then cut off":    {status: "failed", task: "running", want: Suspected},
		"the client is back":          {status: "lost", task: "running", change: back, want: Dead, reason: "come back without it"},
		"the client is starting":      {status: "lost", task: "running", change: edit(func(c *client) { c.Status = "initializing" }), want: Suspected},
		"the agent has failed":        {status: "lost", task: "running", change: func(e *evidence) { clear(e.alive) }, want: Dead, reason: "failed or left"},
		"the limit has passed":        {status: "lost", task: "running", change: func(e *evidence) { e.lostAfter = time.Hour }, want: Dead, reason: "--lost-after"},
		"a newer client":              {status: "lost", task: "running", change: neighbour(11, ""), want: Dead, reason: "taken over"},
		"a client of another region":  {status: "lost", task: "running", change: neighbour(1, "west"), want: Dead, reason: "taken over"},
		"a client that was there":     {status: "lost", task: "running", change: neighbour(9, ""), want: Suspected},
		"another datacenter's agent":  {status: "lost", task: "running", change: edit(func(c *client) { c.agent.datacenter = "dc2" }), want: Suspected, reason: "no agent of this Consul"},
		"no agent is known":           {status: "lost", task: "running", change: edit(func(c *client) { c.agent = consulNode{} }), noInstance: true, want: Suspected},
		"purged, with an instance":    {status: "lost", task: "running", change: purged, want: Suspected},
		"purged, with a namesake":     {status: "lost", task: "running", change: purged, noInstance: true, nodeName: "worker", want: Suspected},
		"purged, and without a trace": {status: "lost", task: "running", change: purged, noInstance: true, want: Dead, reason: "purged"},
		"forgotten":                   {want: Suspected, reason: "forgotten its allocation"},
		"forgotten, client back":      {change: back, want: Dead},
		"forgotten, client replaced":  {change: neighbour(11, ""), want: Dead},
		"forgotten, with its client":  {change: purged, want: Suspected, reason: "--lost-after 0"},
	} {
		e, found := silentWorker(), onWorker
		if c.status != "" {
			var alloc allocation
			must.NoError(t, json.Unmarshal(fmt.Appendf(nil,
				`{"ID": "a", "NodeID": "n", "NodeName": %q, "CreateIndex": 10, "ClientStatus": %q, "ModifyTime": %d, "TaskStates": {"app": {"State": %q}}}`,
				c.nodeName, c.status, scanTime.Add(-time.Hour).UnixNano(), c.task), &alloc))
			e.allocs["a"] = alloc
		}
		if c.change != nil {
			c.change(e)
		}
		if c.noInstance {
			found = consul.Inventory{}
		}
		e.locate(found, machines{})
		for _, nodeID := range []string{"n", ""} {
			got := e.judgeAllocation("a", nodeID, ownerByFlag)
			must.Eq(t, c.want, got.outcome, must.Sprint(name, ": ", got.reason))
			must.StrContains(t, got.reason, c.reason, must.Sprint(name))
		}
	}
}

func TestTheWaitGoesOnOnceNomadForgetsTheClient(t *testing.T) {
	t.Parallel()
	token := consul.Inventory{Tokens: []consul.Token{{Stamp: consultoken.Stamp{AllocID: "a", NodeID: "n"}}}}
	for name, c := range map[string]struct {
		found consul.Inventory
		// known says that the first scan came before Nomad forgot the client.
		known bool
		wait  time.Duration
	}{
		"an instance":                  {onWorker, true, 23 * time.Hour},
		"a token":                      {token, true, 23 * time.Hour},
		"no trace":                     {consul.Inventory{}, true, 23 * time.Hour},
		"an instance, and a late scan": {onWorker, false, 24 * time.Hour},
		"a token, and a late scan":     {token, false, 24 * time.Hour},
	} {
		var earlier machines
		for later := time.Duration(0); later < 30*time.Hour; later += time.Hour {
			e := silentWorker()
			e.now, e.methods = scanTime.Add(later), map[string]*judgedMethod{"": {}}
			if later > 0 || !c.known {
				clear(e.clients)
			}
			e.locate(c.found, earlier)
			for _, nodeID := range []string{"n", ""} {
				must.Eq(t, later >= c.wait, e.judgeAllocation("a", nodeID, ownerByFlag).outcome == Dead, must.Sprint(name, " after ", later))
			}
			earlier = e.machines
		}
		// A watcher must not collect every client that there ever was.
		must.MapLen(t, len(c.found.Tokens), earlier.forgotten, must.Sprint(name))
	}
}
