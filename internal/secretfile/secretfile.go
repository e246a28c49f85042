// Package secretfile writes files that hold a secret.
package secretfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Write replaces the file at path, atomically and durably, with one of mode 0600
// whatever mode the old one had.
func Write(path string, content []byte) error {
	draft, err := os.CreateTemp(filepath.Dir(path), ".consulhook-*")
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	_, err = draft.Write(content)
	if err = errors.Join(err, draft.Sync(), draft.Close()); err == nil {
		err = Rename(draft.Name(), path)
	}
	if err != nil {
		_ = os.Remove(draft.Name())
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return nil
}

// Rename moves a file within its folder, durably.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(to))
	if err != nil {
		return err
	}
	_ = folder.Sync() // Windows cannot sync a folder.
	return folder.Close()
}
