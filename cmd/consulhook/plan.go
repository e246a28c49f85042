package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/jobfile"
	"github.com/consulhook/consulhook/internal/jobplan"
	"github.com/consulhook/consulhook/internal/plan"
)

type planFlags struct {
	jobFlags
	allocFile   string
	env, asJSON bool
}

func newPlanCommand() *cobra.Command {
	var flags planFlags
	cmd := &cobra.Command{
		Use:   "plan (JOBFILE | --alloc-file FILE --node-file FILE)",
		Short: "Show the Consul logins that a job or an allocation wants",
		Long: `Show the Consul logins that the hook would make, with each service's name as
Nomad will register it. No server is needed; an HCL job needs the nomad program.

For a job file, values that only placement gives are samples, and a name that
depends on one gets a warning.`,
		Example: `  consulhook plan examples/mesh.nomad.hcl -var stage=prod
  consulhook plan --alloc-file alloc.json --node-file node.json --env --json`,
		Args: cobra.MaximumNArgs(1),
		RunE: action(flags.run),
	}
	flags.addTo(cmd)
	cmd.Flags().StringVar(&flags.allocFile, "alloc-file", "", "plan the allocation in this `file`, as printed by \"nomad alloc status -json ID\"")
	cmd.Flags().BoolVar(&flags.env, "env", false, "also show each task's environment")
	cmd.Flags().BoolVar(&flags.asJSON, "json", false, "print one JSON document")
	cmd.MarkFlagsMutuallyExclusive("alloc-file", "var")
	cmd.MarkFlagsMutuallyExclusive("alloc-file", "var-file")
	return cmd
}

// plannedLogin is how every command prints a login.
type plannedLogin = plan.Login

var noLoginsRow = [][]string{{"No service or task wants a Consul token."}}

func (f *planFlags) run(cmd *cobra.Command, args []string) error {
	result, err := f.load(cmd, args)
	if err != nil {
		return err
	}
	document, err := plan.NewReport(result, f.env)
	if err != nil {
		return err
	}
	rows := [][]string{{"GROUP", "TASK", "KIND", "NAME", "AS WRITTEN"}}
	for _, login := range document.Logins {
		rows = append(rows, []string{cmp.Or(login.Group, result.Groups[0].Alloc.TaskGroup), login.Task, string(login.Kind), login.Name, login.Workload})
	}
	if f.asJSON {
		return jsonEncoder(cmd).Encode(document)
	}
	if len(document.Logins) == 0 {
		rows = noLoginsRow
	}
	if err := printTable(cmd.OutOrStdout(), rows); err != nil {
		return err
	}
	printEnvironments(cmd.OutOrStdout(), document.Env)
	printWarnings(cmd, document.Warnings)
	return nil
}

func (f *planFlags) load(cmd *cobra.Command, args []string) (jobplan.Result, error) {
	switch {
	case len(args) == 1 && f.allocFile == "":
		ctx, stop := interruptible(cmd)
		defer stop()
		return f.plan(ctx, args[0])
	case len(args) == 1 || f.allocFile == "" || f.nodeFile == "":
		return jobplan.Result{}, usageError("give either a job file, or both --alloc-file and --node-file")
	}
	alloc, err := jobfile.ReadAllocation(f.allocFile)
	if err != nil {
		return jobplan.Result{}, err
	}
	node, err := jobfile.ReadNode(f.nodeFile)
	if err != nil {
		return jobplan.Result{}, err
	}
	result, err := jobplan.ForAllocation(alloc, node)
	if err != nil {
		return jobplan.Result{}, fmt.Errorf("%s: %w", f.allocFile, err)
	}
	return result, nil
}

func printEnvironments(w io.Writer, environments map[string]map[string]string) {
	for _, task := range slices.Sorted(maps.Keys(environments)) {
		fmt.Fprintf(w, "\nEnvironment of task %q:\n", task)
		for _, name := range slices.Sorted(maps.Keys(environments[task])) {
			fmt.Fprintf(w, "  %s\n", printable(name+"="+environments[task][name]))
		}
	}
}
