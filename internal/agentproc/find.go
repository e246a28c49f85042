package agentproc

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// MissingError says that a program was not found, and how to get it.
type MissingError struct {
	name, variable string
	// chosen is the variable's value.
	chosen string
}

func (e *MissingError) Error() string {
	problem := fmt.Sprintf("the %s program is not on PATH", e.name)
	if e.chosen != "" {
		problem = fmt.Sprintf("%s names %q, which is not a program", e.variable, e.chosen)
	}
	return fmt.Sprintf("%s; install %s from https://developer.hashicorp.com/%[2]s/install or with `make tools`, and put it on PATH or in %s",
		problem, e.name, e.variable)
}

// Find returns the path of "consul" or "nomad": from CONSUL_BIN or NOMAD_BIN if
// that is set, or else from PATH.
func Find(name string) (string, error) {
	variable := strings.ToUpper(name) + "_BIN"
	chosen := os.Getenv(variable)
	path, err := exec.LookPath(cmp.Or(chosen, name))
	if err != nil {
		return "", &MissingError{name: name, variable: variable, chosen: chosen}
	}
	return path, nil
}
