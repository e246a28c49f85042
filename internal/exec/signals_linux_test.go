package exec

import (
	"os"
	"os/signal"
	"syscall"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

func TestAStormOfSignalsDoesNotCrowdOutAStop(t *testing.T) {
	s := newSupervisor(Options{}, nil)
	s.catchSignals()
	defer signal.Reset()
	for len(s.signals) < cap(s.signals) {
		s.signals <- syscall.SIGUSR1
	}
	arrived := make(chan os.Signal, 1)
	signal.Notify(arrived, syscall.SIGTERM)
	must.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
	<-arrived
	// This returns only once the signal has been offered to every channel.
	signal.Stop(arrived)
	for caught := os.Signal(nil); caught != syscall.SIGTERM; {
		select {
		case caught = <-s.signals:
		case <-time.After(10 * time.Second):
			t.Fatal("SIGTERM was lost")
		}
	}
}
