package ledger

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// The ways in which a ledger is refused. None of them changes the file.
var (
	ErrLocked  = errors.New("another process has it open; stop that one, or use another file")
	ErrCorrupt = errors.New("it is damaged; restore it, or move it away and let `consulhook reap` remove its tokens once their allocations end")
	ErrNewer   = errors.New("a newer release wrote it; use that release")
)

const lockWait = 500 * time.Millisecond

// Open opens or creates the ledger, and returns what it holds by allocation ID.
// With an empty path, the ledger keeps nothing.
func Open(path string) (Ledger, map[string]*Records, error) {
	if path == "" {
		return nowhere{}, nil, nil
	}
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err := create(path); err != nil {
			return nil, nil, err
		}
	}
	// Opening for writing may write, so the file is judged read-only first.
	found, err := read(path)
	if err != nil {
		return nil, nil, err
	}
	db, err := openBolt(path, false)
	if err != nil {
		return nil, nil, err
	}
	err = db.View(func(tx *bbolt.Tx) error {
		if tx.ID() != found.transaction {
			return ErrLocked
		}
		return os.Chmod(path, 0o600)
	})
	if err == nil && found.format < format {
		err = db.Update(upgrade)
	}
	if err != nil {
		return nil, nil, errors.Join(err, db.Close())
	}
	return &file{db: db, next: &transaction{}}, found.allocations, nil
}

// upgrade brings an empty or older file to the present format, which has only added to the first.
func upgrade(tx *bbolt.Tx) error {
	for _, name := range bucketsOf[format] {
		if _, err := tx.CreateBucketIfNotExists([]byte(name)); err != nil {
			return err
		}
	}
	return tx.Bucket([]byte(metaBucket)).Put([]byte(formatKey), []byte(strconv.Itoa(format)))
}

func openBolt(path string, readOnly bool) (*bbolt.DB, error) {
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: lockWait, ReadOnly: readOnly})
	_, systemsFault := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil || systemsFault:
		return db, err
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, ErrLocked
	}
	return nil, corrupt(err)
}

func corrupt(reason error) error { return fmt.Errorf("%w: %w", reason, ErrCorrupt) }

// create builds the file under another name, so that a crash never leaves
// half of one, and an empty file always means that something was lost.
func create(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(dir, ".ledger-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	if err := draft.Close(); err != nil {
		return err
	}
	db, err := bbolt.Open(draft.Name(), 0o600, nil)
	if err != nil {
		return err
	}
	if err := errors.Join(db.Update(upgrade), db.Close()); err != nil {
		return err
	}
	// Unlike a rename, a link cannot replace a ledger that another process just made.
	if err := os.Link(draft.Name(), path); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	_ = folder.Sync() // Windows cannot sync a folder.
	return folder.Close()
}
