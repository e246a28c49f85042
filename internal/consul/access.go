package consul

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/hcl"

	"github.com/consulhook/consulhook/consultoken"
)

// Permission is an access, such as "read", to a resource, such as "service".
// An empty Segment stands for every name.
type Permission struct{ Resource, Segment, Access string }

func (p Permission) named() bool {
	return !slices.Contains([]string{"acl", "keyring", "mesh", "operator", "peering"}, p.Resource)
}

// String describes the permission for a message.
func (p Permission) String() string {
	switch {
	case !p.named():
		return p.Resource + ":" + p.Access
	case p.Segment != "":
		return fmt.Sprintf("%s:%s on %q", p.Resource, p.Access, p.Segment)
	}
	return fmt.Sprintf("%s:%s on every %[1]s", p.Resource, p.Access)
}

// Rule returns the policy rule that grants the permission.
func (p Permission) Rule() string {
	switch {
	case !p.named():
		return fmt.Sprintf("%s = %q", p.Resource, p.Access)
	case p.Segment != "":
		return fmt.Sprintf("%s %q { policy = %q }", p.Resource, p.Segment, p.Access)
	}
	return fmt.Sprintf(`%s_prefix "" { policy = %q }`, p.Resource, p.Access)
}

// Permissions is a list that prints with commas.
type Permissions []Permission

func (ps Permissions) String() string {
	words := make([]string, len(ps))
	for i, p := range ps {
		words[i] = p.String()
	}
	return strings.Join(words, ", ")
}

// anyName is a name that only a rule for every name matches. The empty name
// would not work: `node "" {...}` allows it, and grants nothing.
const anyName = "~any name"

// Authorize asks Consul which of the permissions the client's token has. It
// changes nothing. Simply trying the requests would not work: Consul answers a
// read with status 200, and leaves out what the token may not see.
func (c *Client) Authorize(ctx context.Context, asked ...Permission) (allowed, denied Permissions, err error) {
	questions := make([]struct {
		Permission
		Namespace string `json:",omitempty"`
	}, len(asked))
	for i, p := range asked {
		questions[i].Permission, questions[i].Namespace = p, c.other
		if p.named() {
			questions[i].Segment = cmp.Or(p.Segment, anyName)
		}
	}
	var answers []struct{ Allow bool }
	err = c.Retry(ctx, func() error {
		return c.send(withEdit(ctx, func(r *http.Request) { r.Method = http.MethodPost }), func(ctx context.Context, client *api.Client) error {
			_, err := client.Raw().Write("/v1/internal/acl/authorize", questions, &answers, (&api.WriteOptions{Token: c.token.Reveal(), Datacenter: c.datacenter}).WithContext(ctx))
			return err
		})
	})
	for i, p := range asked {
		if i < len(answers) && answers[i].Allow {
			allowed = append(allowed, p)
		} else {
			denied = append(denied, p)
		}
	}
	return allowed, denied, err
}

// LacksError lists the permissions that a token needs and does not have.
type LacksError struct {
	Missing Permissions
	// NoToken says that the client has no token to send.
	NoToken bool
}

// Cause is for [consultoken.Classify].
func (LacksError) Cause() consultoken.Cause { return consultoken.CausePermissionDenied }

func (e LacksError) Error() string {
	if e.NoToken {
		return noToken(e.Missing.String())
	}
	return "the Consul token (CONSUL_HTTP_TOKEN) lacks " + e.Missing.String()
}

// CheckFullView returns nil if the client's token sees every token, node and
// service, and has the further permissions. If it does not, the error is a
// [LacksError]. Older Consul filters a list without saying so, so call this
// before trusting one.
func (c *Client) CheckFullView(ctx context.Context, further ...Permission) error {
	readACLs := Permission{"acl", "", "read"}
	needed := append(Permissions{readACLs, {"node", "", "read"}, {"service", "", "read"}}, further...)
	explain := func(err error) error {
		return c.Explain("checking the Consul token's permissions", needed.String(), err)
	}
	self, err := c.Self(ctx)
	if cause := consultoken.Classify(err); !c.hasToken() && (cause == consultoken.CauseTokenNotFound || cause == consultoken.CausePermissionDenied) {
		return LacksError{Missing: needed, NoToken: true}
	} else if err != nil {
		return explain(err)
	}
	hidden, policiesErr := c.hiddenNames(ctx, self)
	serversAllow := policiesErr == nil && len(self.Policies)+len(self.Roles) > 0
	var missing Permissions
	err = c.Retry(ctx, func() (err error) {
		_, missing, err = c.Once().Authorize(ctx, needed...)
		// The servers answered the reads above. The agent answers this from its cache,
		// which is wrong for a while after it starts, or after it was rate-limited.
		if consultoken.Classify(err) == consultoken.CauseTokenNotFound || err == nil && serversAllow && slices.Contains(missing, readACLs) {
			return errAgentBehind
		}
		return err
	})
	if missing = append(missing, hidden...); err == nil && len(missing) > 0 {
		return LacksError{Missing: missing, NoToken: !c.hasToken()}
	}
	return explain(cmp.Or(err, policiesErr))
}

type rule struct {
	Name   string `hcl:",key"`
	Policy string `hcl:"policy"`
}

// hiddenNames reads the token's policies for rules that deny single nodes or
// services. Authorize cannot find those without knowing their names.
func (c *Client) hiddenNames(ctx context.Context, token api.ACLToken) (hidden Permissions, err error) {
	links := token.Policies
	for _, link := range token.Roles {
		role, err := Get[api.ACLRole](ctx, c, "/v1/acl/role/"+link.ID)
		if err != nil {
			return nil, err
		}
		links = append(links, role.Policies...)
	}
	for _, link := range links {
		policy, err := Get[api.ACLPolicy](ctx, c, "/v1/acl/policy/"+link.ID)
		if err != nil {
			return nil, err
		}
		var rules struct {
			Nodes           []rule `hcl:"node,expand"`
			NodePrefixes    []rule `hcl:"node_prefix,expand"`
			Services        []rule `hcl:"service,expand"`
			ServicePrefixes []rule `hcl:"service_prefix,expand"`
		}
		if err := hcl.Decode(&rules, policy.Rules); err != nil {
			return nil, fmt.Errorf("parsing policy %q: %w", policy.Name, err)
		}
		hidden = slices.Concat(hidden, denials("node", rules.Nodes, rules.NodePrefixes), denials("service", rules.Services, rules.ServicePrefixes))
	}
	return hidden, nil
}

func denials(resource string, exact, prefixes []rule) (denied Permissions) {
	for _, r := range slices.Concat(exact, prefixes) {
		if strings.EqualFold(r.Policy, "deny") {
			denied = append(denied, Permission{resource, r.Name, "read"})
		}
	}
	return denied
}
