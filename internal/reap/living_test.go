package reap

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/testutil"
)

var (
	allocList  = testutil.Match{Path: "/v1/allocations"}
	allocRead  = testutil.Match{Path: "/v1/allocation/"}
	secondLook = testutil.Match{Path: "/v1/regions", Skip: 1}
)

func TestTheLivingStay(t *testing.T) {
	t.Parallel()
	began := time.Now()
	w := newWorld(t)
	_, err := w.nomad.Client.Namespaces().Register(&api.Namespace{Name: "secret"}, nil)
	must.NoError(t, err)
	live := w.nomad.Run(t, job{id: "shop", namespace: "secret"}.String())
	living := []string{w.logins.Stamped(t, live.ID, live.NodeID).AccessorID, w.ghost(t, live.ID)}
	dead := w.finished(t, "done")
	sole := Config{SoleCluster: true}

	w.run(t, "nothing suspect means no wait", func(t *testing.T, w *world) {
		w.expect(t, w.pass(t, Config{Grace: time.Hour}), Kept, "running", living...)
		must.Len(t, 1, w.toNomad.Requests(allocList))
	})

	w.run(t, "a dead and a live allocation share every name", func(t *testing.T, w *world) {
		theirs := []string{w.logins.Stamped(t, dead.ID, dead.NodeID).AccessorID, w.ghost(t, dead.ID)}
		const grace = 300 * time.Millisecond
		report := w.pass(t, Config{Grace: grace})
		w.expect(t, report, Removed, "complete", theirs...)
		w.expect(t, report, Kept, "running", living...)
		for _, id := range living {
			item := itemOf(t, report, id)
			must.Eq(t, "secret/shop", item.Namespace+"/"+item.JobID)
			must.Between(t, 0, *item.AgeSeconds, int64(time.Since(began).Seconds()))
		}
		must.SliceNotContains(t, w.everything(t), "_nomad-check-"+dead.ID)
		must.SliceContainsSubset(t, w.everything(t), []string{"far", "_nomad-check-" + live.ID})

		writes := w.writes()
		must.Len(t, 2, writes)
		must.Eq(t, "/v1/catalog/deregister", writes[0].Path)
		nomadLists, consulLists := w.toNomad.Requests(allocList), w.toConsul.Requests(testutil.Match{Path: "/v1/acl/tokens", Contains: mockMethod})
		must.Len(t, 2, nomadLists)
		must.GreaterEq(t, grace, nomadLists[1].Began.Sub(nomadLists[0].Began))
		for i, list := range nomadLists {
			must.True(t, consulLists[i].Began.Before(list.Began))
			must.True(t, consulLists[i].Query.Has("consistent"))
			must.False(t, list.Query.Has("stale"))
		}
	})

	w.run(t, "an allocation starts between the two listings", func(t *testing.T, w *world) {
		var token string
		report, err := w.before(t, w.toConsul, testutil.Match{Path: "/v1/acl/tokens"}, sole, func() {
			late := w.nomad.Run(t, job{id: "late"}.String())
			token = w.logins.Stamped(t, late.ID, late.NodeID).AccessorID
		})
		must.NoError(t, err)
		w.expect(t, report, Kept, "running", token)
	})

	w.run(t, "Nomad knows it only at the second look", func(t *testing.T, w *world) {
		w.toNomad.Inject(testutil.Match{Path: allocList.Path, Times: 1}, replaceBody("[]"))
		denial := w.toNomad.Inject(testutil.Match{Path: allocRead.Path + live.ID, Times: 1}, testutil.Answer(http.StatusNotFound, "alloc not found"))
		w.expect(t, w.pass(t, sole), Kept, "running", living...)
		must.Eq(t, 1, denial.Hits())
	})

	w.run(t, "a list leaves it out", func(t *testing.T, w *world) {
		w.toNomad.Inject(allocList, replaceBody("[]"))
		w.expect(t, w.pass(t, sole), Kept, "running", living...)
	})

	w.run(t, "every page is read", func(t *testing.T, w *world) {
		w.toNomad.Inject(allocList, func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
			r.URL.RawQuery = strings.Replace(r.URL.RawQuery, "per_page=1000", "per_page=1", 1)
			next.ServeHTTP(rw, r)
		})
		w.expect(t, w.pass(t, sole), Kept, "running", living...)
		must.Len(t, 3, w.toNomad.Requests(allocList))
		must.SliceEmpty(t, w.toNomad.Requests(allocRead))
	})

	w.run(t, "older Nomad's pages lead back to the first", func(t *testing.T, w *world) {
		w.toNomad.Inject(allocList, func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
			r.URL.RawQuery = strings.NewReplacer("per_page=1000", "per_page=1", "next_token=", "ignored=").Replace(r.URL.RawQuery)
			next.ServeHTTP(rw, r)
		})
		w.expect(t, w.pass(t, sole), Kept, "running", living...)
		must.SliceEmpty(t, w.toNomad.Requests(allocRead))
	})

	w.run(t, "it is disconnected, or has a new status", func(t *testing.T, w *world) {
		for _, status := range []string{api.AllocClientStatusUnknown, "hibernating"} {
			w.toNomad.Heal()
			w.toNomad.Inject(allocList, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
				reply.Body = strings.ReplaceAll(reply.Body, `"ClientStatus":"running"`, fmt.Sprintf(`"ClientStatus":%q`, status))
			}))
			w.expect(t, w.pass(t, sole), Kept, status, living...)
		}
	})

	w.run(t, "Nomad fails or hides something", func(t *testing.T, w *world) {
		orphan := w.orphan(t)
		refused := func(t *testing.T, reaper *Reaper, want string) {
			t.Helper()
			report, err := reaper.Pass(t.Context())
			must.ErrorContains(t, err, want)
			must.ErrorContains(t, err, "Nomad")
			must.StrNotContains(t, err.Error(), w.nomadToken)
			must.SliceEmpty(t, report.Items)
			must.SliceEmpty(t, w.writes())
		}
		for _, c := range []struct {
			match testutil.Match
			fault testutil.Fault
			want  string
		}{
			{allocList, testutil.Answer(500, "No cluster leader"), "No cluster leader"},
			{allocList, testutil.Answer(403, "Permission denied"), "read-job"},
			{allocList, testutil.Answer(200, "[]"), "may be stale"},
			{allocList, setHeader("X-Nomad-KnownLeader", "false"), "may be stale"},
			{allocList, setHeader("X-Nomad-LastContact", "900"), "may be stale"},
			{allocList, setHeader("X-Nomad-NextToken", "same"), "repeat"},
			{allocRead, testutil.Answer(404, "no route; your token was "+w.nomadToken), "404"},
			{allocRead, testutil.Answer(500, `Unknown allocation "x"`), "read-job"},
			{allocRead, replaceBody("{}"), "not that allocation"},
			{testutil.Match{Path: "/v1/nodes"}, testutil.Answer(403, "Permission denied"), "node:read"},
			{testutil.Match{Path: "/v1/regions"}, replaceBody("[]"), "empty"},
			{secondLook, testutil.Reset(), "cannot be reached"},
		} {
			rule := w.toNomad.Inject(c.match, c.fault)
			refused(t, w.reaper(t, sole), c.want)
			rule.Remove()
		}

		narrow := *w
		narrow.nomadToken = w.nomad.NewToken(t, examplePolicy(t, "nomad")+`namespace "secret" { policy = "deny" }`)
		refused(t, narrow.reaper(t, sole), `lacks read-job on namespace "secret"`)
		// Even if the check of the token is fooled, the hidden allocation is not taken for absent.
		fooled := w.toNomad.Inject(testutil.Match{Path: "/v1/acl/token/self"}, replaceBody(`{"Type": "management"}`))
		refused(t, narrow.reaper(t, sole), "read-job")
		fooled.Remove()

		w.expect(t, w.pass(t, Config{}), Removed, "its node belongs to this cluster", orphan)
	})

	w.run(t, "a stopped or purged job still shuts down", func(t *testing.T, w *world) {
		dir := t.TempDir()
		ready, release := filepath.Join(dir, "ready"), filepath.Join(dir, "release")
		script := fmt.Sprintf("trap '' INT TERM; touch %s; until [ -e %s ]; do sleep 0.1; done", ready, release)
		slow := w.nomad.Run(t, job{id: "slow", script: script}.String())
		testutil.Eventually(t, func() error { _, err := os.Stat(ready); return err })
		token := w.logins.Stamped(t, slow.ID, slow.NodeID)
		await := func(purge bool, reached func(*api.Allocation, error) bool) {
			_, _, err := w.nomad.Client.Jobs().Deregister("slow", purge, nil)
			must.NoError(t, err)
			testutil.Eventually(t, func() error {
				if alloc, _, err := w.nomad.Client.Allocations().Info(slow.ID, nil); !reached(alloc, err) {
					return errors.New("Nomad has not acted yet")
				}
				return nil
			})
		}
		await(false, func(alloc *api.Allocation, err error) bool { return err == nil && alloc.DesiredStatus == "stop" })
		w.expect(t, w.pass(t, sole), Kept, "running", token.AccessorID)

		// It is purged during a pass: dead at the second look only.
		w.orphan(t)
		w.toNomad.Heal()
		report, err := w.before(t, w.toNomad, secondLook, sole, func() {
			await(true, func(_ *api.Allocation, err error) bool { return nomad.NotFound(err, "alloc") })
		})
		must.NoError(t, err)
		w.expect(t, report, Suspected, "only in the second scan", token.AccessorID)

		// In the next pass, the token lasts through the grace, and its owner logs it out.
		writes := len(w.writes())
		report, err = w.before(t, w.toConsul, testutil.Match{Path: "/v1/acl/token/self", Skip: 1}, sole, func() {
			must.NoError(t, os.WriteFile(release, nil, 0o600))
			_, err := w.consul.Client.ACL().Logout(&consulapi.WriteOptions{Token: token.SecretID})
			must.NoError(t, err)
		})
		must.NoError(t, err)
		w.expect(t, report, Gone, "between the two scans", token.AccessorID)
		must.Len(t, writes, w.writes())
	})

	w.run(t, "what is not Nomad's is never touched", func(t *testing.T, w *world) {
		stamp := fmt.Sprintf(`token created via login: {"requested_by":"nomad_service_web","alloc_id":%q}`, dead.ID)
		_, _, err := w.consul.Client.ACL().TokenCreate(&consulapi.ACLToken{Description: stamp}, nil)
		must.NoError(t, err)
		foreign := w.consul.NewLogins(t, "kubernetes").Stamped(t, dead.ID, dead.NodeID)
		w.consul.AlsoTrust(t, "kubernetes", w.nomad.PublicKey(t))
		edited := w.logins.Stamped(t, dead.ID, dead.NodeID)
		edited.Description = stamp[:len(stamp)-1]
		_, _, err = w.consul.Client.ACL().TokenUpdate(edited, nil)
		must.NoError(t, err)
		unreadable := []string{
			edited.AccessorID,
			w.login(t, nil),
			w.login(t, map[string]string{"requested_by": "terraform"}),
			w.login(t, map[string]string{"requested_by": "nomad_task_x", "identity": "consul_default"}),
			w.logins.Stamped(t, "../jobs", dead.NodeID).AccessorID,
			w.logins.Stamped(t, strings.ToUpper(live.ID), live.NodeID).AccessorID,
		}
		for _, id := range []string{"web", "_nomad-client-" + madeUp, "_nomad-task-" + madeUp, "x" + instanceID(dead.ID)} {
			must.NoError(t, w.consul.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: id, Name: "web"}))
		}
		before, orphan := w.everything(t), w.logins.Stamped(t, uuid.NewString(), "").AccessorID
		// A Consul that ignores the filter lists the tokens of all auth methods.
		w.toConsul.Inject(testutil.Match{Path: "/v1/acl/tokens"}, func(rw http.ResponseWriter, r *http.Request, next http.Handler) {
			r.URL.RawQuery = "consistent"
			next.ServeHTTP(rw, r)
		})
		report := w.pass(t, sole)
		w.expect(t, report, Kept, "description", unreadable...)
		w.expect(t, report, Removed, "--sole-cluster", orphan)
		must.SliceContainsAll(t, before, w.everything(t))

		w.expect(t, w.pass(t, Config{AuthMethods: []string{"kubernetes", "kubernetes"}}), Removed, "complete", foreign.AccessorID)
	})
}

func replaceBody(body string) testutil.Fault {
	return testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) { reply.Status, reply.Body = http.StatusOK, body })
}

func setHeader(name, value string) testutil.Fault {
	return testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) { reply.Header.Set(name, value) })
}

func TestOtherClustersAndRegions(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	w := newWorldOn(t, consul, testutil.NomadOptions{ConsulAddress: consul.Address, Region: "east"})
	agent := testutil.StartConsul(t, testutil.ConsulOptions{Join: consul, NodeName: "west1"})
	west := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: sparingMadeUp(t, agent.Address), ConsulToken: consul.NodeToken(t), Region: "west"})
	alloc := west.Run(t, job{id: "shop"}.String())
	var jwks struct{ Keys []struct{ Kid string } }
	_, err := west.Client.Raw().Query("/.well-known/jwks.json", &jwks, nil)
	must.NoError(t, err)
	ofWest := func(allocID string) []string {
		must.NoError(t, agent.Client.Agent().ServiceRegister(&consulapi.AgentServiceRegistration{ID: instanceID(allocID), Name: "web"}))
		return append(awaitInstances(t, agent, allocID, 1),
			w.login(t, map[string]string{"requested_by": "nomad_task_app", "alloc_id": allocID, "key_id": jwks.Keys[0].Kid, "region": "west"}),
			w.logins.Stamped(t, allocID, west.NodeID).AccessorID)
	}
	living, forgotten := ofWest(alloc.ID), ofWest(uuid.NewString())

	// As another cluster, nothing of it is provably ours.
	report := w.pass(t, Config{Grace: time.Hour})
	w.expect(t, report, Suspected, "does not list", append(living, forgotten...)...)
	// A region that the stamp names, and Nomad does not, outweighs the flag.
	report = w.report(t, Config{SoleCluster: true})
	w.expect(t, report, Suspected, `region "west"`, living[1])
	// With the flag, the other cluster's node looks like one whose client this Nomad has forgotten.
	w.expect(t, report, Suspected, "has forgotten the client there", forgotten[0], forgotten[2])
	w.expect(t, w.report(t, Config{SoleCluster: true, LostAfter: time.Nanosecond}), Dead, "--sole-cluster", forgotten[0], forgotten[2])

	_, err = w.nomad.Client.Agent().Join(west.SerfAddress)
	must.NoError(t, err)
	testutil.Eventually(t, func() error {
		if regions, err := w.nomad.Client.Regions().List(); len(regions) != 2 {
			return fmt.Errorf("the regions are %q: %w", regions, err)
		}
		return nil
	})

	// A region that is cut off fails requests at first, and then drops out of the list.
	for match, fault := range map[testutil.Match]testutil.Fault{
		{Contains: "region=west"}: testutil.Answer(500, "No path to region"),
		{Path: "/v1/regions"}:     replaceBody(`["east"]`),
	} {
		rule := w.toNomad.Inject(match, fault)
		_, err = w.reaper(t, Config{SoleCluster: true}).Pass(t.Context())
		must.ErrorContains(t, err, `region "west"`)
		rule.Remove()
	}
	must.SliceEmpty(t, w.writes())

	report = w.pass(t, Config{})
	w.expect(t, report, Kept, "running", living...)
	w.expect(t, report, Removed, "uses the instance's Consul node", forgotten[0])
	w.expect(t, report, Removed, "key signed", forgotten[1])
	w.expect(t, report, Removed, "its node", forgotten[2])
}
