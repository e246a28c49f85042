package request

import (
	"testing"

	"github.com/shoenig/test"
)

func TestWhichAddressesLeadToThisMachine(t *testing.T) {
	t.Parallel()
	for address, want := range map[string]bool{
		"127.0.0.1:8500": true, "https://localhost:4646/ui": true, "http://[::1]:4646": true, "0.0.0.0:8500": true, "unix:///run/consul.sock": true,
		"203.0.113.99:8500": false, "https://consul.example:8501": false,
	} {
		test.Eq(t, want, IsLoopback(Host(address)), test.Sprint(address))
		test.Eq(t, want, IsThisMachine(Host(address)), test.Sprint(address))
	}
}
