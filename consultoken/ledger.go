package consultoken

import (
	"errors"
	"fmt"
	"sync"

	"go.etcd.io/bbolt"
)

// ledger writes changes to disk in the order in which they were queued. Those
// that arrive during one sync share the next. A nil ledger stores nothing.
type ledger struct {
	db *bbolt.DB

	mu      sync.Mutex
	queued  *commit
	writing bool
	writer  sync.WaitGroup
}

type change func(*bbolt.Tx) error

// commit is one transaction. A nil commit has nothing to wait for.
type commit struct {
	changes []change
	synced  chan struct{}
	err     error
}

// wait returns once the commit is on disk, or has failed.
func (c *commit) wait() error {
	if c == nil {
		return nil
	}
	<-c.synced
	return c.err
}

func put[R tokenRecord | allocRecord](bucket, key string, record R) change {
	return func(tx *bbolt.Tx) error {
		value, err := encodeRecord(key, record)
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
	}
}

func remove(bucket, key string) change {
	return func(tx *bbolt.Tx) error {
		records := tx.Bucket([]byte(bucket))
		if records.Get([]byte(key)) == nil {
			return nil
		}
		return errors.Join(records.SetSequence(records.Sequence()-1), records.Delete([]byte(key)))
	}
}

// queue never blocks on the disk, so it may be called under a lock.
func (l *ledger) queue(changes ...change) *commit {
	if l == nil || len(changes) == 0 {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queued == nil {
		l.queued = &commit{synced: make(chan struct{})}
	}
	l.queued.changes = append(l.queued.changes, changes...)
	if !l.writing {
		l.writing = true
		l.writer.Go(l.write)
	}
	return l.queued
}

func (l *ledger) write() {
	for c := l.next(); c != nil; c = l.next() {
		err := l.db.Update(func(tx *bbolt.Tx) error {
			for _, apply := range c.changes {
				if err := apply(tx); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			c.err = Permanent(fmt.Errorf("writing the token ledger: %w", err))
		}
		close(c.synced)
	}
}

func (l *ledger) next() *commit {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.queued
	l.queued, l.writing = nil, c != nil
	return c
}

func (l *ledger) close() error {
	if l == nil {
		return nil
	}
	l.writer.Wait()
	return l.db.Close()
}
