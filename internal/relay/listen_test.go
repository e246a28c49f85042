package relay

import (
	"net"
	"net/url"
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/reload"
	"github.com/consulhook/consulhook/testutil"
)

func consulAt(t *testing.T, address string) agent {
	t.Helper()
	parsed, err := url.Parse(address)
	must.NoError(t, err)
	return agent{url: parsed}
}

func TestItKnowsWhenItWouldCallItself(t *testing.T) {
	for _, c := range []struct {
		listen, consul string
		same           bool
	}{
		{"127.0.0.1:8500", "http://127.0.0.1:8500", true},
		{"127.0.0.1:8500", "http://localhost:8500", true},
		{"127.0.0.1:8500", "http://0.0.0.0:8500", true},
		{"127.0.0.1:8500", "http://:8500", true},
		{"[::1]:443", "https://[::1]", true},
		{":8500", "http://127.0.0.2:8500", true},
		{"0.0.0.0:8500", "http://127.0.0.1:8500", true},
		{"127.0.0.1:8510", "http://127.0.0.1:8500", false},
		{"127.0.0.2:8500", "http://127.0.0.1:8500", false},
		{":8500", "http://192.0.2.1:8500", false},
	} {
		local, err := net.ResolveTCPAddr("tcp", c.listen)
		must.NoError(t, err)
		test.Eq(t, c.same, consulAt(t, c.consul).isAt(local), test.Sprint(c))
	}
}

func TestUnsafeAddressesAreRefused(t *testing.T) {
	dir := t.TempDir()
	cert, key := testutil.NewAuthority(t, dir, "ca").Issue(t, dir, "localhost")
	serving := reload.TLSFiles{Cert: cert, Key: key}
	plain := &api.Config{Address: "127.0.0.1:8500"}
	withCertificate := &api.Config{Address: "https://127.0.0.1:8501", TLSConfig: api.TLSConfig{CertFile: cert, KeyFile: key}}
	for _, c := range []struct {
		Options
		refusal string
	}{
		{Options{Listen: "127.0.0.1:8500", Consul: plain}, "its own upstream"},
		{Options{Listen: ":0", Consul: plain}, "not a loopback address"},
		{Options{Listen: "192.0.2.1:0", Consul: plain}, "not a loopback address"},
		{Options{Listen: "127.0.0.1:0", Consul: withCertificate}, "its callers must show one too"},
		{Options{Listen: "127.0.0.1:0", TLS: serving, Consul: withCertificate}, "its callers must show one too"},
		{Options{Listen: "127.0.0.1:0", Consul: plain, GRPC: GRPCOptions{Listen: "127.0.0.1:8502"}}, "since CONSUL_GRPC_ADDR is 127.0.0.1:8502"},
		{Options{Listen: "127.0.0.1:0", TLS: serving, Consul: plain, GRPC: GRPCOptions{Listen: ":0", PlainText: true}}, "--grpc-listen :0 is not a loopback address"},
	} {
		c.Files, c.Logger = new(reload.Watcher), hclog.NewNullLogger()
		_, err := Open(c.Options)
		test.ErrorContains(t, err, c.refusal)
	}
}

func TestConsulsGRPCAddress(t *testing.T) {
	for _, c := range []struct{ variable, http, want string }{
		{"", "http://127.0.0.1:8500", "http://127.0.0.1:8502"},
		{"", "https://[::1]:8501", "https://[::1]:8503"},
		{"consul:9502", "https://127.0.0.1:8501", "http://consul:9502"},
		{"https://consul:9503/", "http://127.0.0.1:8500", "https://consul:9503"},
		{"unix:///run/grpc.sock", "http://127.0.0.1:8500", "unix:///run/grpc.sock"},
	} {
		got, err := grpcAgent(c.variable, consulAt(t, c.http))
		must.NoError(t, err)
		test.Eq(t, c.want, got.String())
	}
	for _, bad := range []string{"consul", "tcp://consul:8502", "https://consul:8503/path", "unix://", "https://user:secret@consul:8503"} {
		_, err := grpcAgent(bad, agent{})
		test.ErrorContains(t, err, "CONSUL_GRPC_ADDR must be")
	}
}
