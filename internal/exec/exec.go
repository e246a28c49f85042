// Package exec runs a task's command with a Consul token that is replaced
// when it has to be, and revoked when the command ends.
package exec

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// revokeWait is longer than a leader election in Consul. exec does not record
// its token on disk, so it cannot retry the logout later.
const revokeWait = 10 * time.Second

// Options say what to run, and how to give it its tokens.
type Options struct {
	// Command is the program and its arguments.
	Command []string
	// Identity names one of the task's identities. JWTFile, if set, is used instead.
	Identity   string
	JWTFile    string
	AuthMethod string
	// AuthMethodNamespace is the Consul namespace that holds the auth method.
	AuthMethodNamespace string
	// TokenFile, if set, holds the token in place of the environment.
	TokenFile  string
	OnRotate   Reaction
	CheckEvery time.Duration
	// KillTimeout is how long a restart waits between SIGTERM and SIGKILL.
	KillTimeout time.Duration
	// Overlap is how long a command that is not restarted has to read the new token.
	Overlap time.Duration
	Logger  hclog.Logger
}

// Run runs the command to its end, and returns the code to exit with. It takes
// over this process's signals, standard streams and environment, and never
// gives them back: a late signal must not end the process with another code. A
// command that cannot be started gives a [StartError].
func Run(options Options) (int, error) {
	if _, err := exec.LookPath(options.Command[0]); err != nil {
		return 0, &StartError{options.Command[0], err}
	}
	identity, err := openIdentity(options)
	if err != nil {
		return 0, err
	}
	delivery, err := newDelivery(options.TokenFile, identity.path)
	if err != nil {
		return 0, err
	}
	if options.TokenFile == "" && !options.OnRotate.restarts() {
		options.Logger.Warn("the command will never see a new token, since its environment cannot change; use --token-file or --on-rotate restart")
	}
	// The command keeps this variable. Consul's client would take it for the auth method's namespace.
	if err := os.Setenv(api.HTTPNamespaceEnvName, options.AuthMethodNamespace); err != nil {
		return 0, err
	}
	consul := api.DefaultConfig()
	manager, err := consultoken.Open(consultoken.Config{LedgerPath: consultoken.InMemory, CheckEvery: options.CheckEvery, Logger: options.Logger})
	if err != nil {
		return 0, err
	}
	defer manager.Close()
	if err := manager.AddCluster(consultoken.DefaultCluster, consul); err != nil {
		return 0, err
	}

	s := newSupervisor(options, delivery)
	s.catchSignals()
	spec := identity.spec(options.AuthMethod)
	allocID := spec.Stamp.AllocID
	manager.Want(allocID, consultoken.Claim{JWTs: identity, Publish: s.publish})
	manager.Want(allocID, consultoken.Update{Specs: []consultoken.Spec{spec}})
	started, refused := manager.Want(allocID, consultoken.Start{}), make(chan error, 1)
	go func() {
		if err := started(context.Background()); err != nil {
			refused <- fmt.Errorf("the command was not started: %w", explainLogin(err))
		}
	}()
	code, err := s.run(refused, consul.Address)

	ctx, cancel := context.WithTimeout(context.Background(), revokeWait)
	defer cancel()
	if err := manager.Want(allocID, consultoken.Revoke{})(ctx); err != nil {
		options.Logger.Error("could not revoke the Consul token; it stays until it expires, or `consulhook reap` removes it after the allocation has ended",
			"waited", revokeWait, "error", err)
	}
	if err := delivery.withdraw(); err != nil && !os.IsNotExist(err) {
		options.Logger.Warn("could not remove the token file", "error", err)
	}
	return code, err
}

// explainLogin replaces the hook's advice for a missing auth method, which is
// about settings of the Nomad agent that have no effect here.
func explainLogin(err error) error {
	login, ok := errors.AsType[*consultoken.LoginError](err)
	if !ok || consultoken.Classify(err) != consultoken.CauseAuthMethodMissing {
		return err
	}
	flags := "--jwks-url URL"
	if login.AuthMethod == workloadauth.ExecMethod {
		flags += " --exec-token-ttl 1h"
	}
	return fmt.Errorf("no Consul token for %s from auth method %q: %w; that method does not exist: "+
		"correct --auth-method, or run `consulhook bootstrap` with %s", login.Key, login.AuthMethod, login.Err, flags)
}
