package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

// newHelpCommand replaces cobra's own, which answers an unknown command with exit code 0.
func newHelpCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "help [COMMAND]",
		Short:   "Show a command's help",
		Example: "  consulhook help reap",
		ValidArgsFunction: func(cmd *cobra.Command, args []string, prefix string) (names []cobra.Completion, _ cobra.ShellCompDirective) {
			for _, command := range cmd.Root().Commands() {
				if len(args) == 0 && !command.Hidden && strings.HasPrefix(command.Name(), prefix) {
					names = append(names, cobra.CompletionWithDesc(command.Name(), command.Short))
				}
			}
			return names, cobra.ShellCompDirectiveNoFileComp
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			topic, rest, err := cmd.Root().Find(args)
			if err != nil {
				return err
			}
			return showHelp(topic, rest)
		},
	}
}

// showHelp prints a command's help, unless more words follow its name.
func showHelp(cmd *cobra.Command, rest []string) error {
	if len(rest) > 0 {
		return usageError(fmt.Sprintf("unknown command %q for %q", rest[0], cmd.CommandPath()))
	}
	cmd.InitDefaultHelpFlag()
	return cmd.Help()
}
