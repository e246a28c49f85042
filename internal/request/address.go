package request

import (
	"net"
	"net/url"
	"slices"
	"strings"
)

// Host returns the host of a URL or of host:port, and "" for a Unix socket.
func Host(address string) string {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil || parsed.Scheme == "unix" {
		return ""
	}
	return parsed.Hostname()
}

// IsLoopback reports whether a host, as [Host] returns it, is a different one on each machine.
func IsLoopback(host string) bool {
	ip := net.ParseIP(host)
	return host == "" || host == "localhost" || ip.IsLoopback() || ip.IsUnspecified()
}

// IsThisMachine reports whether a host is loopback, or one of this machine's IP addresses.
func IsThisMachine(host string) bool {
	own, _ := net.InterfaceAddrs() // Without them, only loopback counts.
	return IsLoopback(host) || slices.ContainsFunc(own, func(address net.Addr) bool {
		network, ok := address.(*net.IPNet)
		return ok && network.IP.Equal(net.ParseIP(host))
	})
}
