package secretfile

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"
	"filippo.io/age/armor"
	"github.com/shoenig/test/must"
	"golang.org/x/text/encoding/unicode"
)

// fixtureSecret is what each secret file in testdata holds.
const fixtureSecret = "3f0c5f0e-7a51-4d0b-9c58-1b6f2f6a9e11"

func readFixture(t *testing.T, path, identity string) (Saved, error) {
	t.Helper()
	store, err := Open(path, "", nil, identity)
	must.NoError(t, err)
	return store.Read(path)
}

func TestStoredSecretsOpen(t *testing.T) {
	t.Parallel()
	utf16 := func(text string) string {
		encoded, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		must.NoError(t, err)
		return encoded
	}
	resaved := func(path string) []string {
		text := content(t, path)
		return []string{path, tempFile(t, utf16(strings.ReplaceAll(text+"\n", "\n", "\r\n"))), tempFile(t, "\n  "+strings.ReplaceAll(text, "\n", " \n  "))}
	}
	for _, identity := range slices.Concat(resaved("testdata/age.key"), resaved("testdata/ssh.key")) {
		for _, path := range slices.Concat(resaved("testdata/secret"), resaved("testdata/secret.age"), []string{"testdata/secret-binary.age"}) {
			saved, err := readFixture(t, path, identity)
			must.NoError(t, err)
			must.Eq(t, fixtureSecret, saved.Secret.Reveal())
		}
	}
}

func TestStoredAudienceIsRecognised(t *testing.T) {
	t.Parallel()
	// Neither the order of the keys nor a comment counts.
	recipients := []string{strings.TrimSpace(content(t, "testdata/ssh.pub")) + " renamed", content(t, "testdata/age.pub")}
	store, err := Open("testdata/secret.age", "", recipients, "testdata/age.key")
	must.NoError(t, err)
	saved, err := store.Read(store.Path)
	must.NoError(t, err)
	must.False(t, store.NeedsSealing(saved))
}

func TestAgeItselfOpensTheSecret(t *testing.T) {
	t.Parallel()
	classic, err := age.GenerateX25519Identity()
	must.NoError(t, err)
	hybrid, err := age.GenerateHybridIdentity()
	must.NoError(t, err)
	for recipient, identity := range map[string]age.Identity{classic.Recipient().String(): classic, hybrid.Recipient().String(): hybrid} {
		keys, err := newKeyring([]string{recipient, recipient}, "")
		must.NoError(t, err)
		sealed, err := keys.seal(fixtureSecret)
		must.NoError(t, err)
		opened, err := age.Decrypt(armor.NewReader(strings.NewReader(sealed)), identity)
		must.NoError(t, err)
		plain, err := io.ReadAll(opened)
		must.NoError(t, err)
		must.Eq(t, fixtureSecret, string(plain))
	}
}

func TestSecretsThatDoNotOpen(t *testing.T) {
	t.Parallel()
	other, err := age.GenerateX25519Identity()
	must.NoError(t, err)
	sealed := content(t, "testdata/secret.age")
	for want, files := range map[string][2]string{
		"does not match any of its recipients": {"testdata/secret.age", tempFile(t, other.String())},
		"damaged":                              {tempFile(t, sealed[:len(sealed)/2]), "testdata/age.key"},
		"on one line":                          {tempFile(t, "AccessorID: x\nSecretID: "+fixtureSecret), ""},
	} {
		_, err := readFixture(t, files[0], files[1])
		must.ErrorContains(t, err, want)
		must.StrNotContains(t, err.Error(), fixtureSecret)
	}
}

func content(t *testing.T, path string) string {
	t.Helper()
	raw, err := os.ReadFile(path)
	must.NoError(t, err)
	return string(raw)
}

func tempFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	must.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}
