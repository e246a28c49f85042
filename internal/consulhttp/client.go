// Package consulhttp is a Consul client with pooled connections, a limit on
// requests in flight, and errors that hold no secret.
package consulhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/redact"
)

// Timeout ends each request. It outlasts the 7 s for which Consul holds a request
// during an election. Giving up on a login sooner would only orphan its token.
const Timeout = 20 * time.Second

// Client asks one Consul agent. It is safe for concurrent use.
type Client struct {
	api   *api.Client
	http  *http.Client
	token redact.Secret
	// queues each limit the requests in flight. A request takes a slot in each, in this order.
	queues []chan struct{}
}

// New returns a client that sends at most maxInFlight requests at a time.
// It takes the address, token and TLS settings from config, but not the timeout.
func New(config *api.Config, maxInFlight int) (*Client, error) {
	// NewClient fills in its argument: the token from a file, TLS, a Unix socket.
	resolved := *config
	if _, err := api.NewClient(&resolved); err != nil {
		return nil, fmt.Errorf("configuring the Consul client: %w", err)
	}
	transport := cmp.Or(resolved.HttpClient.Transport, http.DefaultTransport)
	if shared, ok := transport.(*http.Transport); ok {
		pooled := shared.Clone()
		pooled.DisableKeepAlives = false
		pooled.MaxConnsPerHost, pooled.MaxIdleConnsPerHost, pooled.MaxIdleConns = maxInFlight, maxInFlight, maxInFlight
		transport = pooled
	}
	resolved.HttpClient = &http.Client{
		Transport: transport,
		// A redirect would carry the token to an address that nobody configured.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	client, err := api.NewClient(&resolved)
	if err != nil {
		return nil, fmt.Errorf("configuring the Consul client: %w", err)
	}
	return &Client{client, resolved.HttpClient, redact.NewSecret(resolved.Token), []chan struct{}{make(chan struct{}, maxInFlight)}}, nil
}

// WithOwnQueue returns a client that shares c's slots. Its requests first wait
// among themselves, so that those of another never queue behind all of them.
func (c *Client) WithOwnQueue() *Client {
	own := *c
	own.queues = append([]chan struct{}{make(chan struct{}, cap(c.queues[0]))}, c.queues...)
	return &own
}

type sentKey struct{}

// Sent reports whether a request comes from a [Client].
func Sent(r *http.Request) bool { return r.Context().Value(sentKey{}) != nil }

// Do waits for a free slot and runs call, which should make one request with the
// context that it is given. It returns nil or an [*Error], which hides the
// client's token and the given secrets.
func (c *Client) Do(ctx context.Context, call func(context.Context, *api.Client) error, secrets ...redact.Secret) error {
	for _, queue := range c.queues {
		select {
		case queue <- struct{}{}:
			defer func() { <-queue }()
		case <-ctx.Done():
		}
	}
	if ctx.Err() != nil {
		return NewError(context.Cause(ctx))
	}
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, sentKey{}, true), Timeout)
	defer cancel()
	if err := call(ctx, c.api); err != nil {
		return NewError(err, append(secrets, c.token)...)
	}
	return nil
}

// Close drops the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Error is Consul's refusal of a request, or the lack of an answer.
type Error struct {
	text string
	err  error
}

// NewError describes a failed request without the secrets, which a proxy's error page may echo.
func NewError(err error, secrets ...redact.Secret) *Error {
	answer, answered := errors.AsType[api.StatusError](err)
	if !answered {
		return &Error{"no answer from Consul: " + redact.Text(err.Error(), secrets...), err}
	}
	answer.Body = redact.Text(answer.Body, secrets...)
	return &Error{fmt.Sprintf("Consul answered %d %.300q", answer.Code, answer.Body), answer}
}

func (e *Error) Error() string { return e.text }

// Unwrap returns an [api.StatusError] if Consul answered.
func (e *Error) Unwrap() error { return e.err }
