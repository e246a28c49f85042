package doctor

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
)

// readACLs lists the roles and policies, which decide whether a login gets anything.
func (g *gatherer) readACLs(ctx context.Context) {
	g.acls = acls{rules: map[string]string{}, allowed: map[question]bool{}}
	if g.trust.methods == nil {
		return
	}
	roles, rolesErr := consul.Get[[]aclObject](ctx, g.askConsul.Client, "/v1/acl/roles")
	policies, err := consul.Get[[]aclObject](ctx, g.askConsul.Client, "/v1/acl/policies")
	if !g.failed(cmp.Or(rolesErr, err), gap{system: Consul, what: "what each login would get", needs: "acl:read"}) {
		name := func(object aclObject) string { return strings.ToLower(object.Name) }
		g.acls.objects = map[api.BindingRuleBindType]map[string]aclObject{
			api.BindingRuleBindTypeRole: keyBy(roles, name), api.BindingRuleBindTypePolicy: keyBy(policies, name),
		}
	}
}

// readPermissions reads what decides whether the allocations' workloads may do what they need to.
func (g *gatherer) readPermissions(ctx context.Context, allocations []*allocation) {
	if !g.consul.answers() {
		return
	}
	var asked, keys []question
	var policies []string
	for _, a := range allocations {
		for _, w := range a.workloads {
			for _, token := range where([]*workloadToken{w.held(), w.login.token}, isSet) {
				asked = append(asked, defaultAllow)
				policies = append(policies, mapped(g.acls.policiesOf(token.grants), func(policy aclObject) string { return policy.ID })...)
			}
			asked = append(asked, w.questions()...)
		}
		for _, t := range a.tasks {
			asked, keys = append(asked, t.questions()...), append(keys, t.awaitedKeys()...)
		}
	}
	for who, questions := range groupBy(missingFrom(g.acls.allowed, append(asked, keys...)), func(q question) asker { return q.asker }) {
		g.failed(g.authorize(ctx, who, questions), g.gapIn(who.datacenter, "what a request is allowed", ""))
	}
	g.failed(readInto(ctx, g.acls.rules, policies, g.readPolicy), gap{system: Consul, what: "what the workloads' tokens are allowed", needs: "acl:read"})
	g.acls.keyExists = map[question]*bool{}
	g.failed(readInto(ctx, g.acls.keyExists, keys, g.findKey), gap{system: Consul, what: "whether the keys that templates wait for exist", needs: "key:read", remote: true})
}

// questions are those that [checkUpstreams] and [checkInstances] need answered.
func (w *workload) questions() (asked []question) {
	for _, upstream := range w.remoteUpstreams() {
		asked = append(asked, anonymousToken.asks(upstream.Datacenter, upstream.Needs...)...)
	}
	if id := find(w.instances(), func(id string) bool { return !w.listed(id) }); id != "" {
		asked = append(asked, w.maySee(id)...)
	}
	return asked
}

// questions are about the reads that do not carry a token of the task's own.
func (t *task) questions() (asked []question) {
	for _, read := range t.templates.Reads {
		if !t.hasIdentity {
			asked = append(asked, noToken.asks(read.Datacenter, needsOf(read)...)...)
		} else if t.held().leaves(read.Datacenter) {
			asked = append(asked, anonymousToken.asks(read.Datacenter, read.Needs...)...)
		}
	}
	return asked
}

// authorize asks Consul the questions of one caller in one datacenter.
func (g *gatherer) authorize(ctx context.Context, who asker, questions []question) (err error) {
	client := g.askConsul.InDatacenter(who.datacenter)
	switch who.caller {
	case noToken:
		ctx = consul.WithoutToken(ctx)
	case anonymousToken:
		client = client.As(redact.NewSecret(consul.AnonymousSecret))
	}
	const mostAtOnce = 64
	for some := range slices.Chunk(questions, mostAtOnce) {
		allowed := consul.Permissions(mapped(some, question.permission))
		if g.consul.holder.standing != aclsOff {
			allowed, _, err = client.Authorize(ctx, allowed...)
		}
		// A token that the datacenter does not know may do nothing there.
		if err != nil && !Consul.denied(err) && !isUnknownToken(err) {
			return err
		}
		for _, q := range some {
			g.acls.allowed[q] = slices.Contains(allowed, q.permission())
		}
	}
	return nil
}

// readPolicy gives no rules for a policy that was deleted since it was listed.
func (g *gatherer) readPolicy(ctx context.Context, id string) (rules string, err error) {
	policy, err := consul.Get[api.ACLPolicy](ctx, g.askConsul.Client, "/v1/acl/policy/"+id)
	// Consul words a missing policy as it does an unknown token, and only the latter fails a list too.
	if isUnknownToken(err) {
		_, err = consul.Get[[]aclObject](ctx, g.askConsul.Client, "/v1/acl/policies")
	}
	return policy.Rules, err
}

// findKey asks for the names of keys only, never for a value. It returns nil if doctor's token cannot tell.
func (g *gatherer) findKey(ctx context.Context, key question) (exists *bool, err error) {
	if !g.acls.allowed[key] || !consul.FitsInURL(key.Name) {
		return nil, nil
	}
	names, err := consul.Read(ctx, g.askConsul.InDatacenter(key.datacenter), func(client *api.Client, options *api.QueryOptions) ([]string, *api.QueryMeta, error) {
		return client.KV().Keys(key.Name, "/", options)
	})
	// A list that leaves keys out proves only what it holds.
	if found := slices.Contains(names, key.Name) || key.Prefix && len(names) > 0; found || err == nil {
		exists = &found
	}
	return exists, unfiltered(err)
}
