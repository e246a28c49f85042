package hooks_test

import (
	"sync"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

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
	r.drain()
	testutil.Eventually(t, func() error {
		_, err := r.consul.Client.Agent().Self() // The agent may not know the test's own token yet.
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
