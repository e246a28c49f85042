package jwks

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"strings"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// CheckSameFromHere returns an error if the URL of an auth method's keys may lead this
// machine to another Nomad than it leads Consul's servers to.
func CheckSameFromHere(ctx context.Context, client *consul.Client, config workloadauth.JWTConfig) error {
	address, err := url.Parse(cmp.Or(config.JWKSURL, config.OIDCDiscoveryURL))
	if err != nil {
		return errors.New("their URL is malformed")
	}
	host := strings.TrimSuffix(strings.ToLower(address.Hostname()), ".")
	if ip, _ := netip.ParseAddr(host); host != "localhost" && !ip.IsLoopback() && !ip.IsUnspecified() && !strings.HasSuffix(host, ".consul") {
		return nil
	}
	// If either list cannot be read, this machine is not known to be a member.
	members, _ := consul.Get[[]struct{ Addr netip.Addr }](ctx, client, "/v1/agent/members")
	own, _ := net.InterfaceAddrs()
	for _, address := range own {
		prefix, _ := netip.ParsePrefix(address.String())
		for _, member := range members {
			if member.Addr == prefix.Addr() {
				return nil
			}
		}
	}
	return errors.New("their URL is a loopback or .consul address, which may lead elsewhere from this machine, where no agent of this Consul is seen to run")
}
