package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/semaphore"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/reload"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/taskenv"
)

const (
	blockingWait = time.Minute
	// localLimit limits the concurrent HTTP requests and, separately, the
	// concurrent signing calls. Nomad allows one address 100 connections, which
	// its own tools need too.
	localLimit = 8
)

// ErrUnknownAlloc says that Nomad's servers have no such allocation. They forget
// a purged job at once, so its tasks may still run.
var ErrUnknownAlloc = errors.New("Nomad does not know the allocation")

// LocalOptions say where the Nomad client on this machine keeps its files, and how to reach its servers.
type LocalOptions struct {
	DataDir string
	// StateDir and AllocDir are set if the client's state_dir and alloc_dir are.
	StateDir, AllocDir string
	// RPC defaults to the address of Nomad's leader.
	RPC    string
	RPCTLS bool
	// RPCCert and RPCKey default to the files in NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY.
	RPCCert, RPCKey string
	// Files keeps the certificates current. Without it, they are read once.
	Files *reload.Watcher
}

// Local is the Nomad client on this machine, and the cluster that it is in. It reads
// the client's files anew for each request, so Nomad may start later than its caller.
type Local struct {
	*Client
	options        LocalOptions
	token          string
	rpcTLS         *reload.TLS
	rpcSkipsVerify bool
	reads, signing *semaphore.Weighted
}

// NewLocal makes no request. Without a token in config, it uses the node's secret.
func NewLocal(config *api.Config, options LocalOptions) (*Local, error) {
	files := cmp.Or(options.Files, new(reload.Watcher))
	config, err := files.Nomad(config)
	if err != nil {
		return nil, err
	}
	client, err := New(config, request.Retry{})
	if err != nil {
		return nil, err
	}
	options.StateDir = cmp.Or(options.StateDir, filepath.Join(options.DataDir, "client"))
	options.AllocDir = cmp.Or(options.AllocDir, filepath.Join(options.DataDir, "alloc"))
	l := &Local{
		Client: client, options: options, token: strings.TrimSpace(config.SecretID),
		reads: semaphore.NewWeighted(localLimit), signing: semaphore.NewWeighted(localLimit),
	}
	if options.RPCTLS {
		https := cmp.Or(config.TLSConfig, &api.TLSConfig{})
		l.rpcSkipsVerify = https.Insecure
		l.rpcTLS, err = files.TLS("nomad-rpc", reload.TLSFiles{
			Cert: cmp.Or(options.RPCCert, https.ClientCert), Key: cmp.Or(options.RPCKey, https.ClientKey), CA: https.CACert, CAFolder: https.CAPath,
		})
		if err != nil {
			return nil, fmt.Errorf("loading the certificates for Nomad's RPC: %w", err)
		}
	}
	return l, nil
}

// NodeID returns the client's ID.
func (l *Local) NodeID() (string, error) { return l.stateFile("client-id") }

func (l *Local) secret() (string, error) { return l.stateFile("secret-id") }

func (l *Local) stateFile(name string) (string, error) {
	content, err := os.ReadFile(filepath.Join(l.options.StateDir, name))
	if err != nil {
		return "", fmt.Errorf("%w; --nomad-data-dir must be the data_dir of this node's Nomad client, which usually only root can read, "+
			"and --nomad-state-dir its client.state_dir if that is set", err)
	}
	return strings.TrimSpace(string(content)), nil
}

func getLocal[T any](ctx context.Context, l *Local, path string, options api.QueryOptions) (result T, err error) {
	if options.AuthToken = l.token; l.token == "" {
		if options.AuthToken, err = l.secret(); err != nil {
			return result, err
		}
	}
	if err := l.reads.Acquire(ctx, 1); err != nil {
		return result, err
	}
	defer l.reads.Release(1)
	return Get[T](ctx, l.Client, path, options)
}

// Keys is [Client.Keys], within the limit on requests at a time.
func (l *Local) Keys(ctx context.Context) (jwks.Keys, error) {
	if err := l.reads.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer l.reads.Release(1)
	keys, err := l.Client.Keys(ctx)
	return keys, l.Explain("reading the signing keys from Nomad at "+l.Address(), "", err)
}

// Node reads the client's node.
func (l *Local) Node(ctx context.Context) (*api.Node, error) {
	id, err := l.NodeID()
	if err != nil {
		return nil, err
	}
	node, err := getLocal[*api.Node](ctx, l, "/v1/node/"+url.PathEscape(id), api.QueryOptions{})
	return node, l.explain("reading this node from Nomad at "+l.Address(), "node:read", err)
}

// Allocation reads an allocation; see [ErrUnknownAlloc]. Unless index is 0, it
// waits up to a minute for one that is newer than that.
func (l *Local) Allocation(ctx context.Context, id string, index uint64) (*api.Allocation, error) {
	options := api.QueryOptions{WaitIndex: index}
	if index > 0 {
		options.WaitTime = blockingWait
	}
	alloc, err := getLocal[taskenv.Allocation](ctx, l, "/v1/allocation/"+url.PathEscape(id), options)
	if NotFound(err, "alloc") {
		return nil, fmt.Errorf("%w %s", ErrUnknownAlloc, id)
	}
	if err != nil {
		return nil, l.explain("reading allocation "+id+" from Nomad", "read-job in its namespace", err)
	}
	return &alloc.Allocation, nil
}

func (l *Local) explain(doing, needs string, err error) error {
	_, noFile := errors.AsType[*fs.PathError](err)
	switch {
	case noFile:
		return err
	case NotFound(err, "node") || l.token == "" && Refused(err):
		return fmt.Errorf("%s: %w; check that NOMAD_ADDR and --nomad-data-dir belong to the same Nomad client", doing, err)
	}
	return l.Explain(doing, needs, err)
}

// HasEnded is the function [HasEnded], or else trusts that a terminal allocation's folder has gone.
func (l *Local) HasEnded(alloc *api.Allocation) bool {
	return HasEnded(alloc.ClientStatus, alloc.TaskStates) || alloc.ClientTerminalStatus() && l.KnowsFolders() && !l.HasFolder(alloc.ID)
}

// KnowsFolders reports whether the allocations' folders are where the options say.
func (l *Local) KnowsFolders() bool { return l.HasFolder("") }

// HasFolder reports whether an allocation's folder may exist. The client keeps it until the tasks have ended.
func (l *Local) HasFolder(id string) bool {
	_, err := os.Stat(filepath.Join(l.options.AllocDir, id))
	return !errors.Is(err, fs.ErrNotExist)
}
