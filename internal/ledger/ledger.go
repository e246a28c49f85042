// Package ledger is the file that keeps a node's tokens across restarts. It
// loads and commits records, and knows nothing of what they are for.
package ledger

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"go.etcd.io/bbolt"
)

// Ledger takes changes. It is safe for concurrent use.
type Ledger interface {
	// Commit returns once the whole batch is on disk, or none of it is.
	Commit(Batch) error
	// Close must come after the last Commit.
	Close() error
}

// Batch collects changes. A later change to a record takes the place of an
// earlier one. The zero value is empty and ready for use.
type Batch struct {
	changes map[string]change
}

type change func(*bbolt.Tx) error

// PutAllocation adds or replaces an allocation's record. One that says nothing is deleted.
func (b *Batch) PutAllocation(allocID string, a Allocation) {
	if !a.Started && len(a.Sweep) == 0 && len(a.Loans) == 0 {
		b.remove(allocBucket, allocID)
		return
	}
	put(b, allocBucket, allocID, a)
}

// PutToken adds or replaces a token's record.
func (b *Batch) PutToken(t Token) { put(b, tokenBucket, t.key(), t) }

// DeleteToken deletes a token's record.
func (b *Batch) DeleteToken(t Token) { b.remove(tokenBucket, t.key()) }

// PutRegistration adds or replaces a registration's record.
func (b *Batch) PutRegistration(r Registration) { put(b, registrationBucket, r.key(), r) }

// DeleteRegistration deletes a registration's record.
func (b *Batch) DeleteRegistration(r Registration) { b.remove(registrationBucket, r.key()) }

func put[R record](b *Batch, bucket, key string, r R) {
	b.add(bucket, key, func(tx *bbolt.Tx) error {
		value, err := encodeRecord(key, r)
		if err != nil {
			return err
		}
		records := tx.Bucket([]byte(bucket))
		if records.Get([]byte(key)) == nil {
			if err := records.SetSequence(records.Sequence() + 1); err != nil {
				return err
			}
		}
		return records.Put([]byte(key), value)
	})
}

func (b *Batch) remove(bucket, key string) {
	b.add(bucket, key, func(tx *bbolt.Tx) error {
		records := tx.Bucket([]byte(bucket))
		if records.Get([]byte(key)) == nil {
			return nil
		}
		return errors.Join(records.SetSequence(records.Sequence()-1), records.Delete([]byte(key)))
	})
}

func (b *Batch) add(bucket, key string, c change) {
	if b.changes == nil {
		b.changes = map[string]change{}
	}
	b.changes[bucket+"/"+key] = c
}

// file lets the batches that arrive during one sync share the next.
type file struct {
	db *bbolt.DB
	// writing is held for the length of a transaction.
	writing sync.Mutex

	mu   sync.Mutex
	next *transaction
}

type transaction struct {
	changes []change
	once    sync.Once
	err     error
}

func (f *file) Commit(b Batch) error {
	f.mu.Lock()
	t := f.next
	t.changes = slices.AppendSeq(t.changes, maps.Values(b.changes))
	f.mu.Unlock()
	t.once.Do(func() { t.err = f.write(t) })
	return t.err
}

func (f *file) write(t *transaction) error {
	f.writing.Lock()
	defer f.writing.Unlock()
	f.mu.Lock()
	f.next = &transaction{}
	f.mu.Unlock()
	err := f.db.Update(func(tx *bbolt.Tx) error {
		for _, apply := range t.changes {
			if err := apply(tx); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("writing the token ledger: %w", err)
	}
	return nil
}

func (f *file) Close() error { return f.db.Close() }

// nowhere is the ledger of a node that has no file.
type nowhere struct{}

func (nowhere) Commit(Batch) error { return nil }

func (nowhere) Close() error { return nil }
