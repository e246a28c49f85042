package doctor

import (
	"testing"

	"github.com/shoenig/test"
)

func TestTheAdvisedTimeoutOutlastsTheProxysBudget(t *testing.T) {
	for budget, want := range map[float64]string{60: NoFix, 120: `"3m"`, 300: `"6m"`} {
		f := soundFacts()
		f.probe.BudgetSeconds = budget
		test.StrContains(t, f.judgeProxy("a")[0].Fix, want)
	}
}

func TestAddressesThatOnlyTheirOwnHostReaches(t *testing.T) {
	for address, want := range map[string]bool{
		"127.0.0.1:8500": true, "https://localhost:8501": true, "[::1]:8500": true, "unix:///run/consul.sock": true, "0.0.0.0:8500": true,
		"192.0.2.1:8500": false, "https://consul.example": false,
	} {
		test.Eq(t, want, isLoopback(address), test.Sprint(address))
	}
}
