package hooks_test

import (
	"slices"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

var registrations = testutil.Match{Path: "/v1/agent/service/register"}

var shortLived = testutil.ShortLived(4 * time.Second)

// firstToken returns the oldest token that the node holds under a label.
func (a *allocRunner) firstToken(label string) consultoken.Token {
	a.t.Helper()
	held := a.node.Tokens(a.alloc.ID)
	i := slices.IndexFunc(held, func(token consultoken.Token) bool { return labelOf(token.Spec.Key) == label })
	must.NonNegative(a.t, i)
	return held[i]
}

func TestAServiceThatDiesAfterItsTokenWasDeletedIsCriticalInTheCatalog(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 100 * time.Millisecond})
	c := r.link(withTransport)
	group := testutil.Group([]*api.Service{{Name: "web", PortLabel: "http", Connect: &api.ConsulConnect{}}})
	a := c.run(group)
	web := a.instances()[0]

	// All of this has to outlast a restart: the sidecar, a check that came later, and each check's status.
	group.Services[0].Checks = []api.ServiceCheck{{Name: "added"}}
	must.NoError(t, a.update(group))
	a.report(web, "added", consulapi.HealthWarning)
	a.awaitHealth(web, consulapi.HealthWarning)
	c.restartClient()
	must.Len(t, 1, r.proxy.Requests(registrations))

	r.deleteFromConsul(a.firstToken("service web"))
	r.awaitEvent(succeeded(consultoken.EventRepeat))
	checks, err := r.consul.Client.Agent().Checks()
	must.NoError(t, err)
	must.Eq(t, consulapi.HealthWarning, checks[scriptCheck(web, "added").CheckID].Status)

	// A script check reports with the token that it started with.
	dead := &consulapi.QueryOptions{Token: a.first["default"]["consul-service_web-http"].SecretID}
	must.NoError(t, c.agent.Agent().UpdateTTLOpts(scriptCheck(web, "added").CheckID, "", consulapi.HealthCritical, dead))
	a.awaitHealth(web, consulapi.HealthCritical)
	a.report(web+sidecarSuffix, "alive", consulapi.HealthCritical)
	a.awaitHealth(web+sidecarSuffix, consulapi.HealthCritical)
	a.stop()
}

func TestAServiceThatDiesAfterItsTokenExpiredIsCriticalInTheCatalog(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.proxy.Inject(once(logins), shortLived)
	replacements, registered := logins, make(chan struct{})
	replacements.Skip = 1
	r.proxy.Inject(replacements, testutil.Hold(registered))
	a := r.link(withTransport).run(testutil.Group(testutil.Services("web")))
	r.awaitEvent(succeeded(consultoken.EventRegistration))
	close(registered)
	r.awaitEvent(succeeded(consultoken.EventLogout))
	r.awaitEvent(succeeded(consultoken.EventRepeat))
	a.report(a.instances()[0], "alive", consulapi.HealthCritical)
	a.awaitHealth(a.instances()[0], consulapi.HealthCritical)
	a.stop()
}

func TestAReplacedTokenThatNomadMayStillUseStaysUntilItExpiresOrTheAllocationEnds(t *testing.T) {
	t.Parallel()
	for _, build := range []build{withTransport, withoutTransport} {
		t.Run(string(build), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, rigOptions{})
			r.proxy.Inject(logins, shortLived)
			c := r.link(build)
			a := c.run(shop())
			r.awaitEvent(succeeded(consultoken.EventReplacement))
			c.restartClient()
			held := r.node.Tokens(a.alloc.ID)
			for _, token := range held {
				r.awaitEvent(succeeded(consultoken.EventLogout).of(token))
				logout := r.proxy.Requests(testutil.Match{Path: logouts.Path, Contains: token.Secret.Reveal()})[0]
				must.False(t, logout.Began.Before(token.Expires), must.Sprintf("the token of %s went early", token.Spec.Key))
			}
			a.stop()
		})
	}
}

func TestAnInterpolatedTaskServiceOrPortRegistersWithItsOwnToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	group := testutil.Group([]*api.Service{{Name: "web", PortLabel: "${NOMAD_META_port}"}}, testutil.Task("app", "${NOMAD_TASK_NAME}"))
	for _, build := range []build{withTransport, withoutTransport} {
		group.Meta = map[string]string{"port": "http"}
		a := r.link(build).run(group)
		must.Eq(t, "nomad_service_web", r.requesterOf(a.registeredWith(a.instances()[0])))
		if taskService := a.registeredWith(a.instances()[1]); build == withTransport {
			must.Eq(t, "nomad_service_app", r.requesterOf(taskService))
		} else {
			must.Eq(t, r.config.Clusters["default"].Config.Token, taskService)
		}

		// The port label changes, and the identity does not.
		group.Meta["port"] = "admin"
		must.NoError(t, a.update(group))
		must.StrHasSuffix(t, "-admin", a.instances()[0])
		must.Eq(t, a.first["default"]["consul-service_web-http"].SecretID, a.registeredWith(a.instances()[0]))
		a.stop()
	}
}

func TestWhenOneOfTwoServicesWithOneNameIsDroppedTheOtherStaysInStep(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	kept, last, other := &api.Service{Name: "web", PortLabel: "http"}, &api.Service{Name: "web", PortLabel: "admin"}, &api.Service{Name: "other"}
	for _, build := range []build{withTransport, withoutTransport} {
		a := r.link(build).run(testutil.Group([]*api.Service{kept, last, other}))
		byPort := map[string]consultoken.Token{}
		for _, token := range r.node.Tokens(a.alloc.ID) {
			byPort[token.Spec.Port] = token
		}
		must.NoError(t, a.update(testutil.Group([]*api.Service{kept})))
		// The token of a dropped service with a name of its own shows when the hook is done.
		r.awaitEvent(succeeded(consultoken.EventLogout).of(byPort[""]))
		if build == withTransport {
			r.awaitEvent(succeeded(consultoken.EventLogout).of(byPort["admin"]))
		} else {
			must.Eq(t, byPort["admin"].Secret.Reveal(), a.registeredWith(a.instances()[0]))
			must.NoError(t, r.usable(byPort["admin"]))
		}
		a.report(a.instances()[0], "alive", consulapi.HealthCritical)
		a.awaitHealth(a.instances()[0], consulapi.HealthCritical)
		a.stop()
	}
}

func TestARegistrationThatConsulRefusesWithItsOwnTokenGoesAsNomadSentIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	// Consul lower-cases the token's service identity.
	a := r.link(withTransport).run(testutil.Group(nil, testutil.Task("App", "${NOMAD_TASK_NAME}")))
	refusal := r.awaitEvent(failed(consultoken.EventRegistration))
	must.Eq(t, consultoken.CausePermissionDenied, consultoken.Classify(refusal.Err))
	a.stop()
}

// The routine check comes after 5 minutes, which is longer than any wait of a test.
func TestWithDefaultSettingsTheCatalogFollowsAServiceThatDiesBeforeItsDeletedTokenIsReplaced(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	a := r.link(withTransport).run(testutil.Group(testutil.Services("web")))
	r.deleteFromConsul(a.firstToken("service web"))
	a.report(a.instances()[0], "alive", consulapi.HealthCritical)
	a.awaitHealth(a.instances()[0], consulapi.HealthCritical)
	must.Len(t, 1, r.events.that(succeeded(consultoken.EventReplacement)))
	a.stop()
}
