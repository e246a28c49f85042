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
	"go.etcd.io/bbolt"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

// The first release wrote this ledger, and every later one must open it. It
// holds two tokens of a running allocation, and one that is owed for an ended
// allocation whose services have yet to be removed.
const format1 = "testdata/ledger-format-1.db"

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
	places chan consultoken.Place
}

func (s sweeps) Remove(_ context.Context, _ *consultoken.Client, _ string, place consultoken.Place) error {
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
	path, swept := ledgerWith(t, readFile(t, format1)), sweeps{places: make(chan consultoken.Place, 1)}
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
	must.Eq(t, consultoken.Place{Cluster: "default", Partition: "blue", Namespace: "team", Node: "consul1"}, <-swept.places)
	requests := proxy.Requests(testutil.Match{})
	must.Len(t, 2, requests)
	must.Eq(t, []string{"/v1/acl/logout", "sample-secret-c"}, []string{requests[0].Path, requests[0].Token})
	must.SliceEmpty(t, manager.Held(endedAlloc))
}

func edited(t *testing.T, edit func(*bbolt.Tx) error) []byte {
	t.Helper()
	path := ledgerWith(t, readFile(t, format1))
	db, err := bbolt.Open(path, 0o600, nil)
	must.NoError(t, err)
	must.NoError(t, db.Update(edit))
	must.NoError(t, db.Close())
	return readFile(t, path)
}

func TestACorruptLockedOrNewerLedgerIsRefusedAndChangesNothing(t *testing.T) {
	t.Parallel()
	proxy := testutil.StartProxy(t, testutil.StartConsul(t, testutil.ConsulOptions{}).Address)
	mustRefuse := func(name, path string, want error) {
		before := readFile(t, path)
		_, err := consultoken.Open(consultoken.Config{Clusters: map[string]*consulapi.Config{"default": proxy.Config("")}, LedgerPath: path})
		must.ErrorIs(t, err, want, must.Sprint(name))
		must.ErrorContains(t, err, path)
		must.StrNotContains(t, err.Error(), "sample-secre")
		must.True(t, bytes.Equal(before, readFile(t, path)), must.Sprint(name))
	}
	whole := readFile(t, format1)
	const page = 4096
	for name, content := range map[string][]byte{
		"empty":           nil,
		"text":            []byte("not a ledger"),
		"zeros":           make([]byte, len(whole)),
		"cut off":         whole[:3*page],
		"pages scribbled": append(bytes.Clone(whole[:2*page]), bytes.Repeat([]byte{0xa5}, len(whole)-2*page)...),
		"secret changed":  bytes.ReplaceAll(whole, []byte("sample-secret-b"), []byte("sample-secret-x")),
		"another program": edited(t, func(tx *bbolt.Tx) error { return tx.DeleteBucket([]byte("meta")) }),
	} {
		mustRefuse(name, ledgerWith(t, content), consultoken.ErrLedgerCorrupt)
	}
	newer := edited(t, func(tx *bbolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("format"), []byte("3")) })
	mustRefuse("newer", ledgerWith(t, newer), consultoken.ErrLedgerNewer)

	locked := ledgerWith(t, whole)
	holder, err := bbolt.Open(locked, 0o600, nil)
	must.NoError(t, err)
	defer holder.Close()
	mustRefuse("locked", locked, consultoken.ErrLedgerLocked)
	must.SliceEmpty(t, proxy.Requests(testutil.Match{}))
}

func expired() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func TestANewLedgerIsPrivate(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "state", "ledger.db")
	manager, err := consultoken.Open(consultoken.Config{LedgerPath: path})
	must.NoError(t, err)
	must.NoError(t, manager.Close())
	must.FileMode(t, path, 0o600)
	must.DirMode(t, filepath.Dir(path), os.ModeDir|0o700)
	must.ErrorIs(t, manager.Revoke(t.Context(), runningAlloc), consultoken.ErrClosed)
}
