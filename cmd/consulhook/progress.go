package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
	"golang.org/x/time/rate"
)

// progressLine keeps one line of a terminal up to date. It writes nothing to a file or a pipe.
type progressLine struct {
	w     io.Writer
	doing string
	due   rate.Sometimes
	// width is that of the longest line shown.
	width int
}

func newProgressLine(cmd *cobra.Command, doing string) *progressLine {
	p := &progressLine{w: io.Discard, doing: doing, due: rate.Sometimes{Interval: 100 * time.Millisecond}}
	if file, ok := cmd.ErrOrStderr().(*os.File); ok && isatty.IsTerminal(file.Fd()) {
		p.w = file
	}
	return p
}

// show is safe for concurrent use.
func (p *progressLine) show(done, total int) {
	p.due.Do(func() {
		line := fmt.Sprintf("%s: %d of %d", p.doing, done, total)
		p.width = max(p.width, len(line))
		fmt.Fprintf(p.w, "\r%-*s", p.width, line)
	})
}

// clear must follow the last call of show.
func (p *progressLine) clear() {
	if p.width > 0 {
		fmt.Fprintf(p.w, "\r%*s\r", p.width, "")
	}
}
