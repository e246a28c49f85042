package bootstrap

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/secretfile"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

const secretFixtures = "../secretfile/testdata/"

var signingKey = sync.OnceValues(func() (*rsa.PrivateKey, error) { return rsa.GenerateKey(rand.Reader, 2048) })

// site is a real Consul behind a proxy, and the options of its operator.
type site struct {
	Options
	consul *testutil.Consul
	proxy  *testutil.Proxy
	dir    string
	// losses is what Losing was told.
	losses []string
}

// newSite starts a Consul that was never bootstrapped.
func newSite(t *testing.T) *site {
	t.Helper()
	return siteOf(t, testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true}))
}

// adoptedSite gives an operator whose secret file holds a running Consul's management token.
func adoptedSite(t *testing.T, consul *testutil.Consul) *site {
	t.Helper()
	s := siteOf(t, consul)
	must.NoError(t, os.WriteFile(s.SecretFile, []byte(consul.ManagementToken), 0o600))
	return s
}

// siteOf gives an operator with empty folders, and no token.
func siteOf(t *testing.T, consul *testutil.Consul) *site {
	t.Helper()
	s := &site{consul: consul, proxy: testutil.StartProxy(t, consul.Address), dir: t.TempDir()}
	s.Options = Options{
		Consul: s.proxy.Config(""), Logger: hclog.NewNullLogger(), Wait: time.Minute,
		SecretFile: filepath.Join(s.dir, "secret"), OutDir: filepath.Join(s.dir, "out"),
		Losing: func(loss string) { s.losses = append(s.losses, loss) },
	}
	return s
}

// serveKeys serves signingKey at every path.
func serveKeys(t *testing.T, start func(http.Handler) *httptest.Server) *httptest.Server {
	t.Helper()
	key, err := signingKey()
	must.NoError(t, err)
	server := start(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key.Public(), Algorithm: "RS256", Use: "sig"}}})
	}))
	t.Cleanup(server.Close)
	return server
}

// trust serves signingKey over TLS, and sets the options that trust it.
func (s *site) trust(t *testing.T, namespaces ...string) {
	t.Helper()
	server := serveKeys(t, httptest.NewTLSServer)
	s.JWKSURL, s.Namespaces = server.URL+"/.well-known/jwks.json", namespaces
	s.JWKSCAFile = tempFile(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
}

// ask points the run at a real Nomad.
func (s *site) ask(nomad *testutil.Nomad) {
	s.Nomad = &nomadapi.Config{Address: nomad.Address, SecretID: nomad.ManagementToken, TLSConfig: nomad.CLITLS}
}

func (s *site) mustRun(t *testing.T) Result {
	t.Helper()
	s.losses = nil
	result, err := Run(t.Context(), s.Options)
	must.NoError(t, err)
	return result
}

// mustFail also checks that the run changed nothing in Consul.
func (s *site) mustFail(t *testing.T, text string) {
	t.Helper()
	s.losses = nil
	before := len(s.writes())
	_, err := Run(t.Context(), s.Options)
	must.ErrorContains(t, err, text)
	must.SliceEmpty(t, s.writes()[before:])
}

// mustStop checks that a run lists a loss and changes nothing, not even a file. It returns the list.
func (s *site) mustStop(t *testing.T) string {
	t.Helper()
	files := s.files(t)
	s.mustFail(t, "--allow-loss")
	must.Eq(t, files, s.files(t))
	return lines(s.losses)
}

// mustRunAtALoss runs with --allow-loss.
func (s *site) mustRunAtALoss(t *testing.T) Result {
	t.Helper()
	s.AllowLoss = true
	defer func() { s.AllowLoss = false }()
	return s.mustRun(t)
}

// mustRest checks that a run finds nothing to write.
func (s *site) mustRest(t *testing.T) Result {
	t.Helper()
	writes, files := len(s.writes()), s.files(t)
	result := s.mustRun(t)
	must.SliceEmpty(t, result.Changes)
	must.SliceEmpty(t, s.writes()[writes:])
	must.Eq(t, files, s.files(t))
	return result
}

func (s *site) writes() []testutil.Request {
	return slices.DeleteFunc(s.proxy.Requests(testutil.Match{}), func(r testutil.Request) bool {
		return r.Method == http.MethodGet || r.Path == "/v1/internal/acl/authorize"
	})
}

// files maps the name of each of the operator's files to its mode and content.
func (s *site) files(t *testing.T) map[string]string {
	t.Helper()
	files := map[string]string{}
	must.NoError(t, fs.WalkDir(os.DirFS(s.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			files[name] = info.Mode().String() + " " + content(t, filepath.Join(s.dir, name))
		}
		return err
	}))
	return files
}

// secret opens the secret file.
func (s *site) secret(t *testing.T) string {
	t.Helper()
	store, err := secretfile.Open(s.SecretFile, "", nil, s.IdentityFile)
	must.NoError(t, err)
	saved, err := store.Read(s.SecretFile)
	must.NoError(t, err)
	return saved.Secret.Reveal()
}

func (s *site) admin(t *testing.T) *api.ACL { return s.consul.ClientWith(t, s.secret(t)).ACL() }

func (s *site) out(t *testing.T, file string) string {
	return content(t, filepath.Join(s.OutDir, file))
}

// holder returns a client with a token of the out-dir.
func (s *site) holder(t *testing.T, file string) *api.Client {
	return s.consul.ClientWith(t, s.out(t, file))
}

// login is that of a service, or of a task if service is "".
func (s *site) login(t *testing.T, method, namespace, service string) (*api.ACLToken, error) {
	t.Helper()
	return s.loginAs(t, method, widmgr.Claims{Namespace: namespace, JobID: "job", Service: service})
}

func (s *site) loginAs(t *testing.T, method string, claims widmgr.Claims) (*api.ACLToken, error) {
	t.Helper()
	key, err := signingKey()
	must.NoError(t, err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, nil)
	must.NoError(t, err)
	claims.Audience, claims.Expiry = jwt.Audience{"consul.io"}, jwt.NewNumericDate(time.Now().Add(time.Hour))
	claims.IssuedAt = jwt.NewNumericDate(time.Now())
	if claims.Service == "" {
		claims.Task = "task"
	}
	signed, err := jwt.Signed(signer).Claims(claims).Serialize()
	must.NoError(t, err)
	token, _, err := s.consul.Client.ACL().Login(&api.ACLLoginParams{AuthMethod: method, BearerToken: signed}, nil)
	return token, err
}

// objects describes all that Consul holds, less what differs between clusters.
// It also returns a function that deletes all but the management token.
func (s *site) objects(t *testing.T) (described []string, wipe func()) {
	t.Helper()
	acl := s.admin(t)
	var deletions []func() (*api.WriteMeta, error)
	add := func(deletion func(string, *api.WriteOptions) (*api.WriteMeta, error), id, description string) {
		described = append(described, description)
		if deletion != nil {
			deletions = append(deletions, func() (*api.WriteMeta, error) { return deletion(id, nil) })
		}
	}
	names := func(links []*api.ACLLink) (names []string) {
		for _, link := range links {
			names = append(names, link.Name)
		}
		return names
	}
	const builtIn = "00000000-"
	self, _, err := acl.TokenReadSelf(nil)
	must.NoError(t, err)
	tokens, _, err := acl.TokenList(nil)
	must.NoError(t, err)
	for _, token := range tokens {
		if token.AuthMethod == "" && token.AccessorID != self.AccessorID && !strings.HasPrefix(token.AccessorID, builtIn) {
			add(acl.TokenDelete, token.AccessorID, fmt.Sprintf("token %s | %s | %v %v, %d identities", token.AccessorID, token.Description,
				names(token.Policies), names(token.Roles), len(token.ServiceIdentities)+len(token.NodeIdentities)))
		}
	}
	policies, _, err := acl.PolicyList(nil)
	must.NoError(t, err)
	for _, entry := range policies {
		if !strings.HasPrefix(entry.ID, builtIn) {
			policy, _, err := acl.PolicyRead(entry.ID, nil)
			must.NoError(t, err)
			add(acl.PolicyDelete, policy.ID, fmt.Sprintf("policy %s | %s | %v %s", policy.Name, policy.Description, policy.Datacenters, strings.Join(strings.Fields(policy.Rules), " ")))
		}
	}
	roles, _, err := acl.RoleList(nil)
	must.NoError(t, err)
	for _, role := range roles {
		add(acl.RoleDelete, role.ID, fmt.Sprintf("role %s | %s | %v, %d identities", role.Name, role.Description, names(role.Policies), len(role.ServiceIdentities)))
	}
	methods, _, err := acl.AuthMethodList(nil)
	must.NoError(t, err)
	for _, entry := range methods {
		method, _, err := acl.AuthMethodRead(entry.Name, nil)
		must.NoError(t, err)
		delete(method.Config, "JWKSURL")
		delete(method.Config, "JWKSCACert")
		add(acl.AuthMethodDelete, method.Name, fmt.Sprintf("method %s | %s | %s %v", method.Name, method.Description, method.MaxTokenTTL, method.Config))
		for _, rule := range s.rules(t, method.Name) {
			add(nil, "", fmt.Sprintf("rule %s | %s | %s | %s %s", rule.AuthMethod, rule.Description, rule.Selector, rule.BindType, rule.BindName))
		}
	}
	slices.Sort(described)
	return described, func() {
		for _, deletion := range deletions {
			_, err := deletion()
			must.NoError(t, err)
		}
	}
}

func (s *site) described(t *testing.T) []string {
	t.Helper()
	described, _ := s.objects(t)
	return described
}

func (s *site) rules(t *testing.T, method string) []*api.ACLBindingRule {
	t.Helper()
	rules, _, err := s.admin(t).BindingRuleList(method, nil)
	must.NoError(t, err)
	return rules
}

// allowBootstrap follows the reset procedure.
func (s *site) allowBootstrap(t *testing.T) {
	t.Helper()
	_, _, err := s.consul.Client.ACL().Bootstrap()
	must.NotEq(t, "", resetIndex(err))
	must.NoError(t, os.WriteFile(filepath.Join(s.consul.DataDir, "acl-bootstrap-reset"), []byte(resetIndex(err)+"\n"), 0o600))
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

func warnings(result Result) string { return strings.Join(result.Warnings, "\n") }

func changes(result Result) (lines []string) {
	for _, change := range result.Changes {
		lines = append(lines, strings.TrimSpace(fmt.Sprintf("%s %s %s %s", change.Action, change.Kind, filepath.Base(change.Name), change.Detail)))
	}
	return lines
}

// ok takes the results of one of Consul's calls, and fails on its error.
func ok[T, M any](value T, _ M, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		must.NoError(t, err)
		return value
	}
}

// editMethod changes the default auth method as an operator would.
func (s *site) editMethod(t *testing.T, edit func(*api.ACLAuthMethod)) {
	t.Helper()
	method := ok(s.admin(t).AuthMethodRead(workloads, nil))(t)
	edit(method)
	ok(s.admin(t).AuthMethodUpdate(method, nil))(t)
}
