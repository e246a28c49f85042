package jobfile

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

func TestJSONIsCountedBeforeItIsDecoded(t *testing.T) {
	t.Parallel()
	list := func(item string, n int) string { return "[" + strings.Repeat(item+", ", n-1) + item + "]" }
	for _, item := range []string{`{}`, `null`, `0`, `[]`, `"[{,:\"{\\"`, `{"a": [ ], "b": 1}`} {
		must.NoError(t, checkCounts(list(item, maxItems)), must.Sprint(item))
		must.ErrorIs(t, checkCounts(list(item, maxItems+1)), errTooManyItems, must.Sprint(item))
	}
	must.ErrorIs(t, checkCounts(list(`{"a": {}}`, maxItems/2+1)), errTooManyItems)
	_, err := decodeJob(`{"Meta": {` + strings.Repeat(`"a":"",`, maxFields) + `"b":""}}`)
	must.ErrorIs(t, err, errTooManyFields)
}

func TestHCLThatMultipliesItselfIsStopped(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "nomad")
	// Each level repeats the one before 16 times.
	job := func(levels int) string {
		text := "locals {\n  v0 = \"" + strings.Repeat("x", 40) + "\"\n"
		for i := range levels {
			text += fmt.Sprintf("  v%d = \"%s\"\n", i+1, strings.Repeat(fmt.Sprintf("${local.v%d}", i), 16))
		}
		return text + fmt.Sprintf("}\njob \"j\" {\n  meta { a = local.v%d }\n  group \"g\" {}\n}\n", levels)
	}
	read := func(levels int) error {
		path := filepath.Join(t.TempDir(), "job.hcl")
		must.NoError(t, os.WriteFile(path, []byte(job(levels)), 0o600))
		_, err := ReadJob(t.Context(), path, Variables{})
		return err
	}
	must.NoError(t, read(2))
	must.ErrorContains(t, read(5), "the limit of")
	if runtime.GOOS == "linux" {
		must.ErrorContains(t, read(6), "parsing the HCL takes more")
	}
}
