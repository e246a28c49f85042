package hooks_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

func TestALoginThatFindsNoLeaderOrIsRateLimitedOnceIsRetried(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	for _, fault := range []testutil.Fault{
		testutil.Answer(500, "No cluster leader"),
		testutil.Answer(429, ""),
		testutil.Answer(503, "rate limit exceeded, try again later"),
		testutil.Answer(502, "<html>Bad Gateway</html>"),
		testutil.Reset(),
	} {
		rule := r.proxy.Inject(once(logins), fault)
		w := r.start(shop())
		must.Eq(t, 1, rule.Hits())
		must.Eq(t, shopTokens, w.inConsul())
		w.end()
	}
}

func TestALoginThatTakesSixSecondsSucceeds(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	// Nomad supplies a client that gives up sooner.
	r.config.Clusters["default"].Config.HttpClient = &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{}}
	r.restart()
	r.proxy.Inject(once(logins), testutil.Delay(6*time.Second))
	w := r.start(shop())
	must.Len(t, 3, r.proxy.Requests(logins))
	w.end()
}

func TestALostLoginReplyLeavesOnlyAStampedStray(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.proxy.Inject(once(loginOf("web")), testutil.DropReply())
	w := r.start(shop())
	must.MapLen(t, 3, w.tokens())
	must.NoError(t, w.Postrun())
	r.drain()

	strays := r.consul.LoginTokens(t)
	must.Len(t, 1, strays)
	stamp, _ := consultoken.ParseStamp(strays[0].Description)
	must.Eq(t, consultoken.Stamp{
		RequestedBy: "nomad_service_web", AllocID: w.alloc.ID, NodeID: r.host.ID, JobID: "shop", Namespace: "default",
		Region: "global", Identity: "consul-service_${NOMAD_GROUP_NAME}-", KeyID: r.signer.KeyID(),
	}, stamp)
}

// TestPreKillEndsPrerunAtOnce holds the time to it, in fake time.
func TestPreKillEndsAPrerunWhoseLoginsHang(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	release := make(chan struct{})
	r.proxy.Inject(testutil.Match{Path: logins.Path, Skip: 1}, testutil.Hold(release))
	w := r.place(shop())
	result := inBackground(w.Prerun)
	r.awaitRequests(logins, 3)
	w.PreKill()
	must.ErrorIs(t, <-result, consultoken.ErrStopped)
	must.Zero(t, w.publishes())

	// The logins succeed after all, when nobody waits for them any more.
	close(release)
	r.drain()
	must.Len(t, 3, r.proxy.Requests(logouts))
	w.mustBeGone()
}

func TestPreKillKeepsAndReplacesTheTokensOfDrainingTasks(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 100 * time.Millisecond})
	w := r.start(shop())
	w.PreKill()
	w.deleteToken("task app")
	w.awaitTokens(shopTokens...)
	must.Len(t, 4, r.proxy.Requests(logins))
	w.end()
}

func TestATokenThatNeverBecomesReadableFailsInTheBudget(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{budget: 5 * time.Second})
	r.proxy.Inject(reads, testutil.Answer(403, "ACL not found"))
	w := r.place(shop())
	err := w.Prerun()
	must.ErrorContains(t, err, "gave up after 5s")
	must.Eq(t, consultoken.CauseNotReplicated, consultoken.Classify(err))
	must.Len(t, 3, r.proxy.Requests(logins))
	must.Zero(t, w.publishes())
	r.drain()
	w.mustBeGone()
}

func TestATokenIsPublishedOnlyOnceItIsReadable(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	lag := r.proxy.Inject(reads, testutil.Answer(404, "Supplied token does not exist"))
	w := r.place(shop())
	result := inBackground(w.Prerun)
	r.awaitRequests(reads, 9)
	must.Zero(t, w.publishes())
	lag.Remove()
	must.NoError(t, <-result)
	must.Len(t, 3, r.proxy.Requests(logins))
}

func TestFourAllocationsOf64IdentitiesRunOnFewConnections(t *testing.T) {
	t.Parallel()
	newRig(t, rigOptions{}).runFourAllocationsOf64()
}

// runFourAllocationsOf64 returns how long they took to start.
func (r *rig) runFourAllocationsOf64() time.Duration {
	r.proxy.Inject(testutil.Match{}, testutil.Delay(addedLatency))
	var all []*workload
	for range 4 {
		all = append(all, r.place(testutil.Group(testutil.NumberedServices(64))))
	}
	elapsed := timed(func() {
		var starting errgroup.Group
		for _, w := range all {
			starting.Go(w.Prerun)
		}
		must.NoError(r.t, starting.Wait())
	})
	must.Len(r.t, 4*64, r.consul.LoginTokens(r.t))
	for _, w := range all {
		w.end()
	}
	must.LessEq(r.t, 64, r.proxy.Connections())
	return elapsed
}

func TestACachedJWTThatExpiredJustBeforeLoginIsSignedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.signer.SignExpired(1)
	w := r.start(shop())
	must.Eq(t, shopTokens, w.inConsul())
	must.Len(t, 6, r.signer.JWTs())

	// When new JWTs are no better, a clock is wrong, and waiting will not help.
	r.signer.SignExpired(1000)
	must.ErrorContains(t, r.place(shop()).Prerun(), "check the clocks")
}

func TestAJWTThatRunsOutKeepsTheTokenAndNotifiesNobody(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 50 * time.Millisecond})
	group := testutil.Group(testutil.Services("web"))
	group.Services[0].Identity = &api.WorkloadIdentity{Audience: []string{"consul.io"}, TTL: time.Second}
	w := r.start(group)
	// These checks take longer than the JWT lasts.
	r.awaitRequests(reads, 30)
	must.Len(t, 1, r.signer.Requests())
	must.Eq(t, 1, w.publishes())
	must.Len(t, 1, r.proxy.Requests(logins))
	w.awaitTokens("service web")
}

func TestTwoTasksWithOneIdentityNameEachGetTheirOwnToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(testutil.Group(nil, testutil.Task("app"), testutil.Task("log")))
	byName := hooks.TokensForNomad(w.published[0])["default"]
	for _, task := range []string{"app", "log"} {
		token, _, err := r.consul.ClientWith(t, byName["consul_default/"+task].SecretID).ACL().TokenReadSelf(nil)
		must.NoError(t, err)
		must.StrContains(t, token.Description, `"nomad_task_`+task+`"`)
	}
	w.end()
}

func TestTwoClustersSeeOnlyTheirOwnJWTsAndEveryCallCarriesThePartition(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	edge := testutil.StartConsul(t, testutil.ConsulOptions{})
	edge.Trust(t, testutil.Trust{Method: "edge-tasks", PublicKey: r.signer.PublicKey()})
	edgeProxy := testutil.StartProxy(t, edge.Address)
	r.config.Clusters["edge"] = hooks.Cluster{Config: edgeProxy.Config(edge.NodeToken(t)), TaskAuthMethod: "edge-tasks"}
	r.host.Attributes["consul.partition"], r.host.Attributes["consul.edge.partition"] = "blue", "green"
	r.restart()
	for _, proxy := range []*testutil.Proxy{r.proxy, edgeProxy} {
		proxy.Inject(testutil.Match{}, enterprise("team"))
	}
	task := testutil.Task("app")
	task.Consul.Cluster = "edge"
	w := r.start(testutil.Group(testutil.Services("web"), task))
	must.Eq(t, []string{"service web"}, w.inConsul())
	must.Len(t, 1, edge.TokensOf(t, w.alloc.ID))
	must.MapContainsKey(t, hooks.TokensForNomad(w.published[0])["edge"], "consul_edge/app")
	w.end()
	must.SliceEmpty(t, edge.LoginTokens(t))

	for _, jwt := range r.signer.JWTs() {
		must.Eq(t, 1, len(r.proxy.Requests(testutil.Match{Contains: jwt}))+len(edgeProxy.Requests(testutil.Match{Contains: jwt})))
	}
	for partition, proxy := range map[string]*testutil.Proxy{"blue": r.proxy, "green": edgeProxy} {
		for match, namespace := range map[testutil.Match]string{logins: "", reads: "team", logouts: "team"} {
			requests := proxy.Requests(match)
			must.Len(t, 1, requests)
			must.Eq(t, partition, requests[0].Query.Get("partition"))
			must.Eq(t, namespace, requests[0].Query.Get("ns"))
		}
	}
	must.Len(t, 1, r.proxy.Requests(testutil.Match{Path: "/v1/agent/services", Contains: "ns=team&partition=blue"}))
}

// enterprise takes any namespace and partition, and says that new tokens are in the given namespace.
func enterprise(namespace string) testutil.Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		query := r.URL.Query()
		query.Del("ns")
		query.Del("partition")
		r.URL.RawQuery = query.Encode()
		testutil.Rewrite(func(r *http.Request, reply *testutil.Reply) {
			if r.URL.Path == logins.Path {
				reply.Body = strings.Replace(reply.Body, "{", `{"Namespace":"`+namespace+`",`, 1)
			}
		})(w, r, next)
	}
}

func TestAConsulNamespaceInTheJobDoesNotStopTeardownWhereThereAreNone(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	group := testutil.Group(testutil.Services("web"))
	group.Consul = &api.Consul{Namespace: "team"}
	w := r.start(group)
	w.register()
	w.end()
}

func TestWhenTheSecondLoginIsRefusedForGoodTheFirstIsLoggedOut(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	rules, _, err := r.consul.Client.ACL().BindingRuleList(hooks.DefaultAuthMethod, nil)
	must.NoError(t, err)
	rule := rules[slices.IndexFunc(rules, func(rule *consulapi.ACLBindingRule) bool { return rule.BindType == "service" })]
	rule.Selector = `value.nomad_service == "first"`
	_, _, err = r.consul.Client.ACL().BindingRuleUpdate(rule, nil)
	must.NoError(t, err)
	release := make(chan struct{})
	r.proxy.Inject(loginOf("second"), testutil.Hold(release))

	w := r.place(testutil.Group(testutil.Services("first", "second")))
	result := inBackground(w.Prerun)
	r.awaitEvent(succeeded(consultoken.EventLogin))
	close(release)
	message := fmt.Sprint(<-result)
	must.StrHasPrefix(t, `no Consul token for service "second" from auth method "nomad-workloads": Consul answered 403 "`, message)
	must.StrHasSuffix(t, "; likely cause: "+consultoken.CauseNoBinding.Explain().Why+"; to fix it, "+consultoken.CauseNoBinding.Explain().Fix, message)
	must.Len(t, 2, r.proxy.Requests(loginOf("second")), must.Sprint("a refusal gets one more try, and no more"))
	r.drain()
	must.Len(t, 1, r.proxy.Requests(logouts))
	w.mustBeGone()
}

func TestNoSecretReachesALogAnEventOrAnError(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{budget: 10 * time.Second, checkEvery: 100 * time.Millisecond})
	// The worst proxy puts the whole request into its error page.
	echo := func(status int) testutil.Fault {
		return func(w http.ResponseWriter, request *http.Request, _ http.Handler) {
			w.WriteHeader(status)
			_, _ = io.WriteString(w, request.Header.Get("X-Consul-Token"))
			_, _ = io.Copy(w, request.Body)
		}
	}
	var errs []error
	for _, match := range []testutil.Match{logins, reads} {
		rule := r.proxy.Inject(match, echo(400))
		err := r.place(shop()).Prerun()
		must.ErrorContains(t, err, "[redacted]")
		errs = append(errs, err)
		rule.Remove()
	}
	w := r.start(shop())
	w.register()
	w.deleteToken("service web")
	w.awaitTokens(shopTokens...)
	r.proxy.Inject(testutil.Match{}, echo(500))
	w.change(shop("added"))
	errs = append(errs, w.Update(w.alloc), w.Postrun())
	r.proxy.Heal()
	r.proxy.Inject(once(logouts), echo(500))
	r.drain()

	output := r.logs.String() + fmt.Sprintf("%v %+v %#v", errs, errs, errs) + fmt.Sprintf("%v %+v %#v", w.published, w.published, w.published)
	events := r.events.that(func(consultoken.Event) bool { return true })
	output += fmt.Sprintf("%v %+v %#v", events, events, events)
	must.StrContains(t, output, "[DEBUG]")
	secrets := r.signer.JWTs()
	for _, request := range r.proxy.Requests(testutil.Match{}) {
		secrets = append(secrets, request.Token)
	}
	for _, secret := range secrets {
		// The start alone is enough to find one that was cut short.
		must.StrNotContains(t, output, secret[:min(len(secret), 100)])
	}
}

func TestANameThatATemplatedPolicyRefusesIsNotRetried(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	if r.consul.AtLeast("1.17") {
		_, _, err := r.consul.Client.ACL().BindingRuleCreate(&consulapi.ACLBindingRule{
			AuthMethod: hooks.DefaultAuthMethod, BindType: consulapi.BindingRuleBindTypeTemplatedPolicy, BindName: "builtin/service",
			BindVars: &consulapi.ACLTemplatedPolicyVariables{Name: "${value.nomad_task}"},
		}, nil)
		must.NoError(t, err)
	} else {
		r.proxy.Inject(logins, testutil.Answer(500, "templated policy failed validation: Invalid service name"))
	}
	err := r.place(testutil.Group(nil, testutil.Task("my.app"))).Prerun()
	must.Eq(t, consultoken.CauseBindName, consultoken.Classify(err), must.Sprint(err))
	must.Len(t, 1, r.proxy.Requests(logins))
}
