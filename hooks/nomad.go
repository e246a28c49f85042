package hooks

import (
	"encoding/json"
	"fmt"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
)

// NomadConfig is what a Nomad client has at hand when it builds an allocation's hooks.
type NomadConfig struct {
	// Alloc and Node are of Nomad's own types, and are converted through JSON.
	Alloc, Node any
	// Signer is usually [widmgr.NomadSigner] around the client's signer.
	Signer widmgr.Signer
	// SetTokens receives a fresh map each time, in the shape of [NomadTokens]. It is
	// also called in the background, so it must not change a map that Nomad is reading.
	SetTokens func(map[string]map[string]*consulapi.ACLToken)
}

// NomadHook has the methods that a Nomad client (1.10 and later) finds by type
// assertion. E is the client's task environment, and U its update request, which
// has a field Alloc. Both are pointer types.
type NomadHook[E, U any] struct{ hook *Hook }

// NewNomadHook returns the hook that takes the place of Nomad's own Consul hook.
func NewNomadHook[E, U any](node *Node, config NomadConfig) (*NomadHook[E, U], error) {
	// Templates, script checks and sidecars keep the token that they started with.
	converted := HookConfig{Signer: config.Signer, KeepReplaced: true}
	if err := fromNomad(config.Alloc, &converted.Alloc); err != nil {
		return nil, err
	}
	if err := fromNomad(config.Node, &converted.Node); err != nil {
		return nil, err
	}
	if config.SetTokens != nil {
		converted.Publish = func(tokens []consultoken.Token) error {
			config.SetTokens(NomadTokens(tokens))
			return nil
		}
	}
	hook, err := node.NewHook(converted)
	if err != nil {
		return nil, err
	}
	return &NomadHook[E, U]{hook}, nil
}

// Name returns the name of the hook that this one replaces.
func (*NomadHook[E, U]) Name() string { return "consul" }

// Prerun is [Hook.Prerun]. Nomad's environment lacks values that registration
// will have, so the hook builds its own.
func (h *NomadHook[E, U]) Prerun(E) error { return h.hook.Prerun() }

// Update is [Hook.Update].
func (h *NomadHook[E, U]) Update(request U) error {
	var update struct{ Alloc *api.Allocation }
	if err := fromNomad(request, &update); err != nil {
		return err
	}
	return h.hook.Update(update.Alloc)
}

// PreKill is [Hook.PreKill].
func (h *NomadHook[E, U]) PreKill() { h.hook.PreKill() }

// Postrun is [Hook.Postrun].
func (h *NomadHook[E, U]) Postrun() error { return h.hook.Postrun() }

// Destroy is [Hook.Destroy].
func (h *NomadHook[E, U]) Destroy() error { return h.hook.Destroy() }

// Shutdown is [Hook.Shutdown].
func (h *NomadHook[E, U]) Shutdown() { h.hook.Shutdown() }

func fromNomad(from, to any) error {
	encoded, err := json.Marshal(from)
	if err == nil {
		err = json.Unmarshal(encoded, to)
	}
	if err != nil {
		return fmt.Errorf("converting Nomad's %T: %w", from, err)
	}
	return nil
}

// NomadTokens arranges tokens as a Nomad client looks them up: by cluster, and
// then by consul_<cluster>/<task> for a task, or by identity name for a service.
// A group service is also found under its identity name with its name and port
// label interpolated, which is what registration asks for.
func NomadTokens(tokens []consultoken.Token) map[string]map[string]*consulapi.ACLToken {
	byCluster := map[string]map[string]*consulapi.ACLToken{}
	for _, token := range tokens {
		key := token.Spec.Key
		if byCluster[key.Cluster] == nil {
			byCluster[key.Cluster] = map[string]*consulapi.ACLToken{}
		}
		// Where keys collide, the last wins, as the last service does in Nomad.
		for _, name := range lookupNames(token.Spec) {
			byCluster[key.Cluster][name] = &consulapi.ACLToken{
				AccessorID: token.AccessorID,
				SecretID:   token.Secret.Reveal(),
				AuthMethod: token.Spec.AuthMethod,
				Namespace:  token.Namespace,
				Partition:  token.Partition,
			}
		}
	}
	return byCluster
}

func lookupNames(spec consultoken.Spec) []string {
	switch {
	case !spec.Service:
		return []string{spec.Identity + "/" + spec.Task}
	case spec.Task != "":
		return []string{spec.Identity}
	}
	return []string{spec.Identity, "consul-service_" + spec.Name + "-" + spec.Port}
}
