// Package atomicfile writes files that hold secrets, whole or not at all.
package atomicfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Write replaces the file at path, atomically and durably, with one of
// mode 0600 whatever mode the old one had.
func Write(path string, content []byte) error {
	draft, err := newDraft(path)
	if err == nil {
		defer draft.Cleanup() //nolint:errcheck // The error of the write is the one to report.
		if _, err = draft.Write(content); err == nil {
			err = draft.CloseAtomicallyReplace()
		}
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	SyncFolder(path)
	return nil
}

// SyncFolder makes the name of a new or renamed file survive a power cut, on
// the systems that can sync a folder.
func SyncFolder(file string) {
	if folder, err := os.Open(filepath.Dir(file)); err == nil {
		_ = errors.Join(folder.Sync(), folder.Close())
	}
}
