package bootstrap

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/atomicfile"
	"github.com/consulhook/consulhook/internal/redact"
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

func (r *run) wantTokenFile(path string, secret redact.Secret) error {
	text, err := textfile.Read(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		r.wantFile(Change{Create, kindFile, path, "", nil}, secret.Reveal())
	case err != nil:
		return err
	case strings.TrimSpace(text) != secret.Reveal():
		r.wantFile(Change{Update, kindFile, path, "it held another secret: give this one to the agents", nil}, secret.Reveal())
	case exposed(path):
		r.wantFile(modeChange(kindFile, path), secret.Reveal())
	}
	return nil
}

// wantSettings wants a file of settings, unless someone else made it. Comments
// are not compared, so a release that rewords them changes no file.
func (r *run) wantSettings(path, want, ifLeftAlone string) error {
	text, err := textfile.Read(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	have, wanted := settingsIn(text), settingsIn(want)
	changed := differences(have, wanted)
	for i, d := range changed {
		if !shownSetting.MatchString(d.Field) {
			changed[i].Old, changed[i].New = hidden(d.Old), hidden(d.New)
		}
	}
	switch {
	case err != nil:
		shown := slices.DeleteFunc(changed, func(d Difference) bool { return d.Field == otherLines })
		r.wantFile(Change{Create, kindFile, path, "", shown}, want)
	case !isOurs(text) && strings.TrimSpace(text) != "":
		r.leaveAlone(kindFile, path, ifLeftAlone)
	case len(changed) > 0:
		r.wantFile(Change{Update, kindFile, path, "content", changed}, want)
	case exposed(path) && have["token"]+have[envToken] != "":
		r.wantFile(modeChange(kindFile, path), text)
	}
	return nil
}

// shownSetting matches the settings whose values may be printed. Any other
// line may hold a secret, since operators edit these files too.
var shownSetting = regexp.MustCompile(`^(address|timeout|ssl|verify_ssl|(ca|cert|key)_file|(service|task)_auth_method|aud|ttl|` +
	`CONSULHOOK_(LISTEN|FLAGS)|CONSUL_(HTTP_ADDR|HTTP_SSL_VERIFY|CACERT|CAPATH|CLIENT_CERT|CLIENT_KEY|TLS_SERVER_NAME))$`)

const otherLines = "other lines"

// settingsIn reads the "name = value" lines of an HCL or environment file, for comparing.
func settingsIn(text string) fields {
	settings := fields{}
	for line := range strings.Lines(trimLines(text)) {
		name, value, _ := strings.Cut(line, "=")
		switch name = strings.TrimSpace(name); {
		case strings.HasPrefix(line, "#"):
			continue
		case !shownSetting.MatchString(name) && name != "token" && name != envToken:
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

func (r *run) wantFile(change Change, content string) {
	r.fileSteps = append(r.fileSteps, step{change, func() error { return atomicfile.Write(change.Name, []byte(content)) }})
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
	for block, rest := pem.Decode([]byte(trimLines(text))); block != nil; block, rest = pem.Decode(rest) {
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
