package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
)

const (
	envListen     = "CONSULHOOK_LISTEN"
	envGRPCListen = "CONSULHOOK_GRPC_LISTEN"
	envFlags      = "CONSULHOOK_FLAGS"

	// proxyFolder is where the proxy's unit and the guide have its files.
	proxyFolder = "/etc/consulhook/"
	// proxyTimeout outlasts the time for which the proxy retries a login.
	proxyTimeout = "2m"
	// grpcPortOffset puts the proxy's gRPC port above its HTTP port, as Consul's is.
	grpcPortOffset = 2
)

const proxyEnvHeader = `# ` + mark + `, which keeps the variables and flags that you add.
#
# Install it on each Nomad client in ` + proxyFolder + `, with ` + proxyTokenFile + `.
# If that Nomad agent is also a server, install ` + serverToken + `.token under that name instead.

`

// wantProxy wants the proxy's files, and returns the lines of a consul block that
// send a Nomad client through it. They last: a run without --proxy-listen changes
// only the token.
func (r *run) wantProxy(ctx context.Context, secret redact.Secret) ([]string, error) {
	text, err := readIfExists(filepath.Join(r.OutDir, proxyEnvFile))
	if err != nil || r.ProxyListen == "" && text == "" {
		return nil, err
	}
	env := envFile(strings.Split(strings.TrimSuffix(cmp.Or(text, proxyEnvHeader), "\n"), "\n"))
	if r.ProxyListen != "" {
		if err := r.configureProxy(ctx, &env); err != nil {
			return nil, err
		}
	}
	// The first release kept the token itself in this file.
	if env.get(api.HTTPTokenFileEnvName) == "" {
		env.set(api.HTTPTokenEnvName, secret.Reveal())
	} else {
		err = r.wantFile(proxyTokenFile, "proxy_token_file", secret.Reveal())
	}
	return env.nomadSettings(), errors.Join(err, r.wantFile(proxyEnvFile, "proxy_env_file", lines(env)+"\n"))
}

// ownFlags matches the flags that configureProxy sets, with their values.
var ownFlags = regexp.MustCompile(`(^|\s)--(((service|task)-auth-method|tls-(cert|key|client-ca))[= ]\S+|grpc-plaintext\S*)`)

func (r *run) configureProxy(ctx context.Context, env *envFile) (err error) {
	var tls api.TLSConfig
	var flags []string
	if r.cluster() != workloadauth.DefaultNomad {
		flags = append(flags, "--service-auth-method="+string(r.cluster()), "--task-auth-method="+string(r.cluster()))
	}
	if r.consulUsesTLS() {
		tls = r.Consul.TLSConfig
		cert, key := cmp.Or(r.ProxyCertFile, tls.CertFile), cmp.Or(r.ProxyKeyFile, tls.KeyFile)
		for _, path := range []*string{&cert, &key, &tls.CAFile, &tls.CAPath, &tls.CertFile, &tls.KeyFile} {
			if *path != "" {
				if *path, err = filepath.Abs(*path); err != nil {
					return err
				}
			}
		}
		flags = append(flags, "--tls-cert="+cert, "--tls-key="+key)
		if tls.CertFile != "" {
			flags = append(flags, "--tls-client-ca="+tls.CAFile)
		}
	}
	// A running Envoy goes on speaking TLS or plain text, so the proxy must serve what Consul does.
	grpc, grpcListen := r.consulGRPC(ctx, env.get(api.GRPCAddrEnvName)), r.grpcListen()
	if encrypted := strings.HasPrefix(grpc, "https://"); encrypted && !r.consulUsesTLS() {
		grpcListen = ""
		r.warn("Consul serves gRPC with TLS, and the proxy has no certificate as CONSUL_HTTP_ADDR is not https; so sidecars and gateways are not sent through it")
	} else if !encrypted && r.consulUsesTLS() {
		flags = append(flags, "--grpc-plaintext")
	}
	// systemd splits the flags at spaces, and reads quotes and backslashes in them.
	if i := slices.IndexFunc(flags, func(flag string) bool { return strings.ContainsAny(flag, " \t'\"\\") }); i >= 0 {
		return fmt.Errorf("%s cannot hold the flag %q; choose a path with no space, quote or backslash", proxyEnvFile, flags[i])
	}
	address, moved := r.localAgentAddress()
	if moved {
		tls.Address = ""
		r.warn("each node's proxy must use that node's own Consul agent, so %s names %s in place of this run's CONSUL_HTTP_ADDR", proxyEnvFile, address)
	}
	for _, variable := range [][2]string{
		{envListen, r.ProxyListen}, {envGRPCListen, grpcListen},
		{envFlags, strings.Join(append(flags, strings.Fields(ownFlags.ReplaceAllString(env.get(envFlags), ""))...), " ")},
		{api.HTTPAddrEnvName, address}, {api.GRPCAddrEnvName, grpc},
		{api.HTTPTokenFileEnvName, cmp.Or(env.get(api.HTTPTokenFileEnvName), proxyFolder+proxyTokenFile)}, {api.HTTPTokenEnvName, ""},
		{api.HTTPCAFile, tls.CAFile}, {api.HTTPCAPath, tls.CAPath}, {api.HTTPClientCert, tls.CertFile}, {api.HTTPClientKey, tls.KeyFile},
		{api.HTTPTLSServerName, tls.Address}, {api.HTTPSSLVerifyEnvName, map[bool]string{true: "false"}[tls.InsecureSkipVerify]},
	} {
		env.set(variable[0], variable[1])
	}
	return nil
}

// consulGRPC is where a node finds its own agent's gRPC: as the options or the earlier
// file say, or else at the port of this run's agent, or else at the usual one.
func (r *run) consulGRPC(ctx context.Context, earlier string) string {
	if r.ConsulGRPC == "" && earlier != "" {
		return earlier
	}
	given, secure := r.ConsulGRPC, strings.HasPrefix(r.ConsulGRPC, "https://")
	if given == "" {
		self, _ := consul.Get[struct {
			DebugConfig struct{ GRPCPort, GRPCTLSPort int }
		}](ctx, cmp.Or(r.admin, r.anonymous).Once(), "/v1/agent/self")
		// Before 1.14 there is no GRPCTLSPort, and the one port has TLS if the HTTP API has. A port that is off is -1.
		plainPort, tlsPort := self.DebugConfig.GRPCPort, cmp.Or(self.DebugConfig.GRPCTLSPort, self.DebugConfig.GRPCPort)
		secure = r.consulUsesTLS() && (tlsPort > 0 || plainPort <= 0)
		if port := map[bool]int{false: plainPort, true: tlsPort}[secure]; port > 0 {
			given = fmt.Sprint(":", port)
		}
	}
	address, _ := onLoopback(given, secure, "8502", "8503")
	return address
}

// grpcListen is on loopback, since Envoy is on the same node and has no client certificate.
func (o Options) grpcListen() string {
	host, port, _ := net.SplitHostPort(o.ProxyListen)
	number, _ := strconv.Atoi(port)
	if !isLoopback(host) {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, strconv.Itoa(number+grpcPortOffset))
}

func (o Options) consulUsesTLS() bool {
	return o.Consul.Scheme == "https" || strings.HasPrefix(o.Consul.Address, "https://")
}

// localAgentAddress is where a node finds its own Consul agent.
func (o Options) localAgentAddress() (address string, moved bool) {
	return onLoopback(o.Consul.Address, o.consulUsesTLS(), "8500", "8501")
}

// onLoopback returns an address if it is local, and else loopback with the same port, or the usual one.
func onLoopback(given string, tls bool, usualPort, usualTLSPort string) (address string, moved bool) {
	if strings.HasPrefix(given, "unix://") {
		return given, false
	}
	scheme := "http://"
	if tls {
		scheme, usualPort = "https://", usualTLSPort
	}
	given, _, _ = strings.Cut(strings.TrimPrefix(strings.TrimPrefix(given, "http://"), "https://"), "/")
	host, port, _ := net.SplitHostPort(given)
	if isLoopback(host) {
		return scheme + given, false
	}
	return scheme + "127.0.0.1:" + cmp.Or(port, usualPort), true
}

func isLoopback(host string) bool {
	address, _ := netip.ParseAddr(host)
	return host == "localhost" || address.IsLoopback()
}

func (o Options) checkProxy(refuse *refusal) {
	if o.ProxyListen == "" {
		refuse.when(o.ProxyCertFile+o.ProxyKeyFile != "", "--proxy-tls-cert and --proxy-tls-key need --proxy-listen")
		return
	}
	host, port, _ := net.SplitHostPort(o.ProxyListen)
	number, err := strconv.ParseUint(port, 10, 16)
	tls, secure := o.Consul.TLSConfig, o.consulUsesTLS()
	consulAddress, _ := o.localAgentAddress()
	refuse.when(err != nil || number == 0 || number+grpcPortOffset > math.MaxUint16 || !plainValue.MatchString(o.ProxyListen), "--proxy-listen takes host:port, such as 127.0.0.1:8510")
	for _, port := range []uint64{number, number + grpcPortOffset} {
		refuse.when(strings.HasSuffix(consulAddress, fmt.Sprint(":", port)) || strings.HasSuffix(cmp.Or(o.ConsulGRPC, ":8502"), fmt.Sprint(":", port)) || port == 8503,
			"with this --proxy-listen, the proxy would take port %d, which is Consul's; choose another, such as 8510", port)
	}
	refuse.when((o.ProxyCertFile == "") != (o.ProxyKeyFile == ""), "give both --proxy-tls-cert and --proxy-tls-key")
	refuse.when(strings.ContainsFunc(o.ProxyCertFile+o.ProxyKeyFile+o.ConsulGRPC+tls.CAFile+tls.CAPath+tls.CertFile+tls.KeyFile+tls.Address, unicode.IsControl),
		"a TLS setting or CONSUL_GRPC_ADDR holds a line break or another control character")
	refuse.when(!secure && (o.ProxyCertFile != "" || !isLoopback(host)),
		"CONSUL_HTTP_ADDR is not https, so the proxy does not serve TLS either, and --proxy-listen must be on loopback, such as 127.0.0.1:8510")
	refuse.when(secure && o.ProxyCertFile == "" && tls.CertFile == "",
		"Consul serves TLS, so the proxy must too; name its certificate and key on the nodes with --proxy-tls-cert and --proxy-tls-key")
	refuse.when(secure && tls.CertFile != "" && tls.CAFile == "", "Consul asks for client certificates, so the proxy must too; set CONSUL_CACERT to the CA that signs them")
}

// nomadSettings are the lines of a consul block that send a Nomad client through this proxy.
func (e envFile) nomadSettings() []string {
	host, port, err := net.SplitHostPort(e.get(envListen))
	if err != nil {
		return nil
	}
	if address, _ := netip.ParseAddr(host); host == "" || address.IsUnspecified() {
		host = "127.0.0.1"
	}
	settings := []string{hclSetting("address", net.JoinHostPort(host, port)), hclSetting("timeout", proxyTimeout)}
	flags, files := e.get(envFlags), [][2]string{{"ca_file", api.HTTPCAFile}, {"cert_file", api.HTTPClientCert}, {"key_file", api.HTTPClientKey}}
	if address := e.get(envGRPCListen); address != "" {
		settings = append(settings, hclSetting("grpc_address", address))
		// This setting is what makes Envoy speak TLS.
		if !strings.Contains(flags, "--grpc-plaintext") {
			files = append(files, [2]string{"grpc_ca_file", api.HTTPCAFile})
		}
	}
	if !strings.Contains(flags, "--tls-cert") {
		return settings
	}
	settings = append(settings, "ssl = true")
	for _, file := range files {
		if path := e.get(file[1]); path != "" {
			settings = append(settings, hclSetting(file[0], path))
		}
	}
	if e.get(api.HTTPSSLVerifyEnvName) == "false" {
		settings = append(settings, "verify_ssl = false")
	}
	return settings
}
