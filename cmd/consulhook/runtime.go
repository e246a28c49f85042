package main

import (
	"os"
	"runtime"
)

// useOneCore applies unless the operator has chosen. A request passes through
// several goroutines, and waking a thread for each costs more than their work.
func useOneCore() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(1)
	}
}
