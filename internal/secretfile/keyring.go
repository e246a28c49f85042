package secretfile

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"filippo.io/age"
	"filippo.io/age/agessh"
	"filippo.io/age/armor"

	"github.com/consulhook/consulhook/internal/textfile"
)

const (
	binaryAgeHeader = "age-encryption.org/"
	// audienceStanza is a header entry that age itself skips. A file does not
	// otherwise say to whom it is encrypted, so a new recipient would go unnoticed.
	audienceStanza = "consulhook-recipients"
)

// keyring encrypts and decrypts in age's format.
type keyring struct {
	recipients []age.Recipient
	// audience is a fingerprint of the set of recipients.
	audience   string
	identities []age.Identity
}

// newKeyring proves that the keys work together, before a secret depends on them.
func newKeyring(publicKeys []string, identityFile string) (k keyring, err error) {
	if k.recipients, err = parseRecipients(publicKeys); err != nil {
		return k, err
	}
	if k.identities, err = readIdentities(identityFile); err != nil || len(k.recipients) == 0 {
		return k, err
	}
	var bare []string
	for _, key := range publicKeys {
		// What follows an SSH key's second word is a comment.
		words := strings.Fields(key)
		bare = append(bare, words[min(1, len(words)-1)])
	}
	slices.Sort(bare)
	k.audience = fingerprint(strings.Join(slices.Compact(bare), "\n"))

	sealed, err := k.seal("trial")
	if err != nil || len(k.identities) == 0 {
		return k, err
	}
	if _, _, err := k.open(sealed); err != nil {
		return k, fmt.Errorf("%s does not match any --recipient, so later runs could not open the secret; add its public key with --recipient", identityFile)
	}
	return k, nil
}

// CheckRecipients returns an error unless each text is one public key.
func CheckRecipients(publicKeys []string) error {
	_, err := parseRecipients(publicKeys)
	return err
}

// parseRecipients never quotes a key in an error, since a user may give a
// private key by mistake.
func parseRecipients(publicKeys []string) ([]age.Recipient, error) {
	var recipients []age.Recipient
	for i, key := range publicKeys {
		key = strings.TrimSpace(key)
		if !strings.Contains(key, "\n") {
			if parsed, err := age.ParseRecipients(strings.NewReader(key)); err == nil {
				recipients = append(recipients, parsed...)
				continue
			}
			if parsed, err := agessh.ParseRecipient(key); err == nil {
				recipients = append(recipients, parsed)
				continue
			}
		}
		return nil, fmt.Errorf(`--recipient number %d is not one public key; give the key itself, as "age1...", "ssh-ed25519 AAAA..." or "ssh-rsa AAAA..." (2048 bits or more)`, i+1)
	}
	return recipients, nil
}

func readIdentities(path string) ([]age.Identity, error) {
	if path == "" {
		return nil, nil
	}
	if strings.Contains(path, "AGE-SECRET-KEY-") || strings.Contains(path, "PRIVATE KEY-") {
		return nil, errors.New("--identity takes the name of a file, not the key itself")
	}
	text, err := textfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("reading --identity %w", err)
	}
	text = textfile.TrimLines(text)
	if identities, err := age.ParseIdentities(strings.NewReader(text)); err == nil {
		return identities, nil
	}
	if identity, err := agessh.ParseIdentity([]byte(text)); err == nil {
		return []age.Identity{identity}, nil
	}
	// The parsers' errors may quote the file.
	return nil, fmt.Errorf("--identity %s must be an age key file, or an SSH private key (ed25519 or RSA), with no passphrase", path)
}

func fingerprint(text string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(text))) }

func isSealed(text string) bool {
	return strings.HasPrefix(text, binaryAgeHeader) || strings.Contains(text, armor.Header)
}

// seal encrypts to ASCII armor, so that the file survives being handled as text.
func (k keyring) seal(plain string) (string, error) {
	var sealed strings.Builder
	armored := armor.NewWriter(&sealed)
	recipients := append([]age.Recipient{audienceWriter{k.recipients[0], k.audience}}, k.recipients[1:]...)
	w, err := age.Encrypt(armored, recipients...)
	if err == nil {
		_, err = io.WriteString(w, plain)
		err = errors.Join(err, w.Close(), armored.Close())
	}
	if err != nil {
		return "", fmt.Errorf("encrypting to the recipients: %w", err)
	}
	return sealed.String(), nil
}

func (k keyring) open(sealed string) (plain, audience string, err error) {
	if len(k.identities) == 0 {
		return "", "", errors.New("opening it needs --identity, the file with a recipient's private key")
	}
	var source io.Reader = strings.NewReader(sealed)
	if !strings.HasPrefix(sealed, binaryAgeHeader) {
		source = armor.NewReader(strings.NewReader(textfile.TrimLines(sealed)))
	}
	reader := &audienceReader{identities: k.identities}
	var content []byte
	opened, err := age.Decrypt(source, reader)
	if err == nil {
		content, err = io.ReadAll(opened)
	}
	if _, wrongKey := errors.AsType[*age.NoIdentityMatchError](err); wrongKey {
		return "", "", errors.New("--identity does not match any of its recipients")
	} else if err != nil {
		return "", "", errors.New("it is damaged; restore it from a copy")
	}
	return string(content), reader.audience, nil
}

// audienceWriter adds the audience to a recipient's entry in the header.
type audienceWriter struct {
	age.Recipient
	audience string
}

func (a audienceWriter) WrapWithLabels(fileKey []byte) (stanzas []*age.Stanza, labels []string, err error) {
	if labelled, ok := a.Recipient.(age.RecipientWithLabels); ok {
		stanzas, labels, err = labelled.WrapWithLabels(fileKey)
	} else {
		stanzas, err = a.Wrap(fileKey)
	}
	return append(stanzas, &age.Stanza{Type: audienceStanza, Args: []string{a.audience}}), labels, err
}

// audienceReader notes the audience while its identities try a header.
type audienceReader struct {
	identities []age.Identity
	audience   string
}

func (a *audienceReader) Unwrap(stanzas []*age.Stanza) (fileKey []byte, err error) {
	for _, stanza := range stanzas {
		if stanza.Type == audienceStanza {
			a.audience = strings.Join(stanza.Args, " ")
		}
	}
	for _, identity := range a.identities {
		if fileKey, err = identity.Unwrap(stanzas); !errors.Is(err, age.ErrIncorrectIdentity) {
			break
		}
	}
	return fileKey, err
}
