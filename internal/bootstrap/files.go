package bootstrap

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/textfile"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

const nomadConfig = `# ` + mark + `, which undoes edits while this line is here.
#
# Load it on Nomad's servers and clients. It holds no secret: give each agent
# nomad-server.token or nomad-client.token in CONSUL_HTTP_TOKEN.

consul {
  service_auth_method = "` + hooks.DefaultAuthMethod + `"
  task_auth_method    = "` + hooks.DefaultAuthMethod + `"

  service_identity {
    aud = ["` + workloadauth.Audience + `"]
    ttl = "1h"
  }

  task_identity {
    aud = ["` + workloadauth.Audience + `"]
    ttl = "1h"
  }
}
`

const kindFile = "file"

func (r *run) prepareOutDir() error { return r.prepareFolder(r.OutDir) }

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

func (r *run) ensureTokenFile(path string, secret consultoken.Secret) error {
	text, err := textfile.Read(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return r.writeFile(Change{Create, kindFile, path, ""}, secret.Reveal())
	case err != nil:
		return err
	case strings.TrimSpace(text) != secret.Reveal():
		return r.writeFile(Change{Update, kindFile, path, "it held another secret: hand this one to the agents"}, secret.Reveal())
	case exposed(path):
		return r.writeFile(Change{Update, kindFile, path, "mode"}, secret.Reveal())
	}
	return nil
}

func (r *run) ensureNomadConfig(path string) error {
	text, err := textfile.Read(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return r.writeFile(Change{Create, kindFile, path, ""}, nomadConfig)
	case err != nil:
		return err
	case text == nomadConfig:
		return nil
	case isOurs(text) || strings.TrimSpace(text) == "":
		return r.writeFile(Change{Update, kindFile, path, "content"}, nomadConfig)
	}
	r.leaveAlone(kindFile, path, "Nomad's consul block needs a service_identity and a task_identity, which another --out-dir would show")
	return nil
}

func (r *run) writeFile(change Change, content string) error {
	return r.apply(change, func() error { return textfile.WriteSecret(change.Name, []byte(content)) })
}

// exposed reports whether a file's mode lets other users at it.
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
