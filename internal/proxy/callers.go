package proxy

import (
	"cmp"
	"net/http"
	"sync"
	"time"

	"github.com/consulhook/consulhook/internal/transport"
)

// callers knows whether Nomad is behind the proxy, from who makes the calls that are typical of it.
type callers struct {
	mu    sync.Mutex
	nomad bool
	// These are the first and the last call with an unknown token since Nomad's last.
	firstStranger, lastStranger time.Time
}

// Used reports whether Nomad has called the proxy since it started, or has allocations that it looks after.
func (p *Proxy) Used() bool {
	p.callers.mu.Lock()
	defer p.callers.mu.Unlock()
	return p.callers.nomad
}

// noteCaller is for Nomad's first call, which may be an idle client's only one, and for its sync.
func (p *Proxy) noteCaller(r *http.Request) {
	secret := transport.RequestToken(r)
	fromNomad := p.options.Upstream.IsNodeToken(secret)
	_, fromWorkload := p.tokens.Resolve(secret)
	c := &p.callers
	c.mu.Lock()
	defer c.mu.Unlock()
	c.nomad = c.nomad || fromNomad
	if fromNomad || time.Since(c.lastStranger) > missedSync {
		c.firstStranger, c.lastStranger = time.Time{}, time.Time{}
	}
	if !fromNomad && !fromWorkload {
		c.firstStranger, c.lastStranger = cmp.Or(c.firstStranger, time.Now()), time.Now()
	}
}

// missedSync is long enough for one of Nomad's syncs to have come.
const missedSync = syncEvery * 3 / 2

// onlyStrangers reports that someone keeps calling as Nomad does, but never with the node's token.
func (c *callers) onlyStrangers() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lastStranger.Sub(c.firstStranger) > missedSync && time.Since(c.lastStranger) < missedSync
}
