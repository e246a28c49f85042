package request

import (
	"context"
	"encoding/json"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
)

var errLimited = api.StatusError{Code: http.StatusTooManyRequests}

func TestRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tries, waits int
		run := func(ctx context.Context, retry Retry, err error) error {
			tries, waits, retry.Waiting = 0, 0, func(error) { waits++ }
			return retry.Do(ctx, consultoken.Classify, func() error { tries++; return err })
		}
		began := time.Now()
		err := run(t.Context(), Retry{For: time.Minute, Flag: "--wait"}, errLimited)
		must.ErrorContains(t, err, "gave up after 1m0s (--wait)")
		must.ErrorIs(t, err, errLimited)
		must.Between(t, time.Minute, time.Since(began), 62*time.Second)
		must.Eq(t, 1, waits)

		must.ErrorIs(t, run(t.Context(), Retry{}, errLimited), errLimited)
		must.Eq(t, 1, tries)
		for _, final := range []error{nil, api.StatusError{Code: http.StatusForbidden}, json.Unmarshal([]byte("<html>"), new(int))} {
			must.True(t, run(t.Context(), Retry{For: time.Minute}, final) == final) //nolint:errorlint // It must come back unwrapped.
			must.Eq(t, 1, tries)
		}

		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		must.ErrorIs(t, run(ctx, Retry{For: time.Hour}, errLimited), context.Canceled)
	})
}

// load sends 5,000 requests, and returns how long that took and how many were refused.
func load(t *testing.T, allow func() bool) (took time.Duration, refused int64) {
	var pacer Pacer
	var refusals atomic.Int64
	began := time.Now()
	must.NoError(t, ForEach(t.Context(), make([]int, 5000), func(ctx context.Context, _ int) error {
		return Retry{For: 30 * time.Second}.Do(ctx, consultoken.Classify, func() error {
			return pacer.Do(ctx, consultoken.Classify, func() error {
				if time.Sleep(5 * time.Millisecond); allow() {
					return nil
				}
				refusals.Add(1)
				return errLimited
			})
		})
	}))
	return time.Since(began), refusals.Load()
}

func TestPacer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		free, _ := load(t, func() bool { return true })
		must.Less(t, time.Second, free)

		// At 100 a second, the requests need 50 s.
		took, refused := load(t, rate.NewLimiter(100, 100).Allow)
		must.Less(t, 65*time.Second, took)
		must.Less(t, 1250, refused)

		var count atomic.Int64
		took, _ = load(t, func() bool { return count.Add(1)%1000 != 0 })
		must.Less(t, 3*free, took)
		t.Log(free, refused, took)
	})
}
