package hooks_test

import (
	"encoding/json"
	"slices"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

var (
	agentRemovals   = testutil.Match{Path: "/v1/agent/service/deregister/"}
	catalogRemovals = testutil.Match{Path: "/v1/catalog/deregister"}
)

// leastPrivilege has no acl or agent rule, and cannot write a node.
const leastPrivilege = `service_prefix "" { policy = "write" }
node_prefix "" { policy = "read" }`

func TestConsulDownAtTeardownIsRetriedInTheBackgroundAndAcrossRestarts(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, restart := range []func(){func() {}, r.restart} {
		w := r.start(shop())
		w.register()
		r.proxy.Down()
		must.NoError(t, w.Postrun())
		restart()
		must.Eq(t, shopTokens, w.inConsul())
		r.proxy.Up()
		r.drain()
		w.mustBeGone()
	}
}

func TestOnlyConsulsOwnWordEndsALogout(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, fault := range []testutil.Fault{testutil.Answer(404, "Not Found"), testutil.Answer(403, ""), testutil.DropReply()} {
		w := r.start(shop())
		r.proxy.Inject(once(logouts), fault)
		w.end()
	}
}

func TestATokenDeletedBeforeTheJobStopsLeavesNoGhost(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.host.Attributes["unique.consul.name"] = r.consul.NodeName
	r.config.Clusters["default"].Config.Token = r.consul.NewToken(t, leastPrivilege)
	r.restart()
	for _, nomadGoesFirst := range []bool{false, true} {
		w := r.start(shop())
		w.register()
		w.deleteToken("service web")
		if nomadGoesFirst {
			must.NoError(t, r.consul.Client.Agent().ServiceDeregister(w.tokens()["service web"].Spec.ID))
		}
		w.end()
		r.proxy.Inject(testutil.Match{}, testutil.NewerConsul())
	}
	for _, request := range r.proxy.Requests(catalogRemovals) {
		var removal consulapi.CatalogDeregistration
		must.NoError(t, json.Unmarshal([]byte(request.Body), &removal))
		must.StrHasPrefix(t, "_nomad-task-", removal.ServiceID)
	}
}

// Nomad calls Postrun while a finished batch job's group services are still registered.
func TestABatchJobOrOneWith31GroupServicesLeavesNoGhost(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, count := range []int{1, 31} {
		began := time.Now()
		since := func(match testutil.Match) []testutil.Request {
			return slices.DeleteFunc(r.proxy.Requests(match), func(request testutil.Request) bool { return request.Began.Before(began) })
		}
		w := r.start(testutil.Group(testutil.NumberedServices(count)))
		w.register()
		w.end()

		removals, firstLogout := since(agentRemovals), since(logouts)[0]
		must.Len(t, count, removals)
		for _, request := range append(removals, since(testutil.Match{Path: "/v1/catalog/"})...) {
			must.True(t, request.Began.Before(firstLogout.Began))
			must.Eq(t, r.config.Clusters["default"].Config.Token, request.Token)
		}
	}
}

func TestOneDeniedDeregistrationHoldsUpNothingElse(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.config.Clusters["default"].Config.Token = r.consul.NewToken(t, `
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "write" }
service "guarded" { policy = "read" }`)
	r.restart()
	w := r.start(shop("guarded"))
	w.register()
	must.NoError(t, w.Postrun())
	r.drain()
	must.SliceEmpty(t, w.inConsul())
	must.Eq(t, []string{w.tokens()["service guarded"].Spec.ID}, r.consul.InstancesOf(t, w.alloc.ID))
	must.ErrorContains(t, r.awaitEvent(failed(consultoken.EventRemoval)).Err, "needs service:write and node:read")
}

func TestAnInstanceThatWillNotGoDelaysTheLogoutsOnlyForTheBudget(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	w.register()
	r.config.Budget = time.Second
	w = w.restarted()
	stuck := r.proxy.Inject(testutil.Match{Contains: "deregister"}, testutil.Answer(500, "out of order"))
	must.NoError(t, w.Postrun())
	w.awaitTokens()
	stuck.Remove()
	r.drain()
	w.mustBeGone()
}

func TestRevokeLeavesServicesAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	w.register()
	must.NoError(t, r.node.Manager().Want(w.alloc.ID, consultoken.Revoke{})(t.Context()))
	must.SliceEmpty(t, w.inConsul())
	must.Len(t, 2, r.consul.InstancesOf(t, w.alloc.ID))
}

func TestAnUnrelatedServiceThatTheAgentsTokenCannotSeeGivesNoWarning(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.host.Attributes["unique.consul.name"] = r.consul.NodeName
	r.config.Clusters["default"].Config.Token = r.consul.NewToken(t, leastPrivilege+"\n"+`service "hidden" { policy = "deny" }`)
	r.restart()
	must.NoError(t, r.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{Name: "hidden"}))
	w := r.start(shop())
	w.register()
	w.end()
	must.SliceEmpty(t, r.events.that(failed(consultoken.EventRemoval)))
}
