// Package nomad is the commands' one way to ask Nomad. It adds time limits,
// retries, pacing, paging, error classes and advice to Nomad's own client.
package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
)

const (
	// timeout limits a request, not counting the time that it asks to block for.
	timeout  = 20 * time.Second
	pageSize = 1000
	onePage  = 0
)

// Client asks one Nomad agent. Its errors hold no secret, and [Classify] knows them.
type Client struct {
	api    *api.Client
	pacer  *request.Pacer
	retry  request.Retry
	region string
}

// New returns a client. It makes no request. Pass [api.DefaultConfig] for the
// Nomad that the NOMAD_* variables name.
func New(config *api.Config, retry request.Retry) (*Client, error) {
	own := *config
	// A token that was read from a file often ends in a newline.
	own.SecretID = strings.TrimSpace(own.SecretID)
	client, err := api.NewClient(&own)
	if err != nil {
		return nil, fmt.Errorf("configuring the Nomad client from the NOMAD_* variables: %w", err)
	}
	return &Client{api: client, pacer: new(request.Pacer), retry: retry}, nil
}

// Close drops the idle connections, which clients made by In and Once share.
func (c *Client) Close() { c.api.Close() }

// Address returns the agent's address, without a user name and password.
func (c *Client) Address() string { return request.WithoutPassword(c.api.Address()) }

// In returns a client whose requests go to the servers of a region.
func (c *Client) In(region string) *Client {
	other := *c
	other.region = region
	return &other
}

// Once returns a client that never repeats a request.
func (c *Client) Once() *Client {
	other := *c
	other.retry = request.Retry{}
	return &other
}

// Get reads one path, with retries.
func Get[T any](ctx context.Context, c *Client, path string, options api.QueryOptions) (T, error) {
	return get[T](ctx, c, path, options, func(*api.QueryMeta) error { return nil })
}

func get[T any](ctx context.Context, c *Client, path string, options api.QueryOptions, check func(*api.QueryMeta) error) (result T, err error) {
	options.Region = cmp.Or(options.Region, c.region)
	err = c.do(ctx, options.WaitTime, func(ctx context.Context) error {
		var fresh T
		meta, err := c.api.Raw().Query(path, &fresh, options.WithContext(ctx))
		if err != nil {
			return err
		}
		result = fresh
		return check(meta)
	})
	return result, err
}

// Put sends a request that has a body and changes nothing, such as /v1/jobs/parse.
func Put[T, Body any](ctx context.Context, c *Client, path string, body Body) (result T, err error) {
	err = c.do(ctx, 0, func(ctx context.Context) error {
		_, err := c.api.Raw().Write(path, body, &result, (&api.WriteOptions{Region: c.region}).WithContext(ctx))
		return err
	})
	return result, err
}

func (c *Client) do(ctx context.Context, blocking time.Duration, call func(context.Context) error) error {
	return c.retry.Do(ctx, Classify, func() error {
		return c.pacer.Do(ctx, Classify, func() error {
			ctx, cancel := context.WithTimeout(ctx, timeout+blocking)
			defer cancel()
			return redacted(call(ctx))
		})
	})
}

// List reads every page of a list from the region's leader, in all namespaces.
func List[T any](ctx context.Context, c *Client, path string) ([]T, error) {
	all, err := listPages[T](ctx, c, path, pageSize)
	// Nomad 1.9 compares its page marks as text, so index 100 leads back to 99.
	if errors.Is(err, errPagesRepeat) {
		return listPages[T](ctx, c, path, onePage)
	}
	return all, err
}

func listPages[T any](ctx context.Context, c *Client, path string, perPage int32) (all []T, err error) {
	options, seen := api.QueryOptions{Namespace: api.AllNamespacesNamespace, PerPage: perPage}, map[string]bool{}
	for {
		var next string
		page, err := get[[]T](ctx, c, path, options, func(meta *api.QueryMeta) error {
			if next = meta.NextToken; !meta.KnownLeader || meta.LastContact > 0 {
				return errStale
			}
			return nil
		})
		switch {
		case err != nil:
			return nil, err
		case seen[next]:
			return nil, errPagesRepeat
		}
		if all = append(all, page...); next == "" {
			return all, nil
		}
		options.NextToken, seen[next] = next, true
	}
}

// Keys returns the region's public keys. They include keys that no longer sign
// and keys that do not sign yet, and Nomad does not say which is which.
func (c *Client) Keys(ctx context.Context) (jwks.Keys, error) {
	// Without "stale", Nomad would hold the request while it has no leader.
	set, err := Get[jose.JSONWebKeySet](ctx, c, jwks.Path, api.QueryOptions{AllowStale: true})
	return set.Keys, err
}
