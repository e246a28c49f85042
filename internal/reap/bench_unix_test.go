//go:build unix

package reap

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/testutil"
)

// BenchmarkReapMatching measures the CPU time from Nomad's allocations and Consul's
// tokens to the verdicts and the counts. It leaves out the requests that fetch them.
func BenchmarkReapMatching(b *testing.B) {
	few, many := newStockCluster(b, 500), newStockCluster(b, 5000)
	for b.Loop() {
		var small, large []time.Duration
		for range 9 {
			// Ten small rounds make as much garbage as one large one.
			small, large = append(small, few.cpuTime(b, 10)), append(large, many.cpuTime(b, 1))
		}
		slices.Sort(small)
		slices.Sort(large)
		growth := large[4].Seconds() / small[4].Seconds()
		b.Logf("1,000 tokens and 500 allocations: %s; 10,000 and 5,000: %s", small[4], large[4])
		b.ReportMetric(growth, "x-a-tenth")
		b.ReportMetric(0, "ns/op")
		test.LessEq(b, 12, growth, test.Sprint("times the CPU time for a tenth"))
	}
}

type stockCluster struct {
	allocs []*api.Allocation
	consul.Inventory
}

// newStockCluster gives each allocation an interpolated service name, and two
// tokens. Of every four tokens, two are in use, one is old, and one has a name that nothing asks for.
func newStockCluster(b *testing.B, allocs int) (c stockCluster) {
	now := time.Now()
	for i := range allocs {
		form := [][2]string{
			{"api#-${NOMAD_META_env}", "api#-prod"}, {"db#-${meta.rack}", "db#-r1"}, {"${node.datacenter}-web#", "dc1-web#"},
			{"${meta.rack}-job#-${node.class}", "r1-job#-big"}, {"shard-${meta.rack}", "shard-#"},
		}[i%5]
		written, sent := strings.ReplaceAll(form[0], "#", fmt.Sprint(i)), strings.ReplaceAll(form[1], "#", fmt.Sprint(i))
		group := testutil.Group(testutil.Services(written), testutil.Task("server"))
		group.Meta = map[string]string{"env": "prod"}
		alloc := testutil.Alloc(b, group)
		alloc.ID, alloc.NodeID, alloc.CreateTime = uuid.NewString(), fmt.Sprint(i/10), now.UnixNano()
		c.allocs = append(c.allocs, alloc)
		add := func(name string, created time.Time) {
			c.Tokens = append(c.Tokens, consul.Token{AccessorID: uuid.NewString(), Created: created, Stamp: consultoken.Stamp{RequestedBy: name}})
		}
		if add(servicePrefix+sent, now); i%2 == 0 {
			add(taskPrefix+"server", now.Add(-time.Hour))
		} else {
			add(fmt.Sprint(servicePrefix, "gone", i), now)
		}
	}
	return c
}

func (c stockCluster) cpuTime(b *testing.B, rounds int) time.Duration {
	used := func() time.Duration {
		var usage syscall.Rusage
		must.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	runtime.GC()
	before := used()
	for range rounds {
		asks := map[allocation][]ask{}
		for _, alloc := range c.allocs {
			asks[allocation{ID: alloc.ID, NodeID: alloc.NodeID, CreateTime: alloc.CreateTime}] = asksOf(alloc, nil)
		}
		e := evidence{soleCluster: true, margin: 10 * time.Minute, names: newNameIndex(asks)}
		e.methods = map[string]*judgedMethod{"": {authMethod: &authMethod{}, trust: trustsOnlyOurs}}
		things, _ := e.judge(c.Inventory)
		must.Len(b, len(c.allocs), slices.DeleteFunc(things, (*thing).dead))
	}
	return (used() - before) / time.Duration(rounds)
}
