package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/semaphore"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/redact"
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
	// On one machine, compressing an answer costs both sides more than sending it.
	options.Headers = map[string]string{"Accept-Encoding": "identity"}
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

// KnowsFolders reports whether the allocations' folders are where the options say.
func (l *Local) KnowsFolders() bool { return l.HasFolder("") }

// HasFolder reports whether an allocation's folder may exist. The client keeps it until the tasks have ended.
func (l *Local) HasFolder(id string) bool {
	_, err := os.Stat(filepath.Join(l.options.AllocDir, id))
	return !errors.Is(err, fs.ErrNotExist)
}

// Folders returns the IDs of the allocations that have a folder.
func (l *Local) Folders() (ids []string) {
	entries, _ := os.ReadDir(l.options.AllocDir) // Nomad may not have made it yet.
	for _, entry := range entries {
		if uuid.Validate(entry.Name()) == nil {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}

// TaskToken reads the Consul token that Nomad wrote for a task. The task can put
// anything in that file's place, so this follows no link out of the task's folder, and waits for no pipe.
func (l *Local) TaskToken(allocID, task string) (redact.Secret, error) {
	folder, err := os.OpenRoot(filepath.Join(l.options.AllocDir, allocID))
	if err != nil {
		return redact.Secret{}, err
	}
	defer folder.Close()
	file, err := folder.OpenFile(filepath.Join(task, "secrets", "consul_token"), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return redact.Secret{}, err
	}
	defer file.Close()
	var content []byte
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		content, _ = io.ReadAll(io.LimitReader(file, 100))
	}
	secret := strings.TrimSpace(string(content))
	if uuid.Validate(secret) != nil {
		return redact.Secret{}, errors.New("secrets/consul_token does not hold a token")
	}
	return redact.NewSecret(secret), nil
}
