package follow

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/clients"
	"github.com/consulhook/consulhook/widmgr"
)

const blockingWait = time.Minute

var (
	errUnknownAlloc = errors.New("Nomad does not know the allocation")
	allocIDPrefix   = regexp.MustCompile(`^[0-9a-f][0-9a-f-]{1,35}$`)
)

// localNomad is the Nomad client on this machine, and the cluster that it is in.
type localNomad struct {
	client  *api.Client
	dataDir string
	node    *api.Node
}

func connect(ctx context.Context, dataDir string) (*localNomad, error) {
	client, err := clients.Nomad()
	if err != nil {
		return nil, err
	}
	n := &localNomad{client: client, dataDir: dataDir}
	nodeID, err := n.clientFile("client-id")
	if err != nil {
		return nil, err
	}
	if n.node, _, err = clients.NomadGet[*api.Node](ctx, client, "/v1/node/"+url.PathEscape(nodeID), api.QueryOptions{}); err != nil {
		return nil, fmt.Errorf("reading this node from Nomad at %s: %w; check NOMAD_ADDR, and that NOMAD_TOKEN has node:read", client.Address(), err)
	}
	return n, nil
}

func (n *localNomad) clientFile(name string) (string, error) {
	content, err := os.ReadFile(filepath.Join(n.dataDir, "client", name))
	if err != nil {
		return "", fmt.Errorf("%w; --nomad-data-dir must be the data_dir of this node's Nomad client, which usually only root can read", err)
	}
	return strings.TrimSpace(string(content)), nil
}

// fullID completes a short allocation ID, as Nomad's own commands do.
func (n *localNomad) fullID(ctx context.Context, prefix string) (string, error) {
	const fullLength = 36
	if !allocIDPrefix.MatchString(prefix) {
		return "", fmt.Errorf("%q is not an allocation ID", prefix)
	}
	if len(prefix) == fullLength {
		return prefix, nil
	}
	allocs, _, err := clients.NomadGet[[]struct{ ID string }](ctx, n.client, "/v1/node/"+url.PathEscape(n.node.ID)+"/allocations", api.QueryOptions{})
	if err != nil {
		return "", fmt.Errorf("listing this node's allocations in Nomad: %w", err)
	}
	var matches []string
	for _, alloc := range allocs {
		if strings.HasPrefix(alloc.ID, prefix) {
			matches = append(matches, alloc.ID)
		}
	}
	if len(matches) != 1 {
		return "", fmt.Errorf("Nomad shows %d allocations on this node whose ID starts with %s; give the full ID", len(matches), prefix)
	}
	return matches[0], nil
}

// alloc blocks until the allocation is newer than index, unless that is 0.
func (n *localNomad) alloc(ctx context.Context, id string, index uint64) (*api.Allocation, error) {
	options := api.QueryOptions{WaitIndex: index}
	if index > 0 {
		options.WaitTime = blockingWait
	}
	alloc, _, err := clients.NomadGet[*api.Allocation](ctx, n.client, "/v1/allocation/"+url.PathEscape(id), options)
	switch {
	case clients.NomadNotFound(err, "alloc"):
		return nil, fmt.Errorf("%w %s", errUnknownAlloc, id)
	case err != nil:
		return nil, fmt.Errorf("reading allocation %s from Nomad, which needs read-job in its namespace: %w", id, err)
	}
	return alloc, nil
}

// awaitTasksEnd is for an allocation that Nomad's servers have forgotten. They
// forget a purged job at once, but the client keeps its folder until the tasks
// have ended. It reports whether it saw that.
func (n *localNomad) awaitTasksEnd(ctx context.Context, id string) bool {
	if !n.knowsFolders() {
		return false
	}
	for n.hasFolder(id) {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(250 * time.Millisecond):
		}
	}
	return true
}

// hasEnded asks more than a terminal status. The servers call an allocation lost
// without hearing from it, and a client calls it failed while its other tasks stop.
func (n *localNomad) hasEnded(alloc *api.Allocation) bool {
	busy := alloc.ClientStatus == api.AllocClientStatusLost && len(alloc.TaskStates) == 0
	for _, task := range alloc.TaskStates {
		busy = busy || task != nil && task.State != "dead"
	}
	return alloc.ClientTerminalStatus() && (!busy || n.knowsFolders() && !n.hasFolder(alloc.ID))
}

// knowsFolders is false if the client's alloc_dir is somewhere else.
func (n *localNomad) knowsFolders() bool { return n.hasFolder("") }

func (n *localNomad) hasFolder(id string) bool {
	_, err := os.Stat(filepath.Join(n.dataDir, "alloc", id))
	return !errors.Is(err, fs.ErrNotExist)
}

// leaderSigner signs at a fixed address, or else at whichever server leads.
type leaderSigner struct {
	widmgr.RPCSigner
	client *api.Client
}

func (n *localNomad) signer(alloc *api.Allocation, address string, useTLS bool) (widmgr.Signer, error) {
	signer := leaderSigner{client: n.client}
	signer.Address = address
	signer.Credential = func() (string, error) { return n.clientFile("secret-id") }
	if alloc.Job != nil && alloc.Job.Region != nil {
		signer.Region = *alloc.Job.Region
	}
	if useTLS {
		// Nomad's client library loads the NOMAD_* files only into an HTTP client.
		signer.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
		scratch := &http.Client{Transport: &http.Transport{TLSClientConfig: signer.TLS}}
		if err := api.ConfigureTLS(scratch, api.DefaultConfig().TLSConfig); err != nil {
			return nil, fmt.Errorf("loading the certificates for Nomad's RPC: %w", err)
		}
		signer.TLS.ServerName = ""
	}
	return signer, nil
}

func (s leaderSigner) Sign(ctx context.Context, req widmgr.Request) ([]widmgr.Identity, error) {
	if s.Address == "" {
		var err error
		if s.Address, _, err = clients.NomadGet[string](ctx, s.client, "/v1/status/leader", api.QueryOptions{Region: s.Region}); err != nil {
			return nil, fmt.Errorf("asking Nomad for its leader's RPC address, in want of --nomad-rpc: %w", err)
		}
	}
	return s.RPCSigner.Sign(ctx, req)
}
