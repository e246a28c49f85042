package bootstrap

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

func keysOf(t *testing.T, nomads ...*testutil.Nomad) (keys jwks.Keys) {
	t.Helper()
	for _, nomad := range nomads {
		var set jose.JSONWebKeySet
		_, err := nomad.Client.Raw().Query(jwks.Path, &set, nil)
		must.NoError(t, err)
		keys = append(keys, set.Keys...)
	}
	return keys
}

// mustHold checks that both auth methods hold a copy of exactly these keys.
func (s *site) mustHold(t *testing.T, want jwks.Keys) {
	t.Helper()
	for _, name := range []string{workloads, workloadauth.ExecMethod} {
		config, err := workloadauth.ConfigOf(ok(s.admin(t).AuthMethodRead(name, nil))(t))
		must.NoError(t, err)
		held := jwks.FromPEM(config.JWTValidationPubKeys)
		must.Len(t, len(want), held)
		must.SliceEmpty(t, want.Without(held))
		must.Eq(t, "", config.JWKSURL)
	}
}

func TestCopiedKeysFollowEveryRegion(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	east := testutil.StartNomad(t, testutil.NomadOptions{})
	west := testutil.StartNomad(t, testutil.NomadOptions{Primary: east})
	testutil.Eventually(t, func() error {
		_, _, err := east.Client.Nodes().List(&nomadapi.QueryOptions{Region: west.Region})
		return err
	})
	gate := testutil.StartProxy(t, east.Address)
	// A Nomad that began before 1.7 also shows an Ed25519 key, which a copy leaves out.
	older, err := jose.JSONWebKey{Key: ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)).Public(), KeyID: "older"}.MarshalJSON()
	must.NoError(t, err)
	gate.Inject(testutil.Match{Path: jwks.Path}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Body = strings.Replace(reply.Body, "[", "["+string(older)+",", 1)
	}))
	s.Nomad = &nomadapi.Config{Address: "http://" + gate.Address}
	s.JWKSURL, s.ExecTokenTTL = s.Nomad.Address+jwks.Path, time.Hour
	must.StrContains(t, warnings(s.mustRun(t)), "use --copy-keys to trust them all")

	s.JWKSURL, s.CopyKeys = "", true
	must.SliceEmpty(t, s.mustRun(t).Warnings)
	s.mustHold(t, keysOf(t, east, west))

	// From here on, the run is the timer's.
	s.Only, s.ExecTokenTTL = []string{PartKeys}, 0
	s.mustRest(t)
	first := keysOf(t, west)[0]
	ok(west.Client.Keyring().Rotate(&nomadapi.KeyringRotateOptions{PublishTime: time.Now().Add(time.Hour).UnixNano()}, nil))(t)
	testutil.Eventually(t, func() error {
		if len(keysOf(t, west)) < 2 {
			return errors.New("the next key is not published yet")
		}
		return nil
	})
	must.Eq(t, []string{"update auth method nomad-workloads JWTValidationPubKeys", "update auth method nomad-workloads-exec JWTValidationPubKeys"}, changes(s.mustRun(t)))
	s.mustHold(t, keysOf(t, east, west))

	// A key that Nomad itself has dropped goes without --replace-trust.
	ok(west.Client.Keyring().Rotate(nil, nil))(t)
	_, err = west.Client.Keyring().Delete(&nomadapi.KeyringDeleteOptions{KeyID: first.KeyID, Force: true}, nil)
	must.NoError(t, err)
	s.mustRun(t)
	all := keysOf(t, east, west)
	must.False(t, all.Overlap(jwks.Keys{first}))
	s.mustHold(t, all)

	s.Wait = 0
	down := gate.Inject(testutil.Match{Contains: "region=" + west.Region}, testutil.Answer(http.StatusInternalServerError, "No path to region"))
	s.mustFail(t, `in region "west"`)
	down.Remove()
	gate.Inject(testutil.Match{Path: "/v1/regions"}, testutil.Answer(http.StatusOK, `["global"]`))
	must.StrContains(t, warnings(s.mustRest(t)), `does not list region "west"`)

	s.CopyKeys, s.JWKSURL = false, east.JWKSURL()
	s.mustFail(t, "would stop trusting")

	s.CopyKeys, s.JWKSURL, s.ReplaceTrust = true, "", true
	s.mustRun(t)
	s.mustHold(t, keysOf(t, east))
	s.CopyKeys, s.JWKSURL, s.ReplaceTrust = false, east.JWKSURL(), false
	must.Len(t, 2, s.mustRun(t).Changes)

	s.AuthMethod = "typo"
	s.mustFail(t, `found no auth method "typo"`)
}

func TestTrustIsNotReplacedUnasked(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	s.trust(t, "default")
	s.mustRun(t)
	mustLogIn := func() {
		t.Helper()
		_, err := s.login(t, workloads, "default", "web")
		must.NoError(t, err)
	}

	// The same keys at a new URL.
	moved := serveKeys(t, httptest.NewServer)
	s.JWKSURL, s.JWKSCAFile = moved.URL+jwks.Path, ""
	must.Eq(t, []string{"update auth method nomad-workloads JWKSCACert, JWKSURL"}, changes(s.mustRun(t)))

	second := testutil.StartNomad(t, testutil.NomadOptions{})
	s.ask(second)
	s.JWKSURL, s.Namespaces = second.JWKSURL(), []string{"default", "new"}
	for _, s.DryRun = range []bool{true, false} {
		s.mustFail(t, "would stop trusting")
	}
	s.JWKSURL, s.CopyKeys = "", true
	s.mustFail(t, "--replace-trust")
	mustLogIn()

	// Keys that cannot be compared are not taken to be the same.
	s.JWKSURL, s.CopyKeys = serveKeys(t, httptest.NewTLSServer).URL+jwks.Path, false
	s.mustFail(t, "the new JWKSURL")
	moved.Close()
	s.JWKSURL = serveKeys(t, httptest.NewServer).URL + jwks.Path
	s.mustFail(t, "cannot be read from here")

	// Nothing says whose a key is that was pasted in by hand.
	key, err := signingKey()
	must.NoError(t, err)
	pasted, err := append(keysOf(t, second), jose.JSONWebKey{Key: key.Public()}).PEM()
	must.NoError(t, err)
	s.editMethod(t, func(method *api.ACLAuthMethod) {
		method.Config["JWKSURL"], method.Config["JWTValidationPubKeys"] = "", pasted
	})
	s.JWKSURL, s.CopyKeys = "", true
	s.mustFail(t, "would stop trusting")
	mustLogIn()

	s.ReplaceTrust = true
	s.mustRun(t)
	_, err = s.login(t, workloads, "default", "web")
	must.ErrorContains(t, err, "signature")

	// A copy of one Nomad's keys is not replaced by another's, though their regions have one name.
	s.ReplaceTrust = false
	s.ask(testutil.StartNomad(t, testutil.NomadOptions{}))
	s.mustFail(t, "would stop trusting")
}

func TestAnUpdateKeepsWhatIsNotOurs(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	s.trust(t, "default")
	s.mustRun(t)
	s.editMethod(t, func(method *api.ACLAuthMethod) {
		method.DisplayName, method.MaxTokenTTL, method.TokenLocality = "Production", time.Hour, "global"
		method.Config["ClaimMappings"].(map[string]any)["consul_namespace"] = "consul_namespace"
		method.Config["ListClaimMappings"], method.Config["BoundIssuer"] = map[string]string{"groups": "groups"}, "https://nomad.example.com"
		method.Config["BoundAudiences"], method.Config["ClockSkewLeeway"] = []string{"other", "consul.io"}, 2*time.Minute
	})
	want := ok(s.admin(t).AuthMethodRead(workloads, nil))(t)

	// These are fields of Consul Enterprise, and of a Consul yet to come.
	const unknown = `"NamespaceRules":[{"Selector":"","BindNamespace":"${value.consul_namespace}"}],"Future":{"ID":9007199254740993},`
	path := "/v1/acl/auth-method/" + workloads
	s.proxy.Inject(testutil.Match{Method: http.MethodGet, Path: path}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Body = strings.Replace(reply.Body, "{", "{"+unknown, 1)
	}))
	var sent jsonObject
	s.proxy.Inject(testutil.Match{Method: http.MethodPut, Path: path}, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		_ = json.NewDecoder(r.Body).Decode(&sent)
		known := maps.Clone(sent)
		delete(known, "NamespaceRules")
		delete(known, "Future")
		body, _ := json.Marshal(known)
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		next.ServeHTTP(w, r)
	})
	s.mustRest(t)

	old := s.JWKSURL
	s.trust(t, "default")
	must.Eq(t, []Difference{{"JWKSURL", old, s.JWKSURL}}, s.mustRun(t).Changes[0].Differences)
	must.Eq(t, unknown, `"NamespaceRules":`+string(sent["NamespaceRules"])+`,"Future":`+string(sent["Future"])+",")
	got := ok(s.admin(t).AuthMethodRead(workloads, nil))(t)
	want.Config["JWKSURL"], want.ModifyIndex = s.JWKSURL, got.ModifyIndex
	must.Eq(t, want, got)
}

func TestASecondaryDatacenter(t *testing.T) {
	t.Parallel()
	primary := testutil.StartConsul(t, testutil.ConsulOptions{WAN: true})
	t.Run("gets its own auth method and rules", func(t *testing.T) {
		t.Parallel()
		secondary := testutil.StartConsul(t, testutil.ConsulOptions{Primary: primary, ReplicateTokens: true})
		nobody := siteOf(t, secondary)
		nobody.mustFail(t, "Run bootstrap there first")
		must.MapEmpty(t, nobody.files(t))

		s := adoptedSite(t, secondary)
		s.trust(t, "default")
		must.SliceEmpty(t, s.mustRun(t).Warnings)
		token, err := s.login(t, workloads, "default", "")
		must.NoError(t, err)
		must.Eq(t, "nomad-default-tasks", token.Roles[0].Name)
		s.mustRest(t)
		must.Nil(t, ok(primary.Client.ACL().AuthMethodRead(workloads, nil))(t))

		// The tokens and roles are shared with the primary.
		p := adoptedSite(t, primary)
		p.trust(t, "default")
		must.Eq(t, []string{"create auth method nomad-workloads", "create binding rule nomad-workloads: services", "create binding rule nomad-workloads: tasks"},
			slices.DeleteFunc(changes(p.mustRun(t)), func(change string) bool { return strings.HasPrefix(change, "create file") }))
		s.Rotate = []string{clientToken, managementToken}
		s.mustRun(t)
		s.Rotate = nil
		s.mustRest(t)
	})
	t.Run("without token replication fails at once", func(t *testing.T) {
		t.Parallel()
		s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{Primary: primary, Datacenter: "dc3"}))
		s.trust(t, "default")
		s.mustFail(t, "enable_token_replication")
		must.Len(t, 1, s.proxy.Requests(testutil.Match{Path: "/v1/acl/replication"}))
		must.DirNotExists(t, s.OutDir)
	})
}

func TestARunWaitsForNomadsKeys(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	nomad := testutil.StartNomad(t, testutil.NomadOptions{})
	_, err := nomad.Client.Namespaces().Register(&nomadapi.Namespace{Name: "prod"}, nil)
	must.NoError(t, err)
	gate := testutil.StartProxy(t, nomad.Address)
	gate.Down()
	s.mustRun(t)
	s.JWKSURL, s.Wait = "http://"+gate.Address+jwks.Path, 200*time.Millisecond
	_, err = Run(t.Context(), s.Options)
	must.ErrorContains(t, err, "gave up after 200ms (--wait)")
	must.ErrorContains(t, err, "Consul cannot fetch Nomad's public keys")
	must.StrNotContains(t, err.Error(), "--copy-keys")

	// Nomad comes up during the run, which then finds all its namespaces.
	must.NoError(t, os.RemoveAll(s.OutDir))
	s.Wait = time.Minute
	s.proxy.Inject(testutil.Match{Method: http.MethodPut, Path: "/v1/acl/auth-method", Skip: 1}, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		test.FileExists(t, filepath.Join(s.OutDir, "nomad-server.hcl"))
		gate.Up()
		next.ServeHTTP(w, r)
	})
	result := s.mustRun(t)
	must.SliceEmpty(t, result.Warnings)
	must.Eq(t, "nomad-prod-tasks", result.Outputs["role_prod"])

	// A Nomad that has just started has no key to copy yet.
	s.JWKSURL, s.CopyKeys, s.Nomad = "", true, &nomadapi.Config{Address: "http://" + gate.Address}
	gate.Inject(testutil.Match{Path: jwks.Path, Times: 2}, testutil.Answer(http.StatusOK, `{"keys":[]}`))
	must.Eq(t, []string{"update auth method nomad-workloads JWKSURL, JWTValidationPubKeys"}, changes(s.mustRun(t)))
}
