package run

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/atomicfile"
	"github.com/consulhook/consulhook/internal/redact"
)

// tokenDir is a folder of token files. A nil tokenDir writes nothing.
type tokenDir struct {
	path string
	lock *flock.Flock
	// ours maps each file to the secrets that we may have written to it.
	ours map[string][]redact.Secret
}

// openTokenDir creates the folder if need be, and locks it. The earlier tokens are those
// whose files an earlier process may have left. An empty path gives a nil tokenDir.
func openTokenDir(path string, earlier []consultoken.Token) (*tokenDir, error) {
	if path == "" {
		return nil, nil
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("creating the token folder: %w", err)
	}
	lock := flock.New(path, flock.SetFlag(os.O_RDONLY))
	// Some systems cannot lock a folder, which is no reason to stop.
	if locked, err := lock.TryLock(); !locked && err == nil {
		return nil, fmt.Errorf("another process writes its tokens to %s; give each its own folder", path)
	}
	d := &tokenDir{path: path, lock: lock, ours: map[string][]redact.Secret{}}
	for _, token := range earlier {
		d.ours[d.fileOf(token)] = append(d.ours[d.fileOf(token)], token.Secret)
	}
	return d, nil
}

// close unlocks the folder, and leaves its files.
func (d *tokenDir) close() {
	if d != nil {
		_ = d.lock.Close()
	}
}

// fileOf returns the token's file: [task.<task>.][service.<name>.[<port>.]]token.
func (d *tokenDir) fileOf(token consultoken.Token) string {
	if d == nil {
		return ""
	}
	var parts []string
	add := func(words ...string) {
		for _, word := range words {
			parts = append(parts, strings.ReplaceAll(url.QueryEscape(word), ".", "%2E"))
		}
	}
	if token.Spec.Task != "" {
		add("task", token.Spec.Task)
	}
	if token.Spec.Service {
		add("service", token.Spec.Name)
	}
	if token.Spec.Port != "" {
		add(token.Spec.Port)
	}
	return filepath.Join(d.path, strings.Join(parts, ".")+".token")
}

// sync writes the files that differ, and removes those of tokens that have
// gone. It leaves a file that holds anything but a secret of ours.
func (d *tokenDir) sync(tokens []consultoken.Token) error {
	if d == nil {
		return nil
	}
	wanted := make(map[string]redact.Secret, len(tokens))
	for _, token := range tokens {
		wanted[d.fileOf(token)] = token.Secret
	}
	for path, secret := range wanted {
		if !holds(path, secret) {
			if err := atomicfile.Write(path, []byte(secret.Reveal())); err != nil {
				return err
			}
		}
		d.ours[path] = []redact.Secret{secret}
	}
	for path, secrets := range d.ours {
		if _, keep := wanted[path]; keep {
			continue
		}
		if holds(path, secrets...) {
			if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		delete(d.ours, path)
	}
	return nil
}

func holds(path string, secrets ...redact.Secret) bool {
	content, err := os.ReadFile(path)
	for _, secret := range secrets {
		if err == nil && string(content) == secret.Reveal() {
			return true
		}
	}
	return false
}
