package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// writeScript makes a program of a shell script, in a folder of its own.
func writeScript(t *testing.T, name, script string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	// Written by another process: a file that this one has open while a parallel test forks cannot be run.
	write := exec.Command("install", "/dev/stdin", path)
	write.Stdin = strings.NewReader("#!/bin/sh\n" + script)
	must.NoError(t, write.Run())
	return path
}

func TestSmokeWithConsulEnterprise(t *testing.T) {
	t.Parallel()
	community := testutil.Program(t, "consul")
	// The stand-in demands a licence, and then runs the real Consul.
	enterprise := writeScript(t, "consul", fmt.Sprintf(`
[ "$1" = version ] && echo "Consul v1.10.3+ent" && exit
[ "$CONSUL_LICENSE_PATH" = my.hclic ] || { echo "license is missing"; exit 1; }
[ "$OPTOUT_LICENSE_REPORTING" = true ] || { echo "this would report to HashiCorp"; exit 1; }
[ -z "$CONSUL_HTTP_TOKEN" ] || { echo "this got the user's token"; exit 1; }
exec %q "$@"`, community))
	env := []string{"CONSUL_BIN=" + enterprise, "CONSUL_HTTP_TOKEN=mine", "CONSUL_LICENSE=", "CONSUL_LICENSE_PATH="}

	must.StrContains(t, finish(t, 1, env, "smoke", shopExample).stderr.String(), "is Consul Enterprise, which does not start without a licence")
	must.StrContains(t, finish(t, 0, append(env, "CONSUL_LICENSE_PATH=my.hclic"), "smoke", shopExample).stdout.String(), "PASS")
}

func TestMakeToolsLinksNoEnterpriseBuildAndNoChosenOne(t *testing.T) {
	t.Parallel()
	for name, build := range map[string]string{"consul": "Consul v1.21.0+ent", "nomad": "Nomad v1.10.0+ent.hsm"} {
		t.Run(name, func(t *testing.T) {
			// The script installs beside its own folder.
			checkout := t.TempDir()
			must.NoError(t, os.CopyFS(filepath.Join(checkout, "scripts"), os.DirFS("../../scripts")))
			version, _, _ := strings.Cut(build, "+")
			enterprise, community := writeScript(t, name, "echo "+build), writeScript(t, name, "echo "+version)
			installed := func(chosen string) string {
				cmd := exec.Command("bash", filepath.Join(checkout, "scripts/install-tools.sh"), name)
				cmd.Env = []string{
					strings.Join([]string{"PATH=" + filepath.Dir(enterprise), filepath.Dir(community), os.Getenv("PATH")}, ":"),
					strings.ToUpper(name) + "_BIN=" + chosen,
				}
				output, err := cmd.CombinedOutput()
				must.NoError(t, err, must.Sprint(string(output)))
				must.Eq(t, chosen == "", strings.Contains(string(output), "not using "+enterprise))
				target, err := os.Readlink(filepath.Join(checkout, ".tools/bin", name))
				must.NoError(t, err)
				return target
			}
			must.Eq(t, community, installed(""))
			must.Eq(t, community, installed(enterprise), must.Sprint("a choice for one run was kept for the next"))
		})
	}
}
