package reap

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

func service(name string) string { return fmt.Sprintf("service { name = %q }\n", name) }

func TestWhatNomadLeaves(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	fromNomad := testutil.StartProxy(t, consul.Address)
	w := newWorldOn(t, consul, testutil.NomadOptions{ConsulAddress: fromNomad.Address, ACLs: true})

	w.run(t, "a token is deleted, and the job's deregistration is lost", func(t *testing.T, w *world) {
		defer fromNomad.Inject(agentDeregister, testutil.Answer(http.StatusOK, "")).Remove()
		alloc := w.nomad.Run(t, job{id: "shop", inGroup: service("shop")}.String())
		id := awaitInstances(t, consul, alloc.ID, 1)[0]
		_, err := consul.Client.ACL().TokenDelete(w.stockTokens(t, "nomad_service_shop")[0], nil)
		must.NoError(t, err)
		w.nomad.Stop(t, alloc)
		w.expect(t, w.pass(t, Config{}), Removed, "complete", id)
	})

	w.run(t, "a batch job ends, and its deregistration is lost", func(t *testing.T, w *world) {
		defer fromNomad.Inject(agentDeregister, testutil.Answer(http.StatusOK, "")).Remove()
		release := filepath.Join(t.TempDir(), "release")
		alloc := w.nomad.Run(t, job{id: "report", kind: "batch", inGroup: service("report"), script: "until [ -e " + release + " ]; do sleep 0.1; done"}.String())
		id := awaitInstances(t, consul, alloc.ID, 1)[0]
		must.NoError(t, os.WriteFile(release, nil, 0o600))
		w.nomad.AwaitAlloc(t, alloc.Job, api.AllocClientStatusComplete)
		w.expect(t, w.pass(t, Config{}), Removed, "complete", id)
	})

	w.run(t, "its tokens name no allocation", func(t *testing.T, w *world) {
		lost := fromNomad.Inject(testutil.Match{Path: "/v1/acl/logout"}, testutil.Answer(http.StatusOK, "true"))
		defer lost.Remove()
		const meta = `meta { env = "prod" }` + "\nupdate { max_parallel = 0 }\n"
		old := w.nomad.Run(t, job{id: "old", inGroup: service("api-staging") + service("api-prod")}.String())
		w.nomad.Stop(t, old)
		current := job{id: "api", inGroup: meta + service("api-${NOMAD_META_env}") + service("before"), inTask: "consul {}"}
		live := w.nomad.Run(t, current.String())
		current.inGroup = strings.Replace(current.inGroup, "before", "after", 1)
		must.Eq(t, live.ID, w.nomad.Run(t, current.String()).ID)

		dead := w.stockTokens(t, "nomad_service_api-staging")
		shared := w.stockTokens(t, "nomad_service_api-prod")
		must.Len(t, 2, shared)
		inUse := slices.Concat(shared, w.stockTokens(t, "nomad_service_before"), w.stockTokens(t, "nomad_task_app"))
		must.Len(t, 4, inUse)
		w.expectUnowned(t, w.report(t, Config{}), dead...)

		forgetful := w.toNomad.Inject(testutil.Match{Path: "/v1/job/api/versions"}, replaceBody(`{"Versions": []}`))
		w.expect(t, w.pass(t, Config{SoleCluster: true}), Suspected, "has dropped the version", dead...)
		forgetful.Remove()

		report := w.pass(t, Config{SoleCluster: true})
		w.expect(t, report, Removed, "no live allocation", dead...)
		w.expect(t, report, Suspected, live.ID, inUse...)

		// An update in place does not make the allocation younger than its tokens.
		report = w.report(t, Config{SoleCluster: true, ClockMargin: time.Nanosecond})
		w.expect(t, report, Suspected, live.ID, inUse[2:]...)
		must.Eq(t, 1, report.Summary[Dead])
	})

	w.run(t, "the reply to the hook's login is lost", func(t *testing.T, w *world) {
		alloc := w.nomad.Run(t, job{id: "hooked", inGroup: service("hooked")}.String())
		flaky := testutil.StartProxy(t, consul.Address)
		flaky.Inject(testutil.Match{Path: "/v1/acl/login", Times: 1}, testutil.DropReply())
		node, err := hooks.Open(hooks.Config{LedgerPath: consultoken.InMemory, Clusters: map[string]hooks.Cluster{
			consultoken.DefaultCluster: {Config: flaky.Config(consul.NodeToken(t)), ServiceAuthMethod: mockMethod},
		}})
		must.NoError(t, err)
		defer node.Close()
		hook, err := node.NewHook(hooks.HookConfig{
			Alloc: alloc, Node: testutil.Node(), Signer: testutil.NewMockSigner(t, alloc),
			Publish: func([]consultoken.Token) error { return nil },
		})
		must.NoError(t, err)
		must.NoError(t, hook.Prerun())
		both := consul.TokensOf(t, alloc.ID)
		must.Len(t, 2, both)
		w.expect(t, w.pass(t, Config{}), Kept, "running", both[0].AccessorID, both[1].AccessorID)

		w.nomad.Stop(t, alloc)
		must.NoError(t, hook.Postrun())
		must.NoError(t, node.Drain(t.Context()))
		stray := consul.TokensOf(t, alloc.ID)
		must.Len(t, 1, stray)
		w.expect(t, w.pass(t, Config{}), Removed, "complete", stray[0].AccessorID)
	})
}
