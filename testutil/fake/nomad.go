package fake

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// Nomad is a client and its servers, with the methods of [nomad.Local].
type Nomad struct {
	// Servers sign identities.
	Servers *testutil.MockSigner

	t      testing.TB
	node   *api.Node
	mu     sync.Mutex
	allocs map[string]*api.Allocation
	// folders holds each allocation's task tokens.
	folders map[string]map[string]string
	err     error
	reads   int
}

// NewNomad returns a client with no allocation.
func NewNomad(t testing.TB) *Nomad {
	return &Nomad{Servers: testutil.NewMockSigner(t), t: t, node: testutil.Node(), allocs: map[string]*api.Allocation{}, folders: map[string]map[string]string{}}
}

func (n *Nomad) locked(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
}

// Put places an allocation on the node, or updates it, with a status.
func (n *Nomad) Put(alloc *api.Allocation, desired, client string) {
	must.NoError(n.t, n.Servers.Admit(alloc))
	own := *alloc
	own.NodeID, own.DesiredStatus, own.ClientStatus = n.node.ID, desired, client
	n.locked(func() {
		if n.allocs[own.ID] = &own; n.folders[own.ID] == nil {
			n.folders[own.ID] = map[string]string{}
		}
	})
}

// Purge makes the servers forget an allocation, while its tasks may run on.
func (n *Nomad) Purge(id string) { n.locked(func() { delete(n.allocs, id) }) }

// RemoveFolder is what the client does once an allocation's tasks have ended.
func (n *Nomad) RemoveFolder(id string) { n.locked(func() { delete(n.folders, id) }) }

// WriteTaskToken fills a task's secrets/consul_token.
func (n *Nomad) WriteTaskToken(id, task, secret string) {
	n.locked(func() { n.folders[id][task] = secret })
}

// Fail makes each read of an allocation fail, or with nil work again.
func (n *Nomad) Fail(err error) { n.locked(func() { n.err = err }) }

// Reads counts the reads of allocations.
func (n *Nomad) Reads() (count int) {
	n.locked(func() { count = n.reads })
	return count
}

// Allocation never blocks.
func (n *Nomad) Allocation(_ context.Context, id string, _ uint64) (alloc *api.Allocation, err error) {
	n.locked(func() {
		n.reads++
		if alloc, err = n.allocs[id], n.err; err == nil && alloc == nil {
			err = fmt.Errorf("%w %s", nomad.ErrUnknownAlloc, id)
		}
	})
	return alloc, err
}

// Node returns the client's node.
func (n *Nomad) Node(context.Context) (*api.Node, error) { return n.node, nil }

// NodeID returns the client's ID.
func (n *Nomad) NodeID() (string, error) { return n.node.ID, nil }

// Signer returns the servers.
func (n *Nomad) Signer(*api.Allocation) widmgr.Signer { return n.Servers }

// Keys returns the servers' one key.
func (n *Nomad) Keys(context.Context) (jwks.Keys, error) {
	block, _ := pem.Decode([]byte(n.Servers.PublicKey()))
	key, err := x509.ParsePKIXPublicKey(block.Bytes)
	return jwks.Keys{{Key: key}}, err
}

// KnowsFolders is always true.
func (*Nomad) KnowsFolders() bool { return true }

// HasFolder reports whether an allocation has a folder.
func (n *Nomad) HasFolder(id string) bool { return slices.Contains(n.Folders(), id) }

// Folders returns the allocations that have one.
func (n *Nomad) Folders() (ids []string) {
	n.locked(func() { ids = slices.Collect(maps.Keys(n.folders)) })
	return ids
}

// TaskToken returns what WriteTaskToken wrote.
func (n *Nomad) TaskToken(id, task string) (secret redact.Secret, err error) {
	n.locked(func() { secret = redact.NewSecret(n.folders[id][task]) })
	if secret.Reveal() == "" {
		err = fs.ErrNotExist
	}
	return secret, err
}
