package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/nomad/jobfile"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/plan"
)

type planFlags struct {
	jobFlags
	allocFile string
	env       bool
}

func newPlanCommand() *cobra.Command {
	var flags planFlags
	cmd := &cobra.Command{
		Use:   "plan (JOBS | --alloc-file FILE --node-file FILE)",
		Short: "Show the Consul logins that a job or an allocation needs",
		Long: `Show the Consul logins that consulhook would make, with each service's name as
Nomad will register it. No server is needed; an HCL job needs the nomad program.

Some values are known only once a job is placed on a node. For a job file, plan
uses sample values instead, and warns about each name that depends on one. It
also warns about a task that has no Consul identity but whose templates read Consul.

` + jobsHelp,
		Example: `  consulhook plan examples/mesh.nomad.hcl -var stage=prod
  consulhook plan --strict jobs/
  consulhook plan --alloc-file alloc.json --node-file node.json --env --json`,
	}
	flags.addTo(cmd, flags.run)
	cmd.Flags().StringVar(&flags.allocFile, "alloc-file", "", "plan the allocation in this `file`, as printed by \"nomad alloc status -json ID\"")
	cmd.Flags().BoolVar(&flags.env, "env", false, "also show each task's environment")
	return cmd
}

// plannedLogin is how every command prints a login.
type plannedLogin = plan.Login

var noLoginsRow = [][]string{{"No service or task wants a Consul token."}}

func (f *planFlags) run(cmd *cobra.Command, args []string) error {
	gate := jobGate[plan.Report]{
		jobFlags: &f.jobFlags, cmd: cmd,
		check: func(_ context.Context, result jobplan.Result) (plan.Report, bool, []string, error) {
			report, err := plan.NewReport(result, f.env)
			return report, true, report.Warnings, err
		},
		print: func(result jobplan.Result, report plan.Report) error { return printPlan(cmd, result, report) },
	}
	switch {
	case len(args) > 0 && f.allocFile == "":
		return gate.run(args)
	case len(args) > 0 || f.allocFile == "" || f.nodeFile == "":
		return usageError("give either job files, or both --alloc-file and --node-file")
	case len(f.variables.Values)+len(f.variables.Files) > 0:
		return usageError("-var and -var-file do not apply to --alloc-file")
	}
	result, err := f.planAllocation()
	if err != nil {
		return err
	}
	return gate.runOne(cmd.Context(), result)
}

func printPlan(cmd *cobra.Command, result jobplan.Result, report plan.Report) error {
	rows := [][]string{{"GROUP", "TASK", "KIND", "NAME", "AS WRITTEN"}}
	for _, login := range report.Logins {
		rows = append(rows, []string{cmp.Or(login.Group, result.Groups[0].Alloc.TaskGroup), login.Task, string(login.Kind), login.Name, login.Workload})
	}
	if len(report.Logins) == 0 {
		rows = noLoginsRow
	}
	if err := printTable(cmd.OutOrStdout(), rows); err != nil {
		return err
	}
	printEnvironments(cmd.OutOrStdout(), report.Env)
	printWarnings(cmd, report.Warnings)
	return nil
}

func (f *planFlags) planAllocation() (jobplan.Result, error) {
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
