// Package smoke drives the real hook for a planned job, against a throwaway Consul.
package smoke

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/devconsul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

// settleTimeout bounds each wait for Consul to catch up.
const settleTimeout = time.Minute

// Report is what happened to a job.
type Report struct {
	OK        bool       `json:"ok"`
	Workloads []Workload `json:"workloads"`
	// TokensLeft and InstancesLeft are what Consul still had after teardown.
	TokensLeft    int      `json:"tokens_left"`
	InstancesLeft int      `json:"instances_left"`
	Warnings      []string `json:"warnings"`
}

// Workload is what happened to one login.
type Workload struct {
	Group    string      `json:"group"`
	Kind     widmgr.Kind `json:"kind"`
	Task     string      `json:"task"`
	Workload string      `json:"workload"`
	Name     string      `json:"name"`

	LoggedIn bool `json:"logged_in"`
	// Registered says that the service's own token got it into the catalog.
	Registered bool `json:"registered"`
	// Confined says that Consul denied the token another name.
	Confined bool `json:"confined"`
	// Removed says that neither the token nor the instance outlived the teardown.
	Removed bool   `json:"removed"`
	Error   string `json:"error,omitempty"`

	token    consultoken.Token
	instance string
}

// stage is a throwaway Consul that trusts a signer of ours, and a node that uses both.
type stage struct {
	consul *devconsul.Agent
	admin  *consul.Client
	signer *widmgr.LocalSigner
	node   *hooks.Node
}

// Run tests every group. An error means that the test could not be made; what
// the job did wrong is in the report. No process or file outlives the call.
func Run(ctx context.Context, job jobplan.Result, log hclog.Logger) (_ Report, err error) {
	// The hook looks for the agent under the name that the node gives it.
	agent, err := devconsul.Start(ctx, devconsul.Options{NodeName: job.Node.Attributes["unique.consul.name"]})
	if err != nil {
		return Report{}, err
	}
	defer func() { err = errors.Join(err, agent.Close()) }()
	s := stage{consul: agent}
	if err := s.prepare(ctx, job, log); err != nil {
		return Report{}, err
	}
	defer s.admin.Close()
	defer s.node.Close()

	report := Report{Workloads: []Workload{}, Warnings: job.Warnings()}
	for _, group := range job.Groups {
		workloads, err := s.runGroup(ctx, group, job)
		if err != nil {
			return Report{}, err
		}
		report.Workloads = append(report.Workloads, workloads...)
	}
	if err := s.countLeftovers(ctx, &report); err != nil {
		return Report{}, err
	}
	failed := slices.ContainsFunc(report.Workloads, func(w Workload) bool { return w.Error != "" })
	report.OK = !failed && report.TokensLeft+report.InstancesLeft == 0
	return report, nil
}

func (s *stage) prepare(ctx context.Context, job jobplan.Result, log hclog.Logger) error {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return err
	}
	if s.signer, err = widmgr.NewLocalSigner(key); err != nil {
		return err
	}
	config := workloadauth.NomadConfig()
	config.JWTValidationPubKeys = []string{s.signer.PublicKey()}
	method, err := config.Method(hooks.DefaultAuthMethod)
	if err != nil {
		return err
	}
	if err := s.consul.Trust(ctx, method, job.Groups[0].Alloc.Namespace); err != nil {
		return err
	}
	nodeToken, err := s.consul.NewToken(ctx, "nomad-client", devconsul.NodeRules)
	if err != nil {
		return err
	}
	if s.admin, err = consul.New(s.consul.Config(s.consul.Management), request.Retry{}); err != nil {
		return err
	}
	// The one Consul stands in for every cluster that the job names.
	clusters := map[string]hooks.Cluster{}
	for _, group := range job.Groups {
		for _, login := range group.Logins {
			clusters[login.Cluster] = hooks.Cluster{Config: s.consul.Config(nodeToken)}
		}
	}
	s.node, err = hooks.Open(hooks.Config{Clusters: clusters, LedgerPath: consultoken.InMemory, Logger: log})
	return err
}

func (s *stage) runGroup(ctx context.Context, group jobplan.Group, job jobplan.Result) ([]Workload, error) {
	if err := s.signer.Admit(group.Alloc); err != nil {
		return nil, err
	}
	hook, err := s.node.NewHook(hooks.HookConfig{Alloc: group.Alloc, Node: job.Node, Signer: s.signer})
	if err != nil {
		return nil, err
	}
	defer hook.Shutdown()
	defer context.AfterFunc(ctx, hook.PreKill)()

	loginErr := hook.Prerun()
	workloads := workloadsOf(group, s.node.Tokens(group.Alloc.ID), loginErr)
	if loginErr == nil {
		s.exercise(ctx, workloads)
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err := errors.Join(hook.Postrun(), hook.Destroy()); err != nil {
		return nil, fmt.Errorf("tearing down group %q: %w", group.Alloc.TaskGroup, err)
	}
	return workloads, nil
}

func workloadsOf(group jobplan.Group, tokens []consultoken.Token, loginErr error) []Workload {
	byKey := map[consultoken.Key]consultoken.Token{}
	for _, token := range tokens {
		byKey[token.Spec.Key] = token
	}
	culprit, blamed := errors.AsType[*consultoken.LoginError](loginErr)
	workloads := make([]Workload, len(group.Logins))
	for i, login := range group.Logins {
		w := Workload{Group: group.Alloc.TaskGroup, Kind: login.Kind, Task: login.Task, Workload: login.Workload, Name: login.Name}
		w.token, w.LoggedIn = byKey[login.Key()]
		// Nomad lets two services share an ID. Here each must be tested on its own.
		w.instance = fmt.Sprintf("_nomad-task-%s-%d", group.Alloc.ID, i)
		if blamed && culprit.Key != login.Key() {
			w.Error = fmt.Sprintf("the allocation did not start, because %s got no token", culprit.Key)
		} else if loginErr != nil {
			w.Error = loginErr.Error()
		}
		workloads[i] = w
	}
	return workloads
}
