package relay

import (
	"net"
	"net/url"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

func consulAt(t *testing.T, address string) *upstream {
	t.Helper()
	parsed, err := url.Parse(address)
	must.NoError(t, err)
	return &upstream{url: parsed}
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
	plain, withCertificate := consulAt(t, "http://127.0.0.1:8500"), consulAt(t, "https://127.0.0.1:8501")
	withCertificate.showsCertificate = true
	for _, c := range []struct {
		address string
		files   TLSFiles
		consul  *upstream
		refusal string
	}{
		{"127.0.0.1:8500", TLSFiles{}, plain, "its own upstream"},
		{":0", TLSFiles{}, plain, "not a loopback address"},
		{"192.0.2.1:0", TLSFiles{}, plain, "not a loopback address"},
		{"127.0.0.1:0", TLSFiles{}, withCertificate, "its callers must show one too"},
		{"127.0.0.1:0", TLSFiles{Cert: "cert.pem", Key: "key.pem"}, withCertificate, "its callers must show one too"},
	} {
		_, err := listen(c.address, c.files, c.consul)
		test.ErrorContains(t, err, c.refusal)
	}
}
