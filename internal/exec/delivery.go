package exec

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/atomicfile"
	"github.com/consulhook/consulhook/internal/redact"
)

// legacyTokenVariable is set by Nomad beside CONSUL_HTTP_TOKEN, and some programs prefer it.
const legacyTokenVariable = "CONSUL_TOKEN"

var tokenVariables = []string{api.HTTPTokenEnvName, api.HTTPTokenFileEnvName, legacyTokenVariable, "CONSUL_TOKEN_FILE"}

// delivery gets a token to the command, in a file or in its environment.
type delivery struct {
	// file is absolute, or empty for the environment.
	file    string
	written bool
	// inherited is the environment without any token. variables are the names
	// to set for one.
	inherited []string
	variables []string
}

// newDelivery takes the task's older tokens out of this process's environment,
// since Consul's client would otherwise read them too.
func newDelivery(tokenFile, jwtFile string) (*delivery, error) {
	d := &delivery{variables: []string{api.HTTPTokenEnvName}}
	if os.Getenv(legacyTokenVariable) != "" {
		d.variables = append(d.variables, legacyTokenVariable)
	}
	for _, name := range tokenVariables {
		if err := os.Unsetenv(name); err != nil {
			return nil, err
		}
	}
	d.inherited = os.Environ()
	if socket := nomadSocket(); socket != "" && os.Getenv("NOMAD_ADDR") == "" {
		d.inherited = append(d.inherited, "NOMAD_ADDR=unix://"+socket)
	}
	if tokenFile == "" {
		return d, nil
	}
	err := checkTokenFile(tokenFile, jwtFile)
	if err == nil {
		d.file, err = filepath.Abs(tokenFile)
	}
	return d, err
}

// nomadSocket returns the path of the task's API socket, if it has one.
func nomadSocket() string {
	secrets := os.Getenv(secretsDirVariable)
	path := filepath.Join(secrets, "api.sock")
	if info, err := os.Stat(path); secrets == "" || err != nil || info.Mode().Type() != fs.ModeSocket {
		return ""
	}
	return path
}

// checkTokenFile refuses a path where a token would destroy something else.
func checkTokenFile(tokenFile, jwtFile string) error {
	// A link would itself be replaced, whatever it points to.
	existing, err := os.Lstat(tokenFile)
	if _, name := filepath.Split(tokenFile); name == "" || err == nil && !existing.Mode().IsRegular() {
		return fmt.Errorf("the token file %s is not a regular file, but a folder, link or device; give --token-file another path", tokenFile)
	}
	if err != nil {
		return nil // If it cannot be written either, writing says why.
	}
	if jwt, err := os.Stat(jwtFile); err == nil && os.SameFile(existing, jwt) {
		return fmt.Errorf("the token file %s holds the task's JWT; give --token-file another path", tokenFile)
	}
	return nil
}

// store puts the token in the file, if there is one.
func (d *delivery) store(token redact.Secret) error {
	if d.file == "" {
		return nil
	}
	err := atomicfile.Write(d.file, []byte(token.Reveal()))
	d.written = d.written || err == nil
	return err
}

// withdraw removes the file, if a token was stored in it.
func (d *delivery) withdraw() error {
	if !d.written {
		return nil
	}
	return os.Remove(d.file)
}

// environ returns the environment of a command that starts with the token.
func (d *delivery) environ(token redact.Secret) []string {
	env := slices.Clone(d.inherited)
	if d.file != "" {
		return append(env, api.HTTPTokenFileEnvName+"="+d.file)
	}
	for _, name := range d.variables {
		env = append(env, name+"="+token.Reveal())
	}
	return env
}
