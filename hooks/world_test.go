package hooks_test

import (
	"net/http"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

type fault int

const (
	healthy fault = iota
	down
	noLeader
	loginsRefused
	followerLags
	repliesLost
	slow
	faultCount
)

// world is a Consul that a game can disturb and inspect.
type world interface {
	config() *consulapi.Config
	inject(fault)
	// descriptions maps the accessor ID of each login token to its description.
	descriptions() map[string]string
	deleteToken(consultoken.Token)
	register(consultoken.Token)
	instanceCount(allocID string) int
}

type realConsul struct{ *rig }

func (r realConsul) config() *consulapi.Config {
	config := *r.rig.config.Clusters["default"].Config
	config.HttpClient = &http.Client{Transport: &http.Transport{}}
	return &config
}

func (r realConsul) inject(fault fault) {
	r.proxy.Heal()
	switch fault {
	case down:
		r.proxy.Down()
	case noLeader:
		r.proxy.Inject(testutil.Match{}, testutil.Answer(500, "No cluster leader"))
	case loginsRefused:
		r.proxy.Inject(logins, testutil.Answer(403, "Permission denied"))
	case followerLags:
		r.proxy.Inject(testutil.Match{Contains: "stale="}, testutil.Answer(403, "ACL not found"))
	case repliesLost:
		r.proxy.Inject(testutil.Match{Method: http.MethodPost}, testutil.DropReply())
	case slow:
		r.proxy.Inject(testutil.Match{}, testutil.Delay(300*time.Millisecond))
	default:
	}
}

func (r realConsul) descriptions() map[string]string {
	byAccessor := map[string]string{}
	for _, token := range r.consul.LoginTokens(r.t) {
		byAccessor[token.AccessorID] = token.Description
	}
	return byAccessor
}

func (r realConsul) deleteToken(token consultoken.Token) {
	if _, err := r.consul.Client.ACL().TokenDelete(token.AccessorID, nil); consultoken.Classify(err) != consultoken.CauseTokenNotFound {
		must.NoError(r.t, err)
	}
}

func (r realConsul) register(token consultoken.Token) {
	// The token may be dead, and then Nomad fails to register too.
	_ = r.consul.Client.Agent().ServiceRegisterOpts(&consulapi.AgentServiceRegistration{ID: token.Spec.Instance, Name: token.Spec.Name},
		consulapi.ServiceRegisterOpts{Token: token.Secret.Reveal()})
}

func (r realConsul) instanceCount(allocID string) int { return len(r.consul.InstancesOf(r.t, allocID)) }
