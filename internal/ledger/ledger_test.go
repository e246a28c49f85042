package ledger_test

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/ledger"
)

type records = map[string]json.RawMessage

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	must.NoError(t, err)
	return content
}

// open opens the ledger, saves the records, and returns what it held before them.
func open(t *testing.T, path string, save records) ledger.Contents {
	t.Helper()
	l, contents, err := ledger.Open(path)
	must.NoError(t, err)
	for allocID, record := range save {
		must.NoError(t, l.Save(allocID, record))
	}
	must.NoError(t, l.Close())
	return contents
}

func TestANewLedgerIsPrivateAndKeepsWhatWasSaved(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "state", ledger.Name)
	saved := records{"a": []byte(`{"secret_id":"<one>"}`), "../b": []byte(`{}`)}
	must.MapEmpty(t, open(t, path, saved).Records)
	must.DirMode(t, path, os.ModeDir|0o700)
	must.FileMode(t, filepath.Join(path, "a.json"), 0o600)

	draft := filepath.Join(path, ".a.json123")
	must.NoError(t, os.WriteFile(draft, []byte("half a secret"), 0o600))
	must.Eq(t, ledger.Contents{Records: saved}, open(t, path, records{"a": nil, "../b": nil, "never saved": nil}))
	must.FileNotExists(t, draft)
	must.MapEmpty(t, open(t, path, nil).Records)
}

func TestDamageCostsOneAllocationAndIsSetAside(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), ledger.Name)
	saved := records{"hit": []byte(`{"secret_id":"sample-secret"}`), "other": []byte(`{"started":true}`)}
	open(t, path, saved)
	file := filepath.Join(path, "hit.json")
	whole := readFile(t, file)
	damages := [][]byte{nil, whole[:len(whole)/2], make([]byte, len(whole)), []byte("null"), []byte("{}")}
	for bit := range 8 * len(whole) {
		flipped := slices.Clone(whole)
		flipped[bit/8] ^= 1 << (bit % 8)
		damages = append(damages, flipped)
	}
	for _, damaged := range damages {
		must.NoError(t, os.WriteFile(file, damaged, 0o600))
		contents := open(t, path, nil)
		if len(contents.Damaged) == 0 {
			// JSON does not mind the case of a field's name.
			must.Eq(t, saved, contents.Records, must.Sprintf("%q", damaged))
			continue
		}
		must.Eq(t, records{"other": saved["other"]}, contents.Records)
		aside := contents.Damaged[0]
		must.Eq(t, "hit", aside.AllocID)
		must.StrNotContains(t, aside.Err.Error(), "ecre")
		must.Eq(t, []string{aside.Path}, ledger.SetAside(path))
		must.Eq(t, string(damaged), string(readFile(t, aside.Path)))
		must.NoError(t, os.Remove(aside.Path))
	}
}

func TestALockedOrNewerLedgerIsRefusedAndNotChanged(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), ledger.Name)
	holder, _, err := ledger.Open(path)
	must.NoError(t, err)
	_, _, err = ledger.Open(path)
	must.ErrorIs(t, err, ledger.ErrLocked)
	must.NoError(t, holder.Close())

	newer, file := fmt.Sprintf(`{"format":4,"crc32":%d,"allocation":[]}`, crc32.ChecksumIEEE([]byte("4[]"))), filepath.Join(path, "a.json")
	must.NoError(t, os.WriteFile(file, []byte(newer), 0o600))
	_, _, err = ledger.Open(path)
	must.ErrorIs(t, err, ledger.ErrNewer)
	must.Eq(t, newer, string(readFile(t, file)))
}

// A child holds its parent's open files from the fork until it runs its program.
func TestAChildThatIsBeingStartedDoesNotKeepTheLock(t *testing.T) {
	t.Parallel()
	var forking sync.WaitGroup
	done := make(chan struct{})
	forking.Go(func() {
		defer close(done)
		for range 30 {
			test.NoError(t, exec.Command(os.Args[0], "-test.run=^$").Run())
		}
	})
	defer forking.Wait()
	for path := filepath.Join(t.TempDir(), ledger.Name); ; {
		select {
		case <-done:
			return
		default:
			open(t, path, nil)
		}
	}
}
