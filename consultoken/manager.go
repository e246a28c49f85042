package consultoken

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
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

// Config configures a [Manager]. Only Clusters is required.
type Config struct {
	// Clusters holds each Consul cluster's client settings, with the agent's token.
	Clusters map[string]*api.Config
	// LedgerPath is the file that keeps tokens across restarts. It is created,
	// with its folder, if need be. Without one, tokens are kept in memory only.
	LedgerPath string
	// MaxInFlight limits the requests to each Consul cluster. Allocations take turns at them.
	MaxInFlight int
	// Budget is how long [Keeper.Await] retries a temporary failure.
	Budget time.Duration
	// CheckEvery is how often each token is checked for having been deleted.
	CheckEvery time.Duration
	// Services, if set, keeps a token from being logged out before the instance
	// that uses it is removed.
	Services Services
	// OnEvent, if set, is told of all that happens. It is called concurrently, must
	// return quickly, and must not call a method of the manager that waits.
	OnEvent func(Event)
	// Logger gets a line for each event.
	Logger hclog.Logger
}

// Manager owns the tokens of one node. It is safe for concurrent use, and runs
// goroutines only while it has work.
type Manager struct {
	clients  map[string]*consulhttp.Client
	ledger   ledger.Ledger
	services Services
	limits   limits
	onEvent  func(Event)
	log      hclog.Logger

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	close   func() error

	mu     sync.Mutex
	owners map[string]*owner
}

// Open restores the ledger, and resumes the logouts that it records as unfinished.
func Open(config Config) (*Manager, error) {
	switch {
	case config.Budget < 0 || config.Budget > MaxBudget:
		return nil, fmt.Errorf("the retry budget %s is not between 0 and %s", config.Budget, MaxBudget)
	case config.MaxInFlight < 0 || config.CheckEvery < 0:
		return nil, errors.New("neither MaxInFlight nor CheckEvery may be negative")
	}
	slots := cmp.Or(config.MaxInFlight, DefaultMaxInFlight)
	m := &Manager{
		clients: map[string]*consulhttp.Client{}, owners: map[string]*owner{},
		services: cmp.Or[Services](config.Services, noServices{}),
		// One allocation's logins can hang for reasons of its own, so they never take every slot.
		limits:  limits{cmp.Or(config.Budget, DefaultBudget), cmp.Or(config.CheckEvery, DefaultCheckEvery), slots - slots/8},
		onEvent: config.OnEvent, log: cmp.Or(config.Logger, hclog.NewNullLogger()),
	}
	var err error
	for name, cluster := range config.Clusters {
		if cluster == nil {
			return nil, fmt.Errorf("the Consul cluster %q has no settings", name)
		}
		if m.clients[name], err = consulhttp.New(cluster, slots); err != nil {
			return nil, fmt.Errorf("cluster %q: %w", name, err)
		}
	}
	var restored map[string]*ledger.Records
	if m.ledger, restored, err = ledger.Open(config.LedgerPath); err != nil {
		return nil, fmt.Errorf("cannot use the token ledger %s: %w", config.LedgerPath, err)
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.close = sync.OnceValue(m.stop)
	for allocID, records := range restored {
		m.owners[allocID] = m.newOwner(allocID, records)
	}
	for allocID := range restored {
		m.post(allocID, func(*owner) {})
	}
	return m, nil
}

// Close stops all work and keeps all tokens. Unfinished clean-up stays in the
// ledger; without a ledger, call [Manager.Drain] first. It may be called again.
func (m *Manager) Close() error { return m.close() }

func (m *Manager) stop() error {
	for allocID := range maps.Collect(m.summaries) {
		_ = m.await(m.ctx, allocID, (*owner).closeKeeper) // Nothing ends this wait.
	}
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.running.Wait()
	for _, client := range m.clients {
		client.Close()
	}
	return m.ledger.Close()
}

func (m *Manager) newOwner(allocID string, records *ledger.Records) *owner {
	o := &owner{
		state: newState(allocID, m.limits), manager: m, clients: map[string]*Client{}, reported: map[Cause]time.Time{},
		replies: make(chan func()), mail: make(chan struct{}, 1),
	}
	// The jitter keeps allocations that were restored together from checking together.
	o.limits.checkEvery -= rand.N(o.limits.checkEvery/10 + 1)
	for name, client := range m.clients {
		o.clients[name] = &Client{client, m.ctx, func(instance string) {
			m.emit(Event{Kind: EventRemoval, AllocID: allocID, Instance: instance})
		}}
	}
	o.restore(records, time.Now())
	o.summary.Store(o.summarize())
	return o
}

// await has the allocation's owner run try: once, and then after each change
// until it returns true or ctx ends.
func (m *Manager) await(ctx context.Context, allocID string, try func(*owner) bool) error {
	done := m.submit(ctx, allocID, try)
	defer context.AfterFunc(ctx, func() { m.post(allocID, func(*owner) {}) })()
	return <-done
}

// do has the allocation's owner run change, and waits until the ledger has it.
func (m *Manager) do(allocID string, change func(*owner)) error { return <-m.post(allocID, change) }

// post is do without the wait. The owner takes requests in the order in which they came.
func (m *Manager) post(allocID string, change func(*owner)) <-chan error {
	return m.submit(m.ctx, allocID, func(o *owner) bool {
		change(o)
		return true
	})
}

func (m *Manager) submit(ctx context.Context, allocID string, try func(*owner) bool) <-chan error {
	r := &request{ctx, try, make(chan error, 1)}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		r.done <- ErrClosed
		return r.done
	}
	if m.owners[allocID] == nil {
		m.owners[allocID] = m.newOwner(allocID, &ledger.Records{})
	}
	o := m.owners[allocID]
	if o.inbox = append(o.inbox, r); len(o.inbox) == 1 {
		o.mail <- struct{}{}
	}
	if !o.awake {
		o.awake = true
		m.running.Go(o.run)
	}
	return r.done
}

func (m *Manager) takeInbox(o *owner) (inbox []*request) {
	m.mu.Lock()
	defer m.mu.Unlock()
	inbox, o.inbox = o.inbox, nil
	return inbox
}

// dismiss lets an owner's goroutine end, unless a request has just come. It
// drops the state too, once that holds nothing.
func (m *Manager) dismiss(o *owner) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(o.inbox) > 0 {
		return false
	}
	o.awake = false
	if o.keeper != nil || len(o.sending) > 0 || !o.summary.Load().empty {
		return true
	}
	if remembered := time.Until(o.endedAt.Add(endedMemory)); remembered > 0 {
		time.AfterFunc(remembered, func() { m.post(o.allocID, func(*owner) {}) })
	} else {
		delete(m.owners, o.allocID)
	}
	return true
}
