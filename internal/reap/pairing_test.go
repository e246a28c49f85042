package reap

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

const stockMethod = "nomad-workloads"

// refused checks that a pass fails for want of proof, with --sole-cluster and without.
func (w *world) refused(t *testing.T, config Config, want string) {
	t.Helper()
	for _, config.SoleCluster = range []bool{false, true} {
		report, err := w.reaper(t, config).Pass(t.Context())
		must.ErrorIs(t, err, errUnpaired)
		must.ErrorContains(t, err, "NOMAD_ADDR (http://"+w.toNomad.Address+")")
		must.ErrorContains(t, err, want)
		must.SliceEmpty(t, report.Items)
		must.SliceEmpty(t, w.writes())
	}
}

func replaceText(old, replacement string) testutil.Fault {
	return testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Body = strings.ReplaceAll(reply.Body, old, replacement)
	})
}

func TestTwoClustersWithTheSameNodeNames(t *testing.T) {
	t.Parallel()
	server := testutil.StartConsul(t, testutil.ConsulOptions{})
	fromNomad := testutil.StartProxy(t, server.Address)
	fromNomad.Inject(testutil.Match{Path: "/v1/acl/logout"}, testutil.Answer(http.StatusOK, "true"))
	w, other := newWorldOn(t, server, testutil.NomadOptions{ConsulAddress: fromNomad.Address}), newWorld(t)
	// Consul's servers and reap both fetch Nomad's keys through this.
	toKeys := testutil.StartProxy(t, w.nomad.Address)
	server.EditAuthMethod(t, stockMethod, func(m *consulapi.ACLAuthMethod) { m.Config["JWKSURL"] = "http://" + toKeys.Address + jwks.Path })
	shop := job{id: "shop", inGroup: service("shop")}.String()
	live := w.nomad.Run(t, shop)
	other.nomad.Run(t, shop)
	awaitInstances(t, server, live.ID, 1)
	askOther := func(t *testing.T, w *world) {
		w.toNomad, w.nomadToken = testutil.StartProxy(t, other.nomad.Address), other.nomadToken
	}

	w.run(t, "NOMAD_ADDR names the other cluster", func(t *testing.T, w *world) {
		askOther(t, w)
		w.refused(t, Config{}, `auth method "nomad-workloads" trusts none of this Nomad's keys`)

		// A stamp that names the other cluster's node proves nothing against that.
		w.logins.Stamped(t, uuid.NewString(), other.nomad.NodeID)
		w.refused(t, Config{}, "trusts none")
	})

	_, err := server.Client.ACL().AuthMethodDelete(mockMethod, nil)
	must.NoError(t, err)

	w.run(t, "the auth method's URL leads to the other cluster from here", func(t *testing.T, w *world) {
		askOther(t, w)
		keys, err := jwks.Fetch(t.Context(), other.nomad.JWKSURL(), "")
		must.NoError(t, err)
		encoded, err := keys[0].MarshalJSON()
		must.NoError(t, err)
		defer toKeys.Inject(testutil.Match{}, replaceBody(`{"keys": [`+string(encoded)+`]}`)).Remove()
		// reap only compares this address with the machine's own.
		w.toConsul.Inject(testutil.Match{Path: "/v1/agent/members"}, replaceText("127.0.0.1", "192.0.2.1"))
		w.refused(t, Config{}, "may lead elsewhere from this machine")
	})

	w.run(t, "reap cannot fetch the keys", func(t *testing.T, w *world) {
		toKeys.Down()
		defer toKeys.Up()
		wrong := *w
		askOther(t, &wrong)
		wrong.refused(t, Config{}, "cannot be checked")

		// The live allocation's instance is the proof.
		ghost := w.ghost(t, uuid.NewString())
		w.expect(t, w.pass(t, Config{SoleCluster: true}), Removed, "--sole-cluster", ghost)
	})

	w.run(t, "the copy of the keys is wholly out of date", func(t *testing.T, w *world) {
		defer server.EditAuthMethod(t, stockMethod, func(m *consulapi.ACLAuthMethod) {
			m.Config["JWKSURL"], m.Config["JWTValidationPubKeys"] = "", []string{other.nomad.PublicKey(t)}
		})()
		report := w.pass(t, Config{SoleCluster: true})
		reason := "trusts none"
		if w.stockNamesItsNode(t) {
			reason = live.ID
		}
		w.expect(t, report, Suspected, reason, w.stockTokens(t, "nomad_service_shop")...)
		must.StrContains(t, strings.Join(report.Warnings, "\n"), "--sole-cluster does not apply")
	})

	w.run(t, "no job runs", func(t *testing.T, w *world) {
		w.nomad.Stop(t, live)
		awaitInstances(t, server, live.ID, 0)
		leaked := w.stockTokens(t, "nomad_service_shop")
		toKeys.Down()
		namesNode := w.stockNamesItsNode(t)
		if namesNode {
			w.expect(t, w.report(t, Config{}), Dead, "no live allocation", leaked...)
		} else {
			w.refused(t, Config{}, "start a job that has a Consul service")
		}
		toKeys.Up()
		w.expect(t, w.report(t, Config{SoleCluster: true}), Dead, "no live allocation", leaked...)

		// The copy has a key that Nomad lacks, and lacks Nomad's newest.
		server.EditAuthMethod(t, stockMethod, func(m *consulapi.ACLAuthMethod) {
			m.Config["JWKSURL"], m.Config["JWTValidationPubKeys"] = "", []string{other.nomad.PublicKey(t), "region global\n" + w.nomad.PublicKey(t)}
		})
		_, _, err := w.nomad.Client.Keyring().Rotate(&api.KeyringRotateOptions{}, nil)
		must.NoError(t, err)
		forgotten := w.held(t, uuid.NewString())
		report := w.pass(t, Config{})
		w.expect(t, report, Removed, "uses the instance's Consul node", forgotten)
		if !namesNode {
			report = w.pass(t, Config{SoleCluster: true})
		}
		w.expect(t, report, Removed, "no live allocation", leaked...)
	})
}

func TestTwoClustersShareAConsul(t *testing.T) {
	t.Parallel()
	server := testutil.StartConsul(t, testutil.ConsulOptions{})
	type cluster struct {
		*world
		agent  *testutil.Consul
		method string
		leaked []string
		living []string
	}
	clusters := []*cluster{
		{agent: server, method: stockMethod},
		{agent: testutil.StartConsul(t, testutil.ConsulOptions{Join: server, NodeName: "consul2"}), method: "second"},
	}
	for _, c := range clusters {
		fromNomad := testutil.StartProxy(t, c.agent.Address)
		fromNomad.Inject(testutil.Match{Path: "/v1/acl/logout"}, testutil.Answer(http.StatusOK, "true"))
		c.world = &world{consul: c.agent, consulToken: server.NewToken(t, examplePolicy(t, "consul")), nomad: testutil.StartNomad(t, testutil.NomadOptions{
			ConsulAddress: sparingMadeUp(t, fromNomad.Address), ConsulToken: server.NodeToken(t), ConsulConfig: `service_auth_method = "` + c.method + `"`,
		})}
		c.toConsul, c.toNomad = testutil.StartProxy(t, c.agent.Address), testutil.StartProxy(t, c.nomad.Address)
		server.Trust(t, testutil.Trust{Method: c.method, JWKSURL: c.nomad.JWKSURL()})
		c.nomad.Stop(t, c.nomad.Run(t, job{id: "old", inGroup: service("old-" + c.method)}.String()))
		live := c.nomad.Run(t, job{id: "shop", inGroup: service("shop-" + c.method)}.String())
		c.leaked = c.stockTokens(t, "nomad_service_old-"+c.method)
		c.living = append(c.stockTokens(t, "nomad_service_shop-"+c.method), awaitInstances(t, c.agent, live.ID, 1)...)
	}
	for i, c := range clusters {
		other := clusters[1-i]
		c.refused(t, Config{AuthMethods: []string{other.method}}, "--auth-method "+c.method)

		forgotten := c.held(t, uuid.NewString())
		// This is what an agent that served both clusters would hold.
		theirs := &consulapi.AgentServiceRegistration{ID: instanceID(uuid.NewString()), Name: "shop-" + other.method}
		must.NoError(t, c.agent.Client.Agent().ServiceRegister(theirs))
		report := c.pass(t, Config{SoleCluster: true, AuthMethods: []string{c.method}})
		c.expect(t, report, Removed, "", append(c.leaked, forgotten)...)
		c.expect(t, report, Suspected, "may belong to another cluster", theirs.ID)
		must.NoError(t, c.agent.Client.Agent().ServiceDeregister(theirs.ID))

		report = c.pass(t, Config{SoleCluster: true, AuthMethods: []string{c.method, other.method}})
		c.expect(t, report, Suspected, "trusts none", other.living...)
		must.Zero(t, report.Surplus)
		must.SliceContainsSubset(t, c.everything(t), slices.Concat(c.living, other.living))
	}
}
