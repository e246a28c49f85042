package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
)

// jsonEncoder writes the one document of --json.
func jsonEncoder(cmd *cobra.Command) *json.Encoder {
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder
}

// printable escapes control characters, which a terminal would act on instead
// of showing.
func printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

// printTable aligns rows in columns, and shows an empty cell as "-".
func printTable(w io.Writer, rows [][]string) error {
	// The table writes its padding a few bytes at a time.
	buffered := bufio.NewWriter(w)
	table := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if cells[i] = printable(cell); cell == "" {
				cells[i] = "-"
			}
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return errors.Join(table.Flush(), buffered.Flush())
}

func printWarnings(cmd *cobra.Command, warnings []string) {
	for _, warning := range warnings {
		cmd.PrintErrln("warning:", printable(warning))
	}
}

const (
	logLevelFlag  = "log-level"
	logFormatFlag = "log-format"
)

// logFormat is a flag value.
type logFormat string

func (f *logFormat) Type() string   { return "format" }
func (f *logFormat) String() string { return string(*f) }

func (f *logFormat) Set(name string) error {
	if name != "text" && name != "json" {
		return errors.New("use text or json")
	}
	*f = logFormat(name)
	return nil
}

// logLevel is a flag value. Its zero value means info.
type logLevel hclog.Level

func (l *logLevel) Type() string { return "level" }

func (l *logLevel) String() string {
	if hclog.Level(*l) == hclog.NoLevel {
		return hclog.Info.String()
	}
	return hclog.Level(*l).String()
}

func (l *logLevel) Set(name string) error {
	if *l = logLevel(hclog.LevelFromString(name)); hclog.Level(*l) == hclog.NoLevel {
		return errors.New("use trace, debug, info, warn, error or off")
	}
	return nil
}

func newLogger(cmd *cobra.Command) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{
		Name:       "consulhook",
		Level:      hclog.LevelFromString(cmd.Flag(logLevelFlag).Value.String()),
		Output:     cmd.ErrOrStderr(),
		JSONFormat: cmd.Flag(logFormatFlag).Value.String() == "json",
	})
}

// printError writes an error to stderr, line by line.
func printError(cmd *cobra.Command, err error) {
	for line := range strings.Lines(strings.TrimSpace(err.Error())) {
		cmd.PrintErrln("consulhook:", printable(strings.TrimSpace(line)))
	}
}
