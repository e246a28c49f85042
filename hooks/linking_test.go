package hooks_test

import (
	"testing"
	"testing/synctest"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

func TestANilNodeDoesNothing(t *testing.T) {
	t.Parallel()
	var node *hooks.Node
	config := consulapi.DefaultConfig()
	must.NoError(t, node.Attach("default", config, "", ""))
	must.Nil(t, config.HttpClient)
	hook, err := hooks.NewNomadHook[*TaskEnv, *RunnerUpdateRequest](node, hooks.NomadConfig{})
	must.NoError(t, err)
	must.NoError(t, hook.Prerun(nil))
	must.NoError(t, hook.Update(&RunnerUpdateRequest{}))
	hook.PreKill()
	must.NoError(t, hook.Postrun())
	must.NoError(t, hook.Destroy())
	hook.Shutdown()
	must.NoError(t, node.Close())
}

func TestAttachGivesEachKindOfLoginItsAuthMethod(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	config := r.config.Clusters["default"].Config
	r.config.Clusters = nil
	r.restart()
	must.ErrorContains(t, r.node.Attach("default", &consulapi.Config{}, "", ""), "NewClient")
	_, err := consulapi.NewClient(config)
	must.NoError(t, err)
	for _, method := range []string{"services", "tasks"} {
		r.consul.Trust(t, testutil.Trust{Method: method, PublicKey: r.signer.PublicKey()})
	}
	must.NoError(t, r.node.Attach("default", config, "services", "tasks"))
	must.ErrorContains(t, r.node.Attach("default", config, "services", "tasks"), "twice")

	w := r.start(shop())
	methods := map[string]int{}
	for _, token := range r.consul.TokensOf(t, w.alloc.ID) {
		methods[token.AuthMethod]++
	}
	must.Eq(t, map[string]int{"services": 2, "tasks": 1}, methods)
	w.end()
}

func TestResourcesGetAReplacementOnlyIfThatCannotCrashTheirReaders(t *testing.T) {
	inFakeTime(t, 10*time.Minute, func(t *testing.T, n *fakeNode) {
		for _, safe := range []bool{false, true} {
			resources := &hookResources{tokens: tokenMap{}, clonesMap: safe}
			hook, err := hooks.NewNomadHook[*TaskEnv, *RunnerUpdateRequest](n.Node, hooks.NomadConfig{
				Alloc: testutil.Alloc(t, shop()), Node: testutil.Node(), Signer: paperSigner{}, Resources: resources,
			})
			must.NoError(t, err)
			must.NoError(t, hook.Prerun(nil))
			handedOut := resources.GetConsulTokens()
			first := handedOut["default"]["consul_default/app"]
			time.Sleep(time.Hour)
			must.Eq(t, first, handedOut["default"]["consul_default/app"])
			must.Eq(t, safe, resources.GetConsulTokens()["default"]["consul_default/app"] != first)
			must.NoError(t, hook.Postrun())
		}
	})
}

func TestAGroupServiceThatNamesATaskIsPublishedAsNomadAsksForIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	a := r.link(withoutTransport).run(testutil.Group([]*api.Service{{Name: "s-${NOMAD_GROUP_NAME}", TaskName: "app"}}, testutil.Task("app")))
	must.MapContainsKey(t, a.first["default"], "consul-service_app-s-web-")
	must.Eq(t, "nomad_service_s-web", r.requesterOf(a.registeredWith(a.instances()[0])))
	a.stop()
}

func TestTheNodeEndsUnclaimedAllocationsOnceTheClientHasRestoredTheOthers(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		restored, sentAgain, lost := testutil.Alloc(t, shop()), testutil.Alloc(t, shop()), testutil.Alloc(t, shop())
		for _, alloc := range []*api.Allocation{restored, sentAgain, lost} {
			must.NoError(t, n.hook(alloc, paperSigner{}).Prerun())
		}
		must.NoError(t, n.Close())
		n.open()

		// A client can take minutes to restore its allocations.
		time.Sleep(5 * time.Minute)
		must.NoError(t, n.hook(restored, paperSigner{}).Prerun())
		time.Sleep(20 * time.Second)
		must.NoError(t, n.hook(sentAgain, paperSigner{}).Prerun())
		must.MapLen(t, 9, n.consul.descriptions())
		time.Sleep(20 * time.Second)
		must.SliceContainsAll(t, []string{restored.ID, sentAgain.ID}, n.Allocations())
		must.MapLen(t, 6, n.consul.descriptions())
		must.Len(t, 9, n.events.that(succeeded(consultoken.EventLogin)))

		// A client with nothing to restore makes no hook at all.
		must.NoError(t, n.Close())
		n.open()
		time.Sleep(11 * time.Minute)
		must.MapEmpty(t, n.consul.descriptions())
	})
}

func TestAnAllocationThatWasTakenForEndedRunsIfNomadSendsItAgain(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, n *fakeNode) {
		alloc := testutil.Alloc(t, shop())
		must.NoError(t, n.hook(alloc, paperSigner{}).Prerun())
		must.NoError(t, n.Close())
		n.consul.inject(down)
		n.open()
		ending := inBackground(func() error { return n.End(t.Context(), alloc.ID) })
		synctest.Wait()

		starting := inBackground(n.hook(alloc, paperSigner{}).Prerun)
		time.Sleep(8 * time.Second)
		n.consul.inject(healthy)
		must.NoError(t, <-starting)
		must.NoError(t, <-ending)
		must.Len(t, 3, n.Tokens(alloc.ID))
		must.MapLen(t, 3, n.consul.descriptions())
	})
}
