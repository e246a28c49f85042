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
	// replaying is a server that calls live tokens unknown, behind an agent that cannot resolve the node's.
	replaying
	faultCount
)

// world is a Consul that a game can disturb and inspect.
type world interface {
	config() *consulapi.Config
	inject(fault)
	// descriptions maps the accessor ID of each login token to its description.
	descriptions() map[string]string
	deleteToken(consultoken.Token)
	restartServer()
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
	case replaying:
		for _, match := range []testutil.Match{logins, logouts, {Contains: "stale="}} {
			r.proxy.Inject(match, notFound)
		}
		r.proxy.Inject(testutil.Match{Path: "/v1/agent/services"}, testutil.Answer(200, "{}"))
		r.proxy.Inject(testutil.Match{Path: "/v1/agent/service/"}, testutil.Answer(403, "Permission denied"))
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

func (r realConsul) restartServer() {
	r.server.Kill()
	r.server.Resume(r.t)
}

func (r realConsul) instanceCount(allocID string) int { return len(r.consul.InstancesOf(r.t, allocID)) }
