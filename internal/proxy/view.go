package proxy

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/widmgr"
)

// view says which JWT earns which token, in one version of an allocation. It is never changed.
type view struct {
	index  uint64
	grants map[identity]grant
	// refusal is why the hook has no logins for this version.
	refusal error
}

// identity is what tells an allocation's JWTs apart. It leaves out the service's
// interpolated name, which stock Nomad can get wrong.
type identity struct {
	subject string
	service bool
}

func identityOf(claims widmgr.Claims) identity { return identity{claims.Subject, claims.Service != ""} }

type grant struct {
	hooks.Login
	audience []string
}

func newView(alloc *api.Allocation, node *api.Node) *view {
	v := &view{index: alloc.AllocModifyIndex, grants: map[identity]grant{}}
	plan, refusal := hooks.Wanted(alloc, node)
	handles := make([]widmgr.Handle, len(plan.Logins))
	for i, login := range plan.Logins {
		handles[i] = login.Handle
	}
	if v.refusal = refusal; refusal != nil {
		return v
	}
	var all []widmgr.Claims
	all, v.refusal = widmgr.ClaimsOf(alloc, handles, time.Now())
	for i, claims := range all {
		v.grants[identityOf(claims)] = grant{plan.Logins[i], claims.Audience}
	}
	return v
}

// grantFor returns what a verified login earns, or a [*fallback].
func (v *view) grantFor(l login, cluster hooks.Cluster) (grant, error) {
	g, found := v.grants[identityOf(l.claims)]
	method, flag := cluster.TaskAuthMethod, "--task-auth-method"
	if g.Kind == widmgr.KindService {
		method, flag = cluster.ServiceAuthMethod, "--service-auth-method"
	}
	switch {
	case v.refusal != nil:
		return g, fallBack(noSuchLogin, v.refusal)
	case !found || !slices.Equal(g.audience, l.claims.Audience) || g.Cluster != consultoken.DefaultCluster:
		return g, fallBack(noSuchLogin, errors.New("the JWT is none of the allocation's Consul identities"))
	case l.AuthMethod != method:
		return g, fallBack(otherAuthMethod, fmt.Errorf("the login is for auth method %q, but %s is %q", l.AuthMethod, flag, method))
	}
	return g, nil
}
