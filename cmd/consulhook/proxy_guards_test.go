package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/transport"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// proxyGuardCases hold that a caller gets no more than Consul would give it.
var proxyGuardCases = []proxyCase{
	{"a JWT earns only its own identity's token", proxyHandsOutTheIdentitysToken},
	{"a JWT that Nomad did not sign earns nothing", proxyVerifiesTheSignature},
	{"a JWT for another audience earns nothing", proxyChecksTheAudience},
	{"an expired JWT is Consul's to judge", proxyLeavesExpiryToConsul},
	{"a task's own login goes to Consul as it is", proxyPassesATasksLogin},
	{"a service ID is no credential", proxyGuardsRegistrations},
	{"a request with no token gets none", proxyAddsNoToken},
	{"a replaced secret works only through the proxy, until its allocation ends", proxyLimitsAReplacedSecret},
	{"a registration that Consul refuses is sent as Nomad did", proxyFallsBackOnARefusedRegistration},
	{"a registration never waits for a login", proxyHoldsNoRegistration},
	{"a body past the limit is refused", proxyLimitsBodies},
	{"it says how long it may hold a login", proxySaysItsBudget},
}

// signIdentity has Nomad's server sign one of an allocation's identities, as its client would.
func signIdentity(t testing.TB, n *testutil.Nomad, alloc *api.Allocation, handle widmgr.Handle) string {
	t.Helper()
	signer := widmgr.RPCSigner{Address: n.RPCAddress, Region: n.Region, Credential: func() (string, error) {
		secret, err := os.ReadFile(filepath.Join(n.DataDir, "client", "secret-id"))
		return string(secret), err
	}}
	signed, err := signer.Sign(t.Context(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{handle}})
	must.NoError(t, err)
	return signed[0].JWT.Reveal()
}

func taskIdentity(alloc *api.Allocation, name string) widmgr.Handle {
	return widmgr.Handle{Kind: widmgr.KindTask, Identity: name, Workload: alloc.JobID, Name: alloc.JobID}
}

func (r *proxyRig) taskJWT(t *testing.T, alloc *api.Allocation, identity string) string {
	t.Helper()
	return signIdentity(t, r.nomad, alloc, taskIdentity(alloc, identity))
}

// loginAsNomad sends the proxy a login like Nomad's.
func (r *proxyRig) loginAsNomad(t *testing.T, token, jwt string) (*consulapi.ACLToken, error) {
	t.Helper()
	params := &consulapi.ACLLoginParams{AuthMethod: "nomad-workloads", BearerToken: jwt, Meta: map[string]string{"requested_by": "nomad_task_any"}}
	created, _, err := r.through(t, token).ACL().Login(params, nil)
	return created, err
}

func (r *proxyRig) mustHaveReachedConsul(t *testing.T, jwt string) {
	t.Helper()
	must.Len(t, 1, r.toConsul.Requests(testutil.Match{Path: "/v1/acl/login", Contains: jwt}))
}

func proxyHandsOutTheIdentitysToken(t *testing.T, r *proxyRig) {
	job := newProxyJob("a", "b")
	job.group = "count = 2"
	r.nomad.Run(t, job.String())
	stubs, _, err := r.nomad.Client.Jobs().Allocations(job.name, false, nil)
	must.NoError(t, err)
	must.Len(t, 2, stubs)
	for _, stub := range stubs {
		alloc := &api.Allocation{ID: stub.ID, JobID: job.name}
		r.awaitInstances(t, alloc, 2)
		// The name in a service's JWT is the signer's word, so it must not choose the token.
		service := widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_" + job.name + "-a-", Workload: job.name + "-a", Name: job.name + "-b"}
		for workload, handle := range map[string]widmgr.Handle{"service_" + job.name + "-a": service, "task_" + job.name: taskIdentity(alloc, "consul_default")} {
			token, err := r.loginAsNomad(t, "", signIdentity(t, r.nomad, alloc, handle))
			must.NoError(t, err)
			must.Eq(t, r.secretOf(t, alloc, workload), token.SecretID)
		}
	}
}

func proxyVerifiesTheSignature(t *testing.T, r *proxyRig) {
	job := newProxyJob()
	alloc := r.nomad.Run(t, job.String())
	one, other := r.taskJWT(t, alloc, "consul_default"), r.taskJWT(t, alloc, "consul_default")
	wrong := one[:strings.LastIndex(one, ".")] + other[strings.LastIndex(other, "."):]
	_, err := r.loginAsNomad(t, r.nodeToken, wrong)
	must.Eq(t, consultoken.CauseJWTSignature, consultoken.Classify(err))
	r.mustHaveReachedConsul(t, wrong)

	r.stopAndLeaveNothing(t, alloc)
	_, err = r.loginAsNomad(t, "", one)
	must.ErrorContains(t, err, "the allocation has ended")
}

func proxyChecksTheAudience(t *testing.T, r *proxyRig) {
	job := newProxyJob()
	job.task = `identity {
        name = "other"
        aud  = ["other.example"]
        ttl  = "1h"
      }`
	alloc := r.nomad.Run(t, job.String())
	jwt := r.taskJWT(t, alloc, "other")
	_, err := r.loginAsNomad(t, r.nodeToken, jwt)
	must.Eq(t, consultoken.CauseJWTAudience, consultoken.Classify(err))
	r.mustHaveReachedConsul(t, jwt)
}

func proxyLeavesExpiryToConsul(t *testing.T, r *proxyRig) {
	job := newProxyJob()
	job.jwtTTL = "1s"
	alloc := r.nomad.Run(t, job.String())
	held, jwt := r.secretOf(t, alloc, "task_"+job.name), r.taskJWT(t, alloc, "consul_default")
	claims, _ := widmgr.NewJWT(jwt).UnverifiedClaims()
	time.Sleep(time.Until(claims.Expiry.Time()))

	token, err := r.loginAsNomad(t, r.nodeToken, jwt)
	must.NoError(t, err)
	must.Eq(t, held, token.SecretID)

	// Consul allows a minute's leeway, so it gives a token of its own.
	token, err = r.loginAsNomad(t, "", jwt)
	must.NoError(t, err)
	must.NotEq(t, held, token.SecretID)
	r.mustHaveReachedConsul(t, jwt)
	must.Positive(t, r.fallbacks(t, "jwt-out-of-date"))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyPassesATasksLogin(t *testing.T, r *proxyRig) {
	job := newProxyJob()
	alloc := r.nomad.Run(t, job.String())
	held := r.secretOf(t, alloc, "task_"+job.name)
	for _, meta := range []map[string]string{nil, {"requested_by": "nomad_task_" + job.name, "alloc_id": alloc.ID}} {
		params := &consulapi.ACLLoginParams{AuthMethod: "nomad-workloads", BearerToken: r.taskJWT(t, alloc, "consul_default"), Meta: meta}
		token, _, err := r.through(t, "").ACL().Login(params, nil)
		must.NoError(t, err)
		must.NotEq(t, held, token.SecretID)
		sent, err := json.Marshal(params)
		must.NoError(t, err)
		must.Len(t, 1, r.toConsul.Requests(testutil.Match{Contains: string(sent)}))

		_, err = r.through(t, token.SecretID).ACL().Logout(nil)
		must.NoError(t, err)
		_, _, err = r.consul.Client.ACL().TokenRead(token.AccessorID, nil)
		must.Error(t, err)
	}
}

func proxyGuardsRegistrations(t *testing.T, r *proxyRig) {
	job, otherJob := newProxyJob("a", "b"), newProxyJob()
	otherJob.group = fmt.Sprintf(`service { name = "%s-a" }`, job.name)
	alloc, other, name := r.nomad.Run(t, job.String()), r.nomad.Run(t, otherJob.String()), job.name+"-a"
	r.awaitInstances(t, alloc, 2)
	own := r.secretOf(t, alloc, "service_"+name)
	sentWith := func(token string) string {
		marker := newProxyJob().name
		registration := &consulapi.AgentServiceRegistration{ID: r.consul.InstancesOf(t, alloc.ID)[0], Name: name, Meta: map[string]string{"marker": marker}}
		_ = r.through(t, token).Agent().ServiceRegister(registration) // Consul refuses most of these.
		return r.toConsul.Requests(testutil.Match{Contains: marker})[0].Token
	}
	for whose, token := range map[string]string{
		"nobody's":                           "",
		"a stranger's":                       r.consul.NewToken(t, `key "x" { policy = "read" }`),
		"the task's":                         r.secretOf(t, alloc, "task_"+job.name),
		"another service's":                  r.secretOf(t, alloc, "service_"+job.name+"-b"),
		"another allocation's for that name": r.secretOf(t, other, "service_"+name),
	} {
		must.Eq(t, token, sentWith(token), must.Sprintf("the token is %s", whose))
	}
	must.Eq(t, own, sentWith(r.nodeToken))
}

func proxyAddsNoToken(t *testing.T, r *proxyRig) {
	name := newProxyJob().name
	r.setKey(t, name, "private")
	_, _, err := r.through(t, "").KV().Get("default/"+name, nil)
	must.Eq(t, consultoken.CausePermissionDenied, consultoken.Classify(err))
	must.Eq(t, "", r.toConsul.Requests(testutil.Match{Path: "/v1/kv/default/" + name})[0].Token)
}

func proxyLimitsAReplacedSecret(t *testing.T, r *proxyRig) {
	job := newProxyJob()
	r.setKey(t, job.name, "private")
	awaitExpiry := r.expireFirstToken(job.name)
	alloc := r.nomad.Run(t, job.String())
	first := r.taskFile(alloc, "secrets/consul_token")
	read := func(client *consulapi.Client) error {
		_, _, err := client.KV().Get("default/"+job.name, nil)
		return err
	}
	awaitExpiry(t)
	must.NoError(t, read(r.through(t, first)))
	must.Positive(t, r.metric(t, `secrets_total{result="swapped"}`))
	must.Error(t, read(r.consul.ClientWith(t, first)))
	self, _, err := r.through(t, first).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	must.Eq(t, first, self.SecretID, must.Sprint("the new secret would work without the proxy"))

	r.stopAndLeaveNothing(t, alloc)
	must.Error(t, read(r.through(t, first)))
}

func proxyFallsBackOnARefusedRegistration(t *testing.T, r *proxyRig) {
	// Consul lower-cases the name in a token, which then cannot register it.
	job := newProxyJob()
	job.task = `meta { tier = "Gold" }
      service { name = "NAME-${NOMAD_META_tier}" }`
	alloc := r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 1)
	sent := r.toConsul.Requests(testutil.Match{Path: "/v1/agent/service/register", Contains: alloc.ID})
	must.NotEq(t, r.nodeToken, sent[0].Token)
	must.Eq(t, r.nodeToken, sent[1].Token)
	r.process.awaitOutput(t, "sent its registration as Nomad did")
	must.Positive(t, r.fallbacks(t, "registration-refused"))
	r.stopAndLeaveNothing(t, alloc)
}

func proxyHoldsNoRegistration(t *testing.T, r *proxyRig) {
	job, release := newProxyJob("a"), make(chan struct{})
	alloc := r.nomad.Run(t, job.String())
	r.toConsul.Inject(loginsOf(job.name), testutil.Hold(release))
	job.services = []string{"a", "added", "withdrawn"}
	r.nomad.Run(t, job.String())
	r.awaitRequest(t, loginsOf(job.name+"-withdrawn"))
	r.awaitInstances(t, alloc, 3)
	job.services = []string{"a", "added"}
	r.nomad.Run(t, job.String())
	r.awaitInstances(t, alloc, 2)

	close(release)
	r.awaitOwnToken(t, job.name+"-added")
	r.awaitTokens(t, alloc, 3)
	must.Len(t, 2, r.consul.InstancesOf(t, alloc.ID))
	// A changed tag or meta would make Nomad register this again at each of those updates.
	must.Len(t, 1, r.toConsul.Requests(testutil.Match{Path: "/v1/agent/service/register", Contains: fmt.Sprintf(`"Name":"%s-a"`, job.name)}))
	r.stopAndLeaveNothing(t, alloc)
}

func (r *proxyRig) send(t *testing.T, method, path string, body []byte) (status int, answer []byte) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, "http://"+r.address+path, bytes.NewReader(body))
	must.NoError(t, err)
	request.Header.Set("X-Consul-Token", r.nodeToken)
	// The answer may come before the whole body could be sent.
	request.Header.Set("Expect", "100-continue")
	response, err := http.DefaultClient.Do(request)
	must.NoError(t, err)
	defer response.Body.Close()
	answer, err = io.ReadAll(response.Body)
	must.NoError(t, err)
	return response.StatusCode, answer
}

func proxyLimitsBodies(t *testing.T, r *proxyRig) {
	for path, method := range map[string]string{"/v1/acl/login": http.MethodPost, "/v1/agent/service/register": http.MethodPut} {
		status, answer := r.send(t, method, path, make([]byte, transport.MaxBodySize+1))
		must.Eq(t, http.StatusRequestEntityTooLarge, status)
		must.StrContains(t, string(answer), "limit of 1048576 bytes")
	}
}

func proxySaysItsBudget(t *testing.T, r *proxyRig) {
	_, answer := r.send(t, http.MethodGet, consul.ProxyInfoPath, nil)
	must.StrHasPrefix(t, `{"budget_seconds":60,`, string(answer))
}
