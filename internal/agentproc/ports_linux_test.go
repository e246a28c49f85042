package agentproc

import (
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"
)

func TestAPortIsKeptWhileItsServerIsDown(t *testing.T) {
	ports, err := FreePorts(100)
	must.NoError(t, err)
	listenOnce := func(port int) *net.TCPAddr {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
		must.NoError(t, err)
		defer listener.Close()
		return listener.Addr().(*net.TCPAddr)
	}
	_, err = net.DialTCP("tcp", nil, listenOnce(ports[0]))
	must.ErrorIs(t, err, syscall.ECONNREFUSED)
	for range 3000 {
		must.False(t, slices.Contains(ports, listenOnce(0).Port))
	}
	listenOnce(ports[0])
}
