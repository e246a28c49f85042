// Command consulhook manages the Consul ACL tokens of Nomad allocations, from
// login to logout.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/relay"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	root := newRootCommand()
	root.SetArgs(withLongVarFlags(os.Args[1:]))
	cmd, err := root.ExecuteC()
	code := exitCode(cmd, err)
	// This is here, and not in the command, so that it follows a wrong flag too.
	if code != 0 && cmd.Name() == "proxy" {
		relay.TurnAway()
	}
	os.Exit(code)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "consulhook",
		Short: "Consul ACL tokens for Nomad workloads, from login to logout",
		Long: `consulhook gives every Nomad workload the Consul token for the name it really
registers, and ensures that no token or service instance outlives its allocation.

It reads the standard CONSUL_* and NOMAD_* variables. Results go to stdout and
logs to stderr. It exits 0 when all is well, 1 on a failure, and 2 on wrong usage.`,
		Example: `  consulhook plan examples/shop.nomad.hcl
  consulhook smoke examples/shop.nomad.hcl`,
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE:          showHelp,
	}
	// Until this flag exists, cobra takes the word after --help for its value.
	root.InitDefaultHelpFlag()
	root.SetHelpCommand(newHelpCommand())
	root.PersistentFlags().Var(new(logLevel), logLevelFlag, "the lowest `level` to log: trace, debug, info, warn, error or off")
	root.PersistentFlags().Var(new(logFormat("text")), logFormatFlag, "the `format` of the log: text, or json for a log shipper")
	root.AddCommand(
		newBootstrapCommand(),
		newDoctorCommand(),
		newExecCommand(),
		newPlanCommand(),
		newProxyCommand(),
		newReapCommand(),
		newSmokeCommand(),
		newStatusCommand(),
		newRunCommand(),
		newVersionCommand(),
		newCompletionCommand(),
	)
	return root
}

// failure is an error of a command that was called correctly.
type failure struct{ error }

// usageError is returned by a command that finds its arguments wrong.
type usageError string

func (e usageError) Error() string { return string(e) }

// exitStatus ends the program with that code, after the command has said why.
type exitStatus int

func (e exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// action makes a command's RunE. An error that does not come through it counts
// as wrong usage.
func action(run func(cmd *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		err := run(cmd, args)
		if _, usage := errors.AsType[usageError](err); err == nil || usage {
			return err
		}
		return failure{err}
	}
}

func exitCode(cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	failed, ok := errors.AsType[failure](err)
	if status, quiet := errors.AsType[exitStatus](failed.error); quiet {
		return int(status)
	}
	printError(cmd, err)
	if !ok {
		cmd.PrintErrf("Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailed
}

// interruptible returns a context that ends when the user or a supervisor asks
// the program to stop.
func interruptible(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
}

// outliveReaders keeps a closed pipe from ending the program before it has cleaned up.
func outliveReaders() { signal.Ignore(syscall.SIGPIPE) }

// withLongVarFlags accepts -var, -var-file and -hcl2-strict with one dash, as Nomad spells them.
func withLongVarFlags(args []string) []string {
	args = slices.Clone(args)
	for i, arg := range args {
		if arg == "--" || arg == "exec" && i == 0 {
			break
		}
		if name, _, _ := strings.Cut(arg, "="); name == "-var" || name == "-var-file" || name == "-hcl2-strict" {
			args[i] = "-" + arg
		}
	}
	return args
}
