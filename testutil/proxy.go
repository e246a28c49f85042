package testutil

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
)

// Proxy stands before a real Consul or Nomad, records requests and injects faults.
type Proxy struct {
	// Address is where it listens, as host:port.
	Address string

	server  *httptest.Server
	forward http.Handler
	// closing ends the requests that a fault holds.
	closing context.Context

	mu       sync.Mutex
	rules    []*Rule
	requests []Request
	open     map[net.Conn]bool
	accepted int
	down     bool
}

// Request is a request that reached the proxy.
type Request struct {
	Method, Path string
	Query        url.Values
	// Token is the Consul or Nomad token in its headers.
	Token string
	Body  string
	// AnswerBytes is how much of the answer's body has been sent so far.
	AnswerBytes int
	// Ended is zero while the request is under way.
	Began, Ended time.Time
}

// Match selects requests. The zero value selects all.
type Match struct {
	Method string
	// Path selects the paths that begin with it.
	Path string
	// Contains selects requests with this text in the path, query, token or body.
	Contains string
	// Skip lets that many selected requests pass first.
	Skip int
	// Times limits how many are hit; 0 is no limit.
	Times int
}

func (m Match) selects(r Request) bool {
	return (m.Method == "" || m.Method == r.Method) && strings.HasPrefix(r.Path, m.Path) &&
		strings.Contains(strings.Join([]string{r.Path, r.Query.Encode(), r.Token, r.Body}, "\n"), m.Contains)
}

// Fault handles a request in the server's place. The next handler is the
// following fault, or else the real server.
type Fault func(w http.ResponseWriter, r *http.Request, next http.Handler)

// Rule is an injected fault.
type Rule struct {
	proxy      *Proxy
	match      Match
	fault      Fault
	seen, hits int
}

// StartProxy starts a proxy to a plain HTTP server at host:port or http://host:port.
func StartProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	// One upstream connection for each request in flight, as if there were no proxy.
	transport := &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}
	closing, beginClosing := context.WithCancel(context.Background())
	p := &Proxy{open: map[net.Conn]bool{}, closing: closing}
	p.forward = &httputil.ReverseProxy{
		Transport: transport,
		ErrorLog:  log.New(io.Discard, "", 0),
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: strings.TrimPrefix(target, "http://")})
			// Faults read and rewrite answers.
			r.Out.Header.Del("Accept-Encoding")
		},
	}
	p.server = httptest.NewUnstartedServer(http.HandlerFunc(p.serve))
	p.server.Config.ConnState = p.track
	p.server.Start()
	p.Address = p.server.Listener.Addr().String()
	t.Cleanup(func() {
		beginClosing()
		p.Down()
		p.server.Close()
		transport.CloseIdleConnections()
	})
	return p
}

// Config returns Consul client settings that go through the proxy.
func (p *Proxy) Config(token string) *api.Config {
	return &api.Config{Address: p.Address, Scheme: "http", Token: token}
}

// Inject applies a fault to the selected requests. Earlier rules act first.
func (p *Proxy) Inject(match Match, fault Fault) *Rule {
	p.mu.Lock()
	defer p.mu.Unlock()
	rule := &Rule{proxy: p, match: match, fault: fault}
	p.rules = append(p.rules, rule)
	return rule
}

// Hits returns how many requests the rule has hit.
func (r *Rule) Hits() int {
	r.proxy.mu.Lock()
	defer r.proxy.mu.Unlock()
	return r.hits
}

// Remove ends the fault for requests that have yet to arrive.
func (r *Rule) Remove() {
	r.proxy.mu.Lock()
	defer r.proxy.mu.Unlock()
	r.proxy.rules = slices.DeleteFunc(r.proxy.rules, func(other *Rule) bool { return other == r })
}

// Down drops every connection, and each new one, until [Proxy.Heal]. The port
// stays bound, so that nothing else can take it.
func (p *Proxy) Down() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down = true
	for conn := range p.open {
		reset(conn)
	}
}

// Up ends a [Proxy.Down].
func (p *Proxy) Up() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down = false
}

// Heal removes all rules, and ends a [Proxy.Down].
func (p *Proxy) Heal() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rules, p.down = nil, false
}

// Requests returns the selected requests so far, in order of arrival.
func (p *Proxy) Requests(match Match) []Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.requests), func(r Request) bool { return !match.selects(r) })
}

// Connections returns how many connections were made to the proxy, in all.
func (p *Proxy) Connections() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.accepted
}

func (p *Proxy) track(conn net.Conn, state http.ConnState) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch state {
	case http.StateNew:
		p.open[conn] = true
		if p.accepted++; p.down {
			reset(conn)
		}
	case http.StateClosed, http.StateHijacked:
		delete(p.open, conn)
	default:
	}
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	began := time.Now()
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	// A write that has arrived takes effect even if its sender leaves.
	ctx, cancel := context.WithCancel(p.closing)
	defer cancel()
	if r.Method == http.MethodGet {
		defer context.AfterFunc(r.Context(), cancel)()
	}
	index, handler := p.admit(Request{
		Method: r.Method, Path: r.URL.Path, Query: r.URL.Query(), Body: string(body), Began: began,
		Token: r.Header.Get("X-Consul-Token") + r.Header.Get("X-Nomad-Token"),
	})
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.requests[index].Ended = time.Now()
	}()
	handler.ServeHTTP(countingWriter{w, p, index}, r.WithContext(ctx))
}

// countingWriter adds what is written to a request's AnswerBytes.
type countingWriter struct {
	http.ResponseWriter
	proxy *Proxy
	index int
}

func (w countingWriter) Write(body []byte) (int, error) {
	w.proxy.mu.Lock()
	w.proxy.requests[w.index].AnswerBytes += len(body)
	w.proxy.mu.Unlock()
	return w.ResponseWriter.Write(body)
}

// Unwrap lets [http.ResponseController] flush and hijack.
func (w countingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// admit records a request, and chains the faults that it is due.
func (p *Proxy) admit(request Request) (index int, handler http.Handler) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requests = append(p.requests, request)
	handler = p.forward
	for _, rule := range slices.Backward(p.rules) {
		if !rule.match.selects(request) {
			continue
		}
		if rule.seen++; rule.seen <= rule.match.Skip || rule.match.Times > 0 && rule.hits >= rule.match.Times {
			continue
		}
		rule.hits++
		next := handler
		handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { rule.fault(w, r, next) })
	}
	return len(p.requests) - 1, handler
}

func reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
