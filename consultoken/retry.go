package consultoken

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// newBackoff waits for about 40% of the time that a fault has lasted, with jitter.
func newBackoff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval:     50 * time.Millisecond,
		RandomizationFactor: 0.5,
		Multiplier:          1.4,
		MaxInterval:         20 * time.Second,
	}
}

// retry repeats try while its error is temporary. When ctx ends, it returns the
// last error that the end did not cause, which says more than "cancelled".
func retry(ctx context.Context, try func() error) error {
	var last error
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		err := try()
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if err != nil && !temporary(err) {
			last = err
			return struct{}{}, backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(newBackoff()), backoff.WithMaxElapsedTime(0))
	if err != nil {
		return last
	}
	return nil
}
