package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/internal/reap"
	"github.com/consulhook/consulhook/testutil"
)

const (
	reapLiveTokens = 10
	reapFewDead    = 2_000
	reapManyDead   = 20_000
)

// BenchmarkReap times the real command against a serial loop of deletes. Each
// dead token has an allocation of its own that Nomad has forgotten, which is the
// worst case: the command asks Nomad for each, at both looks.
func BenchmarkReap(b *testing.B) {
	c := startReapCluster(b)
	for _, proxy := range []*testutil.Proxy{c.toConsul, c.toNomad} {
		proxy.Inject(testutil.Match{}, testutil.Delay(5*time.Millisecond))
	}
	for range reapLiveTokens {
		c.logins.Stamped(b, c.live.ID, c.live.NodeID)
	}
	for b.Loop() {
		few, _ := c.timeReap(b, reapFewDead)
		many, mebibytes := c.timeReap(b, reapManyDead)
		serial := c.timeSerialLoop(b, reapManyDead)
		speedup, growth := serial.Seconds()/many.Seconds(), many.Seconds()/few.Seconds()
		b.Logf("2,000: %.1f s; 20,000: %.1f s and %.0f MiB; serial loop: %.1f s", few.Seconds(), many.Seconds(), mebibytes, serial.Seconds())
		b.ReportMetric(speedup, "x-serial")
		b.ReportMetric(growth, "x-2000")
		b.ReportMetric(mebibytes, "peak-MiB")
		b.ReportMetric(0, "ns/op")
		test.GreaterEq(b, 3, speedup, test.Sprint("times as fast as the serial loop"))
		test.LessEq(b, 12, growth, test.Sprint("times the time for 2,000"))
		test.Less(b, 200, mebibytes, test.Sprint("MiB at the peak"))
	}
}

func (c *reapCluster) makeDead(b *testing.B, count int) []string {
	accessors := make([]string, count)
	var logins errgroup.Group
	logins.SetLimit(32)
	for i := range accessors {
		logins.Go(func() error {
			token, err := c.logins.Login(map[string]string{
				"requested_by": "nomad_service_web", "alloc_id": uuid.NewString(), "node_id": c.nomad.NodeID, "key_id": uuid.NewString(),
				"job_id": "shop", "namespace": "default", "region": "global", "identity": "consul-service_web-http",
			})
			if err == nil {
				accessors[i] = token.AccessorID
			}
			return err
		})
	}
	must.NoError(b, logins.Wait())
	return accessors
}

func (c *reapCluster) mustHoldOnlyTheLive(b *testing.B) {
	must.Eq(b, reapLiveTokens, len(c.consul.LoginTokens(b)))
	must.Len(b, reapLiveTokens, c.consul.TokensOf(b, c.live.ID))
}

var reapPeakMemory = regexp.MustCompile(`VmHWM:\s+(\d+) kB`)

func (c *reapCluster) timeReap(b *testing.B, dead int) (took time.Duration, mebibytes float64) {
	c.makeDead(b, dead)
	began := time.Now()
	p := start(b, c.env(), "reap", "--apply", "--grace", "0s", "--max-deletes", "0", "--rate", "0", "--json")
	// The peak that wait(2) gives would include this process's, which the child starts out as.
	for ; p.running(); time.Sleep(10 * time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid))
		if match := reapPeakMemory.FindSubmatch(status); match != nil {
			kibibytes, err := strconv.ParseFloat(string(match[1]), 64)
			must.NoError(b, err)
			mebibytes = kibibytes / 1024
		}
	}
	took = time.Since(began)
	must.Zero(b, p.ProcessState.ExitCode(), must.Sprint(p.stderr.String()))
	must.Positive(b, mebibytes)
	var report reap.Report
	must.NoError(b, json.Unmarshal([]byte(p.stdout.String()), &report))
	must.Eq(b, dead, report.Summary[reap.Removed])
	c.mustHoldOnlyTheLive(b)
	return took, mebibytes
}

// timeSerialLoop is handed the dead tokens, and so lists and checks nothing.
func (c *reapCluster) timeSerialLoop(b *testing.B, dead int) time.Duration {
	accessors := c.makeDead(b, dead)
	client, err := consulapi.NewClient(c.toConsul.Config(c.consulToken))
	must.NoError(b, err)
	began := time.Now()
	for _, accessor := range accessors {
		_, err := client.ACL().TokenDelete(accessor, nil)
		must.NoError(b, err)
	}
	took := time.Since(began)
	c.mustHoldOnlyTheLive(b)
	return took
}
