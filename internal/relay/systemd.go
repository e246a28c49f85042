package relay

import (
	"net"
	"os"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
)

// turnAwayFor is the pause between the starts of a proxy that cannot run.
const turnAwayFor = 5 * time.Second

// systemdSockets stay open as long as the process. Each listener has a copy of its own.
var systemdSockets = sync.OnceValue(func() []*os.File { return activation.Files(true) })

// systemdListener returns nil unless systemd passed a socket with that address.
func systemdListener(want *net.TCPAddr) net.Listener {
	for _, socket := range systemdSockets() {
		listener, err := net.FileListener(socket)
		if err != nil {
			continue
		}
		if got, ok := listener.Addr().(*net.TCPAddr); ok && got.Port == want.Port && (got.IP.Equal(want.IP) || isWildcard(got) && isWildcard(want)) {
			return listener
		}
		_ = listener.Close()
	}
	return nil
}

// TurnAway is for a proxy that has failed. systemd keeps its sockets open, so
// callers would wait on them for minutes. TurnAway hangs up on them for a few
// seconds, which also slows the restarts. Without such sockets it returns at once.
func TurnAway() {
	var running sync.WaitGroup
	for _, socket := range systemdSockets() {
		listener, err := net.FileListener(socket)
		if err != nil {
			continue
		}
		time.AfterFunc(turnAwayFor, func() { _ = listener.Close() })
		running.Go(func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_ = conn.Close()
			}
		})
	}
	running.Wait()
}
