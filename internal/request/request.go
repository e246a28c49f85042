// Package request holds what asking Consul and asking Nomad have in common:
// retries, pacing, and running many requests at a time.
package request

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
)

// MaxInFlight is how many requests a command sends to one system at a time.
const MaxInFlight = 32

// Retry says how long to repeat a request whose error is temporary. The zero
// value tries once.
type Retry struct {
	For time.Duration
	// Flag, if set, is the command-line flag that sets For. The error names it.
	Flag string
	// Waiting, if set, is called with a request's first temporary error.
	Waiting func(error)
}

// Do repeats try while classify finds its error temporary.
func (r Retry) Do(ctx context.Context, classify func(error) consultoken.Cause, try func() error) error {
	pauses := backoff.ExponentialBackOff{InitialInterval: 50 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 1.5, MaxInterval: time.Second}
	deadline := time.Now().Add(r.For)
	for first := true; ; first = false {
		err := try()
		switch {
		case r.For <= 0 || ctx.Err() != nil || !classify(err).Temporary():
			return err
		case time.Now().After(deadline) && r.Flag != "":
			return fmt.Errorf("gave up after %s (%s): %w", r.For, r.Flag, err)
		case time.Now().After(deadline):
			return fmt.Errorf("gave up after %s: %w", r.For, err)
		case first && r.Waiting != nil:
			r.Waiting(err)
		}
		if ended := Sleep(ctx, pauses.NextBackOff()); ended != nil {
			return fmt.Errorf("%w while waiting to try again: %w", ended, err)
		}
	}
}

// NoConnection reports whether a request failed because no connection could be made.
func NoConnection(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "dial"
}

// WithoutPassword returns an address without its user name and password. It does
// not parse the address, since a message may be about one that does not parse.
func WithoutPassword(address string) string {
	scheme, rest, _ := strings.Cut(address, "://")
	if at := strings.LastIndex(rest, "@"); at >= 0 && scheme != "unix" {
		return scheme + "://" + rest[at+1:]
	}
	return address
}

// Sleep waits, and returns an error only if ctx has ended.
func Sleep(ctx context.Context, wait time.Duration) error {
	if wait > 0 {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// ForEach calls do for up to [MaxInFlight] items at a time, and stops at the first error.
func ForEach[T any](ctx context.Context, items []T, do func(context.Context, T) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(MaxInFlight)
	for _, item := range items {
		if running.Err() != nil {
			break
		}
		group.Go(func() error { return do(running, item) })
	}
	// Work that was skipped must never be taken for work that was done.
	return cmp.Or(group.Wait(), context.Cause(ctx))
}
