package relay

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"time"
)

// TLSFiles make the proxy serve HTTPS. ClientCA also makes it demand a client certificate.
type TLSFiles struct{ Cert, Key, ClientCA string }

// listen refuses an address at which the proxy would give more than Consul does, or call itself.
func listen(address string, files TLSFiles, consul *upstream) (net.Listener, error) {
	local, err := net.ResolveTCPAddr("tcp", address)
	switch {
	case err != nil:
		return nil, fmt.Errorf("--listen: %w", err)
	case consul.isAt(local):
		return nil, fmt.Errorf("the proxy would be its own upstream, since CONSUL_HTTP_ADDR is %s; set that to the real Consul agent, and give --listen another port", consul.url.Host)
	case !local.IP.IsLoopback() && files.Cert == "":
		return nil, fmt.Errorf("--listen %s is not a loopback address, so tokens would cross the network in plain text; use 127.0.0.1, or add --tls-cert and --tls-key", address)
	case consul.showsCertificate && files.ClientCA == "":
		return nil, errors.New("the proxy shows Consul a client certificate (CONSUL_CLIENT_CERT), so its callers must show one too; add --tls-cert, --tls-key and --tls-client-ca")
	}
	config, err := files.load()
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", local)
	switch {
	case err != nil:
		return nil, fmt.Errorf("--listen: %w", err)
	case config != nil:
		return tls.NewListener(listener, config), nil
	}
	return listener, nil
}

// load returns nil if there is no certificate.
func (f TLSFiles) load() (config *tls.Config, err error) {
	if f.Cert == "" {
		return config, nil
	}
	certificate, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, fmt.Errorf("loading --tls-cert and --tls-key: %w", err)
	}
	config = &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{certificate}}
	if f.ClientCA == "" {
		return config, nil
	}
	authorities, err := os.ReadFile(f.ClientCA)
	if err != nil {
		return nil, fmt.Errorf("loading --tls-client-ca: %w", err)
	}
	config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
	if !config.ClientCAs.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("--tls-client-ca %s holds no certificate in PEM", f.ClientCA)
	}
	return config, nil
}

// isAt reports whether dialling Consul would reach a listener at the given address.
func (u *upstream) isAt(local *net.TCPAddr) bool {
	if u.socket || u.port() != strconv.Itoa(local.Port) {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	// A name that does not resolve yet is no reason not to start.
	targets, _ := net.DefaultResolver.LookupIP(ctx, "ip", u.url.Hostname())
	own, _ := net.InterfaceAddrs()
	return u.url.Hostname() == "" || slices.ContainsFunc(targets, func(target net.IP) bool {
		if local.IP != nil && !local.IP.IsUnspecified() {
			return target.Equal(local.IP) || target.IsUnspecified() && local.IP.IsLoopback()
		}
		return target.IsLoopback() || target.IsUnspecified() || slices.ContainsFunc(own, func(address net.Addr) bool {
			network, ok := address.(*net.IPNet)
			return ok && network.IP.Equal(target)
		})
	})
}
