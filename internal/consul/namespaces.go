package consul

import (
	"context"
	"errors"
	"net/http"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

// DefaultNamespace is the namespace that every Consul Enterprise has.
const DefaultNamespace = "default"

// ErrNoNamespaces says that this Consul is not Consul Enterprise.
var ErrNoNamespaces = errors.New("this Consul has no namespaces")

// Namespace returns the namespace that the client was configured with.
func (c *Client) Namespace() string { return c.home }

// In returns a client for another namespace of Consul Enterprise. Its
// [Client.LoginTokens] still means the auth methods of the configured namespace.
func (c *Client) In(namespace string) *Client {
	other := *c
	if other.other = namespace; namespace == c.home {
		other.other = ""
	}
	return &other
}

// Namespaces lists the namespaces. With [ErrFiltered], it returns those that the token may see.
func (c *Client) Namespaces(ctx context.Context) (names []string, err error) {
	listed, err := Get[[]api.Namespace](ctx, c, "/v1/namespaces")
	answer, _ := errors.AsType[api.StatusError](err)
	if answer.Code == http.StatusNotFound || consultoken.Classify(err) == consultoken.CauseEnterpriseOnly {
		return nil, ErrNoNamespaces
	}
	for _, namespace := range listed {
		if namespace.DeletedAt == nil {
			names = append(names, namespace.Name)
		}
	}
	return names, err
}
