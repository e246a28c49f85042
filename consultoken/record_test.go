package consultoken

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/ledger"
)

// Releases wrote these, and every later one must open them. Never write them again.
const (
	format1 = "../internal/ledger/testdata/ledger-format-1.db"
	format2 = "../internal/ledger/testdata/ledger-format-2.db"
	format3 = "../internal/ledger/testdata/ledger-format-3"

	runningAlloc = "11111111-1111-1111-1111-111111111111"
	endedAlloc   = "22222222-2222-2222-2222-222222222222"
)

// inFormat1 has two tokens of a running allocation, and one to log out for an
// ended allocation whose services have yet to be removed.
func inFormat1() map[string]record {
	const identity = "consul-service_app-${NOMAD_TASK_NAME}-http"
	service := func(allocID, suffix string) tokenRecord {
		return tokenRecord{SecretID: "sample-secret-" + suffix, Token: Token{
			AccessorID: "accessor-" + suffix, Namespace: "team", Partition: "blue",
			RenewAt: time.Date(2030, 1, 1, 0, 30, 0, 0, time.UTC), Expires: time.Date(2030, 1, 1, 1, 0, 0, 0, time.UTC),
			Spec: Spec{
				Key:        Key{Cluster: "default", Service: true, Task: "app", Identity: identity, Workload: "${NOMAD_TASK_NAME}", Name: "app"},
				AuthMethod: "nomad-workloads", Partition: "blue", Namespace: "team", Node: "consul1",
				Instance: Instance{ID: "_nomad-task-" + allocID + "-app-app-http", Port: "http"},
				Stamp: Stamp{
					RequestedBy: "nomad_service_app", AllocID: allocID, NodeID: "node-1", JobID: "shop", Namespace: "default",
					Region: "eu", Identity: identity, KeyID: "key-1",
				},
			},
		}}
	}
	task := tokenRecord{SecretID: "sample-secret-a", Token: Token{AccessorID: "accessor-a", Spec: Spec{
		Key:        Key{Cluster: "default", Task: "app", Identity: "consul_default", Workload: "app", Name: "app"},
		AuthMethod: "nomad-workloads", Stamp: Stamp{RequestedBy: "nomad_task_app", AllocID: runningAlloc},
	}}}
	pending := service(endedAlloc, "c")
	pending.LogoutPending = true
	return map[string]record{
		runningAlloc: {Started: true, Tokens: []tokenRecord{service(runningAlloc, "b"), task}},
		endedAlloc:   {Removals: []consulhttp.Tenancy{pending.tenancy()}, Tokens: []tokenRecord{pending}},
	}
}

// inFormat2 and inFormat3 add a value for each field that is new.
func inFormat2() map[string]record {
	all := inFormat1()
	running := all[runningAlloc]
	service := running.Tokens[0]
	running.Tokens[1].Fallback = true
	running.Issued = map[string]issued{"a-digest": {Key: service.Spec.Key, Namespace: "team", Fallback: true}}
	running.Registrations = []Registration{{
		Instance: service.Spec.ID, Name: "app", Tenancy: service.tenancy(), AccessorID: service.AccessorID,
		Service: map[string]json.RawMessage{"Name": json.RawMessage(`"app"`), "Tags": json.RawMessage(`["a","b"]`)},
		Checks:  []Check{{ID: "_nomad-check-1", Body: json.RawMessage(`{"CheckID":"_nomad-check-1","TTL":"1h"}`)}},
	}}
	all[runningAlloc] = running
	all[endedAlloc].Tokens[0].LogoutAt = time.Date(2030, 1, 1, 0, 10, 0, 0, time.UTC)
	return all
}

func inFormat3() map[string]record {
	all := inFormat2()
	service := &all[runningAlloc].Tokens[0]
	service.Gone, service.Spec.ForTask = true, "app"
	all[runningAlloc].Issued["another"] = issued{Key: service.Spec.Key, AccessorID: "accessor-d", Adopted: true, Deleted: true, LoggedOut: true}
	return all
}

func TestALedgerOfEachFormatOpensWhole(t *testing.T) {
	t.Parallel()
	for sample, want := range map[string]map[string]record{format1: inFormat1(), format2: inFormat2(), format3: inFormat3()} {
		path := filepath.Join(t.TempDir(), ledger.Name)
		if content, err := os.ReadFile(sample); err == nil {
			must.NoError(t, os.WriteFile(path, content, 0o644))
		} else {
			must.NoError(t, os.CopyFS(path, os.DirFS(sample)))
		}
		// The first opening converts it, and the second finds what this release has saved.
		for range 2 {
			l, contents, err := ledger.Open(path)
			must.NoError(t, err)
			must.SliceEmpty(t, contents.Damaged)
			states, err := restore(contents)
			must.NoError(t, err)
			must.Len(t, len(want), states)
			for _, s := range states {
				got := s.record()
				if sample == format1 && s.id == endedAlloc {
					got.Tokens[0].LogoutAt = time.Time{} // Format 1 does not say since when.
				}
				wanted, _ := json.Marshal(want[s.id])
				found, _ := json.Marshal(got)
				must.Eq(t, string(wanted), string(found))
				must.NoError(t, got.save(l, s.id))
			}
			must.NoError(t, l.Close())
		}
	}
}

func TestAManagerNeedsALedgerOrToBeToldThatItHasNone(t *testing.T) {
	t.Parallel()
	_, err := Open(Config{})
	must.ErrorContains(t, err, "LedgerPath is not set")
	manager, err := Open(Config{LedgerPath: InMemory})
	must.NoError(t, err)
	must.NoError(t, manager.Close())
	must.ErrorIs(t, manager.Want(runningAlloc, Revoke{})(t.Context()), ErrClosed)
}
