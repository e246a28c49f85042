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

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/ledger"
)

// Defaults and limits of [Config].
const (
	DefaultMaxInFlight = 32
	DefaultBudget      = time.Minute
	MaxBudget          = 2 * time.Minute
	DefaultCheckEvery  = 5 * time.Minute
)

// InMemory is the LedgerPath of a manager that keeps nothing across restarts.
const InMemory = ":memory:"

// Config configures a [Manager]. Only LedgerPath is required.
type Config struct {
	// LedgerPath is the folder that keeps tokens across restarts, or [InMemory].
	LedgerPath string
	// MaxInFlight limits the requests to each Consul cluster. Allocations take turns at them.
	MaxInFlight int
	// Budget is how long a first start retries a temporary failure.
	Budget time.Duration
	// CheckEvery is how often each token is checked for having been deleted.
	CheckEvery time.Duration
	// SwapDeleted lets a secret stand for its replacement even if its token was deleted; see [Manager.Resolve].
	SwapDeleted bool
	// Services is set by a host whose tokens register services.
	Services Services
	// OnEvent is told of all that happens. It is called concurrently, must
	// return quickly, and must not wait for the manager.
	OnEvent func(Event)
	// Logger gets a line for each event.
	Logger hclog.Logger
}

// Manager owns the tokens of one node. It is safe for concurrent use.
type Manager struct {
	config Config
	ledger *ledger.Ledger
	opened time.Time

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// mu may be taken while an allocation's lock is held, but not the other way round.
	mu          sync.Mutex
	clients     map[string]*consulhttp.Client
	allocations map[string]*allocation
	// issuedTo finds the allocation of a secret that Nomad holds, by its digest.
	issuedTo map[string]*allocation
}

// Open reads the ledger, and resumes the clean-up that it records as unfinished.
// Call [Manager.AddCluster] next.
func Open(config Config) (*Manager, error) {
	switch {
	case config.LedgerPath == "":
		return nil, errors.New("LedgerPath is not set; without a ledger a restart leaks every token, so name a folder, or else ask for consultoken.InMemory")
	case config.Budget < 0 || config.Budget > MaxBudget:
		return nil, fmt.Errorf("the retry budget %s is not between 0 and %s", config.Budget, MaxBudget)
	case config.MaxInFlight < 0 || config.CheckEvery < 0:
		return nil, errors.New("neither MaxInFlight nor CheckEvery may be negative")
	}
	config.MaxInFlight = cmp.Or(config.MaxInFlight, DefaultMaxInFlight)
	config.Budget, config.CheckEvery = cmp.Or(config.Budget, DefaultBudget), cmp.Or(config.CheckEvery, DefaultCheckEvery)
	config.Logger = cmp.Or(config.Logger, hclog.NewNullLogger())
	m := &Manager{
		config: config, opened: time.Now(),
		clients: map[string]*consulhttp.Client{}, allocations: map[string]*allocation{}, issuedTo: map[string]*allocation{},
	}
	var contents ledger.Contents
	if config.LedgerPath != InMemory {
		var err error
		if m.ledger, contents, err = ledger.Open(config.LedgerPath); err != nil {
			return nil, fmt.Errorf("cannot use the token ledger %s: %w", config.LedgerPath, err)
		}
	}
	for _, damage := range contents.Damaged {
		config.Logger.Error("set a damaged file of the ledger aside; `consulhook reap` removes any token that only this file knew",
			"file", damage.Path, "error", damage.Err)
	}
	states, err := restore(contents)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot use the token ledger %s: %w", config.LedgerPath, err), m.ledger.Close())
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range states {
		m.addLocked(s).unlock()
	}
	return m, nil
}

// AddCluster gives the manager a Consul cluster's client settings, with the agent's token.
func (m *Manager) AddCluster(name string, config *api.Config) error {
	if config == nil {
		return fmt.Errorf("the Consul cluster %q has no settings", name)
	}
	client, err := consulhttp.New(config, m.config.MaxInFlight)
	if err != nil {
		return fmt.Errorf("cluster %q: %w", name, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.ctx.Err() != nil:
		return ErrClosed
	case m.clients[name] != nil:
		return fmt.Errorf("the Consul cluster %q was added twice", name)
	case m.config.Services != nil:
		m.running.Go(func() { m.watchHealth(name, client) })
	}
	m.clients[name] = client
	return nil
}

func (m *Manager) client(cluster string) *consulhttp.Client {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.clients[cluster]
}

// CheckLedger returns why the ledger cannot be written, or nil.
func (m *Manager) CheckLedger() error { return m.ledger.Check() }

// Close stops all work and keeps all tokens. Unfinished clean-up stays in the
// ledger; without one, call [Manager.Drain] first. It may be called again.
func (m *Manager) Close() error {
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.running.Wait()
	for _, client := range m.clients {
		client.Close()
	}
	return m.ledger.Close()
}

// lock returns an allocation with its lock held, and adds it if need be. It
// returns nil once the manager is closed.
func (m *Manager) lock(allocID string) *allocation {
	for {
		m.mu.Lock()
		a := m.allocations[allocID]
		if m.ctx.Err() != nil {
			m.mu.Unlock()
			return nil
		}
		if a == nil {
			defer m.mu.Unlock()
			return m.addLocked(newState(allocID))
		}
		m.mu.Unlock()
		a.mu.Lock()
		if !a.finished {
			return a
		}
		a.mu.Unlock()
	}
}

// addLocked starts an allocation's goroutine, and returns the allocation with its lock held.
func (m *Manager) addLocked(s *state) *allocation {
	a := newAllocation(m, s)
	m.allocations[s.id] = a
	for digest := range s.issued {
		m.issuedTo[digest] = a
	}
	a.mu.Lock()
	m.running.Go(a.run)
	return a
}

func (m *Manager) remove(a *allocation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.allocations, a.id)
	maps.DeleteFunc(m.issuedTo, func(_ string, holder *allocation) bool { return holder == a })
}

// read calls a function with the state of each given allocation that the manager
// has, or of all if none is given. The function must not change it.
func (m *Manager) read(read func(*state), allocIDs ...string) {
	m.mu.Lock()
	if len(allocIDs) == 0 {
		allocIDs = slices.Sorted(maps.Keys(m.allocations))
	}
	var found []*allocation
	for _, id := range allocIDs {
		if a := m.allocations[id]; a != nil {
			found = append(found, a)
		}
	}
	m.mu.Unlock()
	for _, a := range found {
		a.mu.Lock()
		read(a.state)
		a.mu.Unlock()
	}
}
