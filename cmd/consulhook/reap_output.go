package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/reap"
)

func (f *reapFlags) print(cmd *cobra.Command, report reap.Report) error {
	if !slices.Equal(f.warned, report.Warnings) {
		printWarnings(cmd, report.Warnings)
		f.warned = report.Warnings
	}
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
	out, changesOnly := bufio.NewWriter(cmd.OutOrStdout()), f.watch > 0
	err := errors.Join(printReapTable(out, reapCountRows(report.Undecided, changesOnly)), printReapTable(out, reapItemRows(report.Items, changesOnly)))
	printReapSummary(out, report)
	return errors.Join(err, out.Flush())
}

// printReapTable prints nothing for a table that has only its heading.
func printReapTable(w io.Writer, rows [][]string) error {
	if len(rows) == 1 {
		return nil
	}
	defer fmt.Fprintln(w)
	return printTable(w, rows)
}

// shortened limits the length of a table cell. Anyone who can log in chooses a
// name, and one long cell would widen every row.
func shortened(name string) string { return fmt.Sprintf("%.100s", name) }

func reapCountRows(counts []reap.NameCount, surplusOnly bool) [][]string {
	rows := [][]string{{"TOKEN NAME", "SUSPECTED", "SURPLUS"}}
	for _, count := range counts {
		if count.Surplus > 0 || !surplusOnly {
			rows = append(rows, []string{shortened(count.Name), reapAmount(count.Tokens, "token") + ", " + reapAmount(count.LiveAllocations, "live allocation"), fmt.Sprint(count.Surplus)})
		}
	}
	return rows
}

func reapAmount(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// reapItemRows puts what matters most last, next to the summary.
func reapItemRows(items []reap.Item, changesOnly bool) [][]string {
	rows := [][]string{{"OUTCOME", "KIND", "ID", "NAME", "NODE", "AGE", "NAMESPACE", "JOB", "WHY"}}
	for _, outcome := range reap.Outcomes() {
		if changesOnly && (outcome == reap.Kept || outcome == reap.Suspected) {
			continue
		}
		for _, item := range items {
			if item.Outcome == outcome && !item.MaybeInUse {
				rows = append(rows, []string{
					string(outcome), string(item.Kind), fmt.Sprintf("%.300s", item.ID), shortened(item.Name), item.Node,
					reapAge(item.AgeSeconds), shortened(item.Namespace), shortened(item.JobID), item.Reason,
				})
			}
		}
	}
	return rows
}

func reapAge(seconds *int64) string {
	const minute, hour, day = 60, 60 * 60, 24 * 60 * 60
	switch {
	case seconds == nil:
		return ""
	case *seconds >= 2*day:
		return fmt.Sprint(*seconds/day, "d")
	case *seconds >= 2*hour:
		return fmt.Sprint(*seconds/hour, "h")
	case *seconds >= 2*minute:
		return fmt.Sprint(*seconds/minute, "m")
	}
	return fmt.Sprint(*seconds, "s")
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
	if report.Surplus > 0 {
		fmt.Fprintf(w, "Nomad has at least %s more than its live allocations use.\n", reapAmount(report.Surplus, "token"))
	}
}
