// Package testutil tests code against real Consul and Nomad programs. It has a
// mock signer, allocation builders, both servers in one call each, and a proxy
// that injects faults.
//
// The programs are found through CONSUL_BIN and NOMAD_BIN, then PATH. A missing
// one fails the test. With -short, a test that needs one is skipped. Everything
// listens on loopback, and ends with the test.
package testutil

import (
	"bytes"
	"sync"
	"testing"
	"time"
)

// Eventually polls until check returns nil, and fails the test with its last
// error if that takes 90 s. The limit is generous because it only ends failures.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	if err := poll(90*time.Second, check); err != nil {
		t.Fatalf("the condition never held: %v", err)
	}
}

func poll(limit time.Duration, check func() error) error {
	deadline := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err := check(); err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

// Buffer collects output, and may be read while it is written.
type Buffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}
