package hooks_test

import (
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// fakeNode is a node that has a fake Consul.
type fakeNode struct {
	*hooks.Node
	t      *testing.T
	consul *fakeConsul
	config hooks.Config
	events *eventLog
}

func inFakeTime(t *testing.T, ttl time.Duration, run func(*testing.T, *fakeNode)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n := &fakeNode{t: t, consul: newFakeConsul(ttl), events: &eventLog{}}
		n.config = hooks.Config{
			Clusters:   map[string]hooks.Cluster{"default": {Config: n.consul.config()}},
			LedgerPath: filepath.Join(t.TempDir(), "ledger.db"),
			OnEvent:    n.events.add,
		}
		n.open()
		defer func() { test.NoError(t, n.Close()) }()
		run(t, n)
	})
}

func (n *fakeNode) open() {
	var err error
	n.Node, err = hooks.Open(n.config)
	must.NoError(n.t, err)
}

func (n *fakeNode) hook(alloc *api.Allocation, signer widmgr.Signer) *hooks.Hook {
	hook, err := n.NewHook(hooks.HookConfig{Alloc: alloc, Node: testutil.Node(), Signer: signer, Publish: func([]consultoken.Token) error { return nil }})
	must.NoError(n.t, err)
	n.t.Cleanup(hook.Shutdown)
	return hook
}

func TestPreKillEndsPrerunAtOnce(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		consul, hook := n.consul, n.hook(testutil.Alloc(t, shop()), paperSigner{})
		consul.inject(slow)
		result := inBackground(hook.Prerun)
		time.Sleep(time.Second)
		killed := time.Now()
		hook.PreKill()
		must.ErrorIs(t, <-result, consultoken.ErrStopped)
		must.Less(t, time.Second, time.Since(killed))
	})
}

func TestCloseWaitsForALoginThatAnElectionHoldsUp(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		n.consul.latency = 7 * time.Second
		result := inBackground(n.hook(testutil.Alloc(t, shop()), paperSigner{}).Prerun)
		time.Sleep(time.Second)
		must.NoError(t, n.Close())
		must.Error(t, <-result)
		n.open()
		must.Len(t, 3, n.Manager().Statuses()[0].Tokens)
		must.NoError(t, n.Drain(t.Context()))
		must.MapEmpty(t, n.consul.descriptions())
	})
}

func TestAFaultThatMayPassIsRetriedForTheBudgetAndAPermanentOneIsNot(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		consul, hook := n.consul, n.hook(testutil.Alloc(t, shop()), paperSigner{})
		began := time.Now()
		consul.inject(noLeader)
		must.ErrorContains(t, hook.Prerun(), "Consul has no leader")
		must.Between(t, consultoken.DefaultBudget, time.Since(began), consultoken.DefaultBudget+3*time.Second)

		began = time.Now()
		consul.inject(loginsRefused)
		must.Error(t, hook.Prerun())
		must.Less(t, time.Second, time.Since(began))
	})
}

func TestTokensNeverLapseThroughOutagesShorterThanTheirSpareLife(t *testing.T) {
	inFakeTime(t, 10*time.Minute, func(t *testing.T, n *fakeNode) {
		consul, alloc := n.consul, testutil.Alloc(t, shop())
		must.NoError(t, n.hook(alloc, paperSigner{}).Prerun())
		for minute := range 2 * 60 {
			// Three minutes in every seven.
			consul.inject([]fault{down, down, down, healthy, healthy, healthy, healthy}[minute%7])
			time.Sleep(time.Minute)
			synctest.Wait()
			alive := map[consultoken.Key]bool{}
			for _, token := range n.Tokens(alloc.ID) {
				if _, ok := consul.descriptions()[token.AccessorID]; ok {
					alive[token.Spec.Key] = true
				}
			}
			must.MapLen(t, 3, alive, must.Sprintf("in minute %d", minute))
		}
		must.Less(t, 3*(2*60/5+2), int(consul.index), must.Sprint("a token is not replaced before half its life"))
	})
}

func TestAnUpdateHoldsNomadForThreeSecondsAtMost(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		alloc := testutil.Alloc(t, shop())
		hook := n.hook(alloc, paperSigner{})
		n.consul.inject(down)
		prerun := inBackground(hook.Prerun)
		time.Sleep(time.Second)
		alloc = testutil.Updated(t, alloc, shop("early"))
		must.Zero(t, timed(func() { must.NoError(t, hook.Update(alloc)) }), must.Sprint("an update queued behind Prerun"))
		n.consul.inject(healthy)
		must.NoError(t, <-prerun)
		must.Len(t, 4, n.Tokens(alloc.ID))

		n.consul.inject(down)
		alloc = testutil.Updated(t, alloc, shop("early", "late"))
		must.Eq(t, 3*time.Second, timed(func() { must.ErrorIs(t, hook.Update(alloc), consultoken.ErrStillTrying) }))
		n.consul.inject(healthy)
		time.Sleep(time.Minute)
		must.Len(t, 5, n.Tokens(alloc.ID))
	})
}

func TestAnUpdateThatOnlyChangesAPortLabelReturnsOnceThatIsPublished(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		group := testutil.Group([]*api.Service{{Name: "web", PortLabel: "${NOMAD_META_port}"}})
		group.Meta = map[string]string{"port": "http"}
		alloc, ports := testutil.Alloc(t, group), make(chan string, 2)
		hook, err := n.NewHook(hooks.HookConfig{Alloc: alloc, Node: testutil.Node(), Signer: paperSigner{}, Publish: func(tokens []consultoken.Token) error {
			time.Sleep(time.Second)
			ports <- tokens[0].Spec.Port
			return nil
		}})
		must.NoError(t, err)
		must.NoError(t, hook.Prerun())
		group.Meta["port"] = "admin"
		must.NoError(t, hook.Update(testutil.Updated(t, alloc, group)))
		must.Eq(t, 2, len(ports))
		must.Eq(t, []string{"http", "admin"}, []string{<-ports, <-ports})
	})
}

func TestASmallStartBesideAHugeOneTakesAtMostThreeTimesAsLong(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		n.consul.latency = 100 * time.Millisecond
		startOf := func(identities int) func() error {
			return n.hook(testutil.Alloc(t, testutil.Group(testutil.NumberedServices(identities))), paperSigner{}).Prerun
		}
		alone := timed(func() { must.NoError(t, startOf(1)()) })
		huge := inBackground(startOf(1000))
		for range 5 {
			time.Sleep(130 * time.Millisecond)
			must.LessEq(t, 3*alone, timed(func() { must.NoError(t, startOf(1)()) }))
		}
		must.Zero(t, len(huge))
		must.NoError(t, <-huge)
	})
}

func TestAClusterRemovedFromTheSettingsWarnsRarelyAndIsForgottenWhenItsTokensExpire(t *testing.T) {
	inFakeTime(t, time.Hour, func(t *testing.T, n *fakeNode) {
		alloc := testutil.Alloc(t, shop())
		hook := n.hook(alloc, paperSigner{})
		must.NoError(t, hook.Prerun())
		n.consul.inject(down)
		must.NoError(t, hook.Postrun())
		must.NoError(t, n.Close())
		n.config.Clusters = nil
		n.open()
		warnings := func() int {
			return len(n.events.that(func(event consultoken.Event) bool {
				return consultoken.Classify(event.Err) == consultoken.CauseUnknownCluster && !event.Repeated
			}))
		}

		time.Sleep(10 * time.Minute)
		must.Eq(t, 1, warnings())
		must.Len(t, 3, n.Manager().Statuses()[0].Tokens)
		time.Sleep(24 * time.Hour)
		must.Between(t, 2, warnings(), 5)
		must.NoError(t, n.Close())
		n.open()
		must.SliceEmpty(t, n.Allocations())
	})
}

func TestNomadsRefusalToSignIsNamedAsNomads(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		alloc := testutil.Alloc(t, shop("unknown"))
		servers := testutil.NewMockSigner(t, testutil.Updated(t, alloc, shop()))
		for _, signer := range []widmgr.Signer{servers, widmgr.NomadSigner((&clientSigner{servers: servers}).SignIdentities)} {
			var err error
			must.Less(t, 10*time.Second, timed(func() { err = n.hook(alloc, signer).Prerun() }), must.Sprint("a refusal is not retried for the budget"))
			must.Eq(t, consultoken.CauseSigningRefused, consultoken.Classify(err))
			must.ErrorContains(t, err, `rejected identity "consul-service_unknown-" of service "unknown"`)
			must.StrNotContains(t, err.Error(), "no answer from Consul")
			must.MapEmpty(t, n.consul.descriptions())
			alloc = testutil.Alloc(t, shop("unknown"))
			must.NoError(t, servers.Admit(testutil.Updated(t, alloc, shop())))
		}
	})
}
