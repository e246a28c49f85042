//go:build !windows

package atomicfile

import (
	"path/filepath"

	"github.com/google/renameio/v2"
)

// newDraft avoids renameio.WriteFile, which would keep the old file's mode and
// put the secret in TMPDIR on its way.
func newDraft(path string) (*renameio.PendingFile, error) {
	return renameio.TempFile(filepath.Dir(path), path)
}
