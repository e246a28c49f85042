package doctor

import (
	"testing"
	"time"

	"github.com/shoenig/test"
)

func TestTheAdvisedTimeoutOutlastsTheProxysBudget(t *testing.T) {
	test.Eq(t, Proxy, proxyTimeout("a", 2*time.Minute, time.Minute).Code)
	test.StrContains(t, proxyTimeout("a", time.Minute, time.Minute).Fix, `"2m"`)
	test.StrContains(t, proxyTimeout("a", 2*time.Minute, 5*time.Minute).Fix, `"6m"`)
}

func TestAddressesThatOnlyTheirOwnHostReaches(t *testing.T) {
	for address, want := range map[string]bool{
		"127.0.0.1:8500": true, "https://localhost:8501": true, "[::1]:8500": true, "unix:///run/consul.sock": true, "0.0.0.0:8500": true,
		"192.0.2.1:8500": false, "https://consul.example": false,
	} {
		test.Eq(t, want, isLoopback(address), test.Sprint(address))
	}
}
