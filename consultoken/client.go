package consultoken

import (
	"context"
	"fmt"
	"net/http"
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
	slots    chan struct{}
}

// NewClient returns a client that sends at most maxInFlight requests at a time.
// It takes the address, token and TLS settings from config, but not the timeout.
func NewClient(config *api.Config, maxInFlight int) (*Client, error) {
	return newClient(config, make(chan struct{}, max(maxInFlight, 1)))
}

func newClient(config *api.Config, slots chan struct{}) (*Client, error) {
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
	return &Client{api: client, http: resolved.HttpClient, ownToken: NewSecret(resolved.Token), slots: slots}, nil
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
	if ctx.Err() == nil {
		select {
		case c.slots <- struct{}{}:
			return nil
		case <-ctx.Done():
		}
	}
	return classified(context.Cause(ctx))
}

func (c *Client) release() { <-c.slots }

func (c *Client) send(ctx context.Context, sent Secret, call func(context.Context, *api.Client) error) *consulError {
	defer c.release()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := call(ctx, c.api); err != nil {
		return classified(err, sent, c.ownToken)
	}
	return nil
}
