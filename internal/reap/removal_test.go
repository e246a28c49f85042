package reap

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/testutil"
)

var (
	tokenDelete       = testutil.Match{Method: http.MethodDelete}
	agentDeregister   = testutil.Match{Path: "/v1/agent/service/deregister/"}
	catalogDeregister = testutil.Match{Path: "/v1/catalog/deregister"}
)

func (w *world) orphans(t *testing.T, count int) (ids []string) {
	t.Helper()
	for range count {
		ids = append(ids, w.orphan(t))
	}
	return ids
}

func TestRemovingTokens(t *testing.T) {
	t.Parallel()
	w := newWorld(t)

	w.run(t, "bounds", func(t *testing.T, w *world) {
		tokens, instance := w.orphans(t, 8), w.held(t, uuid.NewString())
		report := w.pass(t, Config{MaxDeletes: 3})
		w.expect(t, report, Removed, "uses the instance's Consul node", instance)
		must.Eq(t, 3, report.Summary[Removed])
		must.Eq(t, 6, report.Summary[Deferred])
		must.Len(t, 6, w.consul.LoginTokens(t))

		began := time.Now()
		must.Eq(t, 6, w.pass(t, Config{Rate: 10}).Summary[Removed])
		must.GreaterEq(t, 500*time.Millisecond, time.Since(began))
		must.Len(t, len(tokens), w.toConsul.Requests(tokenDelete))
	})

	w.run(t, "two copies at once", func(t *testing.T, w *world) {
		w.toConsul.Inject(testutil.Match{}, testutil.NewerConsul())
		w.orphans(t, 40)
		var copies errgroup.Group
		for _, reaper := range []*Reaper{w.reaper(t, Config{}), w.reaper(t, Config{})} {
			copies.Go(func() error { _, err := reaper.Pass(t.Context()); return err })
		}
		must.NoError(t, copies.Wait())
		must.SliceEmpty(t, w.consul.LoginTokens(t))
	})

	w.run(t, "newer Consul says that it is already gone", func(t *testing.T, w *world) {
		token := w.orphan(t)
		w.toConsul.Inject(tokenDelete, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
			reply.Status, reply.Body = http.StatusNotFound, "Cannot find token to delete"
		}))
		w.expect(t, w.pass(t, Config{}), Gone, "", token)
	})

	w.run(t, "its own token dies", func(t *testing.T, w *world) {
		tokens, good := w.orphans(t, 3), w.consulToken
		w.consulToken = w.consul.NewToken(t, examplePolicy(t, "consul"))
		self, _, err := w.consul.ClientWith(t, w.consulToken).ACL().TokenReadSelf(nil)
		must.NoError(t, err)
		w.toConsul.Inject(tokenDelete, func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
			_, _ = w.consul.Client.ACL().TokenDelete(self.AccessorID, nil)
			testutil.NewerConsul()(rw, r, next)
		})
		report, err := w.reaper(t, Config{}).Pass(t.Context())
		must.ErrorContains(t, err, "Consul does not know the token")
		must.Eq(t, len(tokens), report.Summary[Failed]+report.Summary[Deferred])
		must.Len(t, len(tokens), w.consul.LoginTokens(t))

		w.toConsul.Heal()
		w.consulToken = good
		w.expect(t, w.pass(t, Config{}), Removed, "", tokens...)
	})

	w.run(t, "an answer is not believed", func(t *testing.T, w *world) {
		token := w.orphan(t)
		lie := w.toConsul.Inject(tokenDelete, testutil.Answer(http.StatusOK, "true"))
		report, err := w.reaper(t, Config{}).Pass(t.Context())
		must.ErrorContains(t, err, token)
		w.expect(t, report, Failed, "still lists it", token)
		must.Eq(t, maxTries, lie.Hits())

		w.toConsul.Heal()
		w.retry.For = time.Minute
		w.toConsul.Inject(testutil.Match{Method: http.MethodDelete, Times: 1}, testutil.Answer(500, "No cluster leader"))
		w.expect(t, w.pass(t, Config{}), Removed, "", token)
	})

	w.run(t, "Consul fails or hides something", func(t *testing.T, w *world) {
		token := w.orphan(t)
		refused := func(w *world, want string) {
			_, err := w.reaper(t, Config{}).Pass(t.Context())
			must.ErrorContains(t, err, want)
			must.ErrorContains(t, err, "Consul")
			must.SliceEmpty(t, w.writes())
		}
		w.toConsul.Inject(testutil.Match{Path: "/v1/catalog/node-services/"}, setHeader("X-Consul-Results-Filtered-By-ACLs", "true"))
		refused(w, "service:read")
		w.toConsul.Heal()
		w.toConsul.Down()
		refused(w, "cannot be reached")
		w.toConsul.Heal()

		w.consulToken = w.consul.NewToken(t, `acl = "read"`+"\n"+`node_prefix "" { policy = "read" }`+"\n"+`service_prefix "" { policy = "read" }`)
		refused(w, "acl:write")
		w.expect(t, w.report(t, Config{}), Dead, "", token)
		must.SliceEmpty(t, w.writes())
	})

	w.run(t, "an interrupted pass says what it did", func(t *testing.T, w *world) {
		w.orphans(t, 3)
		count := len(w.consul.LoginTokens(t))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		w.toConsul.Inject(tokenDelete, testutil.Rewrite(func(*http.Request, *testutil.Reply) { cancel() }))
		report, err := w.reaper(t, Config{Rate: 0.001}).Pass(ctx)
		must.ErrorContains(t, err, "cut short")
		must.Eq(t, count-1, report.Summary[Deferred])
		must.Len(t, count-1, w.consul.LoginTokens(t))
	})
}

func TestRemovingInstances(t *testing.T) {
	t.Parallel()
	w := newWorld(t)

	w.run(t, "the agent still holds it", func(t *testing.T, w *world) {
		allocID := uuid.NewString()
		id := instanceID(allocID)
		must.NoError(t, w.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{
			ID: id, Name: "web", Port: 80,
			Check:   &consulapi.AgentServiceCheck{CheckID: "_nomad-check-" + madeUp, TTL: "1h"},
			Connect: &consulapi.AgentServiceConnect{SidecarService: &consulapi.AgentServiceRegistration{Check: &consulapi.AgentServiceCheck{TTL: "1h"}}},
		}))
		awaitInstances(t, w.consul, allocID, 2)
		w.expect(t, w.pass(t, Config{}), Removed, "uses the instance's Consul node", id, id+"-sidecar-proxy")
		must.Len(t, 2, w.toConsul.Requests(agentDeregister))
		services, err := w.consul.Client.Agent().Services()
		must.NoError(t, err)
		must.MapEmpty(t, services)
		must.SliceNotContains(t, w.everything(t), "_nomad-check-"+madeUp)
	})

	w.run(t, "the agent holds it under a token that is gone", func(t *testing.T, w *world) {
		allocID := uuid.NewString()
		token, id := w.logins.Stamped(t, allocID, w.nomad.NodeID), instanceID(allocID)
		must.NoError(t, w.consul.ClientWith(t, token.SecretID).Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: id, Name: "web"}))
		awaitInstances(t, w.consul, allocID, 1)
		_, err := w.consul.Client.ACL().TokenDelete(token.AccessorID, nil)
		must.NoError(t, err)
		w.expect(t, w.pass(t, Config{}), Removed, "", id)
		must.Len(t, 1, w.toConsul.Requests(agentDeregister))
	})

	w.run(t, "only the agent has it", func(t *testing.T, w *world) {
		id := w.held(t, uuid.NewString())
		_, err := w.consul.Client.Catalog().Deregister(&consulapi.CatalogDeregistration{Node: w.consul.NodeName, ServiceID: id}, nil)
		must.NoError(t, err)
		w.expect(t, w.pass(t, Config{SoleCluster: true}), Removed, "", id)
		must.Len(t, 1, w.toConsul.Requests(agentDeregister))
	})

	w.run(t, "a node's name does not fit in a URL", func(t *testing.T, w *world) {
		var ghosts []string
		for _, name := range []string{"https://db.example", "..", "/", "a\x1bb", "a b/c?d#e%2F/"} {
			ghost := &consulapi.AgentService{ID: instanceID(uuid.NewString()), Service: "web"}
			ghosts = append(ghosts, ghost.ID)
			for _, node := range []*consulapi.CatalogRegistration{
				{Node: name, ID: uuid.NewString(), Address: "127.0.0.1", Service: ghost},
				{Node: "external/" + name, Address: "127.0.0.1"},
			} {
				_, err := w.consul.Client.Catalog().Register(node, nil)
				must.NoError(t, err)
				defer func() {
					_, err := w.consul.Client.Catalog().Deregister(&consulapi.CatalogDeregistration{Node: node.Node}, nil)
					must.NoError(t, err)
				}()
			}
		}
		report := w.pass(t, Config{SoleCluster: true})
		left, _, err := w.consul.Client.Catalog().Service("web", "", nil)
		must.NoError(t, err)
		must.SliceEmpty(t, left)
		for _, ghost := range ghosts {
			must.Eq(t, Removed, itemOf(t, report, ghost).Outcome)
		}
	})

	w.run(t, "without node:write its token waits", func(t *testing.T, w *world) {
		allocID, good := uuid.NewString(), w.consulToken
		ghost, token, other := w.ghost(t, allocID), w.logins.Stamped(t, allocID, "").AccessorID, w.orphan(t)
		w.consulToken = w.consul.NewToken(t, `acl = "write"`+"\n"+`node_prefix "" { policy = "read" }`+"\n"+`service_prefix "" { policy = "read" }`)
		report, err := w.reaper(t, Config{SoleCluster: true}).Pass(t.Context())
		must.ErrorContains(t, err, "node:write")
		w.expect(t, report, Failed, `node "far"`, ghost)
		w.expect(t, report, Deferred, "must be removed first", token)
		w.expect(t, report, Removed, "", other)

		w.consulToken = good
		w.expect(t, w.pass(t, Config{SoleCluster: true}), Removed, "", ghost, token)
		must.SliceEmpty(t, w.toConsul.Requests(agentDeregister))
	})

	w.run(t, "a client keeps registering it", func(t *testing.T, w *world) {
		allocID := uuid.NewString()
		id, token := w.held(t, allocID), w.logins.Stamped(t, allocID, w.nomad.NodeID).AccessorID
		again := w.toConsul.Inject(agentDeregister, testutil.Rewrite(func(*http.Request, *testutil.Reply) {
			_ = w.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: id, Name: "web"})
		}))
		report, err := w.reaper(t, Config{}).Pass(t.Context())
		must.ErrorContains(t, err, `keeps coming back on node "consul1"`)
		must.Eq(t, Failed, itemOf(t, report, id).Outcome)
		w.expect(t, report, Removed, "", token)
		must.Eq(t, maxTries, again.Hits())
		must.NoError(t, w.consul.Client.Agent().ServiceDeregister(id))
	})

	w.run(t, "it comes back between passes", func(t *testing.T, w *world) {
		allocID, reaper := uuid.NewString(), w.reaper(t, Config{SoleCluster: true})
		for range maxTries {
			id := w.ghost(t, allocID)
			report, err := reaper.Pass(t.Context())
			must.NoError(t, err)
			w.expect(t, report, Removed, "", id)
		}
		id := w.ghost(t, allocID)
		report, err := reaper.Pass(t.Context())
		must.Error(t, err)
		w.expect(t, report, Failed, `keeps coming back on node "far"`, id)
		must.Len(t, maxTries, w.toConsul.Requests(catalogDeregister))
	})

	w.run(t, "Consul Enterprise", testEnterprise)

	// Nothing can remove its instance, so it comes last.
	w.run(t, "an ID does not fit in a URL", func(t *testing.T, w *world) {
		odd, stuck := instanceID(uuid.NewString())+"a b/c?d#e%2F", instanceID(uuid.NewString())+"/../bystander"
		for _, id := range []string{odd, stuck, "bystander"} {
			must.NoError(t, w.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: id, Name: "web"}))
		}
		report, err := w.reaper(t, Config{}).Pass(t.Context())
		must.ErrorContains(t, err, "cannot take this ID in a URL")
		w.expect(t, report, Removed, "", odd)
		w.expect(t, report, Failed, "stop the agent", stuck)
		must.SliceContains(t, w.everything(t), "bystander")
	})
}
