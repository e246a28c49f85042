package testutil

import (
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/widmgr"
)

// Logins makes real login tokens with any stamp, as a workload could.
type Logins struct {
	client      *api.Client
	method, jwt string
}

// NewLogins creates an auth method that trusts a [MockSigner]. Its tokens can
// register the service "web".
func (c *Consul) NewLogins(t testing.TB, method string) *Logins {
	t.Helper()
	alloc := Alloc(t, Group(Services("web")))
	signer := NewMockSigner(t, alloc)
	c.Trust(t, Trust{Method: method, PublicKey: signer.PublicKey()})
	handle := widmgr.Handle{Kind: widmgr.KindService, Identity: alloc.Job.TaskGroups[0].Services[0].Identity.Name, Workload: "web", Name: "web"}
	signed, err := signer.Sign(t.Context(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{handle}})
	must.NoError(t, err)
	config := c.Config("")
	config.Transport = api.DefaultConfig().Transport
	config.Transport.MaxIdleConnsPerHost = 64
	client, err := api.NewClient(config)
	must.NoError(t, err)
	t.Cleanup(config.Transport.CloseIdleConnections)
	return &Logins{client, method, signed[0].JWT.Reveal()}
}

// Login returns a new token whose description holds meta. It is safe for concurrent use.
func (l *Logins) Login(meta map[string]string) (*api.ACLToken, error) {
	token, _, err := l.client.ACL().Login(&api.ACLLoginParams{AuthMethod: l.method, BearerToken: l.jwt, Meta: meta}, nil)
	return token, err
}

// Stamped returns a new token whose stamp names the allocation and the node.
func (l *Logins) Stamped(t testing.TB, allocID, nodeID string) *api.ACLToken {
	t.Helper()
	token, err := l.Login(map[string]string{"requested_by": "nomad_service_web", "alloc_id": allocID, "node_id": nodeID})
	must.NoError(t, err)
	return token
}
