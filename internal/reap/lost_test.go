package reap

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil"
)

// worker is a machine with a Nomad client and a Consul client agent. The servers run elsewhere.
type worker struct {
	*world
	agent  *testutil.Consul
	client *testutil.Nomad
	alloc  *api.Allocation
	// release lets the task obey a stop.
	release string
	// own are the allocation's instances and stamped tokens, and stock the tokens that Nomad got for it.
	own, stock []string
}

// quickHeartbeats makes the servers give up on a client after about 7 s.
const quickHeartbeats = `server {
  min_heartbeat_ttl = "1s"
  heartbeat_grace   = "5s"
}`

func newWorker(t *testing.T) *worker {
	t.Helper()
	server := testutil.StartConsul(t, testutil.ConsulOptions{})
	w := &worker{world: newWorldOn(t, server, testutil.NomadOptions{ConsulAddress: server.Address, ACLs: true, Config: quickHeartbeats})}
	w.agent = testutil.StartConsul(t, testutil.ConsulOptions{Join: server, NodeName: "worker"})
	w.client = testutil.StartNomad(t, testutil.NomadOptions{Join: w.nomad, ConsulAddress: w.agent.Address, ConsulToken: server.NodeToken(t)})
	return w
}

// place runs a job on this client and no other, whose task outlasts a stop until it is released.
func (w *worker) place(t *testing.T, id string) {
	t.Helper()
	w.release = filepath.Join(t.TempDir(), "release")
	pinned := fmt.Sprintf("constraint {\n attribute = \"${node.unique.id}\"\n value = %q\n}\n", w.client.NodeID)
	w.alloc = w.nomad.Run(t, job{
		id: id, script: fmt.Sprintf("trap '' INT TERM; touch %[1]s.ready; until [ -e %[1]s ]; do sleep 0.2; done", w.release),
		inGroup: pinned + service(id), inTask: "consul {}",
	}.String())
	testutil.Eventually(t, func() error { _, err := os.Stat(w.release + ".ready"); return err })
	w.own = append(awaitInstances(t, w.agent, w.alloc.ID, 1), w.logins.Stamped(t, w.alloc.ID, w.alloc.NodeID).AccessorID,
		// Like exec's, this one names no node.
		w.login(t, map[string]string{"requested_by": "nomad_task_app", "alloc_id": w.alloc.ID}))
	w.stock = w.stockTokens(t, "nomad_service_"+id)
	must.Len(t, 1, w.stock)
}

// await waits until Nomad's servers give the allocation a status, or have forgotten it for "".
func (w *worker) await(t *testing.T, status string) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if status == "" {
			must.NoError(t, w.nomad.Client.System().GarbageCollect())
		}
		switch now, _, err := w.nomad.Client.Allocations().Info(w.alloc.ID, nil); {
		case status == "" && nomad.NotFound(err, "alloc"):
		case err != nil:
			return err
		case now.ClientStatus != status:
			return fmt.Errorf("the allocation is %s", now.ClientStatus)
		}
		return nil
	})
}

func (w *worker) all() []string { return slices.Concat(w.own, w.stock) }

func TestAClientThatIsCutOff(t *testing.T) {
	t.Parallel()
	w, sole := newWorker(t), Config{SoleCluster: true}
	w.place(t, "shop")
	w.client.Kill()
	w.await(t, api.AllocClientStatusLost)
	w.expect(t, w.pass(t, sole), Suspected, `the Nomad client on node "worker" is silent, but its Consul agent is alive`, w.all()...)
	impatient := Config{SoleCluster: true, LostAfter: time.Nanosecond}
	w.expect(t, w.report(t, impatient), Dead, "longer than --lost-after", w.own...)
	w.expect(t, w.report(t, impatient), Dead, "no live allocation", w.stock...)

	// The servers forget a lost allocation long before they forget its client.
	forget := w.toNomad.Inject(allocList, replaceBody("[]"))
	deny := w.toNomad.Inject(allocRead, testutil.Answer(404, "alloc not found"))
	w.expect(t, w.pass(t, sole), Suspected, "its Consul agent is alive", w.all()...)
	w.expect(t, w.report(t, impatient), Dead, "", w.all()...)
	forget.Remove()
	deny.Remove()
	must.SliceEmpty(t, w.writes())

	// The client comes back, and stops the task, which takes its time.
	w.client.Resume(t)
	w.await(t, api.AllocClientStatusRunning)
	w.expect(t, w.pass(t, sole), Kept, "running", w.own[1:]...)
	must.NoError(t, os.WriteFile(w.release, nil, 0o600))
	w.await(t, api.AllocClientStatusComplete)
	w.expect(t, w.pass(t, sole), Removed, "complete", w.own[1:]...)

	// `nomad system gc` forgets the allocation and the client at once.
	w.place(t, "cart")
	watcher := w.reaper(t, sole)
	_, err := watcher.Pass(t.Context())
	must.NoError(t, err)
	w.client.Kill()
	w.await(t, api.AllocClientStatusLost)
	w.await(t, "")
	testutil.Eventually(t, func() error {
		if _, _, err := w.nomad.Client.Nodes().Info(w.client.NodeID, nil); !nomad.NotFound(err, "node") {
			return fmt.Errorf("the client is not forgotten: %w", w.nomad.Client.System().GarbageCollect())
		}
		return nil
	})
	w.expect(t, w.pass(t, sole), Suspected, "Nomad has forgotten the client there", w.all()...)
	w.expect(t, w.report(t, impatient), Dead, "", w.all()...)

	w.expectKeptWithoutServices(t, watcher)

	// The whole machine goes down.
	w.agent.Kill()
	w.awaitFailedAgent(t)
	w.expect(t, w.pass(t, sole), Removed, "", w.all()...)
}

// expectKeptWithoutServices takes away the instances that lead from a forgotten client
// to its Consul agent, and ends by putting one back. The watcher last saw that client healthy.
func (w *worker) expectKeptWithoutServices(t *testing.T, watcher *Reaper) {
	t.Helper()
	const located = `the Consul agent of node "worker" is alive`
	agent, sole := w.agent.Client.Agent(), Config{SoleCluster: true}
	instance, stamped, namesNoNode := w.own[0], w.own[1], w.own[2]
	tokens := slices.Concat(w.all()[1:], w.stockTokens(t, "nomad_task_app"))
	awaitCatalog := func(count int) {
		testutil.Eventually(t, func() error {
			node, _, err := w.consul.Client.Catalog().NodeServiceList(w.agent.NodeName, nil)
			if err == nil && len(node.Services) != count {
				return fmt.Errorf("the node has %d services", len(node.Services))
			}
			return err
		})
	}
	held, err := agent.Services()
	must.NoError(t, err)
	for id := range held {
		must.NoError(t, agent.ServiceDeregister(id))
	}
	awaitCatalog(0)

	report, err := watcher.Pass(t.Context())
	must.NoError(t, err)
	w.expect(t, report, Suspected, located, tokens...)
	w.expect(t, w.pass(t, sole), Suspected, "its Consul agent may be alive", tokens...)
	w.expect(t, w.pass(t, Config{}), Suspected, "", tokens...)

	must.NoError(t, agent.ServiceRegister(&consulapi.AgentServiceRegistration{ID: "_nomad-client-" + madeUp, Name: "nomad-client"}))
	awaitCatalog(1)
	w.expect(t, w.pass(t, sole), Suspected, located, namesNoNode)

	stop, err := fleet.Register(t.Context(), fleet.Proxy{
		Consul: &consulapi.Config{Address: w.agent.Address, Token: w.consul.ManagementToken}, Logger: hclog.NewNullLogger(),
		Token:    func() redact.Secret { return redact.Secret{} },
		NodeID:   func() (string, error) { return w.alloc.NodeID, nil },
		Problems: func() []string { return nil },
		Used:     func() bool { return true },
	})
	must.NoError(t, err)
	defer stop()
	awaitCatalog(2)
	w.expect(t, w.pass(t, sole), Suspected, located, stamped)

	must.NoError(t, agent.ServiceRegister(&consulapi.AgentServiceRegistration{ID: instance, Name: "cart"}))
	awaitCatalog(3)
}

func (w *worker) awaitFailedAgent(t *testing.T) {
	t.Helper()
	testutil.Eventually(t, func() error {
		checks, _, err := w.consul.Client.Health().Node(w.agent.NodeName, nil)
		if err == nil && checks.AggregatedStatus() != consulapi.HealthCritical {
			return fmt.Errorf("the agent is %s", checks.AggregatedStatus())
		}
		return err
	})
}

func TestWipedNode(t *testing.T) {
	t.Parallel()
	w := newWorker(t)
	w.place(t, "shop")

	// The machine comes back with a Nomad client that has no data, and so a new ID.
	w.client.Kill()
	must.NoError(t, os.RemoveAll(filepath.Join(w.client.DataDir, "client")))
	w.client.Resume(t)
	must.NotEq(t, w.alloc.NodeID, w.client.NodeID)
	w.await(t, api.AllocClientStatusLost)
	// The new client has removed the instance from its agent. One that only the catalog has stays.
	w.own[0] = w.ghost(t, w.alloc.ID)
	w.expectUnowned(t, w.report(t, Config{}), w.stock...)
	report := w.pass(t, Config{SoleCluster: true})
	w.expect(t, report, Removed, `another Nomad client has taken over Consul node "worker"`, w.own...)
	w.expect(t, report, Removed, "no live allocation", w.stock...)

	// It loses both agents' data, and does not come back.
	w.place(t, "cart")
	w.client.Kill()
	w.agent.Wipe(t)
	w.await(t, api.AllocClientStatusLost)
	w.awaitFailedAgent(t)
	w.expect(t, w.pass(t, Config{}), Removed, `the Consul agent of node "worker" has failed or left`, w.own...)
	node, _, err := w.consul.Client.Catalog().Node("worker", &consulapi.QueryOptions{RequireConsistent: true})
	must.NoError(t, err)
	must.NotNil(t, node)
	must.MapEmpty(t, node.Services)
}

func TestAFailedAllocationWhoseOtherTaskStillStops(t *testing.T) {
	t.Parallel()
	w, dir := newWorld(t), t.TempDir()
	failing := fmt.Sprintf(`
		reschedule {
		  attempts  = 0
		  unlimited = false
		}
		restart {
		  attempts = 0
		  mode     = "fail"
		}
		task "failing" {
		  driver = "raw_exec"
		  config {
		    command = "/bin/sh"
		    args    = ["-c", "until [ -e %[1]s/ready -a -e %[1]s/fail ]; do sleep 0.2; done; exit 1"]
		  }
		}`, dir)
	script := fmt.Sprintf("trap '' INT TERM; touch %[1]s/ready; until [ -e %[1]s/release ]; do sleep 0.2; done", dir)
	alloc := w.nomad.Run(t, job{id: "shop", inGroup: failing, inTask: "consul {}", script: script}.String())
	stamped, stock := w.logins.Stamped(t, alloc.ID, alloc.NodeID).AccessorID, w.stockTokens(t, "nomad_task_app")
	must.NoError(t, os.WriteFile(filepath.Join(dir, "fail"), nil, 0o600))
	w.nomad.AwaitAlloc(t, alloc.Job, api.AllocClientStatusFailed)
	report := w.pass(t, Config{SoleCluster: true})
	w.expect(t, report, Kept, "failed, but one of its tasks has not stopped", stamped)
	w.expect(t, report, Suspected, "failed, but one of its tasks has not stopped", stock...)

	must.NoError(t, os.WriteFile(filepath.Join(dir, "release"), nil, 0o600))
	testutil.Eventually(t, func() error {
		if now, _, err := w.nomad.Client.Allocations().Info(alloc.ID, nil); err != nil || !nomad.HasEnded(now.ClientStatus, now.TaskStates) {
			return fmt.Errorf("a task still runs: %w", err)
		}
		return nil
	})
	w.expect(t, w.pass(t, Config{}), Removed, "its allocation is failed", stamped)
}
