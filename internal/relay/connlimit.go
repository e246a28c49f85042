package relay

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// keepRefusals lets a caller hear the 429 of a Consul that is at its limit on
// connections. Consul sends it as soon as it is dialled, and hangs up. Go's client
// takes an answer before the request, or a failed write, for a broken connection.
func keepRefusals(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		used := make(chan struct{})
		return &refusableConn{Conn: conn, used: used, use: sync.OnceFunc(func() { close(used) })}, nil
	}
}

type refusableConn struct {
	net.Conn
	// used is closed by use, at the first Write or at Close.
	used chan struct{}
	use  func()
	// heard says that Consul has sent something, and admitted that it began with no refusal.
	heard    bool
	admitted atomic.Bool
}

func (c *refusableConn) Read(p []byte) (int, error) {
	if c.heard {
		return c.Conn.Read(p)
	}
	<-c.used
	n, err := c.Conn.Read(p)
	c.heard = true
	c.admitted.Store(n > 0 && !bytes.HasPrefix(p[:n], []byte("HTTP/1.1 429")))
	return n, err
}

func (c *refusableConn) Write(p []byte) (int, error) {
	c.use()
	n, err := c.Conn.Write(p)
	if err != nil && !c.admitted.Load() {
		return len(p), nil // Read gives the refusal, or else the error.
	}
	return n, err
}

func (c *refusableConn) Close() error {
	c.use()
	return c.Conn.Close()
}
