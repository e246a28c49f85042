package main

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/consulhook/consulhook/internal/request"
)

// tuneRuntime sets Go up for the proxy, except where the operator has.
func tuneRuntime(ctx context.Context) {
	if os.Getenv("GOMAXPROCS") == "" {
		// A request passes through several goroutines, and waking a thread for each costs more than their work.
		runtime.GOMAXPROCS(1)
	}
	if os.Getenv("GOGC") == "" {
		go limitGarbage(ctx)
	}
}

func limitGarbage(ctx context.Context) {
	inUse := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	for request.Sleep(ctx, 250*time.Millisecond) == nil {
		metrics.Read(inUse)
		debug.SetGCPercent(garbagePercent(int(inUse[0].Value.Uint64() + inUse[1].Value.Uint64())))
	}
}

// garbagePercent lets a small proxy grow to 16 MiB between collections, and a larger one by 4 MiB
// or 5%. Go's default would double the memory of many idle connections, and a fixed low
// percentage would have a small proxy collect all through an allocation's start.
func garbagePercent(inUse int) int {
	const smallHeap, leastGarbage, leastPercent, mostPercent = 16 << 20, 4 << 20, 5, 400
	garbage := max(smallHeap-inUse, leastGarbage)
	return min(max(garbage/max(1, inUse/100), leastPercent), mostPercent)
}
