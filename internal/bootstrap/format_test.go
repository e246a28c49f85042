package bootstrap

import (
	"encoding/json"
	"io"
	"maps"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"filippo.io/age"
	"filippo.io/age/armor"
	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"
	"golang.org/x/text/encoding/unicode"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

// fixtureSecret is what each secret file in testdata holds.
const fixtureSecret = "3f0c5f0e-7a51-4d0b-9c58-1b6f2f6a9e11"

func readFixture(t *testing.T, path, identity string) (savedSecret, error) {
	t.Helper()
	store, err := openStore(Options{Consul: &api.Config{}, SecretFile: path, IdentityFile: identity})
	must.NoError(t, err)
	return store.read(path)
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
			must.Eq(t, fixtureSecret, saved.secret.Reveal())
		}
	}
}

func TestStoredAudienceIsRecognised(t *testing.T) {
	t.Parallel()
	// Neither the order of the keys nor a comment counts.
	recipients := []string{strings.TrimSpace(content(t, "testdata/ssh.pub")) + " renamed", content(t, "testdata/age.pub")}
	store, err := openStore(Options{Consul: &api.Config{}, SecretFile: "testdata/secret.age", IdentityFile: "testdata/age.key", Recipients: recipients})
	must.NoError(t, err)
	saved, err := store.read(store.path)
	must.NoError(t, err)
	must.False(t, store.needsSealing(saved))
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

// testdata/objects.txt holds the names, IDs and marks by which every release
// must find what an earlier one made.
func TestStoredNames(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	// An offer that Consul accepted, in the file that the first release left.
	s.proxy.Inject(bootstrapCall, testutil.NewerBootstrap())
	client, err := api.NewClient(s.Consul)
	must.NoError(t, err)
	ok(client.ACL().BootstrapWithToken(fixtureSecret))(t)
	const offer = "secret.pending-0123456789abcdef-AAAAAAAA"
	must.NoError(t, os.WriteFile(filepath.Join(s.dir, offer), []byte(content(t, "testdata/secret")), 0o600))

	s.trust(t, "default", "Team-A")
	s.Agents, s.ExecTokenTTL = []string{"node1", "web1.example.com"}, time.Hour
	s.mustRun(t)
	got := s.described(t)
	s.ConfineServices = true
	result := s.mustRunAtALoss(t)
	got = distinct(append(got, s.described(t)...))
	must.Eq(t, content(t, "testdata/objects.txt"), strings.Join(got, "\n")+"\n")

	files := s.files(t)
	must.Eq(t, []string{
		"out/agent-node1.token", "out/agent-web1.example.com.token", "out/nomad-client.hcl", "out/nomad-client.token",
		"out/nomad-server.hcl", "out/nomad-server.token", "out/nomad.hcl", "secret", offer,
	}, slices.Sorted(maps.Keys(files)))
	must.Eq(t, "-rw------- "+content(t, "testdata/secret"), files["secret"])
	must.Eq(t, settingsIn(content(t, "testdata/nomad.hcl")), settingsIn(s.out(t, "nomad.hcl")))
	token := ok(s.admin(t).TokenRead(result.Outputs["nomad_client_accessor_id"], nil))(t)
	must.Eq(t, "-rw------- "+token.SecretID, files["out/nomad-client.token"])
}

func TestWhatTheFirstReleaseMadeIsAdoptedUnchanged(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	s.JWKSURL, s.Namespaces = serveKeys(t, httptest.NewServer).URL+jwks.Path, []string{"default", "Team-A"}
	s.Agents, s.ExecTokenTTL = []string{"node1", "web1.example.com"}, time.Hour
	must.NoError(t, os.Mkdir(s.OutDir, 0o700))
	save := func(name, text string) {
		must.NoError(t, os.WriteFile(filepath.Join(s.OutDir, name), []byte(text), 0o600))
	}
	tokenFiles := []string{"nomad-client.token", "nomad-server.token", "agent-node1.token", "agent-web1.example.com.token"}
	for line := range strings.Lines(content(t, "testdata/first-release.txt")) {
		path, body, _ := strings.Cut(strings.ReplaceAll(line, "JWKS_URL", s.JWKSURL), " ")
		var made struct{ SecretID string }
		_, err := s.consul.Client.Raw().Write(path, json.RawMessage(body), &made, nil)
		must.NoError(t, err)
		if made.SecretID != "" {
			save(tokenFiles[0], made.SecretID)
			tokenFiles = tokenFiles[1:]
		}
	}
	save("nomad.hcl", content(t, "testdata/nomad.hcl"))
	before := s.files(t)

	result := s.mustRun(t)
	must.Eq(t, []string{"create file nomad-client.hcl", "create file nomad-server.hcl"}, changes(result))
	must.SliceEmpty(t, slices.Concat(result.Warnings, s.losses))
	must.SliceEmpty(t, s.writes())
	after := s.files(t)
	maps.DeleteFunc(after, func(name, _ string) bool {
		return strings.HasPrefix(name, "out/nomad-") && strings.HasSuffix(name, ".hcl")
	})
	must.Eq(t, before, after)

	// Its tokens can be rotated, under the accessor ID that every release must find.
	s.Rotate = []string{clientToken}
	must.Eq(t, "48025ca7-6716-56d0-b3f1-ee3daf842e14", s.mustRun(t).Outputs["nomad_client_accessor_id"])
}
