package hooks_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/devconsul"
	"github.com/consulhook/consulhook/testutil"
)

var notFound = testutil.Answer(403, "ACL not found")

func TestAConsulServerThatRestartsWhileAllocationsEndLeavesNoTokenOrInstance(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{clientAgent: true})
	r.server.LengthenLog(t)
	// These tokens come last in the log, and the agent has yet to resolve the node's.
	r.config.Clusters["default"].Config.Token = r.consul.NodeToken(t)
	r.host.Attributes["unique.consul.name"] = r.consul.NodeName
	r.restart()
	var all []*workload
	for range 10 {
		withServices := r.start(shop())
		withServices.register()
		all = append(all, withServices, r.start(testutil.Group(nil, testutil.Task("a"), testutil.Task("b"))))
	}

	r.server.Kill()
	var ending sync.WaitGroup
	for _, w := range all {
		ending.Go(func() { test.NoError(t, w.Postrun()) })
	}
	r.server.Resume(t)
	ending.Wait()
	// The replay can take a minute on a busy machine, and clean-up can only finish after it.
	r.server.LoginTokens(t)
	r.drain()
	// The agent caches what the replaying server said of the management token, so look with a new one.
	r.consul.Client = r.consul.ClientWith(t, r.server.NewToken(t, devconsul.NodeRules+"\n"+`acl = "write"`))
	// The server may have dropped the agent's node.
	testutil.Eventually(t, func() error {
		if _, err := r.consul.Client.Agent().Self(); err != nil {
			return err
		}
		node, _, err := r.consul.Client.Catalog().Node(r.consul.NodeName, &consulapi.QueryOptions{RequireConsistent: true})
		if err == nil && node == nil {
			return errors.New("the node is not back in the catalog")
		}
		return err
	})
	for _, w := range all {
		w.mustBeGone()
	}
}

func TestANotFoundCountsOnlyAfterAConsistentRead(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, answer := range []testutil.Fault{notFound, testutil.Answer(403, "Permission denied")} {
		replaying := r.proxy.Inject(once(logins), answer)
		w := r.start(shop())
		must.Eq(t, 1, replaying.Hits())

		r.proxy.Inject(testutil.Match{Path: logouts.Path, Times: 5}, notFound)
		r.proxy.Inject(once(reads), testutil.Answer(500, "No cluster leader"))
		w.end()
	}
}

func TestAnAgentThatCannotResolveTheNodesTokenIsAskedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, answers := range []struct{ list, removal testutil.Fault }{
		{testutil.Answer(200, "{}"), testutil.Answer(403, "Permission denied")},
		{notFound, notFound},
	} {
		w := r.start(shop())
		w.register()
		r.proxy.Inject(testutil.Match{Path: "/v1/agent/services", Times: 3}, answers.list)
		r.proxy.Inject(testutil.Match{Path: agentRemovals.Path, Times: 2}, answers.removal)
		w.end()
		r.proxy.Heal()
	}
}

func TestAnAgentThatListsNothingWhileTheCatalogHasLostItsInstancesIsAskedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	// A restarted server drops a node that it has yet to hear from, and then adds it with no services.
	for _, catalog := range []string{`{"Node": null}`, `{"Node": {"Node": "consul1"}}`} {
		w := r.start(shop())
		w.register()
		r.proxy.Inject(testutil.Match{Path: "/v1/agent/services", Times: 2}, testutil.Answer(200, "{}"))
		r.proxy.Inject(testutil.Match{Path: "/v1/catalog/node-services/", Times: 2}, testutil.Answer(200, catalog))
		// The agent can resolve the token again just after its second list.
		r.proxy.Inject(testutil.Match{Method: http.MethodGet, Path: "/v1/agent/service/", Times: 2}, testutil.Answer(403, "Permission denied"))
		w.end()
	}
}

func TestAfterASnapshotRestoreLiveServicesAreBackInTheCatalog(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 100 * time.Millisecond})
	saved, _, err := r.consul.Client.Snapshot().Save(nil)
	must.NoError(t, err)
	defer saved.Close()
	snapshot, err := io.ReadAll(saved)
	must.NoError(t, err)
	a := r.link(withTransport).run(shop())
	instances := a.instances()

	r.proxy.Down()
	must.NoError(t, r.consul.Client.Snapshot().Restore(nil, bytes.NewReader(snapshot)))
	must.SliceEmpty(t, a.inConsul())
	must.SliceEmpty(t, r.consul.InstancesOf(t, a.alloc.ID))
	r.proxy.Up()
	for _, id := range instances {
		r.awaitEvent(func(event consultoken.Event) bool {
			return succeeded(consultoken.EventRepeat)(event) && event.Instance == id
		})
		status := consulapi.HealthPassing
		if r.consul.AtLeast("1.9") {
			// A later agent may leave an instance that has not changed to its next full sync, a minute or two away.
			status = consulapi.HealthWarning
			a.report(id, "alive", status)
		}
		a.awaitHealth(id, status)
	}
	a.stop()
}
