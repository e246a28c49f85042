package hooks

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
)

// NomadTokens is how a Nomad client keeps an allocation's tokens: by cluster, and
// then by consul_<cluster>/<task> for a task, or by identity name for a service.
type NomadTokens = map[string]map[string]*consulapi.ACLToken

// Resources is where the hooks of one allocation in a Nomad client share its tokens.
type Resources interface {
	GetConsulTokens() NomadTokens
	SetConsulTokens(NomadTokens)
}

// NomadConfig is what a Nomad client has at hand when it builds an allocation's hooks.
type NomadConfig struct {
	// Alloc and Node are of Nomad's own types, and are converted through JSON.
	Alloc, Node any
	// Signer is usually [widmgr.NomadSigner] around the client's signer.
	Signer widmgr.Signer
	// Resources gets the tokens during Prerun. It gets later ones only if it has
	// shown then that it does not write to the map which its readers hold.
	Resources Resources
	// SetTokens is for a host that has no Resources. It is also called in the background,
	// so it must be safe for concurrent use. Nomad's own setter is not.
	SetTokens func(NomadTokens)
}

// NomadHook has the methods that a Nomad client (1.10 and later) finds by type
// assertion. E is the client's task environment, and U its update request, which
// has a field Alloc. Both are pointer types.
type NomadHook[E, U any] struct{ hook lifeCycle }

type lifeCycle interface {
	Prerun() error
	Update(*api.Allocation) error
	PreKill()
	Postrun() error
	Shutdown()
}

type doNothing struct{}

func (doNothing) Prerun() error                { return nil }
func (doNothing) Update(*api.Allocation) error { return nil }
func (doNothing) PreKill()                     {}
func (doNothing) Postrun() error               { return nil }
func (doNothing) Shutdown()                    {}

// NewNomadHook returns the hook that takes the place of Nomad's own Consul hook.
// With a nil node, the hook does nothing.
func NewNomadHook[E, U any](node *Node, config NomadConfig) (*NomadHook[E, U], error) {
	if node == nil {
		return &NomadHook[E, U]{doNothing{}}, nil
	}
	set := config.SetTokens
	if config.Resources != nil {
		set = setterOf(config.Resources)
	}
	if set == nil {
		return nil, errors.New("a Consul hook needs Resources, to hand its tokens to")
	}
	// Templates, script checks and sidecars keep the token that they started with.
	converted := HookConfig{Signer: config.Signer, KeepReplaced: true, Publish: func(tokens []consultoken.Token) error {
		set(nomadTokens(tokens))
		return nil
	}}
	if err := cmp.Or(fromNomad(config.Alloc, &converted.Alloc), fromNomad(config.Node, &converted.Node)); err != nil {
		return nil, err
	}
	hook, err := node.NewHook(converted)
	if err != nil {
		return nil, err
	}
	return &NomadHook[E, U]{hook}, nil
}

// setterOf returns a setter that cannot crash the client. Nomad's own writes to the map that
// its getter hands out, which is safe only in the first call: no other hook reads it before
// Prerun has returned. If the getter gives another map after that call, later ones are safe too.
func setterOf(resources Resources) func(NomadTokens) {
	unsafe := false
	return func(tokens NomadTokens) {
		if unsafe {
			return
		}
		before := resources.GetConsulTokens()
		resources.SetConsulTokens(tokens)
		unsafe = reflect.ValueOf(before).UnsafePointer() == reflect.ValueOf(resources.GetConsulTokens()).UnsafePointer()
	}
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
func (h *NomadHook[E, U]) Destroy() error { return h.hook.Postrun() }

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

func nomadTokens(tokens []consultoken.Token) NomadTokens {
	byCluster := NomadTokens{}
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

// lookupNames gives a group service a second name, with its name and port label
// interpolated, since that is the one that its registration asks for.
func lookupNames(spec consultoken.Spec) []string {
	switch {
	case !spec.Service:
		return []string{spec.Identity + "/" + spec.Task}
	case spec.Task != "":
		return []string{spec.Identity}
	case spec.ForTask != "":
		return []string{spec.Identity, "consul-service_" + spec.ForTask + "-" + spec.Name + "-" + spec.Port}
	}
	return []string{spec.Identity, "consul-service_" + spec.Name + "-" + spec.Port}
}
