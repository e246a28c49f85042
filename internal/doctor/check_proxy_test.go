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
