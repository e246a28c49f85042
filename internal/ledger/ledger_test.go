package ledger_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
	"go.etcd.io/bbolt"

	"github.com/consulhook/consulhook/internal/ledger"
)

// Releases wrote these files, and every later one must open them. Never write them again.
const (
	format1 = "testdata/ledger-format-1.db"
	format2 = "testdata/ledger-format-2.db"
)

const (
	runningAlloc = "11111111-1111-1111-1111-111111111111"
	endedAlloc   = "22222222-2222-2222-2222-222222222222"
)

type contents = map[string]*ledger.Records

// inFormat1 has two tokens of a running allocation, and one that is owed for an
// ended allocation whose services have yet to be removed.
func inFormat1() contents {
	place := ledger.Place{Cluster: "default", Partition: "blue", Namespace: "team", Node: "consul1"}
	service := func(allocID, suffix string, order uint64) ledger.Token {
		const identity = "consul-service_app-${NOMAD_TASK_NAME}-http"
		return ledger.Token{
			AllocID: allocID, AccessorID: "accessor-" + suffix, SecretID: "sample-secret-" + suffix, Namespace: "team", Partition: "blue",
			Order: order, RenewAt: time.Date(2030, 1, 1, 0, 30, 0, 0, time.UTC), Expires: time.Date(2030, 1, 1, 1, 0, 0, 0, time.UTC),
			Workload:   ledger.Workload{Service: true, Task: "app", Identity: identity, Written: "${NOMAD_TASK_NAME}", Name: "app"},
			AuthMethod: "nomad-workloads", Instance: "_nomad-task-" + allocID + "-app-app-http", Port: "http", Place: place,
			Stamp: ledger.Stamp{
				RequestedBy: "nomad_service_app", AllocID: allocID, NodeID: "node-1", JobID: "shop", Namespace: "default",
				Region: "eu", Identity: identity, KeyID: "key-1",
			},
		}
	}
	task := ledger.Token{
		AllocID: runningAlloc, AccessorID: "accessor-a", SecretID: "sample-secret-a", Order: 8,
		Workload:   ledger.Workload{Task: "app", Identity: "consul_default", Written: "app", Name: "app"},
		AuthMethod: "nomad-workloads", Place: ledger.Place{Cluster: "default"},
		Stamp: ledger.Stamp{RequestedBy: "nomad_task_app", AllocID: runningAlloc},
	}
	owed := service(endedAlloc, "c", 9)
	owed.Owed = true
	return contents{
		runningAlloc: {Allocation: ledger.Allocation{Started: true}, Tokens: []ledger.Token{task, service(runningAlloc, "b", 7)}},
		endedAlloc:   {Allocation: ledger.Allocation{Sweep: []ledger.Place{place}}, Tokens: []ledger.Token{owed}},
	}
}

// inFormat2 adds a value for each field that is new.
func inFormat2() contents {
	all := inFormat1()
	running := all[runningAlloc]
	service := running.Tokens[1]
	running.Tokens[0].Adopted = true
	running.Loans = map[string]ledger.Loan{"a-digest": {Cluster: "default", Workload: service.Workload, Namespace: "team", Adopted: true}}
	running.Registrations = []ledger.Registration{{
		AllocID: runningAlloc, Instance: service.Instance, Name: "app", Place: service.Place, AccessorID: service.AccessorID,
		Service: map[string]json.RawMessage{"Name": json.RawMessage(`"app"`), "Tags": json.RawMessage(`["a","b"]`)},
		Checks:  []ledger.Check{{ID: "_nomad-check-1", Body: json.RawMessage(`{"CheckID":"_nomad-check-1","TTL":"1h"}`)}},
	}}
	all[endedAlloc].Tokens[0].OwedSince = time.Date(2030, 1, 1, 0, 10, 0, 0, time.UTC)
	return all
}

func batchOf(all contents) (b ledger.Batch) {
	for allocID, records := range all {
		b.PutAllocation(allocID, records.Allocation)
		for _, token := range records.Tokens {
			b.PutToken(token)
		}
		for _, registration := range records.Registrations {
			b.PutRegistration(registration)
		}
	}
	return b
}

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

func edited(t *testing.T, sample string, edit func(*bbolt.Tx) error) []byte {
	t.Helper()
	path := ledgerWith(t, readFile(t, sample))
	db, err := bbolt.Open(path, 0o600, nil)
	must.NoError(t, err)
	must.NoError(t, db.Update(edit))
	must.NoError(t, db.Close())
	return readFile(t, path)
}

// commit opens the ledger, commits the batches, and returns what it held before them.
func commit(t *testing.T, path string, batches ...ledger.Batch) contents {
	t.Helper()
	l, found, err := ledger.Open(path)
	must.NoError(t, err)
	for _, b := range batches {
		must.NoError(t, l.Commit(b))
	}
	must.NoError(t, l.Close())
	return found
}

func TestALedgerOfEachFormatOpensWhole(t *testing.T) {
	t.Parallel()
	for sample, want := range map[string]contents{format1: inFormat1(), format2: inFormat2()} {
		path := ledgerWith(t, readFile(t, sample))
		must.Eq(t, want, commit(t, path))
		must.FileMode(t, path, 0o600)
		// The first opening may have upgraded it.
		must.Eq(t, want, commit(t, path, batchOf(inFormat2())))
		must.Eq(t, inFormat2(), commit(t, path))
	}
}

func TestANewLedgerIsPrivateAndKeepsWhatWasCommitted(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "state", "ledger.db")
	must.MapEmpty(t, commit(t, path, batchOf(inFormat2())))
	must.FileMode(t, path, 0o600)
	must.DirMode(t, filepath.Dir(path), os.ModeDir|0o700)

	// Within a batch, the later change to a record counts.
	removal := batchOf(inFormat2())
	for allocID, records := range inFormat2() {
		removal.PutAllocation(allocID, ledger.Allocation{})
		for _, token := range records.Tokens {
			removal.DeleteToken(token)
		}
		for _, registration := range records.Registrations {
			removal.DeleteRegistration(registration)
		}
	}
	must.Eq(t, inFormat2(), commit(t, path, removal, removal))
	must.MapEmpty(t, commit(t, path))
}

func TestABatchThatFailsLeavesNoneOfItsChanges(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "ledger.db")
	l, _, err := ledger.Open(path)
	must.NoError(t, err)
	b := batchOf(inFormat2())
	b.PutRegistration(ledger.Registration{AllocID: runningAlloc, Checks: []ledger.Check{{Body: json.RawMessage("not JSON")}}})
	must.ErrorContains(t, l.Commit(b), "writing the token ledger")
	must.NoError(t, l.Close())
	must.MapEmpty(t, commit(t, path))
}

func TestBatchesThatComeAtOnceAreAllKept(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "ledger.db")
	l, _, err := ledger.Open(path)
	must.NoError(t, err)
	var commits sync.WaitGroup
	for i := range 100 {
		commits.Go(func() {
			var b ledger.Batch
			b.PutAllocation(fmt.Sprint(i), ledger.Allocation{Started: true})
			test.NoError(t, l.Commit(b))
		})
	}
	commits.Wait()
	must.NoError(t, l.Close())
	must.MapLen(t, 100, commit(t, path))
}

func TestACorruptLockedOrNewerLedgerIsRefusedAndNotChanged(t *testing.T) {
	t.Parallel()
	mustRefuse := func(name, path string, want error) {
		before := readFile(t, path)
		_, _, err := ledger.Open(path)
		must.ErrorIs(t, err, want, must.Sprint(name))
		must.StrNotContains(t, err.Error(), "sample-secre")
		must.True(t, bytes.Equal(before, readFile(t, path)), must.Sprint(name))
	}
	for _, sample := range []string{format1, format2} {
		whole := readFile(t, sample)
		for name, content := range map[string][]byte{
			"empty":           nil,
			"text":            []byte("not a ledger"),
			"zeros":           make([]byte, len(whole)),
			"cut off":         whole[:3*samplePageSize],
			"pages scribbled": append(bytes.Clone(whole[:2*samplePageSize]), bytes.Repeat([]byte{0xa5}, len(whole)-2*samplePageSize)...),
			"secret changed":  bytes.ReplaceAll(whole, []byte("sample-secret-b"), []byte("sample-secret-x")),
			"another program": edited(t, sample, func(tx *bbolt.Tx) error { return tx.DeleteBucket([]byte("meta")) }),
			"record lost":     edited(t, sample, func(tx *bbolt.Tx) error { return tx.Bucket([]byte("allocations")).Delete([]byte(endedAlloc)) }),
		} {
			mustRefuse(name, ledgerWith(t, content), ledger.ErrCorrupt)
		}
		newer := edited(t, sample, func(tx *bbolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("format"), []byte("3")) })
		mustRefuse("newer", ledgerWith(t, newer), ledger.ErrNewer)
	}

	locked := ledgerWith(t, readFile(t, format2))
	holder, _, err := ledger.Open(locked)
	must.NoError(t, err)
	defer holder.Close()
	mustRefuse("locked", locked, ledger.ErrLocked)
}
