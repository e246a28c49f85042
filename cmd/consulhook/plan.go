package main

import (
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/jobfile"
	"github.com/consulhook/consulhook/internal/plan"
	"github.com/consulhook/consulhook/widmgr"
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

var noLoginsRow = [][]string{{"No service or task wants a Consul token."}}

type planDocument struct {
	Logins   []plannedLogin               `json:"logins"`
	Warnings []string                     `json:"warnings"`
	Env      map[string]map[string]string `json:"env,omitzero"`
}

type plannedLogin struct {
	// Group is set only for a job that has several.
	Group    string      `json:"group,omitempty"`
	Kind     widmgr.Kind `json:"kind"`
	Task     string      `json:"task"`
	Identity string      `json:"identity"`
	Workload string      `json:"workload"`
	Name     string      `json:"name"`
}

func (f *planFlags) run(cmd *cobra.Command, args []string) error {
	result, err := f.load(cmd, args)
	if err != nil {
		return err
	}
	document := planDocument{Logins: []plannedLogin{}, Warnings: append([]string{}, result.Warnings...)}
	rows := [][]string{{"GROUP", "TASK", "KIND", "NAME", "AS WRITTEN"}}
	for _, group := range result.Groups {
		for _, login := range group.Logins {
			planned := plannedLogin{Kind: login.Kind, Task: login.Task, Identity: login.Identity, Workload: login.Workload, Name: login.Name}
			if len(result.Groups) > 1 {
				planned.Group = group.Alloc.TaskGroup
			}
			document.Logins = append(document.Logins, planned)
			rows = append(rows, []string{group.Alloc.TaskGroup, login.Task, string(login.Kind), login.Name, login.Workload})
		}
	}
	if f.env {
		if document.Env, err = result.Environments(); err != nil {
			return err
		}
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
	printWarnings(cmd, result.Warnings)
	return nil
}

func (f *planFlags) load(cmd *cobra.Command, args []string) (plan.Result, error) {
	switch {
	case len(args) == 1 && f.allocFile == "":
		ctx, stop := interruptible(cmd)
		defer stop()
		return f.plan(ctx, args[0])
	case len(args) == 1 || f.allocFile == "" || f.nodeFile == "":
		return plan.Result{}, usageError("give either a job file, or both --alloc-file and --node-file")
	}
	alloc, err := jobfile.ReadAllocation(f.allocFile)
	if err != nil {
		return plan.Result{}, err
	}
	node, err := jobfile.ReadNode(f.nodeFile)
	if err != nil {
		return plan.Result{}, err
	}
	result, err := plan.ForAllocation(alloc, node)
	if err != nil {
		return plan.Result{}, fmt.Errorf("%s: %w", f.allocFile, err)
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
