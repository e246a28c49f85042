package main

import (
	"context"
	"fmt"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/smoke"
	"github.com/consulhook/consulhook/widmgr"
)

func newSmokeCommand() *cobra.Command {
	var flags jobFlags
	cmd := &cobra.Command{
		Use:   "smoke JOBS",
		Short: "Test a job's Consul tokens on a throwaway Consul",
		Long: `Start a throwaway Consul whose ACLs deny by default, and get the tokens for each
group of the job, as consulhook does in production. Each service is registered
with its own token, which must not be able to register another name. After
teardown, no token or service instance may be left.

No task is run and no cluster is touched. It needs the consul program, and the
nomad program for an HCL job.

` + jobsHelp,
		Example: "  consulhook smoke examples/mesh.nomad.hcl -var stage=prod",
	}
	flags.addTo(cmd, flags.smoke)
	return cmd
}

func (f *jobFlags) smoke(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return usageError("give one or more job files or folders, or - for standard input")
	}
	outliveReaders()
	// The hook would only repeat the plan's warnings.
	log := hclog.NewNullLogger()
	if cmd.Flag(logLevelFlag).Changed {
		log = newLogger(cmd)
	}
	return jobGate[smoke.Report]{
		jobFlags: f, cmd: cmd,
		check: func(ctx context.Context, job jobplan.Result) (smoke.Report, bool, []string, error) {
			cmd.PrintErrln("Starting a throwaway Consul, with ACLs on deny...")
			report, err := smoke.Run(ctx, job, log)
			return report, report.OK, report.Warnings, err
		},
		print: func(_ jobplan.Result, report smoke.Report) error { return printSmokeReport(cmd, report) },
	}.run(args)
}

func printSmokeReport(cmd *cobra.Command, report smoke.Report) error {
	out := cmd.OutOrStdout()
	rows := [][]string{{"GROUP", "TASK", "KIND", "NAME", "AS WRITTEN", "TOKEN", "OWN NAME", "OTHER NAME", "TEARDOWN"}}
	var failures []string
	for _, w := range report.Workloads {
		rows = append(rows, append([]string{w.Group, w.Task, string(w.Kind), w.Name, w.Workload}, smokeSteps(w)...))
		if w.Error != "" {
			failures = append(failures, fmt.Sprintf("%s %q: %s", w.Kind, w.Name, w.Error))
		}
	}
	if len(report.Workloads) == 0 {
		rows = noLoginsRow
	}
	if err := printTable(out, rows); err != nil {
		return err
	}
	printWarnings(cmd, report.Warnings)
	fmt.Fprintln(out)
	for _, failure := range failures {
		fmt.Fprintln(out, printable(failure))
	}
	verdict := "PASS"
	if !report.OK {
		verdict = "FAIL"
	}
	_, err := fmt.Fprintf(out, "%s: %d of %d logins worked; Consul has %d tokens and %d instances left\n",
		verdict, len(report.Workloads)-len(failures), len(report.Workloads), report.TokensLeft, report.InstancesLeft)
	return err
}

// smokeSteps returns the text for each of a workload's steps. The steps after a
// failure were not tried.
func smokeSteps(w smoke.Workload) []string {
	steps := []string{"issued", "registered", "denied", "gone"}
	if w.Kind != widmgr.KindService {
		steps[1] = ""
	}
	failed := false
	for i, passed := range []bool{w.LoggedIn, w.Registered || steps[1] == "", w.Confined} {
		if failed {
			steps[i] = ""
		} else if !passed {
			steps[i], failed = "FAILED", true
		}
	}
	if !w.Removed {
		steps[3] = "LEFT"
	}
	return steps
}
