package hooks_test

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

func TestANomadClientFindsEveryMethodAndEveryToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	a := r.link(withoutTransport).run(shop())
	must.Eq(t, "consul", a.hook.Name())
	must.Eq(t, createIndex-1, r.signer.Requests()[0].MinIndex, must.Sprint("a server has to wait until it knows the allocation, and no longer"))
	owners := map[string]string{
		"consul-service_${NOMAD_GROUP_NAME}-":    "nomad_service_web",
		"consul-service_web-":                    "nomad_service_web",
		"consul-service_app-${NOMAD_TASK_NAME}-": "nomad_service_app",
		"consul_default/app":                     "nomad_task_app",
	}
	must.SliceContainsAll(t, slices.Collect(maps.Keys(owners)), slices.Collect(maps.Keys(a.first["default"])))
	for key, owner := range owners {
		must.Eq(t, owner, r.requesterOf(a.first["default"][key].SecretID))
	}
	must.Error(t, a.hook.(interface {
		Update(*RunnerUpdateRequest) error
	}).Update(nil))
	a.stop()
}

func TestOfTwoServicesWithOneIdentityNameNomadFindsTheLaterOnesToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(testutil.Group([]*api.Service{{Name: "api", PortLabel: "admin-http"}, {Name: "api-admin", PortLabel: "http"}}))
	found := hooks.TokensForNomad(w.published[0])["default"]["consul-service_api-admin-http"]
	must.Eq(t, w.accessors()["service api-admin"], found.AccessorID)
	w.end()
}

func TestAServerThatLagsOrDoesNotKnowTheNodeYetIsAskedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	c := r.link(withTransport)
	c.restartClient()
	a := c.run(shop())
	must.ErrorContains(t, r.awaitEvent(failed(consultoken.EventLogin)).Err, "Permission denied")

	// The server hears of the update only after Nomad has registered the new service, with the agent's token.
	a.alloc = testutil.Updated(t, a.alloc, shop("added"))
	must.ErrorContains(t, a.tell(), "identity not found")
	added := a.instances()[1]
	must.Eq(t, r.config.Clusters["default"].Config.Token, a.registeredWith(added))
	must.NoError(t, r.signer.Admit(a.alloc))
	r.awaitEvent(succeeded(consultoken.EventRepeat))
	must.Eq(t, "nomad_service_added", r.requesterOf(a.registeredWith(added)))
	a.stop()
}

func TestAServiceRenamedToANameThatCannotWorkLeavesTheOthersUnaffected(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 100 * time.Millisecond})
	c := r.link(withTransport)
	a := c.run(shop("old"))
	_, refused := errors.AsType[*hooks.NameError](a.update(shop("bad.name")))
	must.True(t, refused)

	// After a restart no JWT is cached, so the identity that has left the job is in the batch.
	c.restartClient()
	for _, token := range r.node.Tokens(a.alloc.ID) {
		r.deleteFromConsul(token)
	}
	for _, label := range shopTokens {
		r.awaitEvent(func(event consultoken.Event) bool {
			return event.Kind == consultoken.EventReplacement && labelOf(event.Key) == label
		})
	}
	must.Eq(t, shopTokens, a.inConsul())
	a.report(a.instances()[0], "alive", "critical")
	a.awaitHealth(a.instances()[0], "critical")
	a.stop()
}

// TestAnUpdateHoldsNomadForThreeSecondsAtMost holds the time to it, in fake time.
func TestAStopIsNotHeldUpByAnUpdateThatWaitsForConsul(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	a := r.link(withTransport).run(shop())
	release := make(chan struct{})
	r.proxy.Inject(logins, testutil.Hold(release))
	must.ErrorIs(t, a.update(shop("added")), consultoken.ErrStillTrying)
	a.hook.(interface{ PreKill() }).PreKill()

	// The work goes on behind, for the tasks that still drain.
	close(release)
	r.awaitEvent(succeeded(consultoken.EventRepeat))
	must.Eq(t, "nomad_service_added", r.requesterOf(a.registeredWith(a.instances()[1])))
	a.stop()
}

func TestABatchJobsServiceThatNomadRegistersAgainDuringTeardownLeavesNoGhost(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	c := r.link(withTransport)
	a := c.run(testutil.Group(testutil.Services("web")))
	release := make(chan struct{})
	r.proxy.Inject(logouts, testutil.Hold(release))
	var postrun sync.WaitGroup
	postrun.Go(a.postrun)

	// Nomad wants the group's services until Postrun has returned.
	r.awaitRequests(logouts, 1)
	c.sync()
	close(release)
	postrun.Wait()
	r.drain()
	c.sync()
	a.mustBeGone()
	a.leave()
	a.mustBeGone()
}
