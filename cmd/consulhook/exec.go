package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/exec"
)

func newExecCommand() *cobra.Command {
	var options exec.Options
	cmd := &cobra.Command{
		Use:   "exec [flags] -- COMMAND [ARGUMENT...]",
		Short: "Run a task's command with a Consul token that is kept valid",
		Long: `Log in to Consul with the task's workload identity, and run the command with the
token in CONSUL_HTTP_TOKEN or in a file. The token is replaced before it expires
and when it is found deleted, and is revoked when the command ends.

Run it as a Nomad task's command. The task needs an identity block with
name = "consul_default", aud = ["consul.io"], ttl = "1h" and file = true.

The command gets exec's signals and standard streams, and exec exits with the
command's code. That is 128+n if signal n ended the command. exec exits with 127
if the command does not exist, 126 if it cannot be run, and 1 if the login fails.`,
		Example: `  consulhook exec -- ./server --port 8080
  consulhook exec --auth-method nomad-workloads-exec \
    --token-file "$NOMAD_SECRETS_DIR/consul.token" --on-rotate signal:HUP -- ./server`,
		RunE: action(func(cmd *cobra.Command, args []string) error {
			options.Command, options.Logger = args, newLogger(cmd)
			return runExec(cmd, options)
		}),
	}
	flags := cmd.Flags()
	// Flags after the command's name belong to the command, not to exec.
	flags.SetInterspersed(false)
	flags.StringVar(&options.Identity, "identity", "consul_default", "log in with the task's identity of this `name`")
	flags.StringVar(&options.JWTFile, "jwt-file", "", "log in with the JWT in this `file` instead")
	flags.StringVar(&options.AuthMethod, "auth-method", hooks.DefaultAuthMethod, "`name` of Consul's auth method")
	flags.StringVar(&options.AuthMethodNamespace, "auth-method-namespace", "", "Consul Enterprise `namespace` of the auth method, if it is not the default one")
	flags.StringVar(&options.TokenFile, "token-file", "", "keep the token in this `file`, and name it in CONSUL_HTTP_TOKEN_FILE")
	flags.Var(&options.OnRotate, "on-rotate", "what to do when the token is replaced: restart, signal:NAME or none (default restart, or none with --token-file)")
	flags.DurationVar(&options.CheckEvery, "check-every", consultoken.DefaultCheckEvery, "how often to check that the token still exists")
	flags.DurationVar(&options.KillTimeout, "kill-timeout", 5*time.Second, "how long a restart waits between SIGTERM and SIGKILL")
	flags.DurationVar(&options.Overlap, "overlap", 5*time.Second, "how long a replaced token stays valid, if the command is not restarted")
	cmd.MarkFlagsMutuallyExclusive("identity", "jwt-file")
	return cmd
}

func runExec(cmd *cobra.Command, options exec.Options) error {
	if err := checkExecUsage(cmd, options); err != nil {
		return err
	}
	if !cmd.Flags().Changed("on-rotate") {
		options.OnRotate = exec.Restart
		if options.TokenFile != "" {
			options.OnRotate = exec.None
		}
	}
	code, err := exec.Run(options)
	if unstarted, ok := errors.AsType[*exec.StartError](err); ok {
		cmd.PrintErrln("consulhook:", printable(err.Error()))
		return exitStatus(unstarted.ExitCode())
	}
	if err != nil {
		return err
	}
	return exitStatus(code)
}

func checkExecUsage(cmd *cobra.Command, options exec.Options) error {
	// An unset variable in a script must not quietly choose another behaviour.
	for _, name := range []string{"identity", "jwt-file", "auth-method", "auth-method-namespace", "token-file"} {
		if flag := cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
			return usageError("--" + name + " is empty")
		}
	}
	switch {
	case len(options.Command) == 0:
		return usageError("give the command to run, after --")
	case options.CheckEvery <= 0:
		return usageError("--check-every must be more than 0")
	case options.KillTimeout < 0 || options.Overlap < 0:
		return usageError("neither --kill-timeout nor --overlap may be negative")
	}
	return nil
}
