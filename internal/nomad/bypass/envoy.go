package bypass

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/hashicorp/nomad/api"
)

const (
	grpcVariable = "CONSUL_GRPC_ADDR"
	// hostModeGRPC is what Nomad tells an Envoy on the host's network, whatever its grpc_address says.
	hostModeGRPC = "127.0.0.1:8502"
	// grpcSocket is the socket in an allocation's folder, from which Nomad relays to its grpc_address.
	grpcSocket = "consul_grpc.sock"
	// sampleGRPC stands for --grpc-listen in the advice for a proxy that has none.
	sampleGRPC = "127.0.0.1:8512"
)

// ofEnvoy follows the gRPC stream of a sidecar or gateway.
func (n Node) ofEnvoy(group *api.TaskGroup, task *api.Task) verdict {
	listener := cmp.Or(n.ProxyGRPC, sampleGRPC)
	// Nomad writes Envoy's bootstrap file after it has rendered the task's templates.
	address := variable(task, grpcVariable)
	v := verdict{fix: fmt.Sprintf("set %s = %q in the env block of its sidecar_task", grpcVariable, dialable(listener))}
	relayed := !hostNetwork(group) && (address == "" || strings.HasSuffix(address, grpcSocket))
	switch {
	case relayed:
		v.fix = fmt.Sprintf("set grpc_address = %q in Nomad's consul block, and restart Nomad", dialable(listener))
		v.reason = "Nomad relays its gRPC to Consul's own port, as grpc_address is not set"
		if n.NomadGRPC != nil && *n.NomadGRPC != "" {
			address, v.reason = *n.NomadGRPC, "Nomad relays its gRPC to grpc_address, "+*n.NomadGRPC
		}
	case address == "":
		address, v.reason = hostModeGRPC, "it is on the host's network, where Envoy dials "+hostModeGRPC+" whatever Nomad's grpc_address says"
	default:
		v.reason = fmt.Sprintf("its %s is %s", grpcVariable, address)
		if !hostNetwork(group) {
			v.fix = fmt.Sprintf("take %s out of its sidecar_task, and set grpc_address = %q in Nomad's consul block", grpcVariable, dialable(listener))
		}
	}
	switch reached := reaches(address, n.ProxyGRPC); {
	case n.ProxyGRPC == "":
		return verdict{reason: "no proxy on its node passes on gRPC", fix: "start the proxy with --grpc-listen " + listener + "; then " + v.fix}
	case relayed && n.NomadGRPC == nil:
		v.reason, v.unsure = "Nomad relays its gRPC to grpc_address, which could not be read and may not be the proxy's "+listener, true
	case reached == yes:
		return throughProxy
	case reached == maybe:
		v.reason, v.unsure = v.reason+", which may not be the proxy's "+listener, true
	default:
		v.reason += ", and the proxy is at " + listener
	}
	return v
}
