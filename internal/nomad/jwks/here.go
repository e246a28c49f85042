package jwks

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"strings"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/request"
)

// CheckSameFromHere returns an error if the URL of an auth method's keys may lead this
// machine to another Nomad than it leads Consul's servers to.
func CheckSameFromHere(ctx context.Context, client *consul.Client, config workloadauth.JWTConfig) error {
	if !dependsOnMachine(cmp.Or(config.JWKSURL, config.OIDCDiscoveryURL)) {
		return nil
	}
	// If the list cannot be read, this machine is not known to be a member.
	members, _ := consul.Get[[]struct{ Addr netip.Addr }](ctx, client, "/v1/agent/members")
	for _, member := range members {
		if request.IsThisMachine(member.Addr.String()) {
			return nil
		}
	}
	return errors.New("their URL is a loopback or .consul address, which may lead elsewhere from this machine, where no agent of this Consul is seen to run")
}

// dependsOnMachine reports whether a URL leads to a different server in each
// cluster. On a laptop, localhost:4646 may well be the wrong Nomad itself.
func dependsOnMachine(address string) bool {
	host := strings.TrimSuffix(strings.ToLower(request.Host(address)), ".")
	return host != "" && request.IsLoopback(host) || strings.HasSuffix(host, ".consul")
}
