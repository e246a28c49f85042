package reap

import (
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// addNodes fills the catalog with nodes that have no agent.
func (w *world) addNodes(t *testing.T, count int) {
	t.Helper()
	var operations consulapi.TxnOps
	for range count {
		node := consulapi.Node{Node: uuid.NewString(), Address: "127.0.0.1"}
		operations = append(operations, &consulapi.TxnOp{Node: &consulapi.NodeTxnOp{Verb: consulapi.NodeSet, Node: node}})
	}
	for batch := range slices.Chunk(operations, 64) {
		ok, answer, _, err := w.consul.Client.Txn().Txn(batch, nil)
		must.NoError(t, err)
		must.True(t, ok, must.Sprint(answer))
	}
}

func TestLargeClusters(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.retry.For = 30 * time.Second
	reaped := func(t *testing.T, w *world) {
		dead := append(w.orphans(t, 20), w.ghost(t, uuid.NewString()))
		report := w.pass(t, Config{SoleCluster: true})
		must.Eq(t, len(dead), report.Summary[Removed])
		must.SliceEmpty(t, w.consul.LoginTokens(t))
		left, _, err := w.consul.Client.Catalog().Service("web", "", nil)
		must.NoError(t, err)
		must.SliceEmpty(t, left)
	}

	w.run(t, "500 nodes and rpc_rate = 100", func(t *testing.T, w *world) {
		w.addNodes(t, 500)
		agent := testutil.StartConsul(t, testutil.ConsulOptions{Join: w.consul, NodeName: "limited", Config: "limits {\n rpc_rate = 100\n rpc_max_burst = 400\n}"})
		w.toConsul = testutil.StartProxy(t, agent.Address)
		var refused atomic.Int64
		w.toConsul.Inject(testutil.Match{}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
			if reply.Status == http.StatusTooManyRequests {
				refused.Add(1)
			}
		}))
		reaped(t, w)
		// Without pacing, Consul refuses about as many requests as it answers.
		sent := len(w.toConsul.Requests(testutil.Match{}))
		t.Logf("Consul refused %d of %d requests", refused.Load(), sent)
		must.Less(t, int64(sent/4), refused.Load())
	})

	w.run(t, "2,000 nodes, and one 429 in 1,000 requests", func(t *testing.T, w *world) {
		w.addNodes(t, 1500)
		failEvery := func(proxy *testutil.Proxy, period int64, fault testutil.Fault) *atomic.Int64 {
			var seen atomic.Int64
			proxy.Inject(testutil.Match{}, func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
				if seen.Add(1)%period == 0 {
					fault(rw, r, next)
				} else {
					next.ServeHTTP(rw, r)
				}
			})
			return &seen
		}
		toConsul := failEvery(w.toConsul, 1000, testutil.Answer(http.StatusTooManyRequests, ""))
		toNomad := failEvery(w.toNomad, 7, testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
		reaped(t, w)
		must.True(t, toConsul.Load() > 4000 && toNomad.Load() > 7, must.Sprint(toConsul.Load(), toNomad.Load()))
	})
}
