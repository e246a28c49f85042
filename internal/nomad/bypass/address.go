package bypass

import (
	"net"
	"net/netip"
	"strings"
)

// answer is whether an address leads to a listener.
type answer int

const (
	no answer = iota
	// maybe is for an address with a variable, or a host that may be the node itself.
	maybe
	yes
)

// reaches reports whether dialling an address on a node leads to that node's listener.
func reaches(address, listener string) answer {
	if _, rest, hasScheme := strings.Cut(address, "://"); hasScheme {
		address, _, _ = strings.Cut(rest, "/")
	}
	ownHost, ownPort, err := net.SplitHostPort(listener)
	if err != nil {
		return no
	}
	host, port := address, ""
	if colon := strings.LastIndex(address, ":"); colon >= 0 {
		host, port = strings.Trim(address[:colon], "[]"), address[colon+1:]
	}
	ip, ownIP := ipOf(host), ipOf(ownHost)
	switch {
	case isVariable(port), port == "" && isVariable(host):
		return maybe
	case port != ownPort:
		return no
	case strings.EqualFold(host, ownHost), ip.IsValid() && ip == ownIP, ownIP.IsUnspecified() && ip.IsLoopback():
		return yes
	case ip.IsValid() && ownIP.IsValid() && !ownIP.IsUnspecified():
		return no
	}
	return maybe
}

// isVariable covers Nomad's and a shell's variables, and the actions of templates.
func isVariable(text string) bool { return strings.ContainsAny(text, "${}") }

func ipOf(host string) netip.Addr {
	switch strings.ToLower(host) {
	case "":
		return netip.IPv4Unspecified()
	case "localhost":
		host = "127.0.0.1"
	}
	ip, _ := netip.ParseAddr(host) // A name gives the invalid address.
	return ip
}

// dialable returns the address at which a listener's own node reaches it.
func dialable(listener string) string {
	if host, port, err := net.SplitHostPort(listener); err == nil && ipOf(host).IsUnspecified() {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return listener
}
