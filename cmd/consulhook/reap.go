package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/reap"
	"github.com/consulhook/consulhook/internal/reload"
	"github.com/consulhook/consulhook/internal/request"
)

const (
	// shortGrace is Nomad's default max_kill_timeout.
	shortGrace = 30 * time.Second
	// consulLeeway is how early Consul accepts a JWT by default.
	consulLeeway = time.Minute
)

type reapFlags struct {
	reap.Config
	watch, wait time.Duration
	metricsAddr string
	asJSON      bool
	// warned holds the warnings of the latest pass, which --watch does not repeat.
	warned []string
}

func newReapCommand() *cobra.Command {
	var flags reapFlags
	cmd := &cobra.Command{
		Use:   "reap",
		Short: "Remove the tokens and service instances of dead allocations",
		Long: `Find the Consul tokens and service instances that dead allocations left behind,
and explain why each one is removed or kept. Nothing is removed without --apply.

reap first proves that the Nomad at NOMAD_ADDR uses this Consul. It then scans
both twice, --grace apart, and removes only what was dead both times. A
purged job's allocations vanish from Nomad while their tasks still run, so
--grace must be longer than your longest shutdown.

Nomad calls an allocation lost when only its client is silent. reap keeps such an
allocation until the Consul agent on its node has failed or left, another client
has taken the node over, or --lost-after has passed.

The Consul token needs write on acl and on every node and service (read is
enough for a report). The Nomad token needs read-job on every namespace and
read on nodes, in every region.

With --watch, the first pass waits for both systems to have a leader. Certificates,
keys, CAs and CONSUL_HTTP_TOKEN_FILE are read again when they change, and on SIGHUP.`,
		Example: `  consulhook reap
  consulhook reap --apply --grace 10m
  consulhook reap --apply --sole-cluster --watch 5m --metrics-addr 127.0.0.1:9464`,
		Args: cobra.NoArgs,
		RunE: action(flags.run),
	}
	set := cmd.Flags()
	set.BoolVar(&flags.Apply, "apply", false, "remove what is dead, instead of only reporting it")
	set.DurationVar(&flags.Grace, "grace", 2*time.Minute, "time between the two scans; must be longer than the longest shutdown of any job")
	set.DurationVar(&flags.ClockMargin, "clock-margin", 10*time.Minute, "allowance for clock differences: a token from unmodified Nomad that is older than an allocation by more than this cannot belong to it")
	set.DurationVar(&flags.LostAfter, "lost-after", 24*time.Hour, "how long to keep the allocations of a silent Nomad client whose Consul agent is alive; 0 does not wait")
	set.BoolVar(&flags.SoleCluster, "sole-cluster", false, "state that no other Nomad cluster uses this Consul; needed to remove the tokens of unmodified Nomad before 2.0.5")
	set.StringSliceVar(&flags.AuthMethods, "auth-method", consul.DefaultAuthMethods(), "examine the tokens of this auth `method`, which must exist (repeatable)")
	set.IntVar(&flags.MaxDeletes, "max-deletes", 1000, "the most removals in one pass; 0 for no limit")
	set.Float64Var(&flags.Rate, "rate", 100, "the most removals in one second; 0 for no limit")
	set.DurationVar(&flags.watch, "watch", 0, "keep running, with this pause between passes")
	set.DurationVar(&flags.wait, "wait", 30*time.Second, "how long to repeat a request that fails for a temporary reason")
	set.StringVar(&flags.metricsAddr, "metrics-addr", "", "serve /metrics, /health and /ready on this `host:port`")
	set.BoolVar(&flags.asJSON, "json", false, "print one JSON document; with --watch, one line for each pass")
	return cmd
}

func (f *reapFlags) validate(cmd *cobra.Command) error {
	switch {
	case f.Grace < 0:
		return usageError("--grace cannot be negative")
	case f.ClockMargin < 0:
		return usageError("--clock-margin cannot be negative")
	case f.LostAfter < 0:
		return usageError("--lost-after cannot be negative")
	case f.wait < 0:
		return usageError("--wait cannot be negative")
	case f.MaxDeletes < 0:
		return usageError("--max-deletes cannot be negative; 0 means no limit")
	case f.Rate < 0 || math.IsNaN(f.Rate) || math.IsInf(f.Rate, 0):
		return usageError("--rate must be a positive number, or 0 for no limit")
	case f.watch <= 0 && cmd.Flags().Changed("watch"):
		return usageError("--watch must be a positive duration, such as 5m")
	case len(f.AuthMethods) == 0 || slices.Contains(f.AuthMethods, ""):
		return usageError("--auth-method cannot be empty")
	case !isAddress(f.metricsAddr):
		return badMetricsAddr
	}
	return nil
}

func (f *reapFlags) run(cmd *cobra.Command, _ []string) error {
	if err := f.validate(cmd); err != nil {
		return err
	}
	if f.Grace < shortGrace {
		printWarnings(cmd, []string{fmt.Sprintf("--grace is only %s: a purged job that takes longer to shut down can lose its tokens while it still runs", f.Grace)})
	}
	if f.ClockMargin < consulLeeway {
		printWarnings(cmd, []string{fmt.Sprintf("--clock-margin is only %s: if Consul's clock is further behind Nomad's, a running task can lose its token", f.ClockMargin)})
	}
	if !cmd.Flags().Changed("auth-method") {
		f.AuthMethods = nil
	}
	f.Logger = newLogger(cmd)
	var files reload.Watcher
	if err := f.connect(&files); err != nil {
		return err
	}
	stopSignals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if f.watch > 0 {
		defer files.Start(f.Logger)()
	} else {
		stopSignals = append(stopSignals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), stopSignals...)
	defer stop()
	metrics := reap.NewMetrics(&files)
	_, stopMetrics, err := serveMetrics(f.metricsAddr, metrics, f.Logger)
	if err != nil {
		return err
	}
	defer stopMetrics()
	reaper := reap.New(f.Config)
	if f.watch == 0 {
		report, err := reaper.Pass(ctx)
		return errors.Join(err, f.print(cmd, report))
	}
	reaper.Watch(ctx, f.watch, func(report reap.Report, err error) {
		metrics.Record(report)
		if err := errors.Join(err, f.print(cmd, report)); err != nil {
			f.Logger.Error("the pass failed", "error", printable(strings.ReplaceAll(err.Error(), "\n", "; ")))
		}
	})
	return nil
}

// connect makes clients that follow the certificates and the token file.
func (f *reapFlags) connect(files *reload.Watcher) error {
	// Under a rate limit, many requests wait. One line now and then is enough.
	seldom := rate.Sometimes{Interval: 10 * time.Second}
	retry := request.Retry{For: f.wait, Flag: "--wait", Waiting: func(err error) {
		seldom.Do(func() { f.Logger.Info("a request failed; trying again", "error", printable(err.Error())) })
	}}
	toNomad, err := files.Nomad(nomadapi.DefaultConfig())
	if err != nil {
		return err
	}
	if f.Nomad, err = nomad.New(toNomad, retry); err != nil {
		return err
	}
	toConsul, err := files.Consul(consulapi.DefaultConfig())
	if err != nil {
		return err
	}
	f.Consul, err = consul.New(toConsul.Config(request.MaxInFlight), retry)
	return err
}
