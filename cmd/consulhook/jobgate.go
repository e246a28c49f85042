package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/nomad/jobfile"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
)

// jobGate passes or fails each job file, for a command whose report on one job is an R.
type jobGate[R any] struct {
	*jobFlags
	cmd *cobra.Command
	// check returns an error only if it has no report.
	check func(context.Context, jobplan.Result) (report R, ok bool, warnings []string, err error)
	print func(jobplan.Result, R) error
}

// filesDocument is the JSON for several files.
type filesDocument[R any] struct {
	OK    bool             `json:"ok"`
	Files []fileOutcome[R] `json:"files"`
}

type fileOutcome[R any] struct {
	File string `json:"file"`
	OK   bool   `json:"ok"`
	// Either Report or Error is set.
	Report *R     `json:"report,omitempty"`
	Error  string `json:"error,omitempty"`
}

var errInterrupted = errors.New("interrupted")

func (g jobGate[R]) run(args []string) error {
	ctx, stopSignals := interruptible(g.cmd)
	defer stopSignals()
	inputs, several, stop := g.start(ctx, g.cmd, args)
	defer stop()
	if several {
		return g.runAll(ctx, inputs)
	}
	result, err := inputs[0].wait(ctx)
	if ctx.Err() != nil {
		return errInterrupted
	}
	if err != nil {
		return err
	}
	return g.runOne(ctx, result)
}

func (g jobGate[R]) runOne(ctx context.Context, result jobplan.Result) error {
	report, ok, err := g.judge(ctx, result)
	if err == nil && g.asJSON {
		err = jsonEncoder(g.cmd).Encode(report)
	}
	if err == nil && !ok {
		return exitStatus(exitFailed)
	}
	return err
}

// judge prints the report, unless the output is JSON.
func (g jobGate[R]) judge(ctx context.Context, result jobplan.Result) (report R, ok bool, err error) {
	report, ok, warnings, err := g.check(ctx, result)
	if ctx.Err() != nil {
		return report, false, errInterrupted
	}
	if err == nil && !g.asJSON {
		err = g.print(result, report)
	}
	if ok && g.strict && len(warnings) > 0 {
		ok = false
		g.cmd.PrintErrln("consulhook: with --strict, a warning fails the job")
	}
	return report, ok, err
}

func (g jobGate[R]) runAll(ctx context.Context, inputs []*jobInput) error {
	out := g.cmd.OutOrStdout()
	if g.asJSON {
		out = io.Discard
	}
	var document filesDocument[R]
	var failed []string
	for _, in := range inputs {
		fmt.Fprintf(out, "== %s\n", printable(jobfile.Name(in.path)))
		outcome := fileOutcome[R]{File: in.path}
		result, err := in.wait(ctx)
		if err == nil {
			var report R
			if report, outcome.OK, err = g.judge(ctx, result); err != nil {
				err = fmt.Errorf("%s: %w", jobfile.Name(in.path), err)
			}
			outcome.Report = &report
		}
		if ctx.Err() != nil {
			return errInterrupted
		}
		if err != nil {
			outcome = fileOutcome[R]{File: in.path, Error: err.Error()}
			printError(g.cmd, err)
		}
		if document.Files = append(document.Files, outcome); !outcome.OK {
			failed = append(failed, jobfile.Name(in.path))
		}
		fmt.Fprintln(out)
	}
	fmt.Fprintf(out, "%d of %d passed.\n", len(inputs)-len(failed), len(inputs))
	for _, name := range failed {
		fmt.Fprintf(out, "Failed: %s\n", printable(name))
	}
	if document.OK = len(failed) == 0; g.asJSON {
		if err := jsonEncoder(g.cmd).Encode(document); err != nil {
			return err
		}
	}
	if !document.OK {
		return exitStatus(exitFailed)
	}
	return nil
}
