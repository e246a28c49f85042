package hooks_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// These types stand in for those of a Nomad client, and have their shape.
type (
	TaskEnv struct{ EnvMap map[string]string }

	Allocation struct {
		ID, Name, Namespace, JobID, TaskGroup string
		CreateIndex, AllocModifyIndex         uint64
		Job                                   *api.Job
		SignedIdentities                      map[string]string
	}
	ClientNode          struct{ ID, SecretID, Datacenter string }
	RunnerUpdateRequest struct{ Alloc *Allocation }

	WorkloadType int
	WIHandle     struct {
		IdentityName, WorkloadIdentifier, InterpolatedWorkloadIdentifier string
		WorkloadType                                                     WorkloadType
	}
	WorkloadIdentityRequest struct {
		AllocID string
		WIHandle
	}
	SignedWorkloadIdentity struct {
		WorkloadIdentityRequest
		JWT        string
		Expiration time.Time
	}
)

// clientSigner has the signature of Nomad's signer, and fails as a whole as it does.
type clientSigner struct{ servers widmgr.Signer }

func (s clientSigner) SignIdentities(minIndex uint64, requests []*WorkloadIdentityRequest) ([]*SignedWorkloadIdentity, error) {
	var signed []*SignedWorkloadIdentity
	for _, r := range requests {
		kind := []widmgr.Kind{widmgr.KindTask, widmgr.KindService}[r.WorkloadType]
		handle := widmgr.Handle{Kind: kind, Identity: r.IdentityName, Workload: r.WorkloadIdentifier, Name: r.InterpolatedWorkloadIdentifier}
		identities, err := s.servers.Sign(context.Background(), widmgr.Request{AllocID: r.AllocID, MinIndex: minIndex - 1, Handles: []widmgr.Handle{handle}})
		if err != nil {
			return nil, errors.New("1/1 signing request was rejected: identity not found")
		}
		signed = append(signed, &SignedWorkloadIdentity{*r, identities[0].JWT.Reveal(), identities[0].Expiration})
	}
	return signed, nil
}

func clientAlloc(a *api.Allocation) *Allocation {
	return &Allocation{ID: a.ID, Name: a.Name, Namespace: a.Namespace, JobID: a.JobID, TaskGroup: a.TaskGroup, CreateIndex: 42, AllocModifyIndex: a.AllocModifyIndex, Job: a.Job}
}

type runnerHook interface{ Name() string }

func TestANomadClientFindsEveryMethodAndEveryToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.place(shop())
	handed := make(chan map[string]map[string]*consulapi.ACLToken, 10)
	var hook runnerHook
	hook, err := hooks.NewNomadHook[*TaskEnv, *RunnerUpdateRequest](r.node, hooks.NomadConfig{
		Alloc:     clientAlloc(w.alloc),
		Node:      &ClientNode{ID: r.host.ID, SecretID: "the node's secret", Datacenter: "dc1"},
		Signer:    widmgr.NomadSigner(clientSigner{r.signer}.SignIdentities),
		SetTokens: func(tokens map[string]map[string]*consulapi.ACLToken) { handed <- tokens },
	})
	must.NoError(t, err)
	must.Eq(t, "consul", hook.Name())

	must.NoError(t, hook.(interface{ Prerun(*TaskEnv) error }).Prerun(&TaskEnv{}))
	must.Eq(t, 41, r.signer.Requests()[0].MinIndex)
	first := (<-handed)["default"]
	owners := map[string]string{
		"consul-service_${NOMAD_GROUP_NAME}-":    "nomad_service_web",
		"consul-service_web-":                    "nomad_service_web",
		"consul-service_app-${NOMAD_TASK_NAME}-": "nomad_service_app",
		"consul_default/app":                     "nomad_task_app",
	}
	must.SliceContainsAll(t, slices.Collect(maps.Keys(owners)), slices.Collect(maps.Keys(first)))
	for key, owner := range owners {
		token, _, err := r.consul.ClientWith(t, first[key].SecretID).ACL().TokenReadSelf(nil)
		must.NoError(t, err)
		must.StrContains(t, token.Description, `"`+owner+`"`)
	}

	update := hook.(interface {
		Update(*RunnerUpdateRequest) error
	}).Update
	updated := testutil.Updated(t, w.alloc, shop("added"))
	must.ErrorIs(t, update(&RunnerUpdateRequest{clientAlloc(updated)}), widmgr.ErrRefused)
	must.NoError(t, r.signer.Admit(updated))
	testutil.Eventually(t, func() error { return update(&RunnerUpdateRequest{clientAlloc(updated)}) })
	must.MapContainsKey(t, (<-handed)["default"], "consul-service_added-")
	must.MapLen(t, 4, first, must.Sprint("Nomad keeps the map, so it must not change"))
	must.Error(t, update(nil))

	hook.(interface{ PreKill() }).PreKill()
	hook.(interface{ Shutdown() }).Shutdown()
	must.Len(t, 4, w.inConsul())
	must.NoError(t, hook.(interface{ Postrun() error }).Postrun())
	must.NoError(t, hook.(interface{ Destroy() error }).Destroy())
	r.drain()
	w.mustBeGone()
}

func TestOfTwoServicesWithOneIdentityNameNomadFindsTheLaterOnesToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(testutil.Group([]*api.Service{{Name: "api", PortLabel: "admin-http"}, {Name: "api-admin", PortLabel: "http"}}))
	found := hooks.NomadTokens(w.published[0])["default"]["consul-service_api-admin-http"]
	must.Eq(t, w.accessors()["service api-admin"], found.AccessorID)
	w.end()
}
