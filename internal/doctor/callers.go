package doctor

import (
	"context"
	"net/http"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

// caller is whose permission is asked about.
type caller int

const (
	// ownToken is doctor's.
	ownToken caller = iota
	// noToken gets the agent's default token, or else the anonymous one.
	noToken
	anonymousToken
)

type question struct {
	caller
	// datacenter is empty for the agent's own.
	datacenter string
	consul.Permission
}

// may asks Consul whether a caller has a permission.
func (c *consulSide) may(ctx context.Context, who caller, datacenter string, permission consul.Permission) (bool, error) {
	if c.holder.standing == aclsOff {
		return true, nil
	}
	return c.answered.get(question{who, datacenter, permission}, func() (bool, error) {
		config, connect := c.config, newClient
		switch config.Datacenter = datacenter; who {
		case noToken:
			connect = withoutToken
		case anonymousToken:
			config.Token = consul.AnonymousSecret
		}
		client, err := connect(config)
		if err != nil {
			return false, err
		}
		defer client.Close()
		allowed, _, err := client.Authorize(ctx, permission)
		// A token that the datacenter does not know may do nothing there.
		if Consul.denied(err) || consultoken.Classify(err) == consultoken.CauseTokenNotFound {
			return false, nil
		}
		return len(allowed) > 0, err
	})
}

// mayAll reports whether a caller has all that a read needs. What could not be asked counts as denied.
func (c *consulSide) mayAll(ctx context.Context, who caller, datacenter string, wanted []jobtemplate.Need) bool {
	for _, need := range wanted {
		if allowed, _ := c.may(ctx, who, datacenter, needs(need.Resource, need.Name, need.Access)); !allowed {
			return false
		}
	}
	return len(wanted) > 0
}

func newClient(config api.Config) (*consul.Client, error) {
	client, err := consul.New(&config, request.Retry{})
	if err != nil {
		return nil, err
	}
	// Consul's client prefers the environment's token file to a token that equals the environment's token.
	return client.As(redact.NewSecret(config.Token)), nil
}

// withoutToken returns a client that sends no token, whatever the environment holds.
func withoutToken(config api.Config) (*consul.Client, error) {
	// This fills in the HTTP client, with its TLS settings or socket.
	config.Token = consul.AnonymousSecret
	if _, err := api.NewClient(&config); err != nil {
		return nil, err
	}
	config.HttpClient = &http.Client{Transport: dropToken{config.HttpClient.Transport}}
	return newClient(config)
}

type dropToken struct{ next http.RoundTripper }

func (t dropToken) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Del("X-Consul-Token")
	r.Close = true
	return t.next.RoundTrip(r)
}
