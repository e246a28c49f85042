package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
)

// Use is a purpose that a token may be meant for.
type Use string

// The uses.
const (
	UseNomadClient Use = "nomad-client"
	UseReaper      Use = "reaper"
)

// Uses returns every use.
func Uses() []Use { return []Use{UseNomadClient, UseReaper} }

// everyName asks for a permission on all resources of a kind.
const everyName = ""

var aclRead = needs("acl", everyName, "read")

func needs(resource, name, access string) consul.Permission {
	return consul.Permission{Resource: resource, Segment: name, Access: access}
}

// rulesFor lists the policy rules that grant the permissions.
func rulesFor(permissions ...consul.Permission) string {
	return "`" + strings.Join(mapped(permissions, consul.Permission.Rule), "`, `") + "`"
}

func (c *consulSide) checkReads(ctx context.Context) []Finding {
	if !c.accepted() || c.holder.standing == aclsOff {
		return nil
	}
	allowed, denied, err := c.client.Authorize(ctx,
		needs("service", everyName, "read"),
		needs("node", everyName, "read"),
		needs("key", everyName, "read"),
		needs("agent", c.node, "read"),
		aclRead,
	)
	if err != nil {
		return []Finding{c.failure("asking what the token may read", err)}
	}
	return c.reads(mapped(allowed, consul.Permission.String), mapped(denied, consul.Permission.String),
		"if it needs more, add the rule to one of its policies with `consul acl policy update`")
}

func (n *nomadSide) checkReads(ctx context.Context) []Finding {
	if !n.accepted() || n.holder.standing == aclsOff {
		return nil
	}
	in := fmt.Sprintf(" in namespace %q", cmp.Or(os.Getenv("NOMAD_NAMESPACE"), api.DefaultNamespace))
	reads := []struct {
		path, permission string
		err              error
	}{
		{path: "/v1/jobs", permission: "list-jobs" + in},
		{path: "/v1/allocations", permission: "read-job" + in},
		{path: "/v1/services", permission: "reading Nomad's services" + in},
		{path: "/v1/nodes", permission: "node:read"},
		{path: "/v1/agent/self", permission: "agent:read"},
	}
	var running sync.WaitGroup
	for i := range reads {
		running.Go(func() {
			_, reads[i].err = nomad.Get[json.RawMessage](ctx, n.client, reads[i].path, api.QueryOptions{PerPage: 1})
		})
	}
	running.Wait()
	var allowed, denied []string
	for _, read := range reads {
		switch {
		case read.err == nil:
			allowed = append(allowed, read.permission)
		case nomad.Refused(read.err):
			denied = append(denied, read.permission)
		default:
			return []Finding{n.failure("trying "+read.permission, read.err)}
		}
	}
	fix := "if it needs more, add the rule to one of its policies with `nomad acl policy apply`"
	if inTask() && n.holder.accessor == "" {
		fix = grantToTask()
	}
	return n.reads(allowed, denied, fix)
}

// reads also reports a missing token, which is an error unless anonymous
// requests may read something.
func (s *side) reads(allowed, denied []string, fix string) []Finding {
	var findings []Finding
	who := "the token"
	if s.holder.standing == anonymous {
		if len(allowed) == 0 {
			return []Finding{s.missing(Error)}
		}
		who, findings = "an anonymous request", []Finding{s.missing(Warning)}
	}
	var parts []string
	if len(allowed) > 0 {
		parts = append(parts, "is allowed "+strings.Join(allowed, ", "))
	}
	if len(denied) > 0 {
		parts = append(parts, "is denied "+strings.Join(denied, ", "))
	} else {
		fix = NoFix
	}
	return append(findings, s.system.found(Info, TokenReads, who+" "+strings.Join(parts, "; it "), fix))
}

func (c *consulSide) checkUses(ctx context.Context, uses []Use) (findings []Finding) {
	for _, use := range Uses() {
		if c.accepted() && slices.Contains(uses, use) {
			findings = append(findings, c.checkUse(ctx, use))
		}
	}
	return findings
}

func (c *consulSide) checkUse(ctx context.Context, use Use) Finding {
	needed := map[Use]consul.Permissions{
		UseNomadClient: {needs("agent", c.node, "read"), needs("node", c.node, "read"), needs("service", everyName, "write")},
		UseReaper:      {needs("acl", everyName, "write"), needs("node", everyName, "write"), needs("service", everyName, "write")},
	}[use]
	if c.holder.standing == aclsOff {
		return c.allowedFor(use)
	}
	_, denied, err := c.client.Authorize(ctx, needed...)
	if err != nil {
		return c.failure("asking what the token may do", err)
	}
	if len(denied) > 0 {
		explanation := consultoken.CausePermissionDenied.Explain()
		return c.refusedFor(use, explanation.Why+": "+denied.String(), explanation.Fix+": "+rulesFor(denied...))
	}
	if use == UseReaper {
		if err := c.client.CheckFullView(ctx); err != nil {
			return c.refusedFor(use, err.Error(), "give the token the policy in examples/reap/consul-policy.hcl, and none that denies a node or service")
		}
	}
	return c.allowedFor(use)
}

// checkUses has nothing to check for a Nomad client, which needs no Nomad token.
func (n *nomadSide) checkUses(ctx context.Context, uses []Use) []Finding {
	if !n.accepted() || !slices.Contains(uses, UseReaper) {
		return nil
	}
	if _, err := n.client.CheckFullView(ctx); err != nil {
		return []Finding{n.refusedFor(UseReaper, err.Error(),
			"run `nomad acl policy apply consulhook-reap examples/reap/nomad-policy.hcl`, and use a token from `nomad acl token create -global -policy consulhook-reap`")}
	}
	return []Finding{n.allowedFor(UseReaper)}
}

func (s *side) allowedFor(use Use) Finding {
	return s.system.found(Info, UseAllowed, fmt.Sprintf("the token in %s has the permissions for use as %s", s.credential.source, use), NoFix)
}

func (s *side) refusedFor(use Use, why, fix string) Finding {
	return s.system.found(Error, UseRefused, fmt.Sprintf("the token in %s cannot be used as %s: %s", s.credential.source, use, why), fix)
}
