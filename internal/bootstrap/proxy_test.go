package bootstrap

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

func TestProxySettings(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	s.ProxyListen, s.AuthMethod, s.ConsulGRPC = "127.0.0.1:8510", "east", "consul.example.com:8600"
	s.mustRun(t)
	s.ConsulGRPC = ""
	path, secret := filepath.Join(s.OutDir, proxyEnvFile), s.out(t, "nomad-client.token")
	must.Eq(t, "-rw------- "+proxyEnvHeader+`CONSULHOOK_LISTEN=127.0.0.1:8510
CONSULHOOK_GRPC_LISTEN=127.0.0.1:8512
CONSULHOOK_FLAGS="--service-auth-method=east --task-auth-method=east"
CONSUL_HTTP_ADDR=http://`+s.proxy.Address+`
CONSUL_GRPC_ADDR=http://127.0.0.1:8600
CONSUL_HTTP_TOKEN_FILE=/etc/consulhook/node.token
`, s.files(t)["out/proxy.env"])
	must.Eq(t, "-rw------- "+secret, s.files(t)["out/node.token"])
	must.StrContains(t, s.out(t, "nomad-client.hcl"), "address = \"127.0.0.1:8510\"\n  timeout = \"2m\"\n  grpc_address = \"127.0.0.1:8512\"\n}")
	must.StrNotContains(t, s.out(t, "nomad-server.hcl"), "address")

	// What the operator adds stays, however the file was saved, and is never shown.
	edited := strings.Replace(s.out(t, proxyEnvFile), `=east"`, `=east --check-every 5s"`, 1) + "NOMAD_TOKEN=private\n"
	must.NoError(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(edited, "\n", "\r\n")), 0o600))
	s.mustRest(t)
	hcl := strings.Replace(s.out(t, "nomad-client.hcl"), "}", "auth = \"me:private\"\n}", 1)
	must.NoError(t, os.WriteFile(filepath.Join(s.OutDir, "nomad-client.hcl"), []byte(hcl), 0o600))
	s.ProxyListen, s.Rotate = "[::1]:8511", []string{clientToken}
	shown := fmt.Sprint(s.mustRun(t).Changes)
	must.StrContains(t, shown, "[::1]:8511")
	for _, hidden := range []string{"private", secret, s.out(t, "nomad-client.token")} {
		must.StrNotContains(t, shown, hidden)
	}
	must.StrContains(t, s.out(t, proxyEnvFile), `=east --check-every 5s"`)
	must.StrHasSuffix(t, "\nNOMAD_TOKEN=private\n", s.out(t, proxyEnvFile))

	must.Eq(t, s.out(t, "nomad-client.token"), s.out(t, proxyTokenFile))

	// The first release's file holds the token itself, and goes on so until --proxy-listen is given again.
	must.NoError(t, os.WriteFile(path, []byte("# "+mark+"\nCONSULHOOK_LISTEN=127.0.0.1:8510\nCONSUL_HTTP_TOKEN=old\n"), 0o600))
	s.ProxyListen = ""
	s.mustRun(t)
	must.StrHasSuffix(t, "8510\nCONSUL_HTTP_TOKEN="+s.out(t, "nomad-client.token")+"\n", s.out(t, proxyEnvFile))
	must.StrNotContains(t, s.out(t, "nomad-client.hcl"), "grpc")
	s.ProxyListen, s.Rotate, s.ConsulGRPC = "127.0.0.1:8510", nil, "https://127.0.0.1:8503"
	must.StrContains(t, warnings(s.mustRun(t)), "sidecars and gateways are not sent through it")
	must.StrNotContains(t, s.out(t, proxyEnvFile), "CONSUL_HTTP_TOKEN=")
	must.Eq(t, s.out(t, "nomad-client.token"), s.out(t, proxyTokenFile))
	must.StrNotContains(t, s.out(t, "nomad-client.hcl"), "grpc")

	must.NoError(t, os.Remove(path))
	s.ProxyListen = ""
	s.mustRun(t)
	must.StrNotContains(t, s.out(t, "nomad-client.hcl"), "address")
}

func TestAProxyAsksForCertificatesIfConsulDoes(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true})
	s := adoptedSite(t, consul)
	s.Consul, s.ProxyListen = consul.Config(""), ":8510"
	s.ProxyCertFile, s.ProxyKeyFile = consul.ServerCertFile, consul.ServerKeyFile
	s.mustRun(t)
	env, tls := envFile(strings.Split(s.out(t, proxyEnvFile), "\n")), consul.TLS
	must.Eq(t, "--tls-cert="+consul.ServerCertFile+" --tls-key="+consul.ServerKeyFile+" --tls-client-ca="+tls.CAFile, env.get(envFlags))
	must.Eq(t, []string{"https://" + consul.Address, tls.CAFile, tls.CertFile, tls.KeyFile},
		mapped([]string{api.HTTPAddrEnvName, api.HTTPCAFile, api.HTTPClientCert, api.HTTPClientKey}, env.get))
	must.StrContains(t, s.out(t, "nomad-client.hcl"), fmt.Sprintf(`
  address = "127.0.0.1:8510"
  timeout = "2m"
  grpc_address = "127.0.0.1:8512"
  ssl = true
  ca_file = %q
  cert_file = %q
  key_file = %q
  grpc_ca_file = %[1]q
}`, tls.CAFile, tls.CertFile, tls.KeyFile))
	s.mustRest(t)

	// Where Envoy speaks plain text to Consul, it can to the proxy.
	s.ConsulGRPC = "127.0.0.1:8502"
	s.mustRun(t)
	must.StrContains(t, s.out(t, proxyEnvFile), " --grpc-plaintext")
	must.StrNotContains(t, s.out(t, "nomad-client.hcl"), "grpc_ca_file")
	s.mustRest(t)

	s.ProxyCertFile = "/etc/my certificates/proxy.pem"
	s.mustFail(t, "choose a path with no space")
}

func TestAProxyUsesItsOwnNodesAgent(t *testing.T) {
	t.Parallel()
	for given, want := range map[string]string{
		"localhost:8500": "http://localhost:8500", "https://[::1]:8501": "https://[::1]:8501", "unix:///run/consul.sock": "unix:///run/consul.sock",
		"https://consul.example.com": "https://127.0.0.1:8501", "http://10.0.0.5:8600/prefix": "http://127.0.0.1:8600",
	} {
		got, _ := Options{Consul: &api.Config{Address: given}}.localAgentAddress()
		must.Eq(t, want, got)
	}
}

// Within double quotes, a shell reads these values as systemd does.
func TestEnvFileValuesStayText(t *testing.T) {
	t.Parallel()
	for _, value := range []string{"plain", "a b", `a"b\c`, "$HOME `x` 'y' #z"} {
		var env envFile
		env.set("NAME", value)
		must.Eq(t, value, env.get("NAME"))
		read, err := exec.Command("sh", "-c", `. "$0" && printf %s "$NAME"`, tempFile(t, lines(env))).Output()
		must.NoError(t, err)
		must.Eq(t, value, string(read))
	}
}

func TestTheAgentIsAskedForItsGRPCPort(t *testing.T) {
	t.Parallel()
	for _, secure := range []bool{false, true} {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		must.NoError(t, err)
		port := free.Addr().(*net.TCPAddr).Port
		must.NoError(t, free.Close())
		consul := testutil.StartConsul(t, testutil.ConsulOptions{TLS: secure, Config: fmt.Sprintf("ports { grpc = %d }", port)})
		s := adoptedSite(t, consul)
		s.Consul, s.ProxyListen = consul.Config(""), "127.0.0.1:8510"
		if secure {
			s.ProxyCertFile, s.ProxyKeyFile = consul.ServerCertFile, consul.ServerKeyFile
		}
		s.mustRun(t)
		scheme := "http"
		if secure && !consul.AtLeast("1.14") {
			scheme = "https"
		}
		must.StrContains(t, s.out(t, proxyEnvFile), fmt.Sprintf("\nCONSUL_GRPC_ADDR=%s://127.0.0.1:%d\n", scheme, port))
	}
}
