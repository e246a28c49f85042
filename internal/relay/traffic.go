package relay

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	// loginGap is longer than the time between two of an allocation's logins.
	loginGap = 500 * time.Millisecond
	// watchWait is how long a stop waits for blocking reads, and requestWait for other requests.
	watchWait   = 5 * time.Second
	requestWait = 20 * time.Second
)

// traffic counts what a stop should not cut off.
type traffic struct {
	logins, watches atomic.Int64
}

// beginLogin counts a login until loginGap after its end, since Nomad sends an
// allocation's logins one by one, and fails the allocation if one is refused.
func (t *traffic) beginLogin() (end func()) {
	t.logins.Add(1)
	return func() { time.AfterFunc(loginGap, func() { t.logins.Add(-1) }) }
}

// count counts logins, blocking reads and streams. It cancels the last two when
// ctx ends, since they can last for minutes, and their callers ask again.
func (t *traffic) count(ctx context.Context, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost && r.URL.Path == "/v1/acl/login" {
			defer t.beginLogin()()
		}
		if query := r.URL.Query(); r.Method == http.MethodGet && (query.Has("index") || query.Has("hash") || r.URL.Path == "/v1/agent/monitor") {
			t.watches.Add(1)
			defer t.watches.Add(-1)
			watch, cancel := context.WithCancel(r.Context())
			defer cancel()
			defer context.AfterFunc(ctx, cancel)()
			r = r.WithContext(watch)
		}
		next.ServeHTTP(w, r)
	})
}

// awaitLull waits for a good moment to stop listening.
func (t *traffic) awaitLull(budget time.Duration) {
	began := time.Now()
	for t.logins.Load() > 0 && time.Since(began) < budget+watchWait || t.watches.Load() > 0 && time.Since(began) < watchWait {
		time.Sleep(20 * time.Millisecond)
	}
}
