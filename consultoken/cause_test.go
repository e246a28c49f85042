package consultoken_test

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// fixedJWT is a source that always gives the same JWT.
type fixedJWT string

func (f fixedJWT) JWT(context.Context, consultoken.Key) (redact.Secret, error) {
	return redact.NewSecret(string(f)), nil
}

func (fixedJWT) Expired(consultoken.Key, redact.Secret) {}

func loginError(t *testing.T, config *consulapi.Config, method string, jwt fixedJWT) error {
	t.Helper()
	manager, err := consultoken.Open(consultoken.Config{LedgerPath: consultoken.InMemory})
	must.NoError(t, err)
	defer manager.Close()
	must.NoError(t, manager.AddCluster("default", config))
	manager.Want("alloc", consultoken.Claim{JWTs: jwt})
	manager.Want("alloc", consultoken.Update{Specs: []consultoken.Spec{{Key: consultoken.Key{Cluster: "default", Name: "app"}, AuthMethod: method}}})
	return manager.Want("alloc", consultoken.Start{})(t.Context())
}

func TestRealLoginFailuresHaveTheirCauseOnOldAndNewConsul(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	group := testutil.Group(testutil.Services("web", "web.eu", "elsewhere"), testutil.Task("app"))
	alloc := testutil.Alloc(t, group)
	alloc.Namespace, alloc.Job.TaskGroups[0].Services[2].Identity.Audience = "without-role", []string{"vault.io"}
	trusted := testutil.NewMockSigner(t, alloc).LocalSigner
	consul.Trust(t, testutil.Trust{PublicKey: trusted.PublicKey()})
	otherKey, err := rsa.GenerateKey(rand.Reader, 2048)
	must.NoError(t, err)
	stranger, err := widmgr.NewLocalSigner(otherKey)
	must.NoError(t, err)
	must.NoError(t, stranger.Admit(alloc))
	sign := func(signer *widmgr.LocalSigner, service string, shift time.Duration) fixedJWT {
		handle := widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_" + service + "-", Workload: service, Name: service}
		if service == "" {
			handle = widmgr.TaskHandle(group.Tasks[0], "consul_default")
		}
		signed, err := signer.SignAt(t.Context(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{handle}}, time.Now().Add(shift))
		must.NoError(t, err)
		return fixedJWT(signed[0].JWT.Reveal())
	}

	newer := testutil.StartProxy(t, consul.Address)
	newer.Inject(testutil.Match{}, testutil.NewerConsul())
	for _, config := range []*consulapi.Config{consul.Config(""), newer.Config("")} {
		for jwt, want := range map[fixedJWT]consultoken.Cause{
			sign(trusted, "web", 0):            "",
			sign(trusted, "web", -2*time.Hour): consultoken.CauseJWTExpired,
			sign(stranger, "web", 0):           consultoken.CauseJWTSignature,
			sign(trusted, "elsewhere", 0):      consultoken.CauseJWTAudience,
			sign(trusted, "web.eu", 0):         consultoken.CauseBindName,
			sign(trusted, "", 0):               consultoken.CauseNoBinding,
			"":                                 consultoken.CauseJWTMalformed,
			"not-a-jwt":                        consultoken.CauseJWTMalformed,
		} {
			err := loginError(t, config, "nomad-workloads", jwt)
			test.Eq(t, want, consultoken.Classify(err), test.Sprint(err))
			test.False(t, want.Temporary())
		}
		test.Eq(t, consultoken.CauseAuthMethodMissing, consultoken.Classify(loginError(t, config, "missing", "x")))

		client, err := consulapi.NewClient(config)
		must.NoError(t, err)
		_, _, err = client.ACL().Login(&consulapi.ACLLoginParams{AuthMethod: "nomad-workloads", BearerToken: string(sign(trusted, "web", time.Hour))}, nil)
		test.Eq(t, consultoken.CauseJWTNotYetValid, consultoken.Classify(err))
		_, err = client.ACL().Logout(&consulapi.WriteOptions{Token: uuid.NewString()})
		test.Eq(t, consultoken.CauseTokenNotFound, consultoken.Classify(err))
		_, _, err = client.ACL().TokenReadSelf(&consulapi.QueryOptions{Token: uuid.NewString()})
		test.Eq(t, consultoken.CauseTokenNotFound, consultoken.Classify(err))
		_, err = client.ACL().Logout(&consulapi.WriteOptions{Token: consul.NodeToken(t)})
		test.Eq(t, consultoken.CausePermissionDenied, consultoken.Classify(err))
		err = client.Agent().ServiceDeregisterOpts("ACL not found", &consulapi.QueryOptions{Token: consul.ManagementToken})
		test.Eq(t, consultoken.CauseUnknownService, consultoken.Classify(err))
	}
}

func TestAnswersThatNeedAnotherConsulHaveTheirCause(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		status    int
		body      string
		want      consultoken.Cause
		temporary bool
	}{
		{500, "rpc error making call: No cluster leader", consultoken.CauseNoLeader, true},
		{500, "No known Consul servers", consultoken.CauseNoLeader, true},
		{500, "The ACL system is currently in legacy mode.", consultoken.CauseNoLeader, true},
		{429, "", consultoken.CauseRateLimited, true},
		{429, "Your IP is issuing too many concurrent connections", consultoken.CauseRateLimited, true},
		{503, "rate limit exceeded, try again later", consultoken.CauseRateLimited, true},
		{500, "error verifying token: failed to verify signature: fetching keys oidc: get keys failed", consultoken.CauseJWKSUnreachable, true},
		{500, "error verifying token: failed to verify id token signature", consultoken.CauseJWTSignature, false},
		{500, "Token replication is required for auth methods to function", consultoken.CauseNoReplication, false},
		{500, "rpc error making call: templated policy failed validation: Invalid service name", consultoken.CauseBindName, false},
		{502, "Bad Gateway", consultoken.CauseServerError, true},
		{401, "ACL support disabled", consultoken.CauseACLsDisabled, false},
		{403, "ACL system must be bootstrapped before making any requests that require authorization: ACL not found", consultoken.CauseNotBootstrapped, false},
		{403, "token does not exist: ACL not found", consultoken.CauseTokenNotFound, false},
		{404, "Not Found", consultoken.CauseRejected, false},
		{403, "", consultoken.CauseRejected, false},
	} {
		got := consultoken.Classify(consulapi.StatusError{Code: c.status, Body: c.body})
		test.Eq(t, c.want, got, test.Sprint(c.body))
		test.Eq(t, c.temporary, got.Temporary(), test.Sprint(c.body))
		test.NotEq(t, "", got.Explain().Fix)
	}
}

func TestAClientKeepsItsTLSSettingsAndFollowsNoRedirect(t *testing.T) {
	t.Parallel()
	elsewhere := testutil.StartProxy(t, "127.0.0.1:1")
	elsewhere.Inject(testutil.Match{}, testutil.Answer(200, "{}"))
	server := httptest.NewUnstartedServer(http.RedirectHandler("http://"+elsewhere.Address, http.StatusTemporaryRedirect))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()

	config := &consulapi.Config{Address: server.URL}
	must.Eq(t, consultoken.CauseTLS, consultoken.Classify(loginError(t, config, "m", "jwt")))
	config.TLSConfig.CAPem = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	must.ErrorContains(t, loginError(t, config, "m", "jwt"), "Consul answered 307")
	must.SliceEmpty(t, elsewhere.Requests(testutil.Match{}))
}

func TestNoRequestGoesOutWithAnEmptySecretOrServiceID(t *testing.T) {
	t.Parallel()
	proxy := testutil.StartProxy(t, "127.0.0.1:1")
	proxy.Inject(testutil.Match{}, testutil.Answer(200, "{}"))
	must.ErrorContains(t, loginError(t, proxy.Config("the-agents"), "m", "jwt"), "the reply holds no token")

	client, err := consulhttp.New(proxy.Config("the-agents"), 1)
	must.NoError(t, err)
	must.Error(t, client.DeregisterFromCatalog(t.Context(), consulhttp.Tenancy{Node: "consul1"}, ""))
	must.Len(t, 1, proxy.Requests(testutil.Match{}))
}
