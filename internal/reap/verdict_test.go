package reap

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

const (
	simulatedMargin = 10 * time.Minute
	// cutOffNode ends the ID and the Consul node of the client in each cluster that may be silent.
	cutOffNode = "2"
)

// The two Nomad clusters. A name is also that of the cluster's key and of its own auth method.
var simulatedClusters = []string{"blue", "gold"}

// layout is how the two clusters use Consul. Their nodes always have the same names.
type layout string

const (
	// ownConsuls has a Consul for each. The one that is listed is blue's.
	ownConsuls layout = "own Consuls"
	ownMethods layout = "one Consul, and an auth method for each"
	oneMethod  layout = "one Consul, and one auth method"
)

// simulated is an allocation as it truly is, with all that it put in Consul.
type simulated struct {
	allocation
	asks []ask
	home string
	// status is what Nomad says at each look; it has forgotten the allocation if that is "".
	status [2]string
	alive  bool
	consul.Inventory
}

func keysOf(cluster string) jwks.Keys {
	return jwks.Keys{{KeyID: cluster, Key: ed25519.PublicKey(fmt.Sprintf("%32s", cluster))}}
}

func simulatedMethods(r *rand.Rand, layout layout, leeway time.Duration) (methods []*authMethod) {
	names := []string{"blue"}
	if layout == ownMethods {
		names = simulatedClusters
	}
	var roles []consulapi.ACLRole
	for _, namespace := range []string{"default", "prod"} {
		roles = append(roles, consulapi.ACLRole{Name: workloadauth.TaskRole(namespace), CreateIndex: 1})
	}
	for _, name := range names {
		method := &authMethod{name: name, chosen: r.IntN(4) > 0, keys: keysOf(name), leeway: leeway}
		method.roles = newRoleRules([]*consulapi.ACLBindingRule{workloadauth.TaskRule(name)}, roles, workloadauth.NomadConfig())
		if layout == oneMethod {
			method.keys = append(method.keys, keysOf("gold")...)
		}
		switch pick(r, "URL", "copy", "old copy", "unreachable URL") {
		case "URL":
			method.keysURL = name
		case "old copy":
			method.keys = append(method.keys, keysOf("retired")...)
		case "unreachable URL":
			// One URL that serves the keys of two clusters, and cannot be read, hides the second.
			if layout != oneMethod {
				method.keys, method.keysURL, method.keysErr = nil, name, errors.New("unreachable")
			}
		}
		methods = append(methods, method)
	}
	return methods
}

func simulatedAlloc(t *testing.T, r *rand.Rand) *api.Allocation {
	name := pick(r, "web", "api-${NOMAD_META_env}", "${NOMAD_GROUP_NAME}-x", "${TIER}", "db-${meta.rack}", "N${NOMAD_ALLOC_INDEX}", "x-${NOMAD_META_via}")
	task := testutil.Task(pick(r, "app", "log"), name)
	task.Env, task.Meta = map[string]string{"TIER": pick(r, "gold", "${NOMAD_META_env}")}, map[string]string{pick(r, "env", "other"): "task"}
	group := testutil.Group(testutil.Services(pick(r, "web", "api-${NOMAD_META_env}", "g-${node.datacenter}")), task)
	group.Meta = map[string]string{"env": pick(r, "prod", "test", "dev"), "via": "${meta.rack}"}
	return testutil.Alloc(t, group)
}

// simulate makes an allocation whose tokens seem older than they are by up to lag.
func simulate(t *testing.T, r *rand.Rand, layout layout, lag time.Duration, cutOff bool) simulated {
	alloc, created := simulatedAlloc(t, r), time.Unix(1e9, 0).Add(time.Duration(r.Int64N(int64(6*time.Hour))))
	s := simulated{asks: asksOf(alloc, nil), home: pick(r, simulatedClusters...), alive: r.IntN(2) == 0}
	s.allocation = allocation{
		ID: fmt.Sprintf("%08x-0000-0000-0000-000000000000", r.Uint32()), CreateTime: created.UnixNano(),
		Namespace: pick(r, "default", "prod"), NodeID: s.home + pick(r, "1", "2"), region: "global",
	}
	for look := range s.status {
		if s.status[look] = pick(r, "complete", "failed", "lost", ""); s.alive {
			s.status[look] = pick(r, "pending", "running", "unknown", "invented-later")
		}
	}
	// A live allocation may be purged and still shutting down, or have seemed dead before.
	if s.alive && r.IntN(3) == 0 {
		s.status[r.IntN(2)] = pick(r, "", "lost")
	}
	// On a client that is cut off it runs on, whatever Nomad says. Otherwise it may still be stopping.
	if s.alive && r.IntN(2) == 0 {
		s.status = [2]string{pick(r, "failed", "complete"), pick(r, "failed", "complete")}
		if cutOff && s.NodeID == s.home+cutOffNode {
			s.status = [2]string{pick(r, "lost", "failed", ""), pick(r, "lost", "")}
		}
	}
	if layout == ownConsuls && s.home != "blue" {
		return s
	}
	plan, err := hooks.Wanted(alloc, testutil.Node())
	must.NoError(t, err)
	stamp := consultoken.Stamp{NodeID: pick(r, "", s.NodeID)}
	if r.IntN(2) == 0 {
		stamp.AllocID, stamp.KeyID, stamp.Region = s.ID, pick(r, "", "retired", s.home), pick(r, "", "global")
	}
	for i, login := range plan.Logins {
		token := consul.Token{AccessorID: fmt.Sprint(s.ID, i), AuthMethod: s.home, Stamp: stamp, CreateIndex: 2, Created: created.Add(pick(r, -lag, 0, time.Hour))}
		if token.Stamp.RequestedBy = login.Key().RequestedBy(); layout == oneMethod {
			token.AuthMethod = "blue"
		}
		if login.Key().Service {
			place := consulhttp.Tenancy{Node: pick(r, "node", "NODE") + s.NodeID[len(s.home):]}
			if r.IntN(4) == 0 {
				place.Node = ""
			}
			s.Instances = append(s.Instances, consul.Instance{ID: fmt.Sprint("instance", s.ID, i), Service: login.Name, AllocID: s.ID, Datacenter: "dc1", Tenancy: place})
		} else {
			token.Roles = []string{workloadauth.TaskRole(s.Namespace)}
		}
		s.Tokens = append(s.Tokens, token)
	}
	return s
}

// lookAt asks one cluster. It sees an allocation by its list or by its ID, or else fails to ask.
func lookAt(r *rand.Rand, look int, asked string, sole, cutOff bool, methods []*authMethod, all []simulated) ([]*thing, error) {
	e := evidence{
		soleCluster: sole, margin: simulatedMargin, regions: []string{"global"}, allocs: map[string]allocation{}, notFound: map[string]bool{},
		keys: map[string]jwks.Keys{"global": keysOf(asked)},
	}
	e.machines = machines{now: time.Unix(2e9, 0), lostAfter: time.Hour, clients: map[string]client{}, datacenter: "dc1", alive: map[consulNode]bool{}}
	for _, number := range []string{"1", cutOffNode} {
		c := client{ID: asked + number, Status: api.NodeStatusReady, StatusUpdatedAt: e.now.Unix(), region: "global"}
		if cutOff && number == cutOffNode {
			c.Status = api.NodeStatusDown
		}
		e.clients[c.ID], e.alive[consulNode{"dc1", "node" + number}] = c, true
	}
	found, asks, complete := listing{methods: methods}, map[allocation][]ask{}, true
	var tokens []consul.Token
	for _, s := range all {
		tokens, found.Instances = append(tokens, s.Tokens...), append(found.Instances, s.Instances...)
		switch s.ClientStatus = s.status[look]; {
		case r.IntN(20) == 0:
			complete = false
		case s.home != asked || s.ClientStatus == "":
			e.notFound[s.ID] = true
		default:
			s.ended = !s.alive
			if s.ClientStatus == "complete" || s.ClientStatus == "failed" || s.ClientStatus == "lost" {
				s.terminalSince = e.now
			}
			e.allocs[s.ID], asks[s.allocation] = s.allocation, s.asks
		}
	}
	found.Tokens = slices.DeleteFunc(slices.Clone(tokens), func(token consul.Token) bool {
		return !slices.ContainsFunc(methods, func(m *authMethod) bool { return m.chosen && m.name == token.AuthMethod })
	})
	if err := e.pair(found); err != nil {
		return nil, err
	}
	for id, c := range e.clients {
		if e.proven["global"] {
			c.agent = consulNode{"dc1", "node" + id[len(asked):]}
			e.clients[id] = c
		}
	}
	e.locate(found.Inventory, machines{})
	maps.DeleteFunc(asks, func(alloc allocation, _ []ask) bool { return e.judgeListed(alloc).outcome == Dead })
	e.noteRivals(slices.DeleteFunc(tokens, func(token consul.Token) bool { return !slices.Contains(e.notOnlyOurs(), token.AuthMethod) }))
	if complete {
		e.names = newNameIndex(asks)
	}
	things, _ := e.judge(found.Inventory)
	return things, nil
}

func TestNothingAliveGoesWhicheverNomadIsAsked(t *testing.T) {
	t.Parallel()
	removed := map[string]bool{}
	for seed := range uint64(1000) {
		r := rand.New(rand.NewPCG(seed, 0))
		layout, leeway, cutOff := pick(r, ownConsuls, ownMethods, oneMethod), pick(r, 0, time.Hour), r.IntN(2) == 0
		methods := simulatedMethods(r, layout, leeway)
		all, owners := make([]simulated, 1+r.IntN(6)), map[string]simulated{}
		for i := range all {
			all[i] = simulate(t, r, layout, simulatedMargin+leeway, cutOff)
			for _, token := range all[i].Tokens {
				owners[token.AccessorID] = all[i]
			}
			for _, instance := range all[i].Instances {
				owners[instance.ID] = all[i]
			}
		}
		// The flag may be given wrongly, unless a copy of the keys makes that impossible to see.
		sole := r.IntN(2) == 0 && (layout != oneMethod || methods[0].keysURL != "")
		for _, asked := range simulatedClusters {
			first, firstErr := lookAt(r, 0, asked, sole, cutOff, methods, all)
			second, secondErr := lookAt(r, 1, asked, sole, cutOff, methods, all)
			if layout == ownConsuls && asked != "blue" {
				must.ErrorIs(t, firstErr, errUnpaired, must.Sprint("seed ", seed))
			}
			if firstErr != nil || secondErr != nil {
				continue
			}
			for _, thing := range slices.DeleteFunc(atBothLooks(first, second), func(t *thing) bool { return !t.dead() }) {
				owner := owners[thing.ID]
				must.False(t, owner.alive || owner.home != asked, must.Sprintf("seed %d, %s, asking %s: %+v of %q in %s", seed, layout, asked, thing.Item, owner.status, owner.home))
				removed[fmt.Sprint(layout, ", ", thing.Kind, ", stock: ", thing.AllocID == "")] = true
			}
		}
	}
	// A verdict that kept everything would have passed so far.
	must.MapLen(t, 9, removed, must.Sprint(slices.Sorted(maps.Keys(removed))))
}

// Nomad has forgotten the client of [silentWorker] and its allocation, which has no service.
func TestTokensOfAForgottenClient(t *testing.T) {
	t.Parallel()
	type scans struct{ earlier, now *evidence }
	var (
		watched = func(s scans) { s.earlier.clients = silentWorker().clients }
		healthy = func(s scans) {
			s.earlier.clients["n"] = client{ID: "n", Status: api.NodeStatusReady, CreateIndex: 5, agent: workerNode}
		}
		proxy     = func(s scans) { s.now.entries = append(s.now.entries, clientEntry{"n", workerNode}) }
		renamed   = func(s scans) { s.now.entries = append(s.now.entries, clientEntry{"n", consulNode{"dc1", "old"}}) }
		nomads    = func(s scans) { s.now.entries = append(s.now.entries, clientEntry{agent: workerNode}) }
		failed    = func(s scans) { delete(s.now.alive, workerNode) }
		spare     = func(s scans) { s.now.alive[consulNode{"dc1", "database"}] = true }
		shared    = func(s scans) { s.now.shared = "another cluster logs in" }
		impatient = func(s scans) { s.now.lostAfter = 0 }
		listed    = func(s scans) {
			s.now.allocs["a"] = allocation{ID: "a", NodeID: "n", ClientStatus: api.AllocClientStatusLost, terminalSince: scanTime.Add(-time.Hour)}
		}
		hourPassed = func(s scans) { s.now.lostAfter = time.Hour }
		neighbour  = func(index uint64, agent consulNode) func(scans) {
			return func(s scans) {
				s.now.clients["m"] = client{ID: "m", Status: api.NodeStatusReady, CreateIndex: index, agent: agent}
			}
		}
		wiped = neighbour(11, workerNode)
	)
	type given []func(scans)
	for name, c := range map[string]struct {
		given given
		// named is the outcome if a token names the node, and unnamed if none does.
		named, unnamed Outcome
	}{
		"watched":                             {given{watched}, Suspected, Suspected},
		"watched, and healthy a scan ago":     {given{healthy, hourPassed}, Suspected, Suspected},
		"watched, beside an older client":     {given{watched, neighbour(1, workerNode)}, Suspected, Suspected},
		"watched, and the limit has passed":   {given{watched, proxy, nomads, hourPassed}, Dead, Dead},
		"watched, and its agent has failed":   {given{watched, spare, failed}, Dead, Dead},
		"watched, and wiped":                  {given{watched, spare, wiped}, Dead, Dead},
		"a proxy's entry":                     {given{proxy}, Suspected, Suspected},
		"a proxy's entry under several names": {given{renamed, proxy, renamed}, Suspected, Suspected},
		"a proxy's entry on a failed agent":   {given{proxy, spare, failed}, Dead, Dead},
		"a proxy's entry on a wiped node":     {given{proxy, spare, wiped}, Dead, Dead},
		"a proxy's entry, and two clusters":   {given{proxy, shared}, Suspected, Dead},
		"Nomad's entry":                       {given{nomads}, Suspected, Suspected},
		"Nomad's entry on a failed agent":     {given{nomads, failed}, Dead, Dead},
		"Nomad's entry on a wiped node":       {given{nomads, wiped}, Dead, Dead},
		"no link":                             {nil, Suspected, Dead},
		"no link, and --lost-after 0":         {given{impatient}, Dead, Dead},
		"no link, and no agent is left":       {given{failed}, Dead, Dead},
		"no link, and every agent is taken":   {given{wiped}, Dead, Dead},
		"no link, and another datacenter":     {given{failed, neighbour(1, consulNode{"dc2", "far"})}, Suspected, Dead},
		"still listed, with a proxy's entry":  {given{listed, proxy, shared}, Suspected, Suspected},
		"still listed, with no link":          {given{listed}, Suspected, Dead},
		"still listed, and past the limit":    {given{listed, hourPassed}, Dead, Dead},
	} {
		for nodeID, want := range map[string]Outcome{"n": c.named, "": c.unnamed} {
			s := scans{silentWorker(), silentWorker()}
			clear(s.earlier.clients)
			clear(s.now.clients)
			for _, change := range c.given {
				change(s)
			}
			s.earlier.locate(consul.Inventory{}, machines{})
			e := s.now
			e.names, e.methods = newNameIndex(nil), map[string]*judgedMethod{"": {authMethod: &authMethod{}, trust: trustsOnlyOurs}}
			stock := consul.Token{Stamp: consultoken.Stamp{RequestedBy: "nomad_task_app", NodeID: nodeID}}
			e.locate(consul.Inventory{Tokens: []consul.Token{stock}}, s.earlier.machines)
			for _, got := range []verdict{e.judgeToken(stock), e.judgeAllocation("a", nodeID, ownerByFlag), e.judgeAllocation("a", "", ownerByFlag)} {
				must.Eq(t, want, got.outcome, must.Sprintf("%s, node %q: %s", name, nodeID, got.reason))
			}
		}
	}
}

func TestRolesThatSayNothingForCertain(t *testing.T) {
	t.Parallel()
	perNamespace := &consulapi.ACLBindingRule{BindType: consulapi.BindingRuleBindTypeRole, BindName: "b_${value.ns}_tasks", ModifyIndex: 5}
	binds := func(name string, index uint64) *consulapi.ACLBindingRule {
		return &consulapi.ACLBindingRule{BindType: consulapi.BindingRuleBindTypeRole, BindName: name, ModifyIndex: index}
	}
	config := workloadauth.JWTConfig{ClaimMappings: map[string]string{"/nomad_namespace": "ns", "nomad_job_id": "job"}}
	prod := consulapi.ACLRole{Name: "b_prod_tasks", CreateIndex: 5}
	for name, c := range map[string]struct {
		rules []*consulapi.ACLBindingRule
		role  consulapi.ACLRole
		want  string
	}{
		"the usual rule":                 {[]*consulapi.ACLBindingRule{perNamespace, binds("everyone", 5)}, prod, "no live allocation could"},
		"another rule gives that role":   {[]*consulapi.ACLBindingRule{perNamespace, binds("b_dev_tasks", 5)}, prod, "live allocation p could"},
		"a rule by job may give it":      {[]*consulapi.ACLBindingRule{perNamespace, binds("b_${value.job}_tasks", 5)}, prod, "live allocation p could"},
		"the rule was changed since":     {[]*consulapi.ACLBindingRule{binds(perNamespace.BindName, 20)}, prod, "has changed since"},
		"prod's role was made since":     {[]*consulapi.ACLBindingRule{perNamespace}, consulapi.ACLRole{Name: prod.Name, CreateIndex: 20}, "has changed since"},
		"prod's role has a new name now": {[]*consulapi.ACLBindingRule{perNamespace}, consulapi.ACLRole{Name: "b_dev_tasks", CreateIndex: 5}, "has changed since"},
	} {
		e := evidence{soleCluster: true, names: newNameIndex(map[allocation][]ask{{ID: "p", Namespace: "Prod"}: {{pattern: "nomad_task_app", tokens: 1}}})}
		e.methods = map[string]*judgedMethod{"b": {authMethod: &authMethod{roles: newRoleRules(c.rules, []consulapi.ACLRole{c.role}, config)}, trust: trustsOnlyOurs}}
		got := e.judgeToken(consul.Token{AuthMethod: "b", CreateIndex: 10, Roles: []string{"everyone", "b_dev_tasks"}, Stamp: consultoken.Stamp{RequestedBy: "nomad_task_app"}})
		must.StrContains(t, got.reason, c.want, must.Sprint(name))
		must.Eq(t, name == "the usual rule", got.outcome == Dead, must.Sprint(name))
	}
}
