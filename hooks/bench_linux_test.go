package hooks_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

const (
	tokensPerAlloc  = 10
	restoreVariable = "CONSULHOOK_BENCH_RESTORE"
	mebibyte        = 1 << 20
)

// BenchmarkLedger restores in a process of its own, whose peak memory is so the hook's.
func BenchmarkLedger(b *testing.B) {
	if consul, ledger, isChild := strings.Cut(os.Getenv(restoreVariable), " "); isChild {
		restoreAndReport(b, consul, ledger)
		return
	}
	r := newRig(b, rigOptions{})
	r.config.Logger = hclog.NewNullLogger()
	ledgers := map[int]string{}
	for _, tokens := range []int{1_000, 10_000} {
		r.config.LedgerPath += "-next"
		ledgers[tokens] = r.config.LedgerPath
		r.restart()
		var starting errgroup.Group
		starting.SetLimit(8)
		for range tokens / tokensPerAlloc {
			starting.Go(r.place(testutil.Group(testutil.NumberedServices(tokensPerAlloc))).Prerun)
		}
		must.NoError(b, starting.Wait())
	}
	must.NoError(b, r.node.Close())
	r.proxy.Inject(testutil.Match{}, testutil.Delay(addedLatency))

	times, peak := map[int]samples{}, 0.0
	for range 5 {
		for tokens, ledger := range ledgers {
			cmd := exec.Command(os.Args[0], "-test.run=^$", "-test.bench=^BenchmarkLedger$", "-test.benchtime=1x")
			cmd.Env = append(os.Environ(), restoreVariable+"="+r.proxy.Address+" "+ledger)
			output, err := cmd.CombinedOutput()
			must.NoError(b, err, must.Sprint(string(output)))
			var elapsed time.Duration
			var restored, peakKiB int
			_, report, _ := strings.Cut(string(output), "restored ")
			_, err = fmt.Sscan(report, &restored, &elapsed, &peakKiB)
			must.NoError(b, err)
			must.Eq(b, tokens, restored)
			times[tokens], peak = append(times[tokens], elapsed), max(peak, float64(peakKiB)/1024)
		}
	}
	must.Len(b, 11_000, r.proxy.Requests(logins))
	file, err := os.Stat(ledgers[10_000])
	must.NoError(b, err)
	ratio := times[10_000].ms() / times[1_000].ms()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(times[1_000].ms(), "ms/1000")
	b.ReportMetric(times[10_000].ms(), "ms/10000")
	b.ReportMetric(ratio, "x-the-time")
	b.ReportMetric(peak, "MiB-peak")
	b.ReportMetric(float64(file.Size())/mebibyte, "MiB-file")
	test.LessEq(b, 12, ratio)
	test.Less(b, 100, peak)
	test.Less(b, 100*mebibyte, file.Size())
}

// restoreAndReport opens the ledger and runs Prerun for 32 allocations at a time,
// each of which has Consul confirm its tokens.
func restoreAndReport(b *testing.B, consul, ledger string) {
	template, host, signer := testutil.Alloc(b, testutil.Group(testutil.NumberedServices(tokensPerAlloc))), testutil.Node(), testutil.NewMockSigner(b)
	var counting sync.Mutex
	restored, began := 0, time.Now()
	node, err := hooks.Open(hooks.Config{Clusters: map[string]hooks.Cluster{"default": {Config: &consulapi.Config{Address: consul}}}, LedgerPath: ledger})
	must.NoError(b, err)
	defer node.Close()
	var starting errgroup.Group
	starting.SetLimit(32)
	for _, id := range node.Allocations() {
		alloc := *template
		alloc.ID = id
		hook, err := node.NewHook(hooks.HookConfig{Alloc: &alloc, Node: host, Signer: signer, Publish: func(tokens []consultoken.Token) error {
			counting.Lock()
			defer counting.Unlock()
			restored += len(tokens)
			return nil
		}})
		must.NoError(b, err)
		starting.Go(hook.Prerun)
	}
	must.NoError(b, starting.Wait())
	elapsed := time.Since(began)

	status, err := os.ReadFile("/proc/self/status")
	must.NoError(b, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	fmt.Println("restored", restored, int64(elapsed), strings.Fields(peak)[0])
}
