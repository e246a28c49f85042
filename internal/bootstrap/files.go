package bootstrap

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/atomicfile"
	"github.com/consulhook/consulhook/internal/textfile"
)

// prepareFolder makes a folder, and proves that a file can be written in it.
func (r *run) prepareFolder(path string) error {
	var err error
	if r.DryRun {
		if _, err = os.ReadDir(path); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	} else if err = os.MkdirAll(path, 0o700); err == nil {
		var trial *os.File
		if trial, err = os.CreateTemp(path, ".consulhook-*"); err == nil {
			err = errors.Join(trial.Close(), os.Remove(trial.Name()))
		}
	}
	if err != nil {
		return fmt.Errorf("cannot write in the folder %s: %w; correct its permissions, or name another", path, err)
	}
	return nil
}

// readIfExists returns "" for a file that is missing or blank.
func readIfExists(path string) (string, error) {
	text, err := textfile.Read(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && strings.TrimSpace(text) == "" {
		return "", nil
	}
	return text, err
}

// wantFile wants a token file, or a file of settings unless someone else made that.
// Comments in settings are not compared, so a release that rewords them changes no file.
func (r *run) wantFile(name, output, want string) error {
	path := filepath.Join(r.OutDir, name)
	r.Outputs[output] = path
	text, err := readIfExists(path)
	change := Change{Update, kindFile, path, "content", differences(settingsIn(text), settingsIn(want))}
	for i, d := range change.Differences {
		if !shownSetting.MatchString(d.Field) {
			change.Differences[i].Old, change.Differences[i].New = hidden(d.Old), hidden(d.New)
		}
	}
	switch isSettings := isOurs(want); {
	case text == "":
		change = Change{Create, kindFile, path, "", slices.DeleteFunc(change.Differences, func(d Difference) bool { return d.Field == otherLines })}
	case isSettings && !isOurs(text):
		r.leaveAlone(kindFile, path, "a run with another --out-dir would show the settings and the token that belong in it")
		return nil
	case !isSettings && strings.TrimSpace(text) != want:
		change.Detail, change.Differences = "it held another secret: give this one to the agents", nil
	case len(change.Differences) > 0:
	case exposed(path) && name != nomadConfigFile:
		change, want = modeChange(kindFile, path), text
	default:
		return nil
	}
	r.fileSteps = append(r.fileSteps, step{change, func() error { return atomicfile.Write(path, []byte(want)) }})
	return err
}

// shownSetting matches the settings whose values may be printed. Any other
// line may hold a secret, since operators edit these files too.
var shownSetting = regexp.MustCompile(`^((grpc_)?address|timeout|ssl|verify_ssl|(grpc_ca|ca|cert|key)_file|(service|task)_auth_method|aud|ttl|` +
	`CONSULHOOK_(LISTEN|GRPC_LISTEN|FLAGS)|CONSUL_((HTTP|GRPC)_ADDR|HTTP_TOKEN_FILE|HTTP_SSL_VERIFY|CACERT|CAPATH|CLIENT_CERT|CLIENT_KEY|TLS_SERVER_NAME))$`)

const otherLines = "other lines"

// settingsIn reads the "name = value" lines of an HCL or environment file, for comparing.
func settingsIn(text string) fields {
	settings := fields{}
	for line := range strings.Lines(textfile.TrimLines(text)) {
		name, value, _ := strings.Cut(line, "=")
		switch name = strings.TrimSpace(name); {
		case strings.HasPrefix(line, "#"):
			continue
		case !shownSetting.MatchString(name) && name != "token" && name != api.HTTPTokenEnvName:
			name, value = otherLines, line
		}
		settings[name] += strings.TrimSpace(value) + "\n"
	}
	return settings
}

func hidden(value string) string {
	if value == "" {
		return ""
	}
	return "(not shown)"
}

func modeChange(kind, path string) Change {
	return Change{Update, kind, path, "mode", []Difference{{"mode", "open to other users", "0600"}}}
}

// exposed reports whether a file's mode gives other users access to it.
func exposed(path string) bool {
	info, err := os.Stat(path)
	return err == nil && runtime.GOOS != "windows" && info.Mode().Perm()&0o077 != 0
}

// readCertificates returns only the certificates of a PEM file, so that a key
// in the same file never reaches Consul.
func readCertificates(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	text, err := textfile.Read(path)
	if err != nil {
		return "", fmt.Errorf("reading --jwks-ca-file %w", err)
	}
	var certificates []byte
	for block, rest := pem.Decode([]byte(textfile.TrimLines(text))); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		if _, err := x509.ParseCertificate(block.Bytes); err != nil {
			return "", fmt.Errorf("--jwks-ca-file %s: %w", path, err)
		}
		certificates = append(certificates, pem.EncodeToMemory(block)...)
	}
	if len(certificates) == 0 {
		return "", fmt.Errorf("--jwks-ca-file %s holds no PEM certificate; name the ca_file of Nomad's tls block", path)
	}
	return string(certificates), nil
}
