// Package consul is the commands' one way to ask Consul. It adds consistent
// reads, retries, pacing and advice to [consulhttp.Client].
package consul

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

// AnonymousSecret is the secret of Consul's anonymous token. With no token at
// all, a request would use the environment's token or the agent's default one.
const AnonymousSecret = "anonymous"

// AnonymousAccessor is the accessor ID of Consul's anonymous token.
const AnonymousAccessor = "00000000-0000-0000-0000-000000000002"

// Client asks one Consul agent. Its errors hold no secret, and [consultoken.Classify] knows them.
type Client struct {
	// editable is for the few requests that Consul's own client cannot build.
	pool, editable *consulhttp.Client
	pacer          *request.Pacer
	retry          request.Retry
	// token is sent with each request. It is empty if none is set.
	token redact.Secret
	// home is the configured namespace. other is set by [Client.In].
	home, other string
	// datacenter is set by [Client.InDatacenter].
	datacenter string
}

// New returns a client. It makes no request.
func New(config *api.Config, retry request.Retry) (*Client, error) {
	// This fills in the token from its file, and the HTTP client with its TLS settings or socket.
	resolved := *config
	if _, err := api.NewClient(&resolved); err != nil {
		return nil, fmt.Errorf("configuring the Consul client: %w", err)
	}
	pool, err := consulhttp.New(config, request.MaxInFlight)
	if err != nil {
		return nil, err
	}
	resolved.HttpClient = &http.Client{Transport: editor{resolved.HttpClient.Transport}}
	editable, err := consulhttp.New(&resolved, 1)
	if err != nil {
		return nil, err
	}
	return &Client{
		pool: pool, editable: editable, pacer: new(request.Pacer), retry: retry,
		token: redact.NewSecret(resolved.Token), home: cmp.Or(resolved.Namespace, DefaultNamespace),
	}, nil
}

type editKey struct{}

// withEdit makes a request that is sent with the context go through edit first, after any earlier edits.
func withEdit(ctx context.Context, edit func(*http.Request)) context.Context {
	earlier, _ := ctx.Value(editKey{}).([]func(*http.Request))
	return context.WithValue(ctx, editKey{}, append(slices.Clip(earlier), edit))
}

// WithoutToken makes a request that is sent with the context carry no token, whatever the client or the environment holds.
func WithoutToken(ctx context.Context) context.Context {
	return withEdit(ctx, func(r *http.Request) { r.Header.Del("X-Consul-Token") })
}

type editor struct{ next http.RoundTripper }

func (e editor) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Close = true
	for _, edit := range r.Context().Value(editKey{}).([]func(*http.Request)) {
		edit(r)
	}
	return e.next.RoundTrip(r)
}

// Close drops the idle connections, which clients made by As, In and Once share.
func (c *Client) Close() { c.pool.Close() }

// As returns a client that sends another token. An empty token changes nothing.
func (c *Client) As(token redact.Secret) *Client {
	other := *c
	if token.Reveal() != "" {
		other.token = token
	}
	return &other
}

// InDatacenter returns a client whose requests go to the servers of a datacenter.
func (c *Client) InDatacenter(datacenter string) *Client {
	other := *c
	other.datacenter = datacenter
	return &other
}

// Once returns a client that never repeats a request.
func (c *Client) Once() *Client {
	other := *c
	other.retry = request.Retry{}
	return &other
}

// Retry repeats try as the client would repeat a read. Use [Client.Once] inside it.
func (c *Client) Retry(ctx context.Context, try func() error) error {
	return c.retry.Do(ctx, consultoken.Classify, try)
}

// Repeat paces and retries a call of the underlying client, which always sends
// the token given to [New]. The call must be safe to make twice.
func (c *Client) Repeat(ctx context.Context, call func(*consulhttp.Client) error) error {
	return c.Retry(ctx, func() error {
		return c.pacer.Do(ctx, consultoken.Classify, func() error { return call(c.pool) })
	})
}

func (c *Client) send(ctx context.Context, call func(context.Context, *api.Client) error) error {
	through := c.pool
	if ctx.Value(editKey{}) != nil {
		through = c.editable
	}
	return c.pacer.Do(ctx, consultoken.Classify, func() error {
		if !c.hasToken() {
			return through.Do(ctx, call)
		}
		return through.Do(ctx, call, c.token)
	})
}

func (c *Client) hasToken() bool {
	return c.token.Reveal() != "" && c.token.Reveal() != AnonymousSecret
}

// Write sends a change once. After a lost reply, only a new read can tell
// whether the change is still needed.
func (c *Client) Write(ctx context.Context, call func(*api.Client, *api.WriteOptions) error) error {
	return c.send(ctx, func(ctx context.Context, client *api.Client) error {
		return call(client, (&api.WriteOptions{Token: c.token.Reveal(), Namespace: c.other, Datacenter: c.datacenter}).WithContext(ctx))
	})
}

// Read makes one consistent read, with retries. If Consul marks the answer as
// filtered, Read returns that part of it with [ErrFiltered].
func Read[T any](ctx context.Context, c *Client, call func(*api.Client, *api.QueryOptions) (T, *api.QueryMeta, error)) (result T, err error) {
	var meta *api.QueryMeta
	err = c.Retry(ctx, func() error {
		return c.send(ctx, func(ctx context.Context, client *api.Client) (err error) {
			result, meta, err = call(client, (&api.QueryOptions{Token: c.token.Reveal(), Namespace: c.other, Datacenter: c.datacenter, RequireConsistent: true}).WithContext(ctx))
			return err
		})
	})
	if err == nil && meta != nil && meta.ResultsFilteredByACLs {
		err = ErrFiltered
	}
	return result, err
}

// Get is [Read] for a path.
func Get[T any](ctx context.Context, c *Client, path string) (T, error) {
	return Read(ctx, c, func(client *api.Client, options *api.QueryOptions) (result T, meta *api.QueryMeta, err error) {
		meta, err = client.Raw().Query(path, &result, options)
		return result, meta, err
	})
}

// Leader returns the leader's address, or [ErrNoLeader]. Unlike other reads, it
// does not block during an election.
func (c *Client) Leader(ctx context.Context) (leader string, err error) {
	err = c.Retry(ctx, func() (err error) {
		if leader, err = Get[string](ctx, c.Once(), "/v1/status/leader"); err == nil && leader == "" {
			return ErrNoLeader
		}
		return err
	})
	return leader, err
}

// Self returns the token that the client sends.
func (c *Client) Self(ctx context.Context) (api.ACLToken, error) {
	return Get[api.ACLToken](ctx, c, "/v1/acl/token/self")
}

// AuthMethod returns an auth method, or nil if Consul has none of that name.
func (c *Client) AuthMethod(ctx context.Context, name string) (*api.ACLAuthMethod, error) {
	return Read(ctx, c, func(client *api.Client, options *api.QueryOptions) (*api.ACLAuthMethod, *api.QueryMeta, error) {
		return client.ACL().AuthMethodRead(name, options)
	})
}

// BindingRules returns the binding rules of an auth method.
func (c *Client) BindingRules(ctx context.Context, method string) ([]*api.ACLBindingRule, error) {
	return Read(ctx, c, func(client *api.Client, options *api.QueryOptions) ([]*api.ACLBindingRule, *api.QueryMeta, error) {
		return client.ACL().BindingRuleList(method, options)
	})
}
