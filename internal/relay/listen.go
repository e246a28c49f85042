package relay

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/consulhook/consulhook/internal/request"
)

// agent is an address of the Consul agent.
type agent struct {
	url *url.URL
	// socket is the path of a Unix socket, if that is what is dialled in place of the URL's host.
	socket string
	// variable is where the operator sets the address.
	variable string
}

func (a agent) String() string {
	if a.socket != "" {
		return "unix://" + a.socket
	}
	return a.url.String()
}

// listen refuses an address at which the proxy would expose tokens, or call itself.
// flag is where the operator set the address. config is nil for plain text.
func listen(flag, address string, config *tls.Config, consul agent) (listener net.Listener, fromSystemd bool, err error) {
	local, err := net.ResolveTCPAddr("tcp", address)
	switch {
	case err != nil:
		return nil, false, fmt.Errorf("%s: %w", flag, err)
	case consul.isAt(local):
		return nil, false, fmt.Errorf("the proxy would be its own upstream, since %s is %s; set that to the real Consul agent, and give %s another port", consul.variable, consul.url.Host, flag)
	case !local.IP.IsLoopback() && config == nil:
		return nil, false, fmt.Errorf("%s %s is not a loopback address, so tokens would cross the network in plain text; use 127.0.0.1, or serve TLS with --tls-cert and --tls-key", flag, address)
	}
	listener = systemdListener(local)
	fromSystemd = listener != nil
	if !fromSystemd {
		listener, err = net.ListenTCP("tcp", local)
		if errors.Is(err, syscall.EADDRINUSE) && len(systemdSockets()) > 0 {
			return nil, false, fmt.Errorf("%s: %w; give each listen flag a port of its own, and put the same addresses in the socket unit's ListenStream", flag, err)
		}
		if err != nil {
			return nil, false, fmt.Errorf("%s: %w", flag, err)
		}
	}
	if config != nil {
		listener = tls.NewListener(listener, config)
	}
	return listener, fromSystemd, nil
}

// isAt reports whether dialling the agent would reach a listener at the given address.
func (a agent) isAt(local *net.TCPAddr) bool {
	port := cmp.Or(a.url.Port(), map[string]string{"http": "80", "https": "443"}[a.url.Scheme])
	if a.socket != "" || port != strconv.Itoa(local.Port) {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	// A name that does not resolve yet is no reason not to start.
	targets, _ := net.DefaultResolver.LookupIP(ctx, "ip", a.url.Hostname())
	return a.url.Hostname() == "" || slices.ContainsFunc(targets, func(target net.IP) bool {
		if !isWildcard(local) {
			return target.Equal(local.IP) || target.IsUnspecified() && local.IP.IsLoopback()
		}
		return request.IsThisMachine(target.String())
	})
}

func isWildcard(address *net.TCPAddr) bool { return address.IP == nil || address.IP.IsUnspecified() }
