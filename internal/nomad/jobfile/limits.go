package jobfile

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strings"
	"time"
)

// A file's size does not bound its cost: the two bytes of {} decode to a task
// of 400 bytes, and a few lines of HCL can loop.
const (
	maxItems  = 150_000
	maxFields = 600_000

	maxParserCPU       = 3 * time.Second
	maxParserMemoryMiB = 320
	maxParserOutputMiB = 32
)

const giveJSON = "; if the job is meant to be so large, give the JSON that `nomad job run -output` prints"

var (
	errTooManyItems  = fmt.Errorf("the JSON has more objects and list items than the limit of %d", maxItems)
	errTooManyFields = fmt.Errorf("the JSON has more fields than the limit of %d", maxFields)
	errParserCPU     = fmt.Errorf("parsing the HCL takes more CPU time than the limit of %s"+giveJSON, maxParserCPU)
	errParserMemory  = fmt.Errorf("parsing the HCL takes more memory than the limit of %d MiB"+giveJSON, maxParserMemoryMiB)
	errParserOutput  = fmt.Errorf("the parsed HCL is over the limit of %d MiB", maxParserOutputMiB)
)

// checkCounts refuses JSON that has too many parts to decode. An object in a
// list counts once. It leaves syntax errors to the decoder.
func checkCounts(text string) error {
	var open []byte
	var previous byte
	items, fields := 0, 0
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c <= ' ' {
			continue
		}
		inList := len(open) > 0 && open[len(open)-1] == '['
		if c == '{' || inList && (previous == '[' || previous == ',') && c != ']' {
			items++
		}
		switch previous = c; c {
		case '{', '[':
			open = append(open, c)
		case '}', ']':
			open = open[:max(len(open)-1, 0)]
		case ':':
			fields++
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		}
	}
	switch {
	case items > maxItems:
		return errTooManyItems
	case fields > maxFields:
		return errTooManyFields
	}
	return nil
}

// watchParser calls stop if the process passes its CPU or memory limit. Only
// Linux has the file that it reads; elsewhere parseTimeout is the one limit.
func watchParser(ctx context.Context, pid int, stop context.CancelCauseFunc) {
	// Counted from the first field after the program's name, as proc(5) lists them.
	const userTime, systemTime, residentPages = 11, 12, 21
	const clockTick = 10 * time.Millisecond
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(clockTick):
		}
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		if len(fields) <= residentPages {
			return
		}
		var user, system, pages int
		_, _ = fmt.Sscan(fields[userTime]+" "+fields[systemTime]+" "+fields[residentPages], &user, &system, &pages)
		switch {
		case time.Duration(user+system)*clockTick > maxParserCPU:
			stop(errParserCPU)
		case pages*os.Getpagesize() > maxParserMemoryMiB<<20:
			stop(errParserMemory)
		}
	}
}

// parserOutput collects what the parser prints, and calls stop past the limit.
type parserOutput struct {
	text strings.Builder
	stop context.CancelCauseFunc
}

func (o *parserOutput) Write(p []byte) (int, error) {
	if o.text.Len()+len(p) > maxParserOutputMiB<<20 {
		o.stop(errParserOutput)
		return 0, errParserOutput
	}
	return o.text.Write(p)
}
