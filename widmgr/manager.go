package widmgr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
)

const (
	signTimeout = 20 * time.Second
	// Consul takes a JWT that has no expiry for 210 s after it was issued.
	lifetimeWithoutExpiry = 3 * time.Minute
)

var errClosed = errors.New("the identity manager is closed")

// Manager signs the identities of one allocation when they are asked for, and
// keeps them until they expire. It is safe for concurrent use, and runs a
// goroutine only while it signs.
type Manager struct {
	signer   Signer
	allocID  string
	minIndex uint64
	log      hclog.Logger

	ctx     context.Context
	cancel  context.CancelFunc
	signing sync.WaitGroup

	mu      sync.Mutex
	order   []Handle
	entries map[Handle]*entry
	batch   *batch
}

// entry is the state of a tracked identity. It is replaced, and never changed.
type entry struct {
	identity  Identity
	expiresAt time.Time
	// rejected keeps it out of the batches that others ask for.
	rejected bool
}

var unsigned = &entry{}

// batch is one call to the signer, shared by all who wait for it.
type batch struct {
	handles []Handle
	done    chan struct{}
	signed  map[Handle]Identity
	err     error
}

// NewManager returns a manager that signs nothing until [Manager.Get] asks. The
// logger may be nil.
func NewManager(alloc *api.Allocation, signer Signer, logger hclog.Logger) *Manager {
	if logger == nil {
		logger = hclog.NewNullLogger()
	}
	ctx, cancel := context.WithCancel(context.Background())
	return &Manager{
		signer:   signer,
		allocID:  alloc.ID,
		minIndex: max(alloc.CreateIndex, 1) - 1,
		log:      logger,
		ctx:      ctx,
		cancel:   cancel,
		entries:  map[Handle]*entry{},
	}
}

// Track sets the identities that are signed together, and forgets all others.
func (m *Manager) Track(handles []Handle) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.entries
	m.order, m.entries = make([]Handle, 0, len(handles)), make(map[Handle]*entry, len(handles))
	for _, handle := range handles {
		if _, repeated := m.entries[handle]; !repeated {
			m.order = append(m.order, handle)
			m.entries[handle] = cmp.Or(known[handle], unsigned)
		}
	}
}

// Get returns a tracked identity. If none is cached, it signs every tracked
// identity that is missing or has expired, in one batch; but see [Signer].
func (m *Manager) Get(ctx context.Context, handle Handle) (Identity, error) {
	for {
		identity, b, err := m.cachedOrBatch(handle)
		if b == nil {
			return identity, err
		}
		select {
		case <-ctx.Done():
			return Identity{}, fmt.Errorf("waiting for the signer: %w", context.Cause(ctx))
		case <-b.done:
		}
		if identity, ok := b.signed[handle]; ok {
			return identity, nil
		}
		if slices.Contains(b.handles, handle) {
			return Identity{}, b.failure(handle)
		}
	}
}

// Discard drops an identity that its audience found expired, so that the next
// [Manager.Get] signs again. It leaves a newer one for the same handle alone.
func (m *Manager) Discard(handle Handle, jwt string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if e, tracked := m.entries[handle]; tracked && e.identity.JWT.Reveal() == jwt {
		m.entries[handle] = unsigned
	}
}

// Close waits for the signer. It may be called again.
func (m *Manager) Close() {
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.signing.Wait()
}

func (m *Manager) cachedOrBatch(handle Handle) (Identity, *batch, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, tracked := m.entries[handle]
	switch {
	case m.ctx.Err() != nil:
		return Identity{}, nil, errClosed
	case !tracked:
		return Identity{}, nil, fmt.Errorf("identity %q is not tracked", handle.Identity)
	case time.Now().Before(e.expiresAt):
		return e.identity, nil, nil
	}
	if m.batch == nil {
		due := slices.DeleteFunc(slices.Clone(m.order), func(other Handle) bool {
			return other != handle && (m.entries[other].rejected || time.Now().Before(m.entries[other].expiresAt))
		})
		if small, ok := m.signer.(interface{ BatchSize() int }); ok {
			// The caller's own identity comes first, so that each batch brings an answer for someone.
			others := slices.DeleteFunc(due, func(other Handle) bool { return other == handle })
			due = append([]Handle{handle}, others[:min(len(others), max(0, small.BatchSize()-1))]...)
		}
		b := &batch{handles: due, done: make(chan struct{}), signed: make(map[Handle]Identity, len(due))}
		m.batch = b
		m.signing.Go(func() { m.sign(b) })
	}
	return Identity{}, m.batch, nil
}

func (m *Manager) sign(b *batch) {
	defer close(b.done)
	ctx, cancel := context.WithTimeout(m.ctx, signTimeout)
	defer cancel()
	identities, err := m.signer.Sign(ctx, Request{AllocID: m.allocID, MinIndex: m.minIndex, Handles: b.handles})
	if b.err = err; err != nil && m.ctx.Err() == nil {
		m.log.Debug("could not sign workload identities", "error", err)
	}
	for _, identity := range identities {
		b.signed[identity.Handle] = identity
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, handle := range b.handles {
		if _, tracked := m.entries[handle]; !tracked {
			continue
		}
		identity, signed := b.signed[handle]
		e := &entry{identity: identity, expiresAt: identity.Expiration, rejected: !signed && len(b.signed) > 0}
		if signed && e.expiresAt.IsZero() {
			e.expiresAt = time.Now().Add(lifetimeWithoutExpiry)
		}
		m.entries[handle] = e
	}
	m.batch = nil
}

// failure picks the handle's own rejection out of the batch's error.
func (b *batch) failure(handle Handle) error {
	if joined, ok := b.err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			if rejected, ok := errors.AsType[*RejectionError](err); ok && rejected.handle == handle {
				return rejected
			}
		}
	}
	if b.err == nil {
		return &RejectionError{handle: handle, reason: "its reply leaves the identity out"}
	}
	return b.err
}
