package relay

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
)

// turnAwayFor is the pause between the starts of a proxy that cannot run.
const turnAwayFor = 5 * time.Second

// systemdSocket stays open as long as the process. Each listener has a copy of its own.
type systemdSocket struct {
	file *os.File
	// used says that a listen flag has its address.
	used atomic.Bool
}

var systemdSockets = sync.OnceValue(func() (sockets []*systemdSocket) {
	for _, file := range activation.Files(true) {
		sockets = append(sockets, &systemdSocket{file: file})
	}
	return sockets
})

// systemdListener returns nil unless systemd passed a socket with that address, and no other flag uses it.
func systemdListener(want *net.TCPAddr) net.Listener {
	for _, socket := range systemdSockets() {
		listener, err := net.FileListener(socket.file)
		if err != nil {
			continue
		}
		got, ok := listener.Addr().(*net.TCPAddr)
		matches := ok && got.Port == want.Port && (got.IP.Equal(want.IP) || isWildcard(got) && isWildcard(want))
		if matches && !socket.used.Load() {
			socket.used.Store(true)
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
	if sockets := systemdSockets(); len(sockets) > 0 {
		defer hangUpOn(sockets)()
		time.Sleep(turnAwayFor)
	}
}

// TurnAwayUnused hangs up on the callers of each socket from systemd that [Open]
// has not used, until stop is called. Nothing else would ever answer them.
func TurnAwayUnused() (stop func()) {
	var unused []*systemdSocket
	for _, socket := range systemdSockets() {
		if !socket.used.Load() {
			unused = append(unused, socket)
		}
	}
	return hangUpOn(unused)
}

func hangUpOn(sockets []*systemdSocket) (stop func()) {
	var listeners []net.Listener
	var running sync.WaitGroup
	for _, socket := range sockets {
		listener, err := net.FileListener(socket.file)
		if err != nil {
			continue
		}
		listeners = append(listeners, listener)
		running.Go(func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_ = conn.Close()
			}
		})
	}
	return func() {
		for _, listener := range listeners {
			_ = listener.Close()
		}
		running.Wait()
	}
}
