package hooks_test

import (
	"fmt"
	"sync"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/testutil"
)

var notFound = testutil.Answer(403, "ACL not found")

// lengthenLog gives the server so much to replay that a restart takes a while.
func (r *rig) lengthenLog() {
	r.t.Helper()
	var writes errgroup.Group
	writes.SetLimit(16)
	for i := range 4000 {
		writes.Go(func() error {
			var ops consulapi.TxnOps
			for j := range 64 {
				ops = append(ops, &consulapi.TxnOp{KV: &consulapi.KVTxnOp{Verb: consulapi.KVSet, Key: fmt.Sprint("filler/", i, "/", j)}})
			}
			_, _, _, err := r.server.Client.Txn().Txn(ops, nil)
			return err
		})
	}
	must.NoError(r.t, writes.Wait())
}

// endDuringAServerRestart ends allocations while the server is away, and waits for the clean-up.
func (r *rig) endDuringAServerRestart(all []*workload) {
	r.t.Helper()
	r.server.Kill()
	var ending sync.WaitGroup
	for _, w := range all {
		ending.Go(func() { test.NoError(r.t, w.Postrun()) })
	}
	r.server.Resume(r.t)
	ending.Wait()
	r.drain()
}

func TestAConsulServerThatRestartsWhileAllocationsEndLeavesNoToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{clientAgent: true})
	r.lengthenLog()
	var all []*workload
	for range 30 {
		all = append(all, r.start(testutil.Group(nil, testutil.Task("a"), testutil.Task("b"), testutil.Task("c"))))
	}
	r.endDuringAServerRestart(all)
	must.SliceEmpty(t, r.server.LoginTokens(t))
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
