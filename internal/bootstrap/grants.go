package bootstrap

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/aclrules"
)

// grants is what a role allows.
type grants struct {
	rules aclrules.Rules
	// opaque names the grants that the parsed rules do not cover. Each can only
	// be compared as a whole.
	opaque []string
}

// otherRule matches the start of a rule for a resource that aclrules does not evaluate.
var otherRule = regexp.MustCompile(`(?m)(?:^|[{},])\s*"?(acl|event|identity|keyring|mesh|namespace|operator|partition|peering|query|session)(?:_prefix)?"?\s*[=:"]`)

// grantsOf reads a role's policies from Consul, except for one that is planned.
func (r *run) grantsOf(ctx context.Context, role *api.ACLRole, planned *api.ACLPolicy) (g grants, err error) {
	g.opaque = slices.Concat(identityNames(role), templateNames(role))
	for _, link := range role.Policies {
		policy := planned
		if planned == nil || !strings.EqualFold(link.Name, planned.Name) {
			if policy, err = r.findPolicy(ctx, link.Name); err != nil {
				return g, err
			}
		}
		if policy == nil {
			continue
		}
		if g.rules.AddPolicy(policy.Rules) != nil {
			g.opaque = append(g.opaque, fmt.Sprintf("policy %q", policy.Name))
		}
		for _, match := range otherRule.FindAllStringSubmatch(policy.Rules, -1) {
			g.opaque = append(g.opaque, match[1]+" rules")
		}
	}
	return g, nil
}

// beyond names what these grants allow and the others do not.
func (g grants) beyond(others grants) []string {
	return slices.Concat(g.rules.Beyond(others.rules), without(distinct(g.opaque), others.opaque))
}
