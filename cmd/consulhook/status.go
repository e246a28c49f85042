package main

import "github.com/spf13/cobra"

type statusFlags struct {
	all, strict, json bool
}

func newStatusCommand() *cobra.Command {
	var f statusFlags
	cmd := &cobra.Command{
		Use:   "status --all",
		Short: "Show how the proxies are doing",
		Long: `With --all, show each ready Nomad client and its proxy: healthy, unhealthy with
the reason, or absent. The Nomad token needs node:read. The Consul token needs
acl:read, node:read on every node, and service:read on consulhook-proxy.

It changes nothing, and exits 1 when there is a problem.`,
		Example: `  consulhook status --all
  consulhook status --all --strict --json`,
		Args: cobra.NoArgs,
		RunE: action(f.run),
	}
	flags := cmd.Flags()
	flags.BoolVar(&f.all, "all", false, "show every ready Nomad client")
	flags.BoolVar(&f.strict, "strict", false, "with --all, also exit 1 if a client has no proxy")
	flags.BoolVar(&f.json, "json", false, "print one JSON document")
	return cmd
}

func (f *statusFlags) run(cmd *cobra.Command, _ []string) error {
	if !f.all {
		return usageError("--all is required")
	}
	return f.showAll(cmd)
}
