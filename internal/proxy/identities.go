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

// identities says which JWT earns which token, in one version of an allocation. It is never changed.
type identities struct {
	index  uint64
	logins map[identity]earned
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

// earned is the login that a JWT with this audience stands for.
type earned struct {
	hooks.Login
	audience []string
}

func identitiesOf(alloc *api.Allocation, node *api.Node) *identities {
	plan, refusal := hooks.Wanted(alloc, node)
	known := &identities{index: alloc.AllocModifyIndex, logins: map[identity]earned{}, refusal: refusal}
	if refusal != nil {
		return known
	}
	handles := make([]widmgr.Handle, len(plan.Logins))
	for i, login := range plan.Logins {
		handles[i] = login.Handle
	}
	var all []widmgr.Claims
	all, known.refusal = widmgr.ClaimsOf(alloc, handles, time.Now())
	for i, claims := range all {
		known.logins[identityOf(claims)] = earned{plan.Logins[i], claims.Audience}
	}
	return known
}

// loginFor returns what a verified login earns, or a [*fallback].
func (known *identities) loginFor(l login, cluster hooks.Cluster) (earned, error) {
	own, found := known.logins[identityOf(l.claims)]
	switch {
	case known.refusal != nil:
		return own, fallBack(noSuchLogin, known.refusal)
	case !found || !slices.Equal(own.audience, l.claims.Audience) || own.Cluster != consultoken.DefaultCluster:
		return own, fallBack(noSuchLogin, errors.New("the JWT is none of the allocation's Consul identities"))
	}
	if err := checkAuthMethod(l.AuthMethod, own.Kind == widmgr.KindService, cluster); err != nil {
		return own, fallBack(otherAuthMethod, err)
	}
	return own, nil
}

// checkAuthMethod returns an error if Nomad has logged a workload in with another auth method than the hook would.
func checkAuthMethod(used string, service bool, cluster hooks.Cluster) error {
	method, flag := cluster.TaskAuthMethod, "--task-auth-method"
	if service {
		method, flag = cluster.ServiceAuthMethod, "--service-auth-method"
	}
	if used != method {
		return fmt.Errorf("the login is for auth method %q, but %s is %q", used, flag, method)
	}
	return nil
}
