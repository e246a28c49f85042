package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
)

// draft stands in for renameio.PendingFile. On Windows, renameio offers only a
// write in place, which loses the old secret if it fails.
type draft struct {
	*os.File
	path string
}

func newDraft(path string) (draft, error) {
	file, err := os.CreateTemp(filepath.Dir(path), ".consulhook-*")
	return draft{file, path}, err
}

func (d draft) CloseAtomicallyReplace() error {
	if err := errors.Join(d.Sync(), d.Close()); err != nil {
		return err
	}
	return os.Rename(d.Name(), d.path)
}

func (d draft) Cleanup() error { return errors.Join(d.Close(), os.Remove(d.Name())) }
