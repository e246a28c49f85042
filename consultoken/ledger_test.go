package consultoken_test

import (
	"bytes"
	"context"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/testutil"
)

// The first release wrote this ledger. It holds two tokens of a running allocation,
// and one that is owed for an ended allocation whose services have yet to be removed.
const format1 = "../internal/ledger/testdata/ledger-format-1.db"

const (
	runningAlloc = "11111111-1111-1111-1111-111111111111"
	endedAlloc   = "22222222-2222-2222-2222-222222222222"
)

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	must.NoError(t, err)
	return content
}

func ledgerWith(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "ledger.db")
	must.NoError(t, os.WriteFile(path, content, 0o644))
	return path
}

// sweeps records the places that services are removed from.
type sweeps struct {
	consultoken.Services
	places chan consulhttp.Tenancy
}

func (s sweeps) Remove(_ context.Context, _ *consultoken.Client, _ string, place consulhttp.Tenancy) error {
	s.places <- place
	return nil
}

func TestALedgerOfFormat1OpensWhole(t *testing.T) {
	t.Parallel()
	proxy := testutil.StartProxy(t, testutil.StartConsul(t, testutil.ConsulOptions{}).Address)
	proxy.Inject(testutil.Match{}, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		r.URL.RawQuery = "" // This Consul has no namespaces.
		next.ServeHTTP(w, r)
	})
	path, swept := ledgerWith(t, readFile(t, format1)), sweeps{places: make(chan consulhttp.Tenancy, 1)}
	manager, err := consultoken.Open(consultoken.Config{Clusters: map[string]*consulapi.Config{"default": proxy.Config("")}, LedgerPath: path, Services: swept})
	must.NoError(t, err)
	defer manager.Close()
	must.FileMode(t, path, 0o600)

	must.True(t, manager.Started(runningAlloc))
	held := manager.Held(runningAlloc)
	must.Len(t, 2, held)
	must.Eq(t, consultoken.Spec{
		Key:        consultoken.Key{Cluster: "default", Service: true, Task: "app", Identity: "consul-service_app-${NOMAD_TASK_NAME}-http", Workload: "${NOMAD_TASK_NAME}", Name: "app"},
		AuthMethod: "nomad-workloads", Partition: "blue", Namespace: "team", Node: "consul1",
		Instance: "_nomad-task-" + runningAlloc + "-app-app-http", Port: "http",
		Stamp: consultoken.Stamp{
			RequestedBy: "nomad_service_app", AllocID: runningAlloc, NodeID: "node-1", JobID: "shop", Namespace: "default",
			Region: "eu", Identity: "consul-service_app-${NOMAD_TASK_NAME}-http", KeyID: "key-1",
		},
	}, held[0].Spec)
	must.Eq(t, []string{"accessor-b", "sample-secret-b", "team", "blue"}, []string{held[0].AccessorID, held[0].Secret.Reveal(), held[0].Namespace, held[0].Partition})
	must.Eq(t, time.Date(2030, 1, 1, 1, 0, 0, 0, time.UTC), held[0].Expires)
	must.Eq(t, consultoken.Key{Cluster: "default", Task: "app", Identity: "consul_default", Workload: "app", Name: "app"}, held[1].Spec.Key)
	must.True(t, held[1].Expires.IsZero())

	must.NoError(t, manager.Drain(t.Context()))
	must.Eq(t, consulhttp.Tenancy{Cluster: "default", Partition: "blue", Namespace: "team", Node: "consul1"}, <-swept.places)
	requests := proxy.Requests(testutil.Match{})
	must.Len(t, 2, requests)
	must.Eq(t, []string{"/v1/acl/logout", "sample-secret-c"}, []string{requests[0].Path, requests[0].Token})
	must.SliceEmpty(t, manager.Held(endedAlloc))
}

func TestALedgerThatIsRefusedIsNamedAndConsulIsLeftAlone(t *testing.T) {
	t.Parallel()
	consul := newFakeAgent()
	path := ledgerWith(t, bytes.ReplaceAll(readFile(t, format1), []byte("sample-secret-b"), []byte("sample-secret-x")))
	_, err := consultoken.Open(consultoken.Config{Clusters: consul.clusters(), LedgerPath: path})
	must.ErrorIs(t, err, consultoken.ErrLedgerCorrupt)
	must.ErrorContains(t, err, path)
	must.SliceEmpty(t, consul.calls)
}

func TestAClosedManagerTakesNoWork(t *testing.T) {
	t.Parallel()
	manager, err := consultoken.Open(consultoken.Config{})
	must.NoError(t, err)
	must.NoError(t, manager.Close())
	must.ErrorIs(t, manager.Revoke(t.Context(), runningAlloc), consultoken.ErrClosed)
}
