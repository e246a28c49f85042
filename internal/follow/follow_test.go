package follow_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/follow"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/testutil/fake"
)

// followed is an allocation with the service "web", which is being polled.
type followed struct {
	*follow.Allocation
	consul *fake.Consul
	nomad  *fake.Nomad
	alloc  *api.Allocation
	last   chan follow.Phase
}

func (*followed) Configure(*hooks.HookConfig) {}
func (*followed) Saw(follow.Sighting)         {}

func withFollowed(t *testing.T, run func(*testing.T, *followed)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &followed{consul: fake.NewConsul(), nomad: fake.NewNomad(t), alloc: testutil.Alloc(t, testutil.Group(testutil.Services("web"))), last: make(chan follow.Phase, 1)}
		node, err := hooks.Open(hooks.Config{Clusters: map[string]hooks.Cluster{"default": {Config: f.consul.Config()}}, LedgerPath: consultoken.InMemory})
		must.NoError(t, err)
		defer node.Close()
		f.nomad.Put(f.alloc, "run", "running")
		f.Allocation = follow.New(node, f.nomad, hclog.NewNullLogger()).Allocation(f.alloc.ID, f)
		must.Eq(t, follow.Running, f.Read(t.Context()).Phase)
		go func() { f.last <- f.Poll(t.Context()) }()
		run(t, f)
	})
}

const web = "secret-web-1"

func TestAHintBringsAnUpdateAndTheEndAtOnce(t *testing.T) {
	withFollowed(t, func(t *testing.T, f *followed) {
		must.NoError(t, f.Hook().Prerun())
		time.Sleep(10 * time.Minute)
		must.Between(t, 5, f.nomad.Reads(), 10, must.Sprint("an allocation that nothing happens to is read rarely"))

		f.alloc = testutil.Updated(t, f.alloc, testutil.Group(testutil.Services("web", "added")))
		f.nomad.Put(f.alloc, "run", "running")
		f.Hint()
		time.Sleep(time.Second)
		must.True(t, f.consul.Alive("secret-added-1"))

		// The end shows a moment after Nomad's calls have hinted at it.
		f.Hint()
		time.Sleep(time.Second)
		f.nomad.Put(f.alloc, "stop", "complete")
		time.Sleep(3 * time.Second)
		must.Eq(t, 1, len(f.last))
		must.False(t, f.consul.Alive(web))
	})
}

func TestAStopEndsAStartThatWaitsForConsul(t *testing.T) {
	withFollowed(t, func(t *testing.T, f *followed) {
		f.consul.With(func(s *fake.State) { s.Down = true })
		time.AfterFunc(20*time.Second, func() { f.nomad.Put(f.alloc, "stop", "pending") })
		began := time.Now()
		must.ErrorIs(t, f.Hook().Prerun(), consultoken.ErrStopped)
		must.Less(t, 21*time.Second, time.Since(began))
	})
}

func TestNeitherAnErrorNorAPurgeTakesATokenFromTasksThatMayRun(t *testing.T) {
	withFollowed(t, func(t *testing.T, f *followed) {
		must.NoError(t, f.Hook().Prerun())
		f.nomad.Fail(errors.New("Permission denied"))
		time.Sleep(time.Hour)
		must.ErrorContains(t, f.Failure().Err, "Permission denied")
		must.Greater(t, 50*time.Minute, time.Since(f.Failure().Since))

		f.nomad.Fail(nil)
		f.nomad.Purge(f.ID)
		time.Sleep(time.Hour)
		must.Nil(t, f.Failure())
		must.True(t, f.consul.Alive(web))

		f.nomad.RemoveFolder(f.ID)
		must.Eq(t, follow.Ended, <-f.last)
		must.False(t, f.consul.Alive(web))
	})
}
