package bootstrap

import (
	"encoding/json"
	"maps"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

// testdata/objects.txt holds the names, IDs and marks by which every release
// must find what an earlier one made.
func TestStoredNames(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	// An offer that Consul accepted, in the file that the first release left.
	s.proxy.Inject(bootstrapCall, testutil.NewerBootstrap())
	client, err := api.NewClient(s.Consul)
	must.NoError(t, err)
	ok(client.ACL().BootstrapWithToken(content(t, secretFixtures+"secret")))(t)
	const offer = "secret.pending-0123456789abcdef-AAAAAAAA"
	must.NoError(t, os.WriteFile(filepath.Join(s.dir, offer), []byte(content(t, secretFixtures+"secret")), 0o600))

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
	must.Eq(t, "-rw------- "+content(t, secretFixtures+"secret"), files["secret"])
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
