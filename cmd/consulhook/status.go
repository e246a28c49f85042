package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nodestatus"
)

const stateDirFlag = "state-dir"

type statusFlags struct {
	stateDir          string
	all, strict, json bool
}

func newStatusCommand() *cobra.Command {
	var f statusFlags
	cmd := &cobra.Command{
		Use:   "status [ALLOC | ACCESSOR] | --all",
		Short: "Show what this node's proxy holds, or how all proxies are doing",
		Long: `Show this node's proxy: its version, its problems, and the tokens of each
allocation. An allocation's or a token's accessor ID, or the start of one, narrows
the list. If no proxy is running, it reads the ledger. It never prints a secret.

With --all, show each ready Nomad client and its proxy: healthy, unhealthy with
the reason, or absent. The Nomad token needs node:read. The Consul token needs
acl:read, node:read on every node, and service:read on consulhook-proxy.

It changes nothing, and exits 1 when there is a problem.`,
		Example: `  sudo consulhook status
  sudo consulhook status 5a8530db
  consulhook status --all --strict --json`,
		Args: cobra.MaximumNArgs(1),
		RunE: action(f.run),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.stateDir, stateDirFlag, "/var/lib/consulhook", "the proxy's state `folder`")
	flags.BoolVar(&f.all, "all", false, "show every ready Nomad client")
	flags.BoolVar(&f.strict, "strict", false, "with --all, also exit 1 if a client has no proxy")
	flags.BoolVar(&f.json, "json", false, "print one JSON document")
	return cmd
}

func (f *statusFlags) run(cmd *cobra.Command, args []string) error {
	switch {
	case f.all && (len(args) > 0 || cmd.Flag(stateDirFlag).Changed):
		return usageError("--all takes neither an ID nor --state-dir")
	case f.all:
		return f.showAll(cmd)
	case f.strict:
		return usageError("--strict needs --all")
	}
	report, err := nodestatus.Read(f.stateDir)
	if err != nil {
		return err
	}
	if len(args) > 0 {
		report.Narrow(strings.ToLower(strings.TrimSpace(args[0])))
	}
	if f.json {
		err = jsonEncoder(cmd).Encode(report)
	} else {
		err = printReport(cmd.OutOrStdout(), report)
	}
	switch {
	case err != nil:
		return err
	case len(args) > 0 && len(report.Allocations) == 0:
		// The argument may be a secret that was given by mistake.
		return fmt.Errorf("no allocation or accessor ID on this node starts with %.8q; the proxy's log has the tokens that are gone", args[0])
	case len(report.Problems) > 0:
		return exitStatus(exitFailed)
	}
	return nil
}

func printReport(w io.Writer, report nodestatus.Report) error {
	say := func(format string, texts ...string) {
		for _, text := range texts {
			fmt.Fprintf(w, format, printable(text))
		}
	}
	if report.Running {
		say("consulhook proxy %s\n", report.Version)
	}
	if len(report.Problems) == 0 {
		fmt.Fprintln(w, "No problems.")
	}
	say("Problem: %s\n", report.Problems...)
	say("Damaged file of the ledger: %s\n", report.DamagedFiles...)

	rows := [][]string{{"ALLOCATION", "JOB", "WORKLOAD", "ACCESSOR", "EXPIRES", "STATE", "LAST ERROR"}}
	var advice []string
	for _, allocation := range report.Allocations {
		id, job, revoked := fmt.Sprintf("%.8s", allocation.ID), strings.Trim(allocation.Namespace+"/"+allocation.Job, "/"), false
		for _, token := range allocation.Tokens {
			rows = append(rows, []string{id, job, token.Workload, token.Accessor, expiryOf(token), stateOf(token), cmp.Or(token.Error, allocation.Error)})
			revoked = revoked || token.State == consultoken.StateDeleted || token.State == consultoken.StateLoggedOut
		}
		if len(allocation.Tokens) == 0 {
			rows = append(rows, []string{id, job, "", "", "", "", allocation.Error})
		}
		stop := fmt.Sprintf("nomad alloc stop -namespace=%s %s", cmp.Or(allocation.Namespace, "'*'"), allocation.ID)
		if revoked {
			advice = append(advice, fmt.Sprintf("Allocation %s holds a secret that is dead for good. To replace the allocation: %s", id, stop))
		}
		for _, failure := range allocation.NotAdopted {
			advice = append(advice, fmt.Sprintf("Not adopted in allocation %s: %s. To replace the allocation: %s", id, failure, stop))
		}
	}
	if len(rows) == 1 {
		rows = [][]string{{"No allocations."}}
	}
	fmt.Fprintln(w)
	err := printTable(w, rows)
	fmt.Fprintln(w)
	say("%s\n", advice...)
	if len(report.DrainReasons) == 0 {
		fmt.Fprintln(w, "The proxy can be removed without a drain.")
	} else {
		say("Drain this node before you remove the proxy: %s.\n", strings.Join(report.DrainReasons, "; "))
	}
	return err
}

func expiryOf(token nodestatus.Token) string {
	if token.Expires == nil {
		return ""
	}
	return token.Expires.Format(time.RFC3339)
}

func stateOf(token nodestatus.Token) string {
	switch {
	case token.Adopted:
		return string(token.State) + " (adopted)"
	case token.Fallback:
		return string(token.State) + " (fallback)"
	}
	return string(token.State)
}
