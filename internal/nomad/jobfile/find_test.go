package jobfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shoenig/test/must"
)

func TestFind(t *testing.T) {
	t.Chdir(t.TempDir())
	for path, text := range map[string]string{
		"jobs/A.NOMAD":        "",
		"jobs/b.nomad.hcl":    "nonsense",
		"jobs/bom.hcl":        "\ufeffjob \"a\" {\r\n}",
		"jobs/cut.json":       `{"ID": `,
		"jobs/sub/job.json":   `{"Job": {"TaskGroups": []}}`,
		"jobs/nomad.hcl":      `client { enabled = true }`,
		"jobs/vars.json":      `{"job": "a"}`,
		"jobs/notes.txt":      `job "a" {}`,
		"jobs/.git/old.nomad": "",
	} {
		must.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		must.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	}
	must.NoError(t, os.Symlink("nowhere", "jobs/gone.hcl"))
	must.NoError(t, os.Symlink(".", "jobs/loop"))
	must.NoError(t, os.Symlink("jobs/sub", "link"))

	list := Find([]string{"./jobs/bom.hcl", "jobs", Stdin, "link", Stdin})
	var paths []string
	for _, file := range list.Files {
		must.NoError(t, file.Err)
		paths = append(paths, file.Path)
	}
	must.Eq(t, []string{"./jobs/bom.hcl", "jobs/A.NOMAD", "jobs/b.nomad.hcl", "jobs/cut.json", "jobs/gone.hcl", "jobs/sub/job.json", Stdin, "link/job.json"}, paths)
	must.Eq(t, []string{"jobs/nomad.hcl", "jobs/vars.json"}, list.Skipped)
	must.True(t, Find([]string{"link"}).Several)
	must.False(t, Find([]string{"jobs/bom.hcl"}).Several)
}
