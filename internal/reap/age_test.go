package reap

import (
	"net/http"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

var createTime = regexp.MustCompile(`"CreateTime":"[^"]*"`)

// backdate makes every token seem older, as time or a slow clock would.
func (w *world) backdate(by time.Duration) {
	w.toConsul.Inject(testutil.Match{Path: "/v1/acl/tokens"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Body = createTime.ReplaceAllStringFunc(reply.Body, func(field string) string {
			const layout = `"CreateTime":"` + time.RFC3339Nano + `"`
			created, _ := time.Parse(layout, field)
			return created.Add(-by).Format(layout)
		})
	}))
}

func TestStockTokensOfANameThatIsInUse(t *testing.T) {
	t.Parallel()
	server := testutil.StartConsul(t, testutil.ConsulOptions{})
	fromNomad := testutil.StartProxy(t, server.Address)
	fromNomad.Inject(testutil.Match{Path: "/v1/acl/logout"}, testutil.Answer(http.StatusOK, "true"))
	w := newWorldOn(t, server, testutil.NomadOptions{ConsulAddress: fromNomad.Address, ACLs: true})
	server.Trust(t, testutil.Trust{Method: "for-its-role", JWKSURL: w.nomad.JWKSURL(), Namespaces: []string{"prod"}})
	_, err := w.nomad.Client.Namespaces().Register(&api.Namespace{Name: "prod"}, nil)
	must.NoError(t, err)
	const name, twoPorts = "nomad_task_app", `
		network {
		  port "a" {}
		  port "b" {}
		}
		service {
		  name = "twice"
		  port = "a"
		}
		service {
		  name = "twice"
		  port = "b"
		}`
	// run starts an allocation with a task "app", and returns it with that task's token.
	run := func(j job) (*api.Allocation, string) {
		before := w.stockTokens(t, name)
		j.inTask = "consul {}"
		alloc := w.nomad.Run(t, j.String())
		tokens := slices.DeleteFunc(w.stockTokens(t, name), func(id string) bool { return slices.Contains(before, id) })
		must.Len(t, 1, tokens)
		return alloc, tokens[0]
	}
	first, leakedFirst := run(job{id: "first"})
	second, leakedSecond := run(job{id: "second"})
	live, inUse := run(job{id: "live", inGroup: twoPorts})
	inProd, leakedInProd := run(job{id: "other", namespace: "prod"})
	sole, exact := Config{SoleCluster: true}, Config{SoleCluster: true, ClockMargin: time.Nanosecond}

	w.run(t, "a healthy cluster has no surplus", func(t *testing.T, w *world) {
		report := w.pass(t, exact)
		must.Eq(t, []NameCount{{"nomad_service_twice", 2, 1, 0}, {name, 4, 4, 0}}, report.Undecided)
		must.Zero(t, report.Surplus)
		must.SliceEmpty(t, w.writes())
	})

	for _, alloc := range []*api.Allocation{first, second, inProd} {
		w.nomad.Stop(t, alloc)
	}

	w.run(t, "a role rules out another namespace's allocation", func(t *testing.T, w *world) {
		report := w.report(t, Config{})
		w.expectUnowned(t, report, leakedInProd)
		must.Eq(t, "prod", itemOf(t, report, leakedInProd).Namespace)
		if !w.stockNamesItsNode(t) {
			must.Eq(t, NameCount{name, 4, 1, 3}, report.Undecided[0])
		}
		w.expect(t, w.pass(t, sole), Removed, "no live allocation", leakedInProd)
	})

	w.run(t, "within the margin they are counted", func(t *testing.T, w *world) {
		w.backdate(5 * time.Minute)
		report := w.pass(t, sole)
		w.expect(t, report, Suspected, live.ID, leakedFirst, leakedSecond, inUse)
		must.Eq(t, NameCount{name, 3, 1, 2}, report.Undecided[0])
		must.Eq(t, 2, report.Surplus)
		must.Between(t, 300, *itemOf(t, report, inUse).AgeSeconds, 900)
	})

	w.run(t, "the auth method's leeway widens the margin", func(t *testing.T, w *world) {
		w.backdate(time.Hour)
		w.expect(t, w.report(t, sole), Dead, "more than 10m0s older", leakedFirst)
		for _, edit := range []func(*consulapi.ACLAuthMethod){
			func(m *consulapi.ACLAuthMethod) { m.Config["ClockSkewLeeway"] = time.Hour },
			func(m *consulapi.ACLAuthMethod) {
				m.Config["NotBeforeLeeway"], m.Config["ClockSkewLeeway"] = time.Hour, -time.Hour
			},
		} {
			undo := server.EditAuthMethod(t, stockMethod, edit)
			w.expect(t, w.pass(t, sole), Suspected, live.ID, leakedFirst, inUse)
			undo()
		}
		// Not every version of Consul would store these spellings.
		for _, setting := range []string{`"ClockSkewLeeway":"1h"`, `"clockskewleeway":"3600000000000"`} {
			rule := w.toConsul.Inject(testutil.Match{Path: "/v1/acl/auth-method/"}, replaceText(`"Config":{`, `"Config":{`+setting+","))
			w.expect(t, w.pass(t, sole), Suspected, live.ID, leakedFirst, inUse)
			rule.Remove()
		}
	})

	w.run(t, "those older than the live allocation go", func(t *testing.T, w *world) {
		w.expectUnowned(t, w.report(t, Config{ClockMargin: time.Nanosecond}), leakedFirst, leakedSecond)
		report := w.pass(t, exact)
		w.expect(t, report, Removed, "older than every live allocation", leakedFirst, leakedSecond)
		w.expect(t, report, Suspected, live.ID, inUse)
		must.Zero(t, report.Surplus)
	})

	w.run(t, "a token names its node, as from Nomad 2.0.5", func(t *testing.T, w *world) {
		idle := testutil.StartNomad(t, testutil.NomadOptions{Join: w.nomad})
		on := func(nodeID string) string {
			return w.login(t, map[string]string{"requested_by": name, "node_id": nodeID})
		}
		here, elsewhere, unknown := on(live.NodeID), on(idle.NodeID), on(uuid.NewString())
		report := w.pass(t, Config{})
		w.expect(t, report, Suspected, live.ID, here)
		w.expect(t, report, Removed, "no live allocation", elsewhere)
		w.expect(t, report, Suspected, "--sole-cluster", unknown)
	})
}
