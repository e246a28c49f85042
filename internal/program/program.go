// Package program finds the consul and nomad programs.
package program

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// Find returns the path of "consul" or "nomad": from CONSUL_BIN or NOMAD_BIN if
// that is set, or else from PATH.
func Find(name string) (string, error) {
	variable := strings.ToUpper(name) + "_BIN"
	chosen := os.Getenv(variable)
	path, err := exec.LookPath(cmp.Or(chosen, name))
	if err == nil {
		return path, nil
	}
	problem := fmt.Sprintf("the %s program is not on PATH", name)
	if chosen != "" {
		problem = fmt.Sprintf("%s names %q, which is not a program", variable, chosen)
	}
	return "", fmt.Errorf("%s; install %s from https://developer.hashicorp.com/%[2]s/install or with `make tools`, and put it on PATH or in %s",
		problem, name, variable)
}
