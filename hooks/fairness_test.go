package hooks_test

import (
	"sync"
	"testing"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

func TestAClusterThatHangsWith128TokensHoldsUpNoStartOnAnother(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	// A second way to the same Consul does for a second cluster.
	edge := testutil.StartProxy(t, r.consul.Address)
	r.config.Clusters["edge"] = hooks.Cluster{Config: edge.Config(r.consul.NodeToken(t))}
	r.restart()
	onEdge := testutil.NumberedServices(32)
	for _, service := range onEdge {
		service.Cluster = "edge"
	}
	var all []*workload
	for range 4 {
		all = append(all, r.start(testutil.Group(onEdge)))
	}

	// After a restart, each token is checked at once. The budget ends before a hanging request does.
	r.config.Budget = 15 * time.Second
	r.restart()
	release := make(chan struct{})
	hanging := edge.Inject(testutil.Match{}, testutil.Hold(release))
	var restoring sync.WaitGroup
	for _, w := range all {
		restored := r.attach(w.alloc)
		restoring.Go(func() { test.NoError(t, restored.Prerun()) })
	}
	awaitHits(t, hanging, consultoken.DefaultMaxInFlight)
	r.start(shop()).end()
	close(release)
	restoring.Wait()
}

// TestASmallStartBesideAHugeOneTakesAtMostThreeTimesAsLong holds the time to it, in fake time.
func TestAStartOfOneIdentityDoesNotQueueBehindOneOfAThousand(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	release := make(chan struct{})
	hanging := r.proxy.Inject(testutil.Match{Path: logins.Path, Contains: "nomad_service_svc-"}, testutil.Hold(release))
	// Its logins never succeed, so its JWTs need not be real.
	huge, err := r.node.NewHook(hooks.HookConfig{
		Alloc: testutil.Alloc(t, testutil.Group(testutil.NumberedServices(1000))), Node: r.host, Signer: paperSigner{},
		Publish: func([]consultoken.Token) error { return nil },
	})
	must.NoError(t, err)
	defer huge.Shutdown()
	result := inBackground(huge.Prerun)
	awaitHits(t, hanging, consultoken.DefaultMaxInFlight/2)
	r.start(testutil.Group(testutil.Services("small")))
	must.SliceEmpty(t, r.events.that(failed(consultoken.EventLogin)), must.Sprint("the small start had to wait for a login to time out"))
	huge.PreKill()
	must.ErrorIs(t, <-result, consultoken.ErrStopped)
	close(release)
}

// BenchmarkDraining does the same for 400 allocations.
func TestDrainingReadsBytesInProportionToTheAllocations(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	few, many := r.bytesToDrain(2), r.bytesToDrain(16)
	must.LessEq(t, 10, many/few)
}

// bytesToDrain starts allocations with two services each, ends them all at once,
// and returns the size of Consul's answers during that.
func (r *rig) bytesToDrain(allocations int) (bytes float64) {
	// Without this, each teardown also reads the agent's whole configuration, which would drown the lists.
	r.host.Attributes["unique.consul.name"] = r.consul.NodeName
	var all []*workload
	for range allocations {
		w := r.start(shop())
		w.register()
		all = append(all, w)
	}
	before := len(r.proxy.Requests(testutil.Match{}))
	var ending sync.WaitGroup
	for _, w := range all {
		ending.Go(func() { test.NoError(r.t, w.Postrun()) })
	}
	ending.Wait()
	r.drain()
	must.SliceEmpty(r.t, r.consul.LoginTokens(r.t))
	for _, w := range all {
		must.SliceEmpty(r.t, r.consul.InstancesOf(r.t, w.alloc.ID))
	}
	for _, request := range r.proxy.Requests(testutil.Match{})[before:] {
		bytes += float64(request.AnswerBytes)
	}
	return bytes
}
