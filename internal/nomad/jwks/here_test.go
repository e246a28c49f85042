package jwks

import (
	"testing"

	"github.com/shoenig/test/must"
)

func TestURLsThatDependOnTheMachine(t *testing.T) {
	t.Parallel()
	for address, want := range map[string]bool{
		"http://localhost:4646/x": true, "https://127.0.0.2/x": true, "http://[::1]:4646": true, "http://0.0.0.0:4646": true,
		"https://Nomad.Service.Consul.:4646/x": true, "https://nomad.example/x": false, "http://192.0.2.1:4646": false, "": false,
	} {
		must.Eq(t, want, dependsOnMachine(address), must.Sprint(address))
	}
}
