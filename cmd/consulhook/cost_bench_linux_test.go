package main

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// cost is what one run of the program took, its children included.
type cost struct {
	cpu      time.Duration
	peakMiB  float64
	exitCode int
	// output is the end of what it printed.
	output string
}

func costOf(b *testing.B, env []string, program string, args ...string) cost {
	b.Helper()
	output, err := os.Create(filepath.Join(b.TempDir(), "output"))
	must.NoError(b, err)
	defer output.Close()
	// A child's peak starts at its parent's, so reset ours.
	debug.FreeOSMemory()
	must.NoError(b, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0))
	cmd := exec.CommandContext(b.Context(), program, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(baseEnv(b), env...), output, output
	must.NoError(b, cmd.Start())
	defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
	_ = cmd.Wait() // The caller checks the exit code.

	size, err := output.Seek(0, io.SeekEnd)
	must.NoError(b, err)
	end := make([]byte, min(size, 16<<10))
	_, err = output.ReadAt(end, size-int64(len(end)))
	must.NoError(b, err)
	state := cmd.ProcessState
	return cost{state.UserTime() + state.SystemTime(), float64(state.SysUsage().(*syscall.Rusage).Maxrss) / 1024, state.ExitCode(), string(end)}
}

// BenchmarkPlanningCost runs the real program on the costliest jobs that fit a
// file. It measures CPU time, which other work on the machine changes little.
func BenchmarkPlanningCost(b *testing.B) {
	const mostCPU, mostMiB = 5 * time.Second, 400
	program := buildProgram(b)
	consul := testutil.StartConsul(b, testutil.ConsulOptions{})
	nomad := testutil.StartNomad(b, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(b)})
	consul.Trust(b, testutil.Trust{JWKSURL: nomad.JWKSURL()})
	env := append(nomad.Env(), consul.Env(consul.ManagementToken)...)

	for _, job := range costlyJobs() {
		b.Run(job.name, func(b *testing.B) {
			path := filepath.Join(b.TempDir(), "job")
			must.NoError(b, os.WriteFile(path, []byte(job.text()), 0o600))
			commands := []string{"plan", "plan --env --json", "doctor --json"}
			// For a job that is planned, smoke goes on to real logins.
			if job.limit != "" {
				commands = append(commands, "smoke")
			}
			var worst cost
			for _, command := range commands {
				run := costOf(b, env, program, append(strings.Fields(command), path)...)
				b.Logf("%s: %.2f s, %.0f MiB, exit %d", command, run.cpu.Seconds(), run.peakMiB, run.exitCode)
				worst.cpu, worst.peakMiB = max(worst.cpu, run.cpu), max(worst.peakMiB, run.peakMiB)
				test.SliceContains(b, []int{0, 1}, run.exitCode)
				if command == "plan" {
					test.True(b, (job.limit == "") == (run.exitCode == 0) && strings.Contains(run.output, job.limit), test.Sprintf("%.500s", run.output))
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(worst.cpu.Seconds(), "CPU-s")
			b.ReportMetric(worst.peakMiB, "peak-MiB")
			test.Less(b, mostCPU, worst.cpu)
			test.Less(b, mostMiB, worst.peakMiB)
		})
	}
}

// BenchmarkPlanningGroups holds planning to a cost that is linear in groups.
func BenchmarkPlanningGroups(b *testing.B) {
	const runs = 7
	program := buildProgram(b)
	seconds := map[int][]float64{}
	for range runs {
		for _, groups := range []int{2000, 20_000} {
			path := filepath.Join(b.TempDir(), "job.json")
			must.NoError(b, os.WriteFile(path, []byte(jobJSON("", numbered(groups, plainGroup))), 0o600))
			run := costOf(b, nil, program, "plan", path)
			must.Zero(b, run.exitCode, must.Sprint(run.output))
			seconds[groups] = append(seconds[groups], run.cpu.Seconds())
		}
	}
	median := func(groups int) float64 { return slices.Sorted(slices.Values(seconds[groups]))[runs/2] }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(2000), "CPU-s/2000")
	b.ReportMetric(median(20_000), "CPU-s/20000")
	b.ReportMetric(median(20_000)/median(2000), "x-the-CPU")
	test.LessEq(b, 12, median(20_000)/median(2000))
}
