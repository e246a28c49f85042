package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/internal/jobplan"
)

type doctorFlags struct {
	jobFlags
	doctor.Options
	uses   []string
	asJSON bool
}

func newDoctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor [JOBFILE]",
		Short: "Say which system refuses a token or a login, why, and what to do",
		Long: `Check the connection to Consul and to Nomad, the token for each, and the trust
between them. Given a job file, also say what each of its logins would get from
the cluster's binding rules.

It only reads, logs nobody in, and works on stock Nomad. Run it with the
environment of the program that fails. It exits 1 if any finding is an error.`,
		Example: `  consulhook doctor
  consulhook doctor examples/mesh.nomad.hcl -var stage=prod
  consulhook doctor --for reaper --json
  nomad alloc exec 5d2f0c1a consulhook doctor`,
		Args: cobra.MaximumNArgs(1),
		RunE: action(f.run),
	}
	f.addTo(cmd)
	flags := cmd.Flags()
	flags.StringSliceVar(&f.uses, "for", nil, "check that the tokens will do for this `use`: nomad-client or reaper (repeatable)")
	flags.StringVar(&f.ServiceAuthMethod, "service-auth-method", "", "the auth `method` for services (default: the Nomad agent's, else nomad-workloads)")
	flags.StringVar(&f.TaskAuthMethod, "task-auth-method", "", "the auth `method` for tasks (default: the Nomad agent's, else nomad-workloads)")
	flags.StringVar(&f.ConsulLookupFile, "consul-lookup-token-file", "", "use the acl:read token in this `file` only to see if an unknown Consul token is an accessor ID")
	flags.StringVar(&f.NomadLookupFile, "nomad-lookup-token-file", "", "use the management token in this `file` only to see if an unknown Nomad token is an accessor ID")
	flags.DurationVar(&f.Timeout, "timeout", doctor.DefaultTimeout, "end within this `duration`, whatever hangs")
	flags.BoolVar(&f.asJSON, "json", false, "print one JSON document")
	_ = cmd.RegisterFlagCompletionFunc("for", cobra.FixedCompletions([]string{string(doctor.UseNomadClient), string(doctor.UseReaper)}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

type doctorDocument struct {
	Findings []doctor.Finding `json:"findings"`
}

func (f *doctorFlags) run(cmd *cobra.Command, args []string) error {
	if err := f.complete(args); err != nil {
		return err
	}
	ctx, stop := interruptible(cmd)
	defer stop()
	findings := doctor.Run(ctx, f.Options)
	if ctx.Err() != nil {
		return errors.New("interrupted before the checks were done")
	}
	if !f.asJSON {
		printFindings(cmd.OutOrStdout(), findings)
	} else if err := jsonEncoder(cmd).Encode(doctorDocument{findings}); err != nil {
		return err
	}
	if slices.ContainsFunc(findings, func(finding doctor.Finding) bool { return finding.Level == doctor.Error }) {
		return exitStatus(exitFailed)
	}
	return nil
}

// complete checks the usage, and fills in the options that no flag sets directly.
func (f *doctorFlags) complete(args []string) error {
	for _, name := range f.uses {
		if !slices.Contains(doctor.Uses(), doctor.Use(name)) {
			return usageError(fmt.Sprintf("--for takes nomad-client or reaper, not %q", name))
		}
		f.Uses = append(f.Uses, doctor.Use(name))
	}
	switch {
	case f.Timeout <= 0:
		return usageError("--timeout must be above zero")
	case len(args) == 1:
		f.PlanJob = func(ctx context.Context) (jobplan.Result, error) { return f.plan(ctx, args[0]) }
	case len(f.variables.Values)+len(f.variables.Files) > 0 || f.nodeFile != "":
		return usageError("-var, -var-file and --node-file need a job file")
	}
	return f.checkVariables()
}

func printFindings(w io.Writer, findings []doctor.Finding) {
	var system doctor.System
	var faulty []doctor.System
	levels := map[doctor.Level]int{}
	for _, finding := range findings {
		if finding.System != system {
			if system != "" {
				fmt.Fprintln(w)
			}
			system = finding.System
			fmt.Fprintf(w, "%s\n", system)
		}
		fmt.Fprintf(w, "  %-7s  %s: %s\n", finding.Level, finding.Code, printable(finding.Message))
		if finding.Fix != doctor.NoFix {
			fmt.Fprintf(w, "  %-7s  fix: %s\n", "", printable(finding.Fix))
		}
		if levels[finding.Level]++; finding.Level == doctor.Error && !slices.Contains(faulty, system) {
			faulty = append(faulty, system)
		}
	}
	fmt.Fprintf(w, "\nErrors: %d", levels[doctor.Error])
	for i, system := range faulty {
		fmt.Fprint(w, []string{", in ", " and "}[min(i, 1)], system)
	}
	fmt.Fprintf(w, ". Warnings: %d.\n", levels[doctor.Warning])
}
