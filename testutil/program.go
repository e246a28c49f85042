package testutil

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
)

// Program returns the path of a program that the test needs, such as "nomad".
// With -short it skips the test. Otherwise a missing program fails the test.
func Program(t testing.TB, name string) string {
	t.Helper()
	if testing.Short() {
		t.Skipf("the test needs the %s program, and -short is set", name)
	}
	path, err := agentproc.Find(name)
	must.NoError(t, err)
	return path
}
