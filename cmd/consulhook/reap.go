package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/clients"
	"github.com/consulhook/consulhook/internal/reap"
)

// shortGrace is Nomad's default max_kill_timeout.
const shortGrace = 30 * time.Second

type reapFlags struct {
	reap.Config
	watch       time.Duration
	metricsAddr string
	asJSON      bool
}

func newReapCommand() *cobra.Command {
	var flags reapFlags
	cmd := &cobra.Command{
		Use:   "reap",
		Short: "Remove the tokens and service instances of dead allocations",
		Long: `Find the Consul tokens and service instances that dead allocations left behind,
and say of each why it goes or stays. Nothing is removed without --apply.

An allocation must be dead at two looks, --grace apart. A purged job's
allocations vanish from Nomad while their tasks still run, so --grace must
outlast your longest shutdown.

Consul's token needs acl, node and service write (read, for a report). Nomad's
needs read-job on every namespace and node read, in every region.`,
		Example: `  consulhook reap
  consulhook reap --apply --grace 10m
  consulhook reap --apply --sole-cluster --watch 5m --metrics-addr 127.0.0.1:9464`,
		Args: cobra.NoArgs,
		RunE: action(flags.run),
	}
	set := cmd.Flags()
	set.BoolVar(&flags.Apply, "apply", false, "remove what is dead, instead of only reporting it")
	set.DurationVar(&flags.Grace, "grace", 2*time.Minute, "time between the two looks; must outlast the longest shutdown")
	set.BoolVar(&flags.SoleCluster, "sole-cluster", false, "assert that no other Nomad cluster uses this Consul; needed for stock Nomad's tokens")
	set.StringSliceVar(&flags.AuthMethods, "auth-method", reap.DefaultAuthMethods(), "look at the tokens of this auth `method`; repeatable")
	set.IntVar(&flags.MaxDeletes, "max-deletes", 1000, "most removals in one pass; 0 for no limit")
	set.Float64Var(&flags.Rate, "rate", 100, "most removals in a second; 0 for no limit")
	set.DurationVar(&flags.watch, "watch", 0, "repeat, with this pause between passes")
	set.StringVar(&flags.metricsAddr, "metrics-addr", "", "serve /metrics and /health on this `host:port`")
	set.BoolVar(&flags.asJSON, "json", false, "print one JSON document; with --watch, one line for each pass")
	return cmd
}

func (f *reapFlags) validate(cmd *cobra.Command) error {
	switch {
	case f.Grace < 0:
		return usageError("--grace cannot be negative")
	case f.MaxDeletes < 0:
		return usageError("--max-deletes cannot be negative; 0 lifts it")
	case f.Rate < 0 || math.IsNaN(f.Rate) || math.IsInf(f.Rate, 0):
		return usageError("--rate must be a positive number; 0 lifts it")
	case f.watch <= 0 && cmd.Flags().Changed("watch"):
		return usageError("--watch must be a positive duration, such as 5m")
	case len(f.AuthMethods) == 0 || slices.Contains(f.AuthMethods, ""):
		return usageError("--auth-method cannot be empty")
	}
	if _, _, err := net.SplitHostPort(f.metricsAddr); err != nil && f.metricsAddr != "" {
		return usageError("--metrics-addr must be host:port, such as 127.0.0.1:9464")
	}
	return nil
}

func (f *reapFlags) run(cmd *cobra.Command, _ []string) (err error) {
	if err := f.validate(cmd); err != nil {
		return err
	}
	if f.Grace < shortGrace {
		printWarnings(cmd, []string{fmt.Sprintf("--grace is only %s: a purged job that takes longer to shut down can lose its tokens while it still runs", f.Grace)})
	}
	f.Logger = newLogger(cmd)
	if f.Nomad, err = clients.Nomad(); err != nil {
		return err
	}
	if f.Consul, err = consultoken.NewClient(consulapi.DefaultConfig(), reap.MaxInFlight); err != nil {
		return err
	}
	metrics := reap.NewMetrics()
	if f.metricsAddr != "" {
		listener, err := net.Listen("tcp", f.metricsAddr)
		if err != nil {
			return fmt.Errorf("serving --metrics-addr: %w", err)
		}
		server := &http.Server{Handler: metrics, ReadHeaderTimeout: 10 * time.Second}
		defer server.Close()
		go func() { _ = server.Serve(listener) }()
		f.Logger.Info("serving /metrics and /health", "address", listener.Addr().String())
	}
	ctx, stop := interruptible(cmd)
	defer stop()
	reaper := reap.New(f.Config)
	if f.watch == 0 {
		report, err := reaper.Pass(ctx)
		return errors.Join(err, f.print(cmd, report))
	}
	reaper.Watch(ctx, f.watch, func(report reap.Report, err error) {
		metrics.Record(report)
		if err := errors.Join(err, f.print(cmd, report)); err != nil {
			f.Logger.Error("the pass failed", "error", printable(strings.ReplaceAll(err.Error(), "\n", "; ")), "next_in", f.watch)
		}
	})
	return nil
}

func (f *reapFlags) print(cmd *cobra.Command, report reap.Report) error {
	if f.asJSON {
		encoder := jsonEncoder(cmd)
		if f.watch > 0 {
			encoder.SetIndent("", "")
		}
		return encoder.Encode(report)
	}
	if report.Error != "" && len(report.Items) == 0 {
		return nil
	}
	out := bufio.NewWriter(cmd.OutOrStdout())
	if err := printReapItems(out, report.Items, f.watch > 0); err != nil {
		return err
	}
	printReapSummary(out, report)
	return out.Flush()
}

// printReapItems puts what matters most last, next to the summary.
func printReapItems(w io.Writer, items []reap.Item, changesOnly bool) error {
	rows := [][]string{{"OUTCOME", "KIND", "ID", "NAME", "NODE", "WHY"}}
	for _, outcome := range reap.Outcomes() {
		if changesOnly && (outcome == reap.Kept || outcome == reap.Suspected) {
			continue
		}
		for _, item := range items {
			if item.Outcome != outcome {
				continue
			}
			// Anyone who can log in chooses a name, and one long cell would widen every row.
			rows = append(rows, []string{string(outcome), string(item.Kind), fmt.Sprintf("%.300s", item.ID), fmt.Sprintf("%.100s", item.Name), item.Node, item.Reason})
		}
	}
	if len(rows) == 1 {
		return nil
	}
	defer fmt.Fprintln(w)
	return printTable(w, rows)
}

func printReapSummary(w io.Writer, report reap.Report) {
	if len(report.Items) == 0 {
		fmt.Fprintln(w, "Consul has no token or instance of a Nomad allocation.")
		return
	}
	var counts []string
	for _, outcome := range reap.Outcomes() {
		if count := report.Summary[outcome]; count > 0 {
			counts = append(counts, fmt.Sprintf("%d %s", count, outcome))
		}
	}
	fmt.Fprintln(w, strings.Join(counts, ", ")+".")
	if report.Summary[reap.Dead] > 0 {
		fmt.Fprintln(w, "Nothing was removed. Add --apply to remove what is dead.")
	}
	if deferred := report.Summary[reap.Deferred]; deferred > 0 && report.Error == "" {
		fmt.Fprintf(w, "--max-deletes leaves %d for a later pass.\n", deferred)
	}
}
