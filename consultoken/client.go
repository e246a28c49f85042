package consultoken

import (
	"context"
	"crypto/subtle"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/consul/api"
)

// requestTimeout outlasts the 7 s for which Consul holds a request during an
// election. Giving up on a login sooner would only orphan its token.
const requestTimeout = 20 * time.Second

// Client is a Consul client with pooled connections, a limit on requests in
// flight, and errors that [Classify] knows and that hold no secret.
type Client struct {
	api      *api.Client
	http     *http.Client
	ownToken Secret
	// A pointer keeps Client comparable.
	*clientScope
}

// clientScope is what differs between a node's client and each allocation's.
type clientScope struct {
	// A request takes a place in each of these, in order.
	queues []chan struct{}
	// These are set in an allocation's client only.
	closing context.Context
	removed func(instance string)
}

// ownRequest is the context key that marks a [Client]'s requests.
type ownRequest struct{}

// NewClient returns a client that sends at most maxInFlight requests at a time.
// It takes the address, token and TLS settings from config, but not the timeout.
func NewClient(config *api.Config, maxInFlight int) (*Client, error) {
	slots := make(chan struct{}, max(maxInFlight, 1))
	// NewClient fills in its argument: the token from a file, TLS, a Unix socket.
	resolved := *config
	if _, err := api.NewClient(&resolved); err != nil {
		return nil, fmt.Errorf("configuring the Consul client: %w", err)
	}
	transport := resolved.HttpClient.Transport
	if transport == nil {
		transport = http.DefaultTransport
	}
	if shared, ok := transport.(*http.Transport); ok {
		pooled := shared.Clone()
		pooled.DisableKeepAlives = false
		pooled.MaxConnsPerHost = cap(slots)
		pooled.MaxIdleConnsPerHost = cap(slots)
		pooled.MaxIdleConns = cap(slots)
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
	scope := &clientScope{queues: []chan struct{}{slots}, removed: func(string) {}}
	return &Client{client, resolved.HttpClient, NewSecret(resolved.Token), scope}, nil
}

// forAllocation returns a client that shares c's slots. Its requests first wait
// among themselves, so that another allocation's never queue behind all of them.
func (c *Client) forAllocation(closing context.Context, removed func(instance string)) *Client {
	own := *c
	own.clientScope = &clientScope{[]chan struct{}{make(chan struct{}, cap(c.queues[0])), c.queues[0]}, closing, removed}
	return &own
}

// IsOwnToken reports whether a secret is the one in the client's settings. It
// is false for an empty secret.
func (c *Client) IsOwnToken(secret Secret) bool {
	return secret.Reveal() != "" && subtle.ConstantTimeCompare([]byte(secret.Reveal()), []byte(c.ownToken.Reveal())) == 1
}

// Do waits for a free slot and runs call, which should make one request with
// the context that it is given. That context ends after 20 s.
func (c *Client) Do(ctx context.Context, call func(context.Context, *api.Client) error) error {
	return c.do(ctx, Secret{}, call)
}

// Close drops the idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

func (c *Client) do(ctx context.Context, sent Secret, call func(context.Context, *api.Client) error) error {
	if err := c.reserve(ctx); err != nil {
		return err
	}
	if failure := c.send(ctx, sent, call); failure != nil {
		return failure
	}
	return nil
}

// reserve takes the slot that the next send gives back.
func (c *Client) reserve(ctx context.Context) error {
	for i, queue := range c.queues {
		if ctx.Err() == nil {
			select {
			case queue <- struct{}{}:
				continue
			case <-ctx.Done():
			}
		}
		leave(c.queues[:i])
		return classified(context.Cause(ctx))
	}
	return nil
}

func leave(queues []chan struct{}) {
	for _, queue := range slices.Backward(queues) {
		<-queue
	}
}

func (c *Client) send(ctx context.Context, sent Secret, call func(context.Context, *api.Client) error) *consulError {
	defer leave(c.queues)
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, ownRequest{}, true), requestTimeout)
	defer cancel()
	if err := call(ctx, c.api); err != nil {
		return classified(err, sent, c.ownToken)
	}
	return nil
}
