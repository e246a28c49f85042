package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/internal/nomad/jobfile"
)

// liveLimit is the default time limit of a run that looks at allocations.
const liveLimit = 5 * time.Minute

type doctorFlags struct {
	jobFlags
	doctor.Options
	uses       []string
	authMethod string
	verbose    bool
}

func newDoctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor [JOBS | --alloc ID | --job ID | --all]",
		Short: "Say which system refuses a token or a login, why, and what to do",
		Long: `Check the connection to Consul and to Nomad, the token for each, and the trust
between them.

Given job files, also say what each login would get from the cluster's binding
rules, and whether that allows what the templates read. Given --alloc, --job or
--all, compare running allocations with their tokens and services in Consul.

It only reads, never logs in, and works with unmodified Nomad. Run it with the
environment of the program that fails. It shows errors and warnings, and exits 1
if there is an error.

` + jobsHelp,
		Example: `  consulhook doctor
  consulhook doctor examples/mesh.nomad.hcl -var stage=prod
  consulhook doctor --alloc 5d2f0c1a
  consulhook doctor --all --strict
  consulhook doctor --for reaper --json
  nomad alloc exec 5d2f0c1a consulhook doctor`,
	}
	f.addTo(cmd, f.run)
	flags := cmd.Flags()
	flags.StringVar(&f.Live.Alloc, "alloc", "", "compare the allocation with this `ID` with Consul; a prefix of the ID is enough")
	flags.StringVar(&f.Live.Job, "job", "", "compare the allocations of the job with this `ID` with Consul")
	flags.BoolVar(&f.Live.All, "all", false, "compare all allocations of the region with Consul")
	flags.BoolVar(&f.verbose, "verbose", false, "also show what passed, and which checks were not made")
	flags.StringSliceVar(&f.uses, "for", nil, "check that the tokens have the permissions for this `use`: nomad-client or reaper (repeatable)")
	flags.StringVar(&f.authMethod, "auth-method", "", "the auth `method` for services and tasks, as given to bootstrap (default: the Nomad agent's, else nomad-workloads)")
	flags.StringVar(&f.ServiceAuthMethod, "service-auth-method", "", "the auth `method` for services, if it differs from --auth-method")
	flags.StringVar(&f.TaskAuthMethod, "task-auth-method", "", "the auth `method` for tasks, if it differs from --auth-method")
	flags.StringVar(&f.ConsulLookupFile, "consul-lookup-token-file", "", "use the acl:read token in this `file` only to see if an unknown Consul token is an accessor ID")
	flags.StringVar(&f.NomadLookupFile, "nomad-lookup-token-file", "", "use the management token in this `file` only to see if an unknown Nomad token is an accessor ID")
	flags.DurationVar(&f.Timeout, "timeout", doctor.DefaultTimeout, "stop after this `duration`, even if a server hangs; without this flag, each job file gets the default, and a check of allocations gets "+liveLimit.String())
	_ = cmd.RegisterFlagCompletionFunc("for", cobra.FixedCompletions([]string{string(doctor.UseNomadClient), string(doctor.UseReaper)}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

type doctorDocument struct {
	Findings []doctor.Finding `json:"findings"`
}

func (f *doctorFlags) run(cmd *cobra.Command, args []string) error {
	if err := f.complete(cmd, args); err != nil {
		return err
	}
	ctx, stopSignals := interruptible(cmd)
	defer stopSignals()
	inputs, several, stop := f.start(ctx, cmd, args)
	defer stop()
	for _, in := range inputs {
		file := doctor.JobFile{Plan: in.wait}
		if several {
			file.Name = in.path
		}
		f.Files = append(f.Files, file)
	}
	if f.Limit = f.Timeout; !cmd.Flag("timeout").Changed {
		f.Limit *= time.Duration(max(len(inputs), 1))
		if f.Live != (doctor.Selection{}) {
			f.Limit = liveLimit
		}
	}
	progress := newProgressLine(cmd, "Reading allocations")
	f.Progress = progress.show
	findings := doctor.Run(ctx, f.Options)
	progress.clear()
	if ctx.Err() != nil {
		return errors.New("interrupted before the checks were done")
	}
	if !f.asJSON {
		printFindings(cmd.OutOrStdout(), findings, f.verbose)
	} else if err := jsonEncoder(cmd).Encode(doctorDocument{findings}); err != nil {
		return err
	}
	if slices.ContainsFunc(findings, func(finding doctor.Finding) bool {
		return finding.Level == doctor.Error || f.strict && finding.Level == doctor.Warning
	}) {
		return exitStatus(exitFailed)
	}
	return nil
}

// complete checks the usage, and fills in the options that no flag sets directly.
func (f *doctorFlags) complete(cmd *cobra.Command, args []string) error {
	for _, name := range f.uses {
		if !slices.Contains(doctor.Uses(), doctor.Use(name)) {
			return usageError(fmt.Sprintf("--for takes nomad-client or reaper, not %q", name))
		}
		f.Uses = append(f.Uses, doctor.Use(name))
	}
	f.ServiceAuthMethod, f.TaskAuthMethod = cmp.Or(f.ServiceAuthMethod, f.authMethod), cmp.Or(f.TaskAuthMethod, f.authMethod)
	subjects := min(len(args), 1)
	for _, name := range []string{"alloc", "job", "all"} {
		if flag := cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
			return usageError("--" + name + " needs an ID")
		} else if flag.Changed && (name != "all" || f.Live.All) {
			subjects++
		}
	}
	switch {
	case f.Timeout <= 0:
		return usageError("--timeout must be above zero")
	case subjects > 1:
		return usageError("give only one of job files, --alloc, --job and --all")
	case len(args) == 0 && (len(f.variables.Values)+len(f.variables.Files) > 0 || f.nodeFile != ""):
		return usageError("-var, -var-file and --node-file need a job file")
	}
	return nil
}

// printFindings shows the errors and warnings, and with verbose the rest too.
func printFindings(w io.Writer, findings []doctor.Finding, verbose bool) {
	heading, unchecked := "", 0
	var passed, faulty []string
	levels := map[doctor.Level]int{}
	for _, finding := range findings {
		switch levels[finding.Level]++; {
		case finding.Level == doctor.Error:
			faulty = append(faulty, string(finding.System))
		case finding.Level == doctor.Info && finding.Code == doctor.NotChecked:
			unchecked++
		}
		if finding.Level == doctor.Info && !verbose {
			if name := fmt.Sprintf("%s %s", finding.System, finding.Code); finding.Fix == doctor.NoFix && !slices.Contains(passed, name) {
				passed = append(passed, name)
			}
			continue
		}
		if next := strings.TrimSpace(string(finding.System) + " " + printable(jobfile.Name(finding.File))); next != heading {
			if heading != "" {
				fmt.Fprintln(w)
			}
			heading = next
			fmt.Fprintln(w, heading)
		}
		fmt.Fprintf(w, "  %-7s  %s: %s\n", finding.Level, finding.Code, printable(finding.Message))
		if finding.Fix != doctor.NoFix {
			fmt.Fprintf(w, "  %-7s  fix: %s\n", "", printable(finding.Fix))
		}
	}
	if heading != "" {
		fmt.Fprintln(w)
	}
	if len(passed) > 0 {
		fmt.Fprintf(w, "Passed: %s.\n", strings.Join(passed, ", "))
	}
	if unchecked > 0 && verbose {
		fmt.Fprintf(w, "Checks not made: %d.\n", unchecked)
	} else if unchecked > 0 {
		fmt.Fprintf(w, "Checks not made: %d; --verbose says why.\n", unchecked)
	}
	fmt.Fprintf(w, "Errors: %d", levels[doctor.Error])
	if len(faulty) > 0 {
		fmt.Fprint(w, ", in ", strings.Join(slices.Compact(faulty), " and "))
	}
	fmt.Fprintf(w, ". Warnings: %d.\n", levels[doctor.Warning])
}
