package doctor

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

// permission is a question to Consul's authorizer, and then its answer. An
// empty segment is granted only by a rule for every name.
type permission struct {
	Resource string
	Segment  string `json:",omitempty"`
	Access   string
	Allow    bool `json:",omitempty"`
}

func (p permission) String() string {
	switch {
	case p.Resource == "acl":
		return "acl:" + p.Access
	case p.Segment != "":
		return fmt.Sprintf("%s:%s on %q", p.Resource, p.Access, p.Segment)
	}
	return fmt.Sprintf("%s:%s on every %[1]s", p.Resource, p.Access)
}

func joined(permissions []permission) string {
	return strings.Join(mapped(permissions, permission.String), ", ")
}

func (p permission) rule() string {
	switch {
	case p.Resource == "acl":
		return fmt.Sprintf("acl = %q", p.Access)
	case p.Segment != "":
		return fmt.Sprintf("%s %q { policy = %q }", p.Resource, p.Segment, p.Access)
	}
	return fmt.Sprintf(`%s_prefix "" { policy = %q }`, p.Resource, p.Access)
}

// authorize asks as Consul's own UI does. The request is a POST, but changes
// nothing. Trying the reads would not do: Consul answers 200 with less.
func (c *consulSide) authorize(ctx context.Context, asked ...permission) (allowed, denied []permission, err error) {
	var answers []permission
	err = c.authorizer.Do(ctx, func(ctx context.Context, client *api.Client) error {
		_, err := client.Raw().Write("/v1/internal/acl/authorize", asked, &answers, new(api.WriteOptions).WithContext(ctx))
		return err
	})
	for i, p := range asked {
		if i < len(answers) && answers[i].Allow {
			allowed = append(allowed, p)
		} else {
			denied = append(denied, p)
		}
	}
	return allowed, denied, err
}

// newAuthorizer returns a client whose requests are all POSTs, which Consul's own has no call for.
func newAuthorizer(config api.Config) (*consultoken.Client, error) {
	// This fills in the HTTP client, with its TLS settings or socket.
	if _, err := api.NewClient(&config); err != nil {
		return nil, err
	}
	config.HttpClient = &http.Client{Transport: asPost{config.HttpClient.Transport}}
	return consultoken.NewClient(&config, 1)
}

type asPost struct{ next http.RoundTripper }

func (t asPost) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Method, request.Close = http.MethodPost, true
	return t.next.RoundTrip(request)
}
