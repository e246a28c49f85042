package consultoken

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
)

// Defaults and limits of [Config].
const (
	DefaultMaxInFlight = 32
	DefaultBudget      = time.Minute
	MaxBudget          = 2 * time.Minute
	DefaultCheckEvery  = 5 * time.Minute
)

// closeGrace is how long Close waits for logins that Consul has not answered.
const closeGrace = 2 * time.Second

// Config configures a [Manager]. Only Clusters is required.
type Config struct {
	// Clusters holds each Consul cluster's client settings, with the agent's token.
	Clusters map[string]*api.Config
	// LedgerPath is the file that keeps tokens across restarts. It is created,
	// with its folder, if need be. Without one, tokens are kept in memory only.
	LedgerPath string
	// MaxInFlight limits the requests to Consul, over all allocations and clusters.
	MaxInFlight int
	// Budget is how long [Keeper.Reconcile] retries a fault that may pass.
	Budget time.Duration
	// CheckEvery is how often each token is checked for having been deleted.
	CheckEvery time.Duration
	// Services, if set, keeps a token from going before the instance that uses it.
	Services Services
	Logger   hclog.Logger
}

// Manager owns the tokens of one node. It is safe for concurrent use, and runs
// goroutines only while it has work.
type Manager struct {
	clients    map[string]*Client
	ledger     *ledger
	services   Services
	budget     time.Duration
	checkEvery time.Duration
	log        hclog.Logger

	ctx        context.Context
	cancel     context.CancelFunc
	background sync.WaitGroup
	// calls counts the exported calls that may still write to the ledger.
	calls     sync.WaitGroup
	closeOnce sync.Once

	mu       sync.Mutex
	closed   bool
	accounts accounts
}

// Open restores the ledger, and takes up the logouts that it says are owed.
func Open(config Config) (*Manager, error) {
	switch {
	case config.Budget < 0 || config.Budget > MaxBudget:
		return nil, fmt.Errorf("the retry budget %s is not between 0 and %s", config.Budget, MaxBudget)
	case config.MaxInFlight < 0 || config.CheckEvery < 0:
		return nil, errors.New("neither MaxInFlight nor CheckEvery may be negative")
	}
	m := &Manager{
		clients:    map[string]*Client{},
		services:   config.Services,
		budget:     cmp.Or(config.Budget, DefaultBudget),
		checkEvery: cmp.Or(config.CheckEvery, DefaultCheckEvery),
		log:        cmp.Or(config.Logger, hclog.NewNullLogger()),
		accounts:   accounts{},
	}
	slots := make(chan struct{}, cmp.Or(config.MaxInFlight, DefaultMaxInFlight))
	for name, cluster := range config.Clusters {
		if cluster == nil {
			return nil, fmt.Errorf("the Consul cluster %q has no settings", name)
		}
		client, err := newClient(cluster, slots)
		if err != nil {
			return nil, fmt.Errorf("cluster %q: %w", name, err)
		}
		m.clients[name] = client
	}
	if config.LedgerPath != "" {
		var err error
		if m.ledger, m.accounts, err = openLedger(config.LedgerPath); err != nil {
			return nil, fmt.Errorf("cannot use the token ledger %s: %w", config.LedgerPath, err)
		}
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	for _, allocID := range m.Allocations() {
		m.update(allocID, func(*account) []change { return nil })
	}
	return m, nil
}

// Allocations returns the IDs of the allocations for which something is held or owed, sorted.
func (m *Manager) Allocations() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.accounts)), func(id string) bool { return m.accounts[id].empty() })
}

// Held returns the allocation's recorded tokens that are not owed, oldest first.
func (m *Manager) Held(allocID string) []Token {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a := m.accounts[allocID]; a != nil {
		return oldestFirst(a.held)
	}
	return nil
}

// Started reports whether the allocation has had all its tokens once, in this
// process or an earlier one, and has not ended since.
func (m *Manager) Started(allocID string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accounts[allocID]
	return a != nil && a.started
}

func oldestFirst(tokens map[string]Token) []Token {
	return slices.SortedFunc(maps.Values(tokens), func(a, b Token) int { return cmp.Compare(a.createIndex, b.createIndex) })
}

// Close stops all work and keeps all tokens. What is owed stays in the ledger;
// without a ledger, call [Manager.Drain] first. It may be called again.
func (m *Manager) Close() (err error) {
	m.closeOnce.Do(func() {
		m.mu.Lock()
		m.closed = true
		allocIDs := slices.Collect(maps.Keys(m.accounts))
		m.mu.Unlock()
		for _, allocID := range allocIDs {
			m.closeKeeper(allocID)
		}
		grace, cancel := context.WithTimeout(m.ctx, closeGrace)
		defer cancel()
		for _, allocID := range allocIDs {
			// A login that outlasts this leaves a stamped stray, and no more.
			_ = m.await(grace, allocID, func(a *account) bool { return a.logins == 0 })
		}
		m.mu.Lock()
		m.cancel()
		m.mu.Unlock()
		m.calls.Wait()
		m.background.Wait()
		for _, client := range m.clients {
			client.Close()
		}
		err = m.ledger.close()
	})
	return err
}

// enter admits a call, which must end with m.calls.Done.
func (m *Manager) enter() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return ErrClosed
	}
	m.calls.Add(1)
	return nil
}

func (m *Manager) closeKeeper(allocID string) {
	var keeper *Keeper
	m.mu.Lock()
	if a := m.accounts[allocID]; a != nil {
		keeper = a.keeper
	}
	m.mu.Unlock()
	if keeper != nil {
		keeper.Close()
	}
}

func (m *Manager) client(cluster string) (*Client, error) {
	if client := m.clients[cluster]; client != nil {
		return client, nil
	}
	return nil, Permanent(fmt.Errorf("this node has no Consul cluster named %q", cluster))
}
