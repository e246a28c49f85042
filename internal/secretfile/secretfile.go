// Package secretfile keeps Consul's management secret in a file, plain or encrypted
// with age. Consul gives that secret out only once, so no step here may lose it.
package secretfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"github.com/consulhook/consulhook/internal/atomicfile"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
)

// An offer is a secret that a run proposed to Consul, and that Consul may have
// accepted. Each has a file of its own, SECRET_FILE.pending-<Consul's address,
// hashed>-<random>, so that no run overwrites what another has offered.
const offerInfix = ".pending-"

const maxSecretBytes = 1024

// Store is the secret file and the offers beside it.
type Store struct {
	keyring
	// Path is absolute.
	Path          string
	consulAddress string
}

// Saved is a secret that was read from a file.
type Saved struct {
	Secret    redact.Secret
	Encrypted bool
	// audience is the keyring's, if that encrypted it.
	audience string
}

// Open returns the store for the Consul at an address. With no path, it holds nothing.
// recipients are age or SSH public keys, and identityFile has the private key of one.
func Open(path, consulAddress string, recipients []string, identityFile string) (_ *Store, err error) {
	if path != "" {
		if path, err = filepath.Abs(path); err != nil {
			return nil, err
		}
	}
	keys, err := newKeyring(recipients, identityFile)
	return &Store{keys, path, consulAddress}, err
}

// Folder is where the secret file and the offers are.
func (s *Store) Folder() string { return filepath.Dir(s.Path) }

// ErrNoFile says that there is no file to read.
var ErrNoFile = errors.New("there is no such file")

// Read opens a secret that is plain or encrypted. No error quotes the file.
func (s *Store) Read(path string) (Saved, error) {
	// A link to nowhere is not a missing file: its target may be back later.
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return Saved{}, fmt.Errorf("%s: %w", path, ErrNoFile)
	}
	text, err := textfile.Read(path)
	if err != nil {
		return Saved{}, fmt.Errorf("reading the secret in %w", err)
	}
	var saved Saved
	if strings.HasPrefix(text, binaryAgeHeader) {
		// Reading the file as text has changed its line ends.
		raw, err := os.ReadFile(path)
		if err != nil {
			return Saved{}, err
		}
		text = string(raw)
	}
	if saved.Encrypted = isSealed(text); saved.Encrypted {
		if text, saved.audience, err = s.open(text); err != nil {
			return Saved{}, fmt.Errorf("%s is encrypted, and %w", path, err)
		}
	}
	if saved.Secret, err = Parse(text); err != nil {
		return Saved{}, fmt.Errorf("%s %w; correct it, or move it away", path, err)
	}
	return saved, nil
}

// Parse reads a secret in the clear. Its error is meant to follow the name of the text.
func Parse(text string) (redact.Secret, error) {
	text = strings.TrimSpace(text)
	if text == "" || len(text) > maxSecretBytes || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return redact.Secret{}, errors.New("must hold a token's secret on one line, and nothing else")
	}
	return redact.NewSecret(text), nil
}

func (s *Store) encode(secret redact.Secret) ([]byte, error) {
	if len(s.recipients) == 0 {
		return []byte(secret.Reveal()), nil
	}
	text, err := s.seal(secret.Reveal())
	return []byte(text), err
}

// Write replaces a file atomically, encrypted if there are recipients.
func (s *Store) Write(path string, secret redact.Secret) error {
	content, err := s.encode(secret)
	if err != nil {
		return err
	}
	// Replacing a link would leave its target behind, in the clear.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return atomicfile.Write(path, content)
}

// Accept turns an offer's file into the secret file. If Consul chose a secret of
// its own, that is first written over the offer. Both are UUIDs, so the offer has
// held exactly the disk space that the answer needs.
func (s *Store) Accept(offerFile string, offer, answer redact.Secret) (err error) {
	if answer.Reveal() != offer.Reveal() {
		err = s.overwrite(offerFile, answer)
	}
	if err != nil || os.Rename(offerFile, s.Path) != nil {
		// Another run may have moved the file, or the file system may never write in place.
		return s.Write(s.Path, answer)
	}
	atomicfile.SyncFolder(s.Path)
	return nil
}

func (s *Store) overwrite(path string, secret redact.Secret) error {
	content, err := s.encode(secret)
	if err != nil {
		return err
	}
	// Truncating first would free the disk space that the write needs.
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if _, err = file.Write(content); err == nil {
		err = errors.Join(file.Truncate(int64(len(content))), file.Sync())
	}
	return errors.Join(err, file.Close())
}

// NeedsSealing reports whether there are recipients, and the secret is not encrypted to exactly those.
func (s *Store) NeedsSealing(saved Saved) bool {
	return len(s.recipients) > 0 && saved.audience != s.audience
}

// Offers lists the files of secrets that were proposed to a Consul.
func (s *Store) Offers() (paths []string) {
	// A folder that cannot be listed is reported when it is first written.
	entries, _ := os.ReadDir(s.Folder())
	for _, entry := range entries {
		if path := filepath.Join(s.Folder(), entry.Name()); s.Path != "" && strings.HasPrefix(path, s.Path+offerInfix) {
			paths = append(paths, path)
		}
	}
	return paths
}

func (s *Store) offerPrefix() string {
	return s.Path + offerInfix + fingerprint(s.consulAddress) + "-"
}

// NewOfferPath names a file for a secret that is about to be proposed.
func (s *Store) NewOfferPath() string { return s.offerPrefix() + rand.Text()[:8] }

// OfferedHere reports whether an offer was for this store's Consul.
func (s *Store) OfferedHere(path string) bool { return strings.HasPrefix(path, s.offerPrefix()) }
