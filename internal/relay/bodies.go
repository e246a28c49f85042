package relay

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// smallBody is what any request may hold in memory. A login is a fifth of that.
	smallBody = 8 << 10
	// largeBody is the most that is held. A larger body, such as a snapshot, is streamed.
	largeBody = 1 << 20
	// sharedBodies is the memory for all bodies that are not small. It also limits the streamed ones to 8.
	sharedBodies = 8 * largeBody
	// bodyWait is the time for a body that is held, and for each read of one that is streamed.
	bodyWait = 10 * time.Second
)

var errNoRoom = errors.New("too many large requests are under way")

// limitBodies passes a request on only once its body is whole, so that an
// unfinished one takes neither unbounded memory nor one of Consul's connections.
// A small body, or one of Nomad's, never waits for another.
func limitBodies(fromNode func(*http.Request) bool, next http.Handler) http.Handler {
	shared := semaphore.NewWeighted(sharedBodies)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength == 0 {
			next.ServeHTTP(w, r)
			return
		}
		deadline, conn := time.Now().Add(bodyWait), http.NewResponseController(w)
		// The server lifts this at the end of the body.
		_ = conn.SetReadDeadline(deadline)
		var reserved int64
		defer func() { shared.Release(reserved) }()
		body, err := holdBody(r, conn, func(size int64) error {
			if fromNode(r) {
				return nil
			}
			ctx, cancel := context.WithDeadline(r.Context(), deadline)
			defer cancel()
			if shared.Acquire(ctx, size) != nil {
				return errNoRoom
			}
			reserved = size
			return nil
		})
		if err != nil {
			refuseBody(w, err)
			return
		}
		// The server needs its own request to keep its own body.
		r = r.WithContext(r.Context())
		r.Body = io.NopCloser(body)
		next.ServeHTTP(w, r)
	})
}

// holdBody calls reserve at most once, before it takes more memory than smallBody.
func holdBody(r *http.Request, conn *http.ResponseController, reserve func(size int64) error) (io.Reader, error) {
	rest := &steadyBody{body: r.Body, conn: conn}
	if r.ContentLength > largeBody {
		return rest, reserve(largeBody)
	}
	if r.ContentLength > 0 {
		if r.ContentLength > smallBody {
			if err := reserve(r.ContentLength); err != nil {
				return nil, err
			}
		}
		whole := make([]byte, r.ContentLength)
		_, err := io.ReadFull(r.Body, whole)
		return bytes.NewReader(whole), err
	}
	start, err := io.ReadAll(io.LimitReader(r.Body, smallBody))
	if err != nil || len(start) < smallBody {
		return bytes.NewReader(start), err
	}
	if err := reserve(largeBody); err != nil {
		return nil, err
	}
	held := bytes.NewBuffer(append(make([]byte, 0, largeBody+bytes.MinRead), start...))
	if _, err := held.ReadFrom(io.LimitReader(r.Body, largeBody-smallBody)); err != nil || held.Len() < largeBody {
		return held, err
	}
	return io.MultiReader(held, rest), nil
}

func refuseBody(w http.ResponseWriter, err error) {
	w.Header().Set("Connection", "close")
	switch {
	case errors.Is(err, errNoRoom):
		http.Error(w, "consulhook: "+err.Error(), http.StatusTooManyRequests)
	case errors.Is(err, os.ErrDeadlineExceeded):
		http.Error(w, "consulhook: the request's body did not arrive within "+bodyWait.String(), http.StatusRequestTimeout)
	default:
		http.Error(w, "consulhook: reading the request: "+err.Error(), http.StatusBadRequest)
	}
}

// steadyBody may take any time, as long as it keeps coming.
type steadyBody struct {
	body io.Reader
	conn *http.ResponseController
	err  error
}

func (b *steadyBody) Read(p []byte) (n int, _ error) {
	// A deadline after the end would cut the wait for the answer short.
	if b.err != nil {
		return 0, b.err
	}
	_ = b.conn.SetReadDeadline(time.Now().Add(bodyWait))
	n, b.err = b.body.Read(p)
	if errors.Is(b.err, io.EOF) {
		_ = b.conn.SetReadDeadline(time.Time{})
	}
	return n, b.err
}
