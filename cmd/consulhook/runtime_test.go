package main

import (
	"testing"

	"github.com/shoenig/test/must"
)

func TestGarbagePercent(t *testing.T) {
	t.Parallel()
	for inUseMiB, want := range map[int]int{0: 400, 2: 400, 8: 100, 12: 33, 40: 10, 80: 5, 1000: 5} {
		must.Eq(t, want, garbagePercent(inUseMiB<<20), must.Sprintf("with %d MiB in use", inUseMiB))
	}
}

func TestProxyUsesOneCoreUnlessToldOtherwise(t *testing.T) {
	t.Parallel()
	for setting, want := range map[string]string{"": "1", "3": "3"} {
		r := startLoneProxy(t, "", "unix://no-consul", "GOMAXPROCS="+setting)
		_, page := r.page(t, "/metrics")
		must.StrContains(t, page, "\ngo_sched_gomaxprocs_threads "+want+"\n")
	}
}
