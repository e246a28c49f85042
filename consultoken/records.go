package consultoken

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/internal/redact"
)

// The ways in which a ledger is refused. None of them changes the file.
var (
	ErrLedgerLocked  = ledger.ErrLocked
	ErrLedgerCorrupt = ledger.ErrCorrupt
	ErrLedgerNewer   = ledger.ErrNewer
)

// restore fills a new state from the ledger.
func (s *state) restore(records *ledger.Records, now time.Time) {
	s.started = records.Started
	maps.Copy(s.loans, records.Loans)
	for _, place := range records.Sweep {
		s.places[consulhttp.Tenancy(place)], s.endedAt = &task{}, now
	}
	for _, r := range records.Registrations {
		s.registrations[instanceKey{r.Place.Cluster, r.Instance}] = &registration{Registration: r}
	}
	for _, r := range records.Tokens {
		e := &entry{Token: tokenOf(r), stage: held, since: cmp.Or(r.OwedSince, now), recorded: true}
		if r.Owed {
			e.stage = owed
		} else if r.Adopted {
			e.stage = adopted
		}
		s.tokens = append(s.tokens, e)
	}
	slices.SortFunc(s.tokens, func(a, b *entry) int { return cmp.Compare(a.order, b.order) })
}

// batch returns the changes that the ledger lacks, for the caller to add one.
func (s *state) batch() *ledger.Batch {
	s.dirty = true
	return &s.unsaved
}

func (s *state) saveAllocation() {
	record := ledger.Allocation{Started: s.started}
	for place := range s.places {
		record.Sweep = append(record.Sweep, ledger.Place(place))
	}
	if s.endedAt.IsZero() {
		record.Loans = maps.Clone(s.loans)
	}
	s.batch().PutAllocation(s.allocID, record)
}

func (s *state) saveToken(e *entry) { s.batch().PutToken(s.recordOf(e)) }

func (s *state) forgetToken(e *entry) {
	s.tokens = slices.DeleteFunc(s.tokens, func(other *entry) bool { return other == e })
	s.batch().DeleteToken(s.recordOf(e))
}

func (s *state) recordOf(e *entry) ledger.Token {
	spec := e.Spec
	record := ledger.Token{
		AllocID: s.allocID, Adopted: e.stage == adopted,
		AccessorID: e.AccessorID, SecretID: e.Secret.Reveal(), Namespace: e.Namespace, Partition: e.Partition,
		Order: e.order, RenewAt: e.renewAt, Expires: e.Expires,
		Workload:   workloadOf(spec.Key),
		AuthMethod: spec.AuthMethod, Instance: spec.Instance, Port: spec.Port, Stamp: ledger.Stamp(spec.Stamp),
		Place: ledger.Place{Cluster: spec.Cluster, Partition: spec.Partition, Namespace: spec.Namespace, Node: spec.Node},
	}
	if e.stage == owed {
		record.Owed, record.OwedSince = true, e.since
	}
	return record
}

func tokenOf(r ledger.Token) *Token {
	return &Token{
		AccessorID: r.AccessorID, Secret: redact.NewSecret(r.SecretID), Namespace: r.Namespace, Partition: r.Partition,
		order: r.Order, renewAt: r.RenewAt, Expires: r.Expires,
		Spec: Spec{
			Key:        keyOf(r.Place.Cluster, r.Workload),
			AuthMethod: r.AuthMethod, Instance: r.Instance, Port: r.Port, Stamp: Stamp(r.Stamp),
			Partition: r.Place.Partition, Namespace: r.Place.Namespace, Node: r.Place.Node,
		},
	}
}

func workloadOf(k Key) ledger.Workload {
	return ledger.Workload{Service: k.Service, Task: k.Task, Identity: k.Identity, Written: k.Workload, Name: k.Name}
}

func keyOf(cluster string, w ledger.Workload) Key {
	return Key{Cluster: cluster, Service: w.Service, Task: w.Task, Identity: w.Identity, Workload: w.Written, Name: w.Name}
}
