package bootstrap

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
)

const (
	envListen = "CONSULHOOK_LISTEN"
	envFlags  = "CONSULHOOK_FLAGS"
	envToken  = api.HTTPTokenEnvName

	// proxyTimeout outlasts the time for which the proxy retries a login.
	proxyTimeout = "2m"
)

const proxyEnvHeader = `# ` + mark + `, which keeps the variables and flags that you add.
#
# It holds a Consul token. Install it on each Nomad client as /etc/consulhook/proxy.env.

`

// wantProxyEnv wants the proxy's settings, and returns them. The settings
// persist: a run without --proxy-listen changes only the token in them. With no
// proxy, it returns nil.
func (r *run) wantProxyEnv(secret redact.Secret) (envFile, error) {
	path := filepath.Join(r.OutDir, proxyEnvFile)
	text, err := textfile.Read(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if r.ProxyListen == "" && strings.TrimSpace(text) == "" {
		return nil, nil
	}
	if strings.TrimSpace(text) == "" {
		text = proxyEnvHeader
	}
	env := envFile(strings.Split(strings.TrimSuffix(text, "\n"), "\n"))
	if r.ProxyListen != "" {
		if err := r.configureProxy(&env); err != nil {
			return nil, err
		}
	}
	env.set(envToken, secret.Reveal())
	r.Outputs["proxy_env_file"] = path
	return env, r.wantSettings(path, lines(env)+"\n", "set "+envToken+" in it to the content of "+clientToken+".token")
}

// ownFlags matches the flags that configureProxy sets, with their values.
var ownFlags = regexp.MustCompile(`(^|\s)--((service|task)-auth-method|tls-(cert|key|client-ca))[= ]\S+`)

func (r *run) configureProxy(env *envFile) (err error) {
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
	// systemd splits the flags at spaces, and reads quotes and backslashes in them.
	if i := slices.IndexFunc(flags, func(flag string) bool { return strings.ContainsAny(flag, " \t'\"\\") }); i >= 0 {
		return fmt.Errorf("%s cannot hold the flag %q; choose a path with no space, quote or backslash", proxyEnvFile, flags[i])
	}
	address, moved := r.localAgentAddress()
	if moved {
		tls.Address = ""
		r.warn("each node's proxy must use that node's own Consul agent, so %s names %s in place of this run's CONSUL_HTTP_ADDR", proxyEnvFile, address)
	}
	env.set(envListen, r.ProxyListen)
	env.set(envFlags, strings.TrimSpace(strings.Join(flags, " ")+" "+strings.TrimSpace(ownFlags.ReplaceAllString(env.get(envFlags), ""))))
	env.set(api.HTTPAddrEnvName, address)
	env.set(api.HTTPCAFile, tls.CAFile)
	env.set(api.HTTPCAPath, tls.CAPath)
	env.set(api.HTTPClientCert, tls.CertFile)
	env.set(api.HTTPClientKey, tls.KeyFile)
	env.set(api.HTTPTLSServerName, tls.Address)
	env.set(api.HTTPSSLVerifyEnvName, map[bool]string{true: "false"}[tls.InsecureSkipVerify])
	return nil
}

func (o Options) consulUsesTLS() bool {
	return o.Consul.Scheme == "https" || strings.HasPrefix(o.Consul.Address, "https://")
}

// localAgentAddress is where a node finds its own Consul agent: at this run's
// address if that is local, and else on loopback, with the same scheme and port.
func (o Options) localAgentAddress() (address string, moved bool) {
	if strings.HasPrefix(o.Consul.Address, "unix://") {
		return o.Consul.Address, false
	}
	scheme, usualPort := "http://", "8500"
	if o.consulUsesTLS() {
		scheme, usualPort = "https://", "8501"
	}
	given, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(o.Consul.Address, "http://"), "https://"), "/")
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

func (o Options) checkProxy() error {
	if o.ProxyListen == "" {
		if o.ProxyCertFile+o.ProxyKeyFile != "" {
			return errors.New("--proxy-tls-cert and --proxy-tls-key need --proxy-listen")
		}
		return nil
	}
	host, port, _ := net.SplitHostPort(o.ProxyListen)
	number, err := strconv.ParseUint(port, 10, 16)
	tls := o.Consul.TLSConfig
	consulAddress, _ := o.localAgentAddress()
	switch {
	case err != nil || number == 0 || !plainValue.MatchString(o.ProxyListen):
		return errors.New("--proxy-listen takes host:port, such as 127.0.0.1:8510")
	case strings.HasSuffix(consulAddress, ":"+port):
		return fmt.Errorf("--proxy-listen names port %s, which is Consul's; choose another, such as 8510", port)
	case (o.ProxyCertFile == "") != (o.ProxyKeyFile == ""):
		return errors.New("give both --proxy-tls-cert and --proxy-tls-key")
	case strings.ContainsFunc(o.ProxyCertFile+o.ProxyKeyFile+tls.CAFile+tls.CAPath+tls.CertFile+tls.KeyFile+tls.Address, unicode.IsControl):
		return errors.New("a TLS setting holds a line break or another control character")
	case !o.consulUsesTLS() && (o.ProxyCertFile != "" || !isLoopback(host)):
		return errors.New("CONSUL_HTTP_ADDR is not https, so the proxy does not serve TLS either, and --proxy-listen must be on loopback, such as 127.0.0.1:8510")
	case o.consulUsesTLS() && o.ProxyCertFile == "" && tls.CertFile == "":
		return errors.New("Consul serves TLS, so the proxy must too; name its certificate and key on the nodes with --proxy-tls-cert and --proxy-tls-key")
	case o.consulUsesTLS() && tls.CertFile != "" && tls.CAFile == "":
		return errors.New("Consul asks for client certificates, so the proxy must too; set CONSUL_CACERT to the CA that signs them")
	}
	return nil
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
	if !strings.Contains(e.get(envFlags), "--tls-cert") {
		return settings
	}
	settings = append(settings, "ssl = true")
	for _, file := range [][2]string{{"ca_file", api.HTTPCAFile}, {"cert_file", api.HTTPClientCert}, {"key_file", api.HTTPClientKey}} {
		if path := e.get(file[1]); path != "" {
			settings = append(settings, hclSetting(file[0], path))
		}
	}
	if e.get(api.HTTPSSLVerifyEnvName) == "false" {
		settings = append(settings, "verify_ssl = false")
	}
	return settings
}
