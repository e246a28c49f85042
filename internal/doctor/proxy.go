package doctor

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
)

// checkProxy asks the address in the agent's consul block whether it is `consulhook proxy`.
func (n *nomadSide) checkProxy(ctx context.Context) []Finding {
	block := n.agent.consul()
	if block == nil || !n.agent.looksForConsul() {
		return nil
	}
	config := *api.DefaultConfig()
	config.Address, config.Scheme, config.TokenFile, config.HttpAuth = block.Addr, "http", "", nil
	if block.EnableSSL {
		config.Scheme = "https"
	}
	const what = "whether %s, the address in the Nomad agent's consul block, is a proxy that works"
	address, local := endpoint{url: block.Addr}.printable(), isLoopback(block.Addr)
	if local && (inTask() || !isThisHost(n.endpoint.url)) {
		return []Finding{Nomad.notChecked("only the agent's own host reaches it", fmt.Sprintf(what, address), "run doctor on that host")}
	}
	client, err := withoutToken(config)
	var info consul.ProxyInfo
	if err == nil {
		defer client.Close()
		info, err = consul.Get[consul.ProxyInfo](ctx, client, consul.ProxyInfoPath)
	}
	// Another host's address may look different to Nomad, and a server starts no task.
	level := Warning
	if local && n.agent.Client.Enabled {
		level = Error
	}
	used, spoken, differ := schemeMismatch(err)
	switch cause := consultoken.Classify(err); {
	case differ:
		return []Finding{Nomad.found(level, WrongScheme,
			fmt.Sprintf("the agent's consul block uses %s for %s, but that port speaks %s, so the agent cannot log in or register a service", used, address, spoken),
			fmt.Sprintf("in that block, set `ssl = %t` and write the address as host:port, or give a port that speaks %s; then restart Nomad", spoken == "HTTPS", used))}
	case client == nil || cause == consultoken.CauseTLS:
		return []Finding{Nomad.notChecked("no TLS connection to it could be made ("+n.quote(err)+")", fmt.Sprintf(what, address),
			"set CONSUL_CACERT, CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY to the files in that block")}
	case cause == consultoken.CauseUnreachable || cause == consultoken.CauseTimeout:
		return []Finding{Nomad.found(level, ProxyUnreachable,
			fmt.Sprintf("nothing answers at %s, the address in the agent's consul block, so the agent cannot log in or register a service: %s", address, n.quote(err)),
			"start `consulhook proxy` or the Consul agent that should listen there, or correct the address and restart Nomad")}
	case err != nil || info.BudgetSeconds <= 0:
		return nil
	}
	n.behindProxy = true
	if _, err := client.Leader(ctx); err != nil {
		return []Finding{Nomad.found(Error, ProxyUnreachable,
			fmt.Sprintf("the proxy at %s answers, but Consul does not answer through it: %s", address, n.quote(err)),
			"check the Consul agent, and the proxy's CONSUL_HTTP_ADDR and TLS variables; its log says more")}
	}
	return []Finding{proxyTimeout(address, block.Timeout, time.Duration(info.BudgetSeconds*float64(time.Second)))}
}

func proxyTimeout(address string, timeout, budget time.Duration) Finding {
	message := fmt.Sprintf("the agent reaches Consul through the proxy at %s, which retries a login for up to %s, and Nomad waits for %s", address, budget, timeout)
	if timeout > budget {
		return Nomad.found(Info, Proxy, message, NoFix)
	}
	return Nomad.found(Warning, ProxyTimeout, message+", so Nomad fails allocations that the proxy would have saved",
		fmt.Sprintf("set `timeout = \"%dm\"` in the consul block of every Nomad client, and restart them", max(2, int(budget.Minutes())+1)))
}

// hostOf takes a URL or host:port. It returns "" for a Unix socket.
func hostOf(address string) string {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	parsed, err := url.Parse(address)
	if err != nil || parsed.Scheme == "unix" {
		return ""
	}
	return parsed.Hostname()
}

// isLoopback reports whether an address leads to a different server on each host.
func isLoopback(address string) bool {
	host := hostOf(address)
	ip := net.ParseIP(host)
	return host == "" || host == "localhost" || ip.IsLoopback() || ip.IsUnspecified()
}

func isThisHost(address string) bool {
	own, _ := net.InterfaceAddrs() // Without them, only loopback counts.
	return isLoopback(address) || slices.ContainsFunc(own, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(net.ParseIP(hostOf(address)))
	})
}
