// Package documented uses each name that the user docs of a release have shown,
// in the way that they showed it. `make api-check` compiles it. Add to it when
// the docs show a new name. A change to a line here breaks users' programs.
package documented

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	_ "github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// These stand in for a Nomad client's own types.
type (
	taskEnv         struct{}
	updateRequest   struct{}
	identityRequest struct{}
	signedIdentity  struct{}
	allocation      struct{}
	clientNode      struct{}

	runnerHook interface {
		Name() string
		Prerun(*taskEnv) error
		Update(*updateRequest) error
		PreKill()
		Postrun() error
		Destroy() error
		Shutdown()
	}
)

func link(
	ctx context.Context, config *consulapi.Config, logger hclog.Logger, path string, limit int, every time.Duration,
	sign func(minIndex uint64, requests []*identityRequest) ([]*signedIdentity, error),
	setTokens func(map[string]map[string]*consulapi.ACLToken),
) error {
	node, err := hooks.Open(hooks.Config{
		Clusters:    map[string]hooks.Cluster{"default": {Config: config, ServiceAuthMethod: "services", TaskAuthMethod: "tasks"}},
		LedgerPath:  path,
		MaxInFlight: limit,
		Budget:      every,
		CheckEvery:  every,
		OnEvent:     func(event consultoken.Event) { onEvent(event.Kind, event.Err, event.Repeated) },
		Logger:      logger,
	})
	if err != nil {
		return err
	}
	var transport http.RoundTripper = node.Transport("default", config.HttpClient.Transport)
	config.HttpClient.Transport = transport

	var hook runnerHook
	hook, err = hooks.NewNomadHook[*taskEnv, *updateRequest](node, hooks.NomadConfig{
		Alloc:     &allocation{},
		Node:      &clientNode{},
		Signer:    widmgr.NomadSigner(sign),
		SetTokens: setTokens,
	})
	if err != nil || errors.Is(hook.Update(&updateRequest{}), consultoken.ErrStillTrying) {
		return err
	}
	var ids []string = node.Allocations()
	return errors.Join(node.End(ctx, ids[0]), node.Close())
}

func attach(config *consulapi.Config, resources interface {
	GetConsulTokens() map[string]map[string]*consulapi.ACLToken
	SetConsulTokens(map[string]map[string]*consulapi.ACLToken)
},
) error {
	node, _ := hooks.Open(hooks.Config{LedgerPath: consultoken.InMemory, KeepUnclaimed: true})
	_ = hooks.NomadConfig{Resources: resources}
	return node.Attach("default", config, "services", "tasks")
}

func onEvent(kind consultoken.EventKind, err error, repeated bool) {}

// If a kind changes its value, this map has the key false twice and does not compile.
var _ = map[bool]int{
	false: 0,
	consultoken.EventLogin == "login" &&
		consultoken.EventReplacement == "replacement" &&
		consultoken.EventLogout == "logout" &&
		consultoken.EventLoss == "loss" &&
		consultoken.EventPublish == "publish" &&
		consultoken.EventRegistration == "registration" &&
		consultoken.EventDeregistration == "deregistration" &&
		consultoken.EventRepeat == "repeat" &&
		consultoken.EventRemoval == "removal" &&
		consultoken.EventCheck == "check" &&
		consultoken.EventRecord == "record": 1,
}

var _ = []widmgr.Signer{
	&widmgr.LocalSigner{},
	&widmgr.RPCSigner{Address: "", Region: "", Credential: func() (string, error) { return "", nil }, TLS: &tls.Config{}},
}
