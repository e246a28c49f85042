package hooks_test

import (
	"errors"
	"sync"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
	"go.uber.org/goleak"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

func TestInterpolatedNamesGetTheirTokensAndGiveThemBack(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	must.Eq(t, shopTokens, w.inConsul())
	must.Len(t, 1, r.signer.Requests(), must.Sprint("all identities are signed in one batch"))
	must.SliceContains(t, r.signer.Requests()[0].Handles,
		widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_${NOMAD_GROUP_NAME}-", Workload: "${NOMAD_GROUP_NAME}", Name: "web"})

	for _, name := range []string{"web", "app"} {
		token, _, err := r.consul.Client.ACL().TokenRead(w.tokens()["service "+name].AccessorID, nil)
		must.NoError(t, err)
		must.Eq(t, []*consulapi.ACLServiceIdentity{{ServiceName: name}}, token.ServiceIdentities)
	}
	task, _, err := r.consul.Client.ACL().TokenRead(w.tokens()["task app"].AccessorID, nil)
	must.NoError(t, err)
	must.Eq(t, "nomad-default-tasks", task.Roles[0].Name)
	must.Eq(t, `token created via login: {"alloc_id":"`+w.alloc.ID+`","identity":"consul_default","job_id":"shop","key_id":"`+r.signer.KeyID()+
		`","namespace":"default","node_id":"`+r.host.ID+`","region":"global","requested_by":"nomad_task_app"}`, task.Description)

	w.register()
	w.end()
	must.SliceEmpty(t, r.node.Allocations())
	r.restart()
	must.SliceEmpty(t, r.node.Allocations())
}

func TestTeardownIsSafeInAnyOrderTwiceAndWithNoPrerun(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	bystander := r.start(shop())
	bystander.register()
	postrun, destroy := (*hooks.Hook).Postrun, (*hooks.Hook).Destroy
	for _, calls := range [][]func(*hooks.Hook) error{{postrun, destroy}, {destroy, postrun}, {postrun, postrun}, {destroy, destroy}} {
		for _, w := range []*workload{r.start(shop()), r.place(shop())} {
			w.register()
			for _, call := range calls {
				must.NoError(t, call(w.Hook))
				r.drain()
				w.mustBeGone()
			}
			must.ErrorIs(t, w.Prerun(), consultoken.ErrStopped)
			must.NoError(t, w.update(shop("late")))
			w.mustBeGone()
		}
	}
	must.Eq(t, shopTokens, bystander.inConsul())
	must.Len(t, 2, r.consul.InstancesOf(t, bystander.alloc.ID))
}

func TestABadNameIsRefusedBeforeAnythingIsSigned(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	err := r.place(shop("${NOMAD_GRUOP_NAME}")).Prerun()
	refusal, ok := errors.AsType[*hooks.NameError](err)
	must.True(t, ok)
	must.Eq(t, "${NOMAD_GRUOP_NAME}", refusal.Service)
	must.SliceEmpty(t, r.signer.Requests())

	// Nor does an allocation that has nothing to do with Consul depend on it.
	plain := r.start(testutil.Group(nil))
	must.NoError(t, plain.Postrun())
	must.SliceEmpty(t, r.proxy.Requests(testutil.Match{}))
}

func TestAFailedPublishLeavesNoToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.place(shop())
	w.intercept(func([]consultoken.Token) error { return errors.New("no room") })
	must.ErrorContains(t, w.Prerun(), "no room")
	r.drain()
	w.mustBeGone()

	w.intercept(nil)
	must.NoError(t, w.Prerun())
	must.NoError(t, w.Prerun())
	w.awaitTokens(shopTokens...)
}

func TestASignerThatFailsIsRetried(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.signer.Fail(errors.New("No cluster leader"))
	w := r.place(shop())
	result := inBackground(w.Prerun)
	must.Eq(t, consultoken.CauseSigningFailed, consultoken.Classify(r.awaitEvent(failed(consultoken.EventLogin)).Err))
	r.signer.Fail(nil)
	must.NoError(t, <-result)
}

func TestAllMethodsAtOnceLeaveNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for range 20 {
		w := r.place(shop())
		updated := testutil.Updated(t, w.alloc, shop("added"))
		must.NoError(t, r.signer.Admit(updated))
		seen := len(r.proxy.Requests(logins))
		var calls sync.WaitGroup
		calls.Go(func() { _ = w.Prerun() })
		calls.Go(func() { _ = w.Update(updated) })
		r.awaitRequests(logins, seen+1)
		calls.Go(w.PreKill)
		calls.Go(func() { test.NoError(t, w.Postrun()) })
		calls.Go(func() { test.NoError(t, w.Destroy()) })
		calls.Wait()
		r.drain()
		w.mustBeGone()
	}
}

func TestTeardownRemovesSidecarsAndServicesThatHaveNoToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.host.Attributes["unique.consul.name"] = r.consul.NodeName
	r.config.Clusters["default"].Config.Token = r.consul.NewToken(t, leastPrivilege)
	r.restart()
	alloc := testutil.Alloc(t, testutil.Group(testutil.Services("web")))
	alloc.Job.TaskGroups[0].Services[0].Identity = nil
	w := r.attach(alloc)
	must.NoError(t, w.Prerun())
	id := "_nomad-task-" + alloc.ID + "-group-web-web-"
	must.NoError(t, r.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{
		ID: id, Name: "web", Port: 80, Connect: &consulapi.AgentServiceConnect{SidecarService: &consulapi.AgentServiceRegistration{
			// The default check would dial the port.
			Port: 21000, Check: &consulapi.AgentServiceCheck{TTL: "1h"},
		}},
	}))
	w.awaitInstance(id + "-sidecar-proxy")
	w.end()
}

// It is not parallel, because it looks at every goroutine.
func TestCloseKeepsAllTokensAndLeavesNoGoroutine(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.config.Clusters["default"] = hooks.Cluster{Config: &consulapi.Config{Address: r.consul.Address, Token: r.consul.NodeToken(t)}}
	must.NoError(t, r.node.Close())
	before := goleak.IgnoreCurrent()
	r.restart()
	w := r.start(shop())
	must.NoError(t, w.update(shop("added")))
	w.Shutdown()
	must.NoError(t, r.node.Close())
	goleak.VerifyNone(t, before)
	must.Len(t, 4, w.inConsul())
}
