package atomicfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
)

func TestWriteClosesAnOpenFileAndLeavesNoDraft(t *testing.T) {
	dir := t.TempDir()
	path, folder := filepath.Join(dir, "token"), filepath.Join(dir, "folder")
	must.NoError(t, os.WriteFile(path, []byte("a longer, older secret"), 0o644))
	must.NoError(t, Write(path, []byte("new")))
	must.FileMode(t, path, 0o600)
	text, err := os.ReadFile(path)
	must.NoError(t, err)
	must.Eq(t, "new", string(text))

	must.NoError(t, os.Mkdir(folder, 0o700))
	must.ErrorContains(t, Write(folder, []byte("new")), folder)
	entries, err := os.ReadDir(dir)
	must.NoError(t, err)
	must.Len(t, 2, entries)
}
