package ledger_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"
	"go.etcd.io/bbolt"

	"github.com/consulhook/consulhook/internal/ledger"
)

// Releases wrote these. Package consultoken tests that each of their fields arrives.
var samples = []string{"testdata/ledger-format-1.db", "testdata/ledger-format-2.db"}

const (
	runningAlloc = "11111111-1111-1111-1111-111111111111"
	endedAlloc   = "22222222-2222-2222-2222-222222222222"
	pageSize     = 4096
)

func ledgerWith(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), ledger.Name)
	must.NoError(t, os.WriteFile(path, content, 0o644))
	return path
}

func TestAnEarlierLedgerIsImportedOnceAndLeavesNoCopy(t *testing.T) {
	t.Parallel()
	for _, sample := range samples {
		path := ledgerWith(t, readFile(t, sample))
		first := open(t, path, nil)
		must.MapLen(t, 2, first.Records)
		must.Eq(t, first, open(t, path, records{endedAlloc: nil}))
		must.MapLen(t, 1, open(t, path, nil).Records)
		left, err := filepath.Glob(path + "*")
		must.NoError(t, err)
		must.Eq(t, []string{path, path + ".lock"}, left)
	}
}

func TestALedgerThatAnEarlierReleaseHasOpenIsLeftAlone(t *testing.T) {
	t.Parallel()
	path := ledgerWith(t, readFile(t, samples[1]))
	db, err := bbolt.Open(path, 0o600, nil)
	must.NoError(t, err)
	defer db.Close()
	_, _, err = ledger.Open(path)
	must.ErrorIs(t, err, ledger.ErrLocked)
}

func TestADamagedRecordOfAnEarlierLedgerCostsNoOther(t *testing.T) {
	t.Parallel()
	whole := readFile(t, samples[1])
	want := open(t, ledgerWith(t, whole), nil).Records
	contents := open(t, ledgerWith(t, bytes.ReplaceAll(whole, []byte("sample-secret-b"), []byte("sample-secret-x"))), nil)
	must.Len(t, 1, contents.Damaged)
	must.Eq(t, want[endedAlloc], contents.Records[endedAlloc])
	must.StrContains(t, string(contents.Records[runningAlloc]), "sample-secret-a")
	must.StrNotContains(t, string(contents.Records[runningAlloc]), "sample-secret-x")
}

func TestADamagedEarlierLedgerOpensWholeOrIsSetAside(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 0))
	for _, sample := range samples {
		whole := readFile(t, sample)
		want := open(t, ledgerWith(t, whole), nil).Records
		damages := [][]byte{nil, []byte("not a ledger"), make([]byte, len(whole)), whole[:3*pageSize]}
		for range 150 {
			// The headers at the start of a page are where damage does the most.
			damaged, offset := bytes.Clone(whole), (2+random.IntN(len(whole)/pageSize-2))*pageSize+random.IntN(256)
			damaged[offset] ^= 1 << random.IntN(8)
			damages = append(damages, damaged)
		}
		for i, damaged := range damages {
			path := ledgerWith(t, damaged)
			contents := open(t, path, nil)
			if len(contents.Damaged) == 0 {
				must.Eq(t, want, contents.Records, must.Sprintf("damage %d of %s", i, sample))
				continue
			}
			must.StrNotContains(t, contents.Damaged[0].Err.Error(), "sample-secre")
			must.True(t, bytes.Equal(damaged, readFile(t, contents.Damaged[0].Path)))
			must.Eq(t, ledger.Contents{Records: contents.Records}, open(t, path, nil))
		}
	}
}

const importVariable = "CONSULHOOK_TEST_IMPORT"

func TestAKillInTheMiddleOfAnImportLosesNothing(t *testing.T) {
	if path := os.Getenv(importVariable); path != "" {
		open(t, path, nil)
		return
	}
	t.Parallel()
	const more = 200
	path := ledgerWith(t, readFile(t, samples[1]))
	db, err := bbolt.Open(path, 0o600, nil)
	must.NoError(t, err)
	must.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket([]byte("allocations"))
		for i := range more {
			key, body := fmt.Append(nil, "alloc-", i), `{"started":true}`
			value := binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(append(bytes.Clone(key), body...)))
			must.NoError(t, bucket.Put(key, append(value, body...)))
		}
		return bucket.SetSequence(bucket.Sequence() + more)
	}))
	must.NoError(t, db.Close())
	want, err := ledger.Read(path)
	must.NoError(t, err)
	must.MapLen(t, more+2, want.Records)

	// The child may win the race, so it gets a fresh copy until one kill has hit.
	for whole, hit := readFile(t, path), false; !hit; {
		path = ledgerWith(t, whole)
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), importVariable+"="+path)
		must.NoError(t, child.Start())
		for drafts := []os.DirEntry(nil); len(drafts) < 3; time.Sleep(100 * time.Microsecond) {
			if drafts, _ = os.ReadDir(path + ".import"); isFolder(path) {
				break
			}
		}
		must.NoError(t, child.Process.Kill())
		_ = child.Wait()
		hit = !isFolder(path)
		must.Eq(t, want, open(t, path, nil))
	}

	// This is what a kill leaves between the last two steps.
	must.NoError(t, os.Rename(path, path+".import"))
	must.Eq(t, want, open(t, path, nil))
	must.True(t, isFolder(path))
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
