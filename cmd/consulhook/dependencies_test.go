package main

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

// A Nomad build inherits whatever the library imports, so each import is a decision.
func TestLibraryImportsNothingOfTheCommand(t *testing.T) {
	t.Parallel()
	const ours = "github.com/consulhook/consulhook/"
	var library []string
	for _, name := range []string{"consultoken", "hooks", "taskenv", "widmgr", "internal/atomicfile", "internal/consulhttp", "internal/ledger", "internal/redact", "internal/services", "internal/transport"} {
		library = append(library, ours+name)
	}
	allowed := []string{
		"github.com/agext/levenshtein",
		"github.com/cenkalti/backoff/v5",
		"github.com/go-jose/go-jose/v4",
		"github.com/gofrs/flock",
		"github.com/google/renameio/v2",
		"github.com/hashicorp/consul/api",
		"github.com/hashicorp/go-hclog",
		"github.com/hashicorp/go-msgpack/v2",
		"github.com/hashicorp/net-rpc-msgpackrpc/v2",
		"github.com/hashicorp/nomad/api",
		"go.etcd.io/bbolt",
		"golang.org/x/sync",
	}
	for _, system := range []string{"linux", "darwin", "windows"} {
		list := exec.Command("go", append([]string{"list", "-f", `{{range .Imports}}{{println $.Name .}}{{end}}`}, library...)...)
		list.Env, list.Stderr = append(os.Environ(), "GOOS="+system), t.Output()
		imports, err := list.Output()
		must.NoError(t, err)
		must.StrContains(t, string(imports), "hooks "+ours+"consultoken")
		for line := range strings.Lines(string(imports)) {
			importer, path, _ := strings.Cut(strings.TrimSpace(line), " ")
			host, _, _ := strings.Cut(path, "/")
			standard := !strings.Contains(host, ".")
			inAllowed := slices.ContainsFunc(allowed, func(module string) bool { return strings.HasPrefix(path+"/", module+"/") })
			test.True(t, standard || inAllowed || slices.Contains(library, path), test.Sprintf("on %s, %s imports %s", system, importer, path))
		}
	}
}

// commandPackages are those in internal/ that are each one command's, and named after it.
var commandPackages = []string{"bootstrap", "doctor", "exec", "plan", "proxy", "reap", "run", "smoke"}

// What two commands need belongs in a package below both.
func TestNoCommandImportsAnother(t *testing.T) {
	t.Parallel()
	const internal = "github.com/consulhook/consulhook/internal/"
	commandOf := func(path string) string {
		for _, command := range commandPackages {
			if strings.HasPrefix(path+"/", internal+command+"/") {
				return command
			}
		}
		return ""
	}
	for _, system := range []string{"linux", "darwin", "windows"} {
		list := exec.Command("go", "list", "-f", `{{range .Imports}}{{println $.ImportPath .}}{{end}}`, internal+"...")
		list.Env, list.Stderr = append(os.Environ(), "GOOS="+system), t.Output()
		imports, err := list.Output()
		must.NoError(t, err)
		must.StrContains(t, string(imports), internal+"reap "+internal+"consul\n")
		for line := range strings.Lines(string(imports)) {
			importer, path, _ := strings.Cut(strings.TrimSpace(line), " ")
			command := commandOf(path)
			test.True(t, command == "" || command == commandOf(importer), test.Sprintf("on %s, %s imports %s, which is %s's", system, importer, path, command))
		}
	}
}
