package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

// buildProgram returns the real program, since the test binary is larger.
func buildProgram(b *testing.B) string {
	b.Helper()
	program := filepath.Join(b.TempDir(), "consulhook")
	output, err := exec.Command("go", "build", "-o", program, ".").CombinedOutput()
	must.NoError(b, err, must.Sprint(string(output)))
	return program
}

// peakMemoryMiB returns the most resident memory that a running process has had.
func peakMemoryMiB(b *testing.B, pid int) float64 {
	b.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must.NoError(b, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var peakKiB float64
	_, err = fmt.Sscan(peak, &peakKiB)
	must.NoError(b, err)
	return peakKiB / 1024
}

// BenchmarkExecMemory reports the wrapper's peak resident memory, with one
// replacement and restart for each iteration.
func BenchmarkExecMemory(b *testing.B) {
	const limitMiB = 30
	wrapper := buildProgram(b)
	task := newExecTask(b, execConsul(b))
	run := task.startCommand(b, exec.Command(wrapper, "exec", "--check-every=5ms", "exec-probe"))
	events := []string{"start"}
	started := run.expect(b, events...)
	for b.Loop() {
		task.deleteToken(b, started.token)
		events = append(events, "terminated", "start")
		started = run.expect(b, events...)
	}

	peak := peakMemoryMiB(b, run.Process.Pid)
	b.ReportMetric(peak, "peak-MiB")
	must.Less(b, limitMiB, peak)
	run.tellToExit(b, 0)
	run.mustEnd(b, 0)
}
