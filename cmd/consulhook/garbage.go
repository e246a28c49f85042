package main

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/consulhook/consulhook/internal/request"
)

// limitGarbage has Go collect after about 4 MiB of garbage, or 5% of the memory in use if that is
// more. Go's default would double the memory of a proxy's many idle connections, and a fixed low
// percentage would collect all the time in a proxy that has few.
func limitGarbage(ctx context.Context) {
	const garbage, leastPercent, mostPercent = 4 << 20, 5, 200
	inUse := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	for request.Sleep(ctx, 250*time.Millisecond) == nil {
		metrics.Read(inUse)
		percent := 100 * garbage / max(1, inUse[0].Value.Uint64()+inUse[1].Value.Uint64())
		debug.SetGCPercent(int(min(max(percent, leastPercent), mostPercent)))
	}
}
