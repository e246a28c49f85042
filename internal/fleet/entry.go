// Package fleet says which Nomad clients have a working proxy. Each proxy keeps
// an entry, a service with one check, in its Consul agent ([Register]), and
// [List] joins those entries with Nomad's clients.
package fleet

import (
	"cmp"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/hashicorp/consul/api"
)

// Service is the name under which each proxy registers.
const Service = "consulhook-proxy"

// Entries are read by other versions than the one that wrote them, so these keys never change.
const (
	metaVersion  = "version"
	metaAddress  = "address"
	metaGRPC     = "grpc_address"
	metaAccessor = "token_accessor"
	metaUsed     = "used_by_nomad"
	// metricsTag marks an entry whose address and port serve /metrics.
	metricsTag = "metrics"
)

const (
	// checkTTL is how long a proxy may be silent. A restart takes far less, so it changes nothing in Consul.
	checkTTL = 30 * time.Second
	// forgetAfter is how long the entry of a silent proxy stays. It outlasts a weekend.
	forgetAfter = 72 * time.Hour
)

// serviceID does not start with "_nomad", so Nomad's sync and reap leave the entry alone.
func serviceID(nodeID string) string { return Service + "-" + nodeID }

func checkID(nodeID string) string { return "service:" + serviceID(nodeID) }

// entry is the part of a proxy's registration that can change while it runs.
type entry struct {
	nodeID string
	// accessor is that of the node's token. The agent writes the entry to the catalog
	// with that token, so once the token is gone the catalog's copy never changes again.
	accessor string
	// problems has one on each line.
	problems string
	used     bool
}

// status is never critical. Only Consul sets that, when the proxy has fallen silent.
func (e entry) status() string {
	if e.problems != "" {
		return api.HealthWarning
	}
	return api.HealthPassing
}

func (e entry) registration(p Proxy) *api.AgentServiceRegistration {
	service := &api.AgentServiceRegistration{
		ID: serviceID(e.nodeID), Name: Service,
		Meta: map[string]string{
			metaVersion: p.Version, metaAddress: p.Address, metaGRPC: p.GRPCAddress, metaAccessor: e.accessor, metaUsed: strconv.FormatBool(e.used),
		},
		Check: &api.AgentServiceCheck{
			CheckID: checkID(e.nodeID),
			// An agent does not send a check again that was refused under a dead token, unless
			// its definition changes. This makes it change with the token.
			Name:   "consulhook proxy (token " + e.accessor + ")",
			Status: e.status(),
			// A change of the notes reaches the catalog at once. One of the output takes minutes.
			Notes: e.problems,
			TTL:   checkTTL.String(), DeregisterCriticalServiceAfter: forgetAfter.String(),
		},
	}
	if host, port, err := net.SplitHostPort(p.MetricsAddress); err == nil {
		service.Tags = []string{metricsTag}
		service.Port, _ = strconv.Atoi(port) // It is the port of a listener.
		// With no address, Consul gives the node's.
		if ip, _ := netip.ParseAddr(cmp.Or(host, "::")); !ip.IsUnspecified() {
			service.Address = host
		}
	}
	return service
}
