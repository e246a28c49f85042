package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"
)

// openTerminal returns both ends of a new pseudo-terminal.
func openTerminal(t *testing.T) (screen, terminal *os.File) {
	t.Helper()
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must.NoError(t, err)
	t.Cleanup(func() { _ = screen.Close() })
	must.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN)
	must.NoError(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must.NoError(t, err)
	return screen, terminal
}

func TestDoctorShowsProgressOnlyOnATerminal(t *testing.T) {
	t.Parallel()
	r := startLiveCluster(t).newRun(t)
	r.runJob(doctorJob{task: "consul {}"})
	r.add("--all", "--json")
	must.Eq(t, "", finish(t, 0, r.env, r.args...).stderr.String())

	screen, terminal := openTerminal(t)
	cmd := exec.Command("consulhook", r.args...)
	cmd.Env, cmd.Stderr = append(baseEnv(t), r.env...), terminal
	output, err := cmd.Output()
	must.NoError(t, err)
	must.NoError(t, terminal.Close())
	must.SliceNotEmpty(t, parseDoctorFindings(t, string(output)))
	shown, _ := io.ReadAll(screen) // A terminal that was closed ends with an error.
	const line = "Reading allocations: 1 of 1"
	must.Eq(t, fmt.Sprintf("\r%s\r%*s\r", line, len(line), ""), string(shown))
}
