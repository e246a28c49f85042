package relay

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// loginGap is longer than the time between two of an allocation's logins.
	loginGap = 500 * time.Millisecond
	// requestWait is how long a stop waits for requests while it still listens, and lastWait how long after that.
	requestWait = stockTimeout
	lastWait    = 2 * time.Second
	// flushWait lets the server send the answers that are ready.
	flushWait = 100 * time.Millisecond
	// rereadsAtOnce keeps a stop well within Consul's limit on connections.
	rereadsAtOnce = 8
)

// traffic knows what a stop must not cut off.
type traffic struct {
	// portStaysOpen says that systemd holds the socket, so that callers wait for the next proxy.
	portStaysOpen bool
	stopping      atomic.Bool

	// earlier counts the requests that began before the stop, and last those that are answered after the listener closes.
	// blocked counts the blocking reads that have no answer yet.
	logins, earlier, last, blocked atomic.Int64
	// fresh maps each connection whose first request is not in yet to the time when it came.
	fresh sync.Map

	// waitsOver ends when blocking reads are to be answered.
	waitsOver context.Context
	endWaits  context.CancelFunc
	rereads   *semaphore.Weighted
	// closed is closed with the listener.
	closed chan struct{}
}

func newTraffic() *traffic {
	t := &traffic{rereads: semaphore.NewWeighted(rereadsAtOnce), closed: make(chan struct{})}
	t.waitsOver, t.endWaits = context.WithCancel(context.Background())
	return t
}

type connKey struct{}

// attach makes the server count its traffic. Its requests go through readBody to the handler.
func (t *traffic) attach(server *http.Server, readBody func(http.Handler) http.Handler, handler http.Handler) {
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		t.fresh.Store(conn, time.Now())
		return context.WithValue(ctx, connKey{}, conn)
	}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateClosed {
			t.fresh.Delete(conn)
		}
	}
	// A request that is still being sent counts for less, so that it cannot hold a stop up for long.
	whole := readBody(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case isLogin(r):
			t.logins.Add(1)
			defer t.endLogin()
		case isBlockingRead(r) || t.stopping.Load() && !isStream(r):
			t.last.Add(1)
			defer t.last.Add(-1)
		}
		t.fresh.Delete(r.Context().Value(connKey{}))
		handler.ServeHTTP(w, r)
	}))
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !t.stopping.Load() && !isStream(r) && !isBlockingRead(r) {
			t.earlier.Add(1)
			defer t.earlier.Add(-1)
		}
		whole.ServeHTTP(w, r)
	})
}

// endLogin counts a login a little longer if the port would close, since Nomad sends
// an allocation's logins one by one, and fails the allocation if one is refused.
func (t *traffic) endLogin() {
	if t.portStaysOpen {
		t.logins.Add(-1)
		return
	}
	time.AfterFunc(loginGap, func() { t.logins.Add(-1) })
}

// drain does all its long waiting while it still listens. It cannot leave the
// rest to Shutdown, which drops a connection whose request it has not read yet:
// each of Nomad's logins comes on a new connection.
func (t *traffic) drain(server *http.Server, listener net.Listener, loginBudget time.Duration) {
	t.stopping.Store(true)
	server.SetKeepAlivesEnabled(false)
	began := time.Now()
	loginsEnd := began.Add(loginBudget + requestWait)
	await(began.Add(requestWait), func() bool { return t.earlier.Load() == 0 && !t.hasFresh(began) })
	await(loginsEnd, isZero(&t.logins))
	t.endWaits()
	await(time.Now().Add(lastWait), isZero(&t.blocked))
	await(loginsEnd, isZero(&t.logins))

	_ = listener.Close()
	close(t.closed)
	await(time.Now().Add(lastWait), func() bool { return !t.hasFresh(time.Now()) && t.last.Load() == 0 })
	await(time.Now().Add(loginBudget+requestWait), isZero(&t.logins))
	ctx, cancel := context.WithTimeout(context.Background(), flushWait)
	defer cancel()
	_ = server.Shutdown(ctx) // What is left is silent, stalled or endless.
}

// hasFresh reports whether a connection that came before that time may be about to bring a request.
func (t *traffic) hasFresh(before time.Time) bool {
	for _, value := range t.fresh.Range {
		if came := value.(time.Time); came.Before(before) && time.Since(came) < lastWait {
			return true
		}
	}
	return false
}

func isZero(count *atomic.Int64) func() bool { return func() bool { return count.Load() == 0 } }

// await always pauses once, which lets the server count a connection that it has just accepted.
func await(deadline time.Time, done func() bool) {
	for {
		time.Sleep(5 * time.Millisecond)
		if done() || time.Now().After(deadline) {
			return
		}
	}
}

// blockingRead sends a blocking read on. At a stop it gives the answer of a wait
// that has run out, since Nomad counts a template's errors towards killing its task.
func (t *traffic) blockingRead(r *http.Request, next http.RoundTripper) (*http.Response, error) {
	t.blocked.Add(1)
	waiting, cancel := context.WithCancel(r.Context())
	keep := context.AfterFunc(t.waitsOver, cancel)
	response, err := next.RoundTrip(r.WithContext(waiting))
	if keep() {
		t.blocked.Add(-1)
		return response, err
	}
	if err == nil {
		_ = response.Body.Close()
	}
	response, err = t.reread(r, next)
	t.blocked.Add(-1)
	// The caller asks again at once, and that is for the next proxy.
	select {
	case <-t.closed:
	case <-r.Context().Done():
	}
	return response, err
}

// reread asks for the present state, and frees the connection for the next read.
func (t *traffic) reread(r *http.Request, next http.RoundTripper) (*http.Response, error) {
	if err := t.rereads.Acquire(r.Context(), 1); err != nil {
		return nil, err
	}
	defer t.rereads.Release(1)
	r = r.Clone(r.Context())
	query := r.URL.Query()
	for _, name := range []string{"index", "hash", "wait"} {
		query.Del(name)
	}
	r.URL.RawQuery = query.Encode()
	for deadline := time.Now().Add(lastWait / 2); ; time.Sleep(20 * time.Millisecond) {
		response, err := next.RoundTrip(r)
		if err != nil {
			return nil, err
		}
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if err != nil {
			return nil, err
		}
		// Consul may still be counting the connections of the reads that were just cancelled.
		if response.StatusCode != http.StatusTooManyRequests || time.Now().After(deadline) {
			response.Body = io.NopCloser(bytes.NewReader(body))
			return response, nil
		}
	}
}
