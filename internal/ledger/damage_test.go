package ledger_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/shoenig/test/must"
	"go.etcd.io/bbolt"

	"github.com/consulhook/consulhook/internal/ledger"
)

const samplePageSize = 4096

// grown is the sample ledger with what only a large one has: a branch page and overflow pages.
func grown(t *testing.T) (content []byte, branch uint64) {
	t.Helper()
	content = edited(t, format2, func(tx *bbolt.Tx) error {
		meta := tx.Bucket([]byte("meta"))
		err := meta.Put([]byte("long"), make([]byte, 2*samplePageSize))
		for i := range 50 {
			err = errors.Join(err, meta.Put(fmt.Appendf(nil, "filler-%d", i), make([]byte, 100)))
		}
		return err
	})
	db, err := bbolt.Open(ledgerWith(t, content), 0o600, nil)
	must.NoError(t, err)
	defer db.Close()
	must.NoError(t, db.View(func(tx *bbolt.Tx) error {
		meta := tx.Bucket([]byte("meta"))
		must.Eq(t, 1, meta.Stats().BranchPageN)
		must.Positive(t, meta.Stats().LeafOverflowN)
		content, branch = content[:tx.Size()], uint64(meta.Root())
		return nil
	}))
	return content, branch
}

func TestADamagedLedgerIsRefusedOrOpensWhole(t *testing.T) {
	t.Parallel()
	large, _ := grown(t)
	path, random := ledgerWith(t, nil), rand.New(rand.NewPCG(1, 0))
	for _, sample := range []struct {
		whole []byte
		want  contents
	}{{readFile(t, format1), inFormat1()}, {readFile(t, format2), inFormat2()}, {large, inFormat2()}} {
		whole, opened := sample.whole, 0
		for range 300 {
			// The headers at the start of a page are where damage does the most.
			damaged, offset := bytes.Clone(whole), (2+random.IntN(len(whole)/samplePageSize-2))*samplePageSize+random.IntN(256)
			damaged[offset] ^= 1 << random.IntN(8)
			must.NoError(t, os.Remove(path))
			must.NoError(t, os.WriteFile(path, damaged, 0o600))
			l, found, err := ledger.Open(path)
			if err != nil {
				must.True(t, errors.Is(err, ledger.ErrCorrupt) || errors.Is(err, ledger.ErrNewer), must.Sprintf("byte %d: %v", offset, err))
				continue
			}
			opened++
			must.Eq(t, sample.want, found, must.Sprintf("byte %d", offset))
			must.NoError(t, l.Close())
		}
		must.Positive(t, opened)
	}
}

// scribbleOnInlinePage damages the bucket of allocations, and its old copies on free pages.
func scribbleOnInlinePage(content []byte, offset int, value uint32) {
	const bucketHeader = 16
	for _, bucket := range bytes.Split(content, []byte("allocations"))[1:] {
		binary.NativeEndian.PutUint32(bucket[bucketHeader+offset:], value)
	}
}

func TestADamagedPageIsRefusedBeforeItIsFollowed(t *testing.T) {
	t.Parallel()
	whole, branch := grown(t)
	const overflow, firstElement, valueSize = 12, 16, 12
	for name, damage := range map[string]func(content, branchPage []byte){
		"a branch is its own child":   func(_, page []byte) { binary.NativeEndian.PutUint64(page[firstElement+8:], branch) },
		"a child is past the end":     func(_, page []byte) { binary.NativeEndian.PutUint64(page[firstElement+8:], 1<<40) },
		"a key is past the end":       func(_, page []byte) { binary.NativeEndian.PutUint32(page[firstElement:], 1<<30) },
		"a page is billions of pages": func(_, page []byte) { binary.NativeEndian.PutUint32(page[overflow:], 1<<31) },
		// bbolt copies a small bucket to the heap, so what lies past it is the process's own memory.
		"a record is longer than its small bucket": func(content, _ []byte) { scribbleOnInlinePage(content, firstElement+valueSize, 1000) },
		"a small bucket claims a real page":        func(content, _ []byte) { scribbleOnInlinePage(content, 0, 3) },
	} {
		damaged := bytes.Clone(whole)
		damage(damaged, damaged[branch*samplePageSize:])
		_, _, err := ledger.Open(ledgerWith(t, damaged))
		must.ErrorIs(t, err, ledger.ErrCorrupt, must.Sprint(name))
		must.ErrorContains(t, err, "a page is damaged", must.Sprint(name))
	}
}

func TestAWellUsedLedgerIsNotTakenForDamaged(t *testing.T) {
	t.Parallel()
	path, random := ledgerWith(t, readFile(t, format1)), rand.New(rand.NewPCG(1, 0))
	for round := range 30 {
		db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true})
		must.NoError(t, err)
		must.NoError(t, db.Update(func(tx *bbolt.Tx) (err error) {
			// The bucket grows and shrinks by turns, so that its pages split, merge and are used again.
			meta, keep := tx.Bucket([]byte("meta")), random.Float64()
			for i := range 500 {
				if key := fmt.Appendf(nil, "filler-%d", i); random.Float64() < keep {
					err = errors.Join(err, meta.Put(key, make([]byte, random.IntN(samplePageSize))))
				} else {
					err = errors.Join(err, meta.Delete(key))
				}
			}
			return err
		}))
		must.NoError(t, db.Close())
		must.Eq(t, inFormat1(), commit(t, path), must.Sprintf("round %d", round))
	}
}
