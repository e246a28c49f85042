package bootstrap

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

// secretStore is the secret file and the offers beside it.
type secretStore struct {
	keyring
	path          string
	consulAddress string
}

type savedSecret struct {
	secret    redact.Secret
	encrypted bool
	// audience is the keyring's, if that encrypted it.
	audience string
}

// openStore gives a store with no path, which holds nothing, if there is no SecretFile.
func openStore(options Options) (_ *secretStore, err error) {
	path := options.SecretFile
	if path != "" {
		if path, err = filepath.Abs(path); err != nil {
			return nil, err
		}
	}
	keys, err := newKeyring(options.Recipients, options.IdentityFile)
	return &secretStore{keys, path, options.Consul.Address}, err
}

func (s *secretStore) folder() string { return filepath.Dir(s.path) }

var errNoFile = errors.New("there is no such file")

// read opens a secret that is plain or encrypted. No error quotes the file.
func (s *secretStore) read(path string) (savedSecret, error) {
	// A link to nowhere is not a missing file: its target may be back later.
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return savedSecret{}, fmt.Errorf("%s: %w", path, errNoFile)
	}
	text, err := textfile.Read(path)
	if err != nil {
		return savedSecret{}, fmt.Errorf("reading the secret in %w", err)
	}
	var saved savedSecret
	if strings.HasPrefix(text, binaryAgeHeader) {
		// Reading the file as text has changed its line ends.
		raw, err := os.ReadFile(path)
		if err != nil {
			return savedSecret{}, err
		}
		text = string(raw)
	}
	if saved.encrypted = isSealed(text); saved.encrypted {
		if text, saved.audience, err = s.open(text); err != nil {
			return savedSecret{}, fmt.Errorf("%s is encrypted, and %w", path, err)
		}
	}
	if saved.secret, err = parseSecret(text); err != nil {
		return savedSecret{}, fmt.Errorf("%s %w; correct it, or move it away", path, err)
	}
	return saved, nil
}

func parseSecret(text string) (redact.Secret, error) {
	text = strings.TrimSpace(text)
	if text == "" || len(text) > maxSecretBytes || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return redact.Secret{}, errors.New("must hold a token's secret on one line, and nothing else")
	}
	return redact.NewSecret(text), nil
}

func (s *secretStore) encode(secret redact.Secret) ([]byte, error) {
	if len(s.recipients) == 0 {
		return []byte(secret.Reveal()), nil
	}
	text, err := s.seal(secret.Reveal())
	return []byte(text), err
}

func (s *secretStore) write(path string, secret redact.Secret) error {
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

// accept turns an offer's file into the secret file. If Consul chose a secret of
// its own, that is first written over the offer. Both are UUIDs, so the offer has
// held exactly the disk space that the answer needs.
func (s *secretStore) accept(offerFile string, offer, answer redact.Secret) (err error) {
	if answer.Reveal() != offer.Reveal() {
		err = s.overwrite(offerFile, answer)
	}
	if err != nil || os.Rename(offerFile, s.path) != nil {
		// Another run may have moved the file, or the file system may never write in place.
		return s.write(s.path, answer)
	}
	atomicfile.SyncFolder(s.path)
	return nil
}

func (s *secretStore) overwrite(path string, secret redact.Secret) error {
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

func (s *secretStore) needsSealing(saved savedSecret) bool {
	return len(s.recipients) > 0 && saved.audience != s.audience
}

func (s *secretStore) offers() (paths []string) {
	// A folder that cannot be listed is reported when it is first written.
	entries, _ := os.ReadDir(s.folder())
	for _, entry := range entries {
		if path := filepath.Join(s.folder(), entry.Name()); s.path != "" && strings.HasPrefix(path, s.path+offerInfix) {
			paths = append(paths, path)
		}
	}
	return paths
}

func (s *secretStore) offerPrefix() string {
	return s.path + offerInfix + fingerprint(s.consulAddress) + "-"
}

func (s *secretStore) newOfferPath() string { return s.offerPrefix() + rand.Text()[:8] }

func (s *secretStore) offeredHere(path string) bool { return strings.HasPrefix(path, s.offerPrefix()) }
