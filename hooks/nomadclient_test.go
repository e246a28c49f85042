package hooks_test

import (
	"context"
	"crypto/sha1"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// This file stands in for a Nomad client that links the hook. It is meant to be as
// unkind as Nomad 1.11.3 and 2.0.5 are, so keep each oddity that a comment names.

// These types have the shape of a Nomad client's own.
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

	runnerHook interface{ Name() string }
	tokenMap   = map[string]map[string]*consulapi.ACLToken
)

const createIndex = 42

func clientAlloc(a *api.Allocation) *Allocation {
	return &Allocation{ID: a.ID, Name: a.Name, Namespace: a.Namespace, JobID: a.JobID, TaskGroup: a.TaskGroup, CreateIndex: createIndex, AllocModifyIndex: a.AllocModifyIndex, Job: a.Job}
}

// clientSigner is Nomad's own signer.
type clientSigner struct {
	servers widmgr.Signer
	// justRestarted is how many more calls the servers will not know the node for.
	justRestarted atomic.Int32
}

func (s *clientSigner) SignIdentities(minIndex uint64, requests []*WorkloadIdentityRequest) ([]*SignedWorkloadIdentity, error) {
	if s.justRestarted.Add(-1) >= 0 {
		return nil, errors.New("rpc error: Permission denied")
	}
	// It subtracts 1 itself.
	batch := widmgr.Request{AllocID: requests[0].AllocID, MinIndex: minIndex - 1}
	for _, r := range requests {
		kind := []widmgr.Kind{widmgr.KindTask, widmgr.KindService}[r.WorkloadType]
		batch.Handles = append(batch.Handles, widmgr.Handle{Kind: kind, Identity: r.IdentityName, Workload: r.WorkloadIdentifier, Name: r.InterpolatedWorkloadIdentifier})
	}
	identities, err := s.servers.Sign(context.Background(), batch)
	if errors.Is(err, widmgr.ErrRefused) {
		// One rejection fails the whole batch, and reaches the caller as text.
		return nil, fmt.Errorf("%d/%d signing requests were rejected: identity not found", len(requests)-len(identities), len(requests))
	}
	var signed []*SignedWorkloadIdentity
	for _, identity := range identities {
		signed = append(signed, &SignedWorkloadIdentity{*requests[slices.Index(batch.Handles, identity.Handle)], identity.JWT.Reveal(), identity.Expiration})
	}
	return signed, err
}

// build says whether the client calls Attach and gives the hook its stock resources, or only gives it a setter.
type build string

const (
	withTransport    build = "with the transport"
	withoutTransport build = "without the transport"
)

type nomadClient struct {
	*rig
	build   build
	servers *clientSigner
	// agent is the one Consul client through which all registrations go.
	agent   *consulapi.Client
	runners []*allocRunner
}

func (r *rig) link(build build) *nomadClient {
	c := &nomadClient{rig: r, build: build, servers: &clientSigner{servers: r.signer}}
	c.connect()
	return c
}

func (c *nomadClient) connect() {
	config := *c.config.Clusters["default"].Config
	config.HttpClient = &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{}}
	var err error
	c.agent, err = consulapi.NewClient(&config)
	must.NoError(c.t, err)
	if c.build == withTransport {
		clusters := c.config.Clusters
		c.config.Clusters = nil
		c.restart()
		c.config.Clusters = clusters
		must.NoError(c.t, c.node.Attach("default", &config, "", ""))
	}
}

// restartClient stops the client gracefully and starts it again. Tasks keep running.
func (c *nomadClient) restartClient() {
	c.t.Helper()
	for _, a := range c.runners {
		a.hook.(interface{ Shutdown() }).Shutdown()
	}
	c.restart()
	c.connect()
	c.servers.justRestarted.Store(2)
	for _, a := range c.runners {
		a.prerun()
	}
}

// sync registers what the agent lacks or has otherwise, and never compares tokens.
// It removes what no allocation wants, with the agent's token. Nomad tries again after any error.
func (c *nomadClient) sync() {
	c.t.Helper()
	testutil.Eventually(c.t, func() error {
		agent := c.agent.Agent()
		held, err := agent.Services()
		if err != nil {
			return err
		}
		checks, err := agent.Checks()
		if err != nil {
			return err
		}
		var errs []error
		for _, a := range c.runners {
			for _, s := range a.services {
				if old := held[s.ID]; old == nil || !slices.Equal(old.Tags, s.Tags) {
					errs = append(errs, agent.ServiceRegisterOpts(&s.AgentServiceRegistration, consulapi.ServiceRegisterOpts{Token: s.token}))
				} else {
					for _, check := range s.Checks {
						if checks[check.CheckID] == nil {
							registration := &consulapi.AgentCheckRegistration{ID: check.CheckID, Name: check.Name, ServiceID: s.ID, AgentServiceCheck: consulapi.AgentServiceCheck{TTL: check.TTL, Status: check.Status}}
							errs = append(errs, agent.CheckRegisterOpts(registration, &consulapi.QueryOptions{Token: s.token}))
						}
					}
				}
				delete(held, s.ID)
				delete(held, s.ID+sidecarSuffix)
			}
		}
		for id := range held {
			if strings.HasPrefix(id, "_nomad-task-") && !strings.HasSuffix(id, sidecarSuffix) {
				errs = append(errs, agent.ServiceDeregister(id))
			}
		}
		return errors.Join(errs...)
	})
}

const sidecarSuffix = "-sidecar-proxy"

type allocRunner struct {
	placed
	client *nomadClient
	hook   runnerHook
	// services are those that the client wants registered.
	services []wantedService
	// first is the map as it was when the tasks started. Templates, script checks and sidecars keep those tokens.
	first tokenMap
	hookResources
}

// hookResources hands its map to readers that hold no lock, and writes to that same map.
type hookResources struct {
	mu     sync.Mutex
	tokens tokenMap
	// clonesMap is a build that has mended that.
	clonesMap bool
}

// SetConsulTokens merges, so a key never goes.
func (r *hookResources) SetConsulTokens(tokens tokenMap) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.clonesMap {
		r.tokens = maps.Clone(r.tokens)
	}
	for cluster, byKey := range tokens {
		merged := maps.Collect(maps.All(r.tokens[cluster]))
		maps.Copy(merged, byKey)
		r.tokens[cluster] = merged
	}
}

func (r *hookResources) GetConsulTokens() tokenMap {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.tokens
}

type wantedService struct {
	consulapi.AgentServiceRegistration
	// token is empty for the agent's own.
	token string
}

// run starts an allocation, and waits until its services are healthy in the catalog.
func (c *nomadClient) run(group *api.TaskGroup) *allocRunner {
	c.t.Helper()
	a := &allocRunner{placed: placed{c.rig, testutil.Alloc(c.t, group)}, client: c}
	must.NoError(c.t, c.signer.Admit(a.alloc))
	c.runners = append(c.runners, a)
	a.prerun()
	a.first = maps.Clone(a.GetConsulTokens())
	for _, id := range a.instances() {
		a.awaitHealth(id, consulapi.HealthPassing)
	}
	return a
}

func (a *allocRunner) prerun() {
	a.t.Helper()
	a.tokens = tokenMap{}
	config := hooks.NomadConfig{
		Alloc:     clientAlloc(a.alloc),
		Node:      &ClientNode{ID: a.host.ID, SecretID: "the node's secret", Datacenter: "dc1"},
		Signer:    widmgr.NomadSigner(a.client.servers.SignIdentities),
		Resources: &a.hookResources,
	}
	if a.clonesMap = a.client.build == withoutTransport; a.clonesMap {
		config.Resources, config.SetTokens = nil, a.SetConsulTokens
	}
	hook, err := hooks.NewNomadHook[*TaskEnv, *RunnerUpdateRequest](a.node, config)
	must.NoError(a.t, err)
	a.hook = hook
	a.t.Cleanup(hook.Shutdown)
	must.NoError(a.t, a.hook.(interface{ Prerun(*TaskEnv) error }).Prerun(&TaskEnv{}), must.Sprint("Nomad would kill the tasks"))
	a.register()
}

// register works out the allocation's services and their tokens as Nomad does, and syncs.
func (a *allocRunner) register() {
	a.t.Helper()
	group, err := taskenv.Group(a.alloc)
	must.NoError(a.t, err)
	env, err := taskenv.New(a.alloc, a.host)
	must.NoError(a.t, err)
	a.services = a.servicesOf("group-"+*group.Name, "", group.Services, env)
	for _, task := range group.Tasks {
		taskEnv, err := env.WithTask(task)
		must.NoError(a.t, err)
		a.services = append(a.services, a.servicesOf(task.Name, task.Name+"-", task.Services, taskEnv)...)
	}
	a.client.sync()
}

func (a *allocRunner) servicesOf(owner, taskPrefix string, services []*api.Service, env taskenv.Env) (wanted []wantedService) {
	expand := func(text string) string {
		expanded, err := env.Expand(text)
		must.NoError(a.t, err)
		return expanded
	}
	// All services of one name get the last one's token.
	byName := map[string]string{}
	for _, service := range services {
		name, port := expand(service.Name), expand(service.PortLabel)
		forTask := taskPrefix
		if taskPrefix == "" && service.TaskName != "" {
			forTask = service.TaskName + "-"
		}
		token := a.GetConsulTokens()["default"]["consul-service_"+forTask+name+"-"+port]
		// A task's service finds no token if its name is interpolated.
		if token != nil && (taskPrefix == "" || name == service.Name) {
			byName[name] = token.SecretID
		}
		s := consulapi.AgentServiceRegistration{ID: "_nomad-task-" + strings.Join([]string{a.alloc.ID, owner, name, port}, "-"), Name: name, Tags: service.Tags, Port: 80}
		s.Checks = consulapi.AgentServiceChecks{scriptCheck(s.ID, "alive")}
		for _, check := range service.Checks {
			s.Checks = append(s.Checks, scriptCheck(s.ID, check.Name))
		}
		if service.Connect != nil {
			// The default check would dial the port.
			s.Connect = &consulapi.AgentServiceConnect{SidecarService: &consulapi.AgentServiceRegistration{Port: 21000, Check: scriptCheck(s.ID+sidecarSuffix, "alive")}}
		}
		wanted = append(wanted, wantedService{AgentServiceRegistration: s})
	}
	for i, s := range wanted {
		wanted[i].token = byName[s.Name]
	}
	return wanted
}

// scriptCheck is a check whose result Nomad reports. Its ID does not say whose it is.
func scriptCheck(instance, name string) *consulapi.AgentServiceCheck {
	return &consulapi.AgentServiceCheck{CheckID: fmt.Sprintf("_nomad-check-%x", sha1.Sum([]byte(instance+name))), Name: name, TTL: "1h", Status: consulapi.HealthPassing}
}

// update is an in-place update. Nomad only logs the hook's error, and registers the services either way.
func (a *allocRunner) update(group *api.TaskGroup) error {
	a.t.Helper()
	a.change(group)
	return a.tell()
}

// tell passes on an update that the servers may not all have heard of.
func (a *allocRunner) tell() error {
	a.t.Helper()
	err := a.hook.(interface {
		Update(*RunnerUpdateRequest) error
	}).Update(&RunnerUpdateRequest{clientAlloc(a.alloc)})
	a.register()
	return err
}

// stop is the end of a service job. It comes only after an update has returned,
// and Nomad has taken the services away before Postrun.
func (a *allocRunner) stop() {
	a.t.Helper()
	a.hook.(interface{ PreKill() }).PreKill()
	a.leave()
	a.postrun()
	a.drain()
	a.mustBeGone()
	must.NoError(a.t, a.hook.(interface{ Destroy() error }).Destroy())
}

func (a *allocRunner) postrun() {
	test.NoError(a.t, a.hook.(interface{ Postrun() error }).Postrun())
}

func (a *allocRunner) leave() {
	a.client.runners = slices.DeleteFunc(a.client.runners, func(other *allocRunner) bool { return other == a })
	a.client.sync()
}

// The rest is what a test asks Consul about the allocation.

func (a *allocRunner) instances() (ids []string) {
	for _, s := range a.services {
		ids = append(ids, s.ID)
	}
	return ids
}

// report sets the status of an instance's check at the agent, which then has to bring it to the catalog.
func (a *allocRunner) report(instance, check, status string) {
	a.t.Helper()
	must.NoError(a.t, a.consul.Client.Agent().UpdateTTL(scriptCheck(instance, check).CheckID, "", status))
}

func (a *allocRunner) awaitHealth(instance, status string) {
	a.t.Helper()
	testutil.Eventually(a.t, func() error {
		checks, _, err := a.consul.Client.Health().Node(a.consul.NodeName, &consulapi.QueryOptions{Filter: fmt.Sprintf("ServiceID == %q", instance)})
		if err == nil && (len(checks) == 0 || checks.AggregatedStatus() != status) {
			return fmt.Errorf("the catalog has %d checks for %s, and they are not %s", len(checks), instance, status)
		}
		return err
	})
}

// registeredWith returns the secret with which the instance was last registered.
func (a *allocRunner) registeredWith(instance string) string {
	requests := a.proxy.Requests(testutil.Match{Path: registrations.Path, Contains: `"` + instance + `"`})
	return requests[len(requests)-1].Token
}
