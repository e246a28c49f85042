package doctor

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/internal/request"
)

// readACLs lists the roles and policies, which decide whether a login gets anything.
func (g *gatherer) readACLs(ctx context.Context) {
	g.acls = acls{rules: map[string]string{}, allowed: map[question]bool{}, keys: map[[2]string][]string{}}
	if g.trust.methods == nil {
		return
	}
	objects := map[api.BindingRuleBindType]map[string]aclObject{}
	for kind, path := range map[api.BindingRuleBindType]string{api.BindingRuleBindTypeRole: "/v1/acl/roles", api.BindingRuleBindTypePolicy: "/v1/acl/policies"} {
		list, err := readIn[[]aclObject](ctx, g, "", path)
		if g.failed(err, gap{system: Consul, what: "what each login would get", needs: "acl:read"}) {
			return
		}
		objects[kind] = map[string]aclObject{}
		for _, object := range list {
			objects[kind][strings.ToLower(object.Name)] = object
		}
	}
	g.acls.objects = objects
}

// wishes are the reads that the checks of some allocations need.
type wishes struct {
	questions map[question]bool
	policies  map[string]bool
	// keys are those that templates wait for, each with its datacenter.
	keys map[[2]string]bool
}

func (w wishes) ask(who caller, datacenter string, wanted ...jobtemplate.Need) {
	for _, need := range wanted {
		w.questions[questionOf(who, datacenter, need)] = true
	}
}

func (w wishes) addWorkload(known acls, of *workload) {
	for _, token := range where([]*workloadToken{of.held(), of.login.token}, func(token *workloadToken) bool { return token != nil }) {
		w.questions[defaultAllow] = true
		for _, policy := range known.policiesOf(token.grants) {
			w.policies[policy.ID] = true
		}
		for _, upstream := range of.upstreamsLeaving(token) {
			w.ask(anonymousToken, upstream.Datacenter, upstreamNeeds(upstream)...)
		}
	}
	if id := of.missingInstance(); id != "" {
		w.ask(ownToken, of.alloc.agent.datacenter, of.needsToSee(id)...)
	}
}

func (w wishes) addTask(t *task) {
	for _, read := range t.templates.Reads {
		switch {
		case !t.hasIdentity:
			w.ask(noToken, read.Datacenter, needsOf(read)...)
		case t.token().leaves(read.Datacenter):
			w.ask(anonymousToken, read.Datacenter, read.Needs...)
		}
		if datacenter := cmp.Or(read.Datacenter, t.alloc.datacenter); read.AwaitsKey && consul.FitsInURL(read.Needs[0].Name) {
			w.ask(ownToken, datacenter, read.Needs[0])
			w.keys[[2]string{datacenter, read.Needs[0].Name}] = true
		}
	}
}

// readPermissions reads what decides whether the allocations' workloads may do what they need to.
func (g *gatherer) readPermissions(ctx context.Context, allocations []*allocation) {
	if !g.consul.answers() {
		return
	}
	w := wishes{map[question]bool{}, map[string]bool{}, map[[2]string]bool{}}
	for _, a := range allocations {
		for _, workload := range a.workloads {
			w.addWorkload(g.acls, workload)
		}
		for _, t := range a.tasks {
			w.addTask(t)
		}
	}
	for asked, questions := range groupBy(missingFrom(g.acls.allowed, w.questions), func(q question) question { return question{q.caller, q.datacenter, consul.Permission{}} }) {
		g.failed(g.authorize(ctx, asked.caller, asked.datacenter, questions), g.gapIn(asked.datacenter, "what a request is allowed", ""))
	}
	g.failed(request.ForEach(ctx, missingFrom(g.acls.rules, w.policies), func(ctx context.Context, id string) error {
		policy, err := readIn[api.ACLPolicy](ctx, g, "", "/v1/acl/policy/"+id)
		if err == nil {
			g.locked(func() { g.acls.rules[id] = policy.Rules })
		}
		return err
	}), gap{system: Consul, what: "what the workloads' tokens are allowed", needs: "acl:read"})
	g.failed(request.ForEach(ctx, slices.Collect(maps.Keys(w.keys)), g.readKeyNames), gap{system: Consul, what: "whether the keys that templates wait for exist", needs: "key:read", remote: true})
}

func missingFrom[K comparable, V any](known map[K]V, wanted map[K]bool) []K {
	return slices.DeleteFunc(slices.Collect(maps.Keys(wanted)), func(key K) bool {
		_, found := known[key]
		return found
	})
}

// authorize asks Consul the questions of one caller in one datacenter.
func (g *gatherer) authorize(ctx context.Context, who caller, datacenter string, questions []question) error {
	config, connect := g.consulConfig, newClient
	switch config.Datacenter = datacenter; who {
	case noToken:
		connect = withoutToken
	case anonymousToken:
		config.Token = consul.AnonymousSecret
	}
	client, err := connect(config)
	if err != nil {
		return err
	}
	defer client.Close()
	const mostAtOnce = 64
	for some := range slices.Chunk(questions, mostAtOnce) {
		allowed := consul.Permissions(mapped(some, func(q question) consul.Permission { return q.Permission }))
		if g.consul.holder.standing != aclsOff {
			allowed, _, err = client.Authorize(ctx, allowed...)
		}
		// A token that the datacenter does not know may do nothing there.
		if err != nil && !Consul.denied(err) && !isUnknownToken(err) {
			return err
		}
		for _, q := range some {
			g.acls.allowed[q] = slices.Contains(allowed, q.Permission)
		}
	}
	return nil
}

// readKeyNames asks for the names of keys only, never for a value.
func (g *gatherer) readKeyNames(ctx context.Context, key [2]string) error {
	datacenter, name := key[0], key[1]
	if !g.acls.allowed[question{ownToken, datacenter, needs("key", name, "read")}] {
		return nil
	}
	names, err := consul.Read(ctx, g.askConsul.Client, func(client *api.Client, options *api.QueryOptions) ([]string, *api.QueryMeta, error) {
		options.Datacenter = datacenter
		return client.KV().Keys(name, "/", options)
	})
	// A list that leaves keys out proves only what it holds.
	if err == nil || slices.Contains(names, name) {
		g.locked(func() { g.acls.keys[key] = names })
	}
	return unfiltered(err)
}
