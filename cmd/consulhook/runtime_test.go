package main

import (
	"testing"

	"github.com/shoenig/test/must"
)

func TestProxyUsesOneCoreUnlessToldOtherwise(t *testing.T) {
	t.Parallel()
	for setting, want := range map[string]string{"": "1", "3": "3"} {
		r := startLoneProxy(t, "", "unix://no-consul", "GOMAXPROCS="+setting)
		_, page := r.page(t, "/metrics")
		must.StrContains(t, page, "\ngo_sched_gomaxprocs_threads "+want+"\n")
	}
}
