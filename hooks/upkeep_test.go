package hooks_test

import (
	"errors"
	"testing"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

// A minute is the shortest MaxTokenTTL that Consul takes.
func TestATokenWithAMaxTokenTTLIsReplacedBeforeItExpires(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{maxTokenTTL: time.Minute})
	w := r.start(shop())
	w.register()
	old := w.tokens()
	w.intercept(func(tokens []consultoken.Token) error {
		for _, token := range tokens {
			test.NoError(t, r.usable(token))
		}
		for _, token := range w.published[len(w.published)-1] {
			test.NoError(t, r.usable(token), test.Sprint("a token went before its replacement was published"))
		}
		return nil
	})
	testutil.Eventually(t, func() error {
		for label, token := range w.tokens() {
			if token.AccessorID == old[label].AccessorID {
				return errors.New("not all tokens have been replaced")
			}
		}
		return nil
	})
	w.awaitTokens(shopTokens...)
	w.end()
}

func TestAStaleNotFoundIsOverruledByAConsistentRead(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 50 * time.Millisecond})
	w := r.start(shop())
	r.proxy.Inject(testutil.Match{Path: reads.Path, Contains: "stale="}, testutil.Answer(403, "ACL not found"))
	r.awaitRequests(testutil.Match{Path: reads.Path, Contains: "consistent="}, 9)

	// Nor does a consistent read prove anything when it fails.
	r.proxy.Inject(testutil.Match{Path: reads.Path, Contains: "consistent="}, testutil.Answer(404, "Not Found"))
	r.awaitRequests(reads, len(r.proxy.Requests(reads))+18)
	must.Len(t, 3, r.proxy.Requests(logins))
	must.Eq(t, 1, w.publishes())
}

func TestADeletedTokenIsReplacedOnOldAndNewConsul(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 50 * time.Millisecond})
	w := r.start(shop())
	w.deleteToken("task app")
	w.awaitTokens(shopTokens...)
	r.proxy.Inject(testutil.Match{}, testutil.NewerConsul())
	w.deleteToken("service web")
	w.awaitTokens(shopTokens...)
	must.Len(t, 5, r.proxy.Requests(logins))
	w.end()
}

func TestAServiceAddedOrRenamedInPlaceGetsATokenAndTheDroppedOneGoesAfterIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	before := w.accessors()
	must.NoError(t, w.update(shop("old")))
	w.register()
	old := w.tokens()["service old"]

	must.NoError(t, w.update(shop("new")))
	must.MapContainsKey(t, w.tokens(), "service new")
	must.MapNotContainsKey(t, w.tokens(), "service old")
	for label, accessor := range before {
		must.Eq(t, accessor, w.accessors()[label])
	}

	// The old token outlasts some looks and a restart, as long as its service does.
	r.awaitRequests(testutil.Match{Path: "/v1/agent/service/"}, 3)
	w = w.restarted()
	must.NoError(t, w.Prerun())
	must.NoError(t, r.usable(old))
	must.NoError(t, r.consul.Client.Agent().ServiceDeregister(old.Spec.ID))
	w.awaitTokens(append([]string{"service new"}, shopTokens...)...)
	must.SliceNotContains(t, r.consul.InstancesOf(t, w.alloc.ID), old.Spec.ID)
	w.end()
}

func TestADroppedServiceThatComesBackKeepsItsToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop("extra"))
	w.register("extra")
	before := w.accessors()
	must.NoError(t, w.update(shop()))
	must.NoError(t, w.update(shop("extra")))
	must.Eq(t, before, w.accessors())
}

func TestUpdatesCountInTheirOwnOrderAndBeforePrerun(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.place(shop())
	stale := w.alloc
	must.NoError(t, w.update(shop("added")))
	must.SliceEmpty(t, w.inConsul())
	must.NoError(t, w.Prerun())
	must.NoError(t, w.Update(stale))
	w.awaitTokens(append([]string{"service added"}, shopTokens...)...)
	must.Error(t, w.Update(testutil.Alloc(t, shop())))
}

func TestADroppedServiceWhoseTokenWasReplacedLeavesNoGhost(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 50 * time.Millisecond})
	w := r.start(shop("old"))
	w.register("old")
	instance := w.tokens()["service old"].Spec.ID
	w.deleteToken("service old")
	w.awaitTokens(append([]string{"service old"}, shopTokens...)...)

	must.NoError(t, w.update(shop()))
	must.NoError(t, r.consul.Client.Agent().ServiceDeregister(instance))
	w.awaitTokens(shopTokens...)
	must.SliceEmpty(t, r.consul.InstancesOf(t, w.alloc.ID))
}

func TestAServiceThatTheAgentsTokenCannotSeeIsNotTakenForGone(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.host.Attributes["unique.consul.name"] = r.consul.NodeName
	r.config.Clusters["default"].Config.Token = "anonymous"
	r.restart()
	w := r.start(shop("old"))
	w.register()
	must.NoError(t, w.update(shop()))
	must.ErrorContains(t, r.awaitEvent(failed(consultoken.EventRemoval)).Err, "asking the agent for")
	must.SliceContains(t, w.inConsul(), "service old")

	// The tokens wait for their services only for the budget.
	r.config.Budget = time.Second
	must.NoError(t, w.restarted().Postrun())
	r.drain()
	must.SliceEmpty(t, w.inConsul())
	failures := r.events.that(failed(consultoken.EventRemoval))
	must.ErrorContains(t, failures[len(failures)-1].Err, "hides it from the agent's token")
}

func TestARefusedNameInAnUpdateHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop("old"))
	must.ErrorContains(t, w.update(shop("good", "bad.name")), "bad.name")
	w.awaitTokens(append([]string{"service old", "service good"}, shopTokens...)...)
	must.NoError(t, w.update(shop("good")))
	w.awaitTokens(append([]string{"service good"}, shopTokens...)...)
}

func TestAnUpdateWaitsOnlyForTheTokensThatItAdds(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 50 * time.Millisecond})
	w := r.start(shop())
	r.proxy.Inject(loginOf("web"), testutil.Answer(500, "No cluster leader"))
	w.deleteToken("service web")
	r.awaitRequests(loginOf("web"), 2)
	must.NoError(t, w.update(shop()))
	must.NoError(t, w.update(shop("added")))
	must.MapContainsKey(t, w.tokens(), "service added")
}
