package textfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
)

func TestWriteSecretClosesAnOpenFileAndLeavesNoDraft(t *testing.T) {
	dir := t.TempDir()
	path, folder := filepath.Join(dir, "token"), filepath.Join(dir, "folder")
	must.NoError(t, os.WriteFile(path, []byte("a longer, older secret"), 0o644))
	must.NoError(t, WriteSecret(path, []byte("new")))
	must.FileMode(t, path, 0o600)
	text, err := Read(path)
	must.NoError(t, err)
	must.Eq(t, "new", text)

	must.NoError(t, os.Mkdir(folder, 0o700))
	must.ErrorContains(t, WriteSecret(folder, []byte("new")), folder)
	entries, err := os.ReadDir(dir)
	must.NoError(t, err)
	must.Len(t, 2, entries)
}
