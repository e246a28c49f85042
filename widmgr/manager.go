package widmgr

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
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
	minRenewalWait        = time.Second
)

// ErrClosed is returned by a [Manager] that was closed.
var ErrClosed = errors.New("the identity manager is closed")

// Manager keeps the signed identities of one allocation. It is safe for
// concurrent use, and runs a goroutine only while it signs.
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
	entries map[Handle]entry
	batch   *batch
	renewal *time.Timer
}

// entry is the state of a tracked identity. The zero value is not signed yet.
type entry struct {
	identity  Identity
	renewAt   time.Time
	expiresAt time.Time
}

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
		entries:  map[Handle]entry{},
	}
}

// Track sets the identities that are signed together and kept fresh, and
// forgets all others.
func (m *Manager) Track(handles []Handle) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.entries
	m.order, m.entries = nil, make(map[Handle]entry, len(handles))
	for _, handle := range handles {
		if _, repeated := m.entries[handle]; !repeated {
			m.order = append(m.order, handle)
			m.entries[handle] = known[handle]
		}
	}
}

// Get returns a tracked identity. If none is cached, it signs every tracked
// identity that is missing or due, in one batch.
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
		m.entries[handle] = entry{}
	}
}

// Close stops renewals and waits for the signer. It may be called again.
func (m *Manager) Close() {
	m.mu.Lock()
	m.cancel()
	if m.renewal != nil {
		m.renewal.Stop()
	}
	m.mu.Unlock()
	m.signing.Wait()
}

func (m *Manager) cachedOrBatch(handle Handle) (Identity, *batch, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, tracked := m.entries[handle]
	switch {
	case m.ctx.Err() != nil:
		return Identity{}, nil, ErrClosed
	case !tracked:
		return Identity{}, nil, fmt.Errorf("identity %q is not tracked", handle.Identity)
	case time.Now().Before(e.expiresAt):
		return e.identity, nil, nil
	}
	m.startBatch()
	return Identity{}, m.batch, nil
}

// startBatch signs what is due, unless a batch is under way. It needs m.mu.
func (m *Manager) startBatch() {
	if m.batch != nil || m.ctx.Err() != nil {
		return
	}
	now := time.Now()
	due := slices.DeleteFunc(slices.Clone(m.order), func(h Handle) bool { return now.Before(m.entries[h].renewAt) })
	if len(due) == 0 {
		m.scheduleRenewal()
		return
	}
	b := &batch{handles: due, done: make(chan struct{}), signed: make(map[Handle]Identity, len(due))}
	m.batch = b
	m.signing.Go(func() { m.sign(b) })
}

func (m *Manager) sign(b *batch) {
	defer close(b.done)
	ctx, cancel := context.WithTimeout(m.ctx, signTimeout)
	defer cancel()
	identities, err := m.signer.Sign(ctx, Request{AllocID: m.allocID, MinIndex: m.minIndex, Handles: b.handles})
	if b.err = err; err != nil && m.ctx.Err() == nil {
		m.log.Warn("could not sign workload identities", "error", err)
	}
	for _, identity := range identities {
		b.signed[identity.Handle] = identity
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	// One draw for the batch, so that its identities are renewed together.
	now, jitter := time.Now(), rand.Float64()
	for _, handle := range b.handles {
		e, tracked := m.entries[handle]
		if !tracked {
			continue
		}
		if identity, ok := b.signed[handle]; ok {
			e = entry{identity: identity, expiresAt: identity.Expiration}
			if e.expiresAt.IsZero() {
				e.expiresAt = now.Add(lifetimeWithoutExpiry)
			}
		}
		e.renewAt = renewAt(now, e.expiresAt, jitter)
		m.entries[handle] = e
	}
	m.batch = nil
	m.scheduleRenewal()
}

// renewAt is a little past halfway to the expiry. It also spaces the tries
// after a failure, which so come faster as the expiry nears.
func renewAt(now, expires time.Time, jitter float64) time.Time {
	if !expires.After(now) {
		return time.Time{}
	}
	return now.Add(time.Duration(float64(expires.Sub(now)) * (0.5 + 0.1*jitter)))
}

// scheduleRenewal needs m.mu. An identity that has lapsed waits for the next Get.
func (m *Manager) scheduleRenewal() {
	var next time.Time
	for _, e := range m.entries {
		if !e.renewAt.IsZero() && (next.IsZero() || e.renewAt.Before(next)) {
			next = e.renewAt
		}
	}
	if m.renewal != nil {
		m.renewal.Stop()
	}
	if next.IsZero() || m.ctx.Err() != nil {
		return
	}
	m.renewal = time.AfterFunc(max(time.Until(next), minRenewalWait), func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.startBatch()
	})
}

// failure picks the handle's own rejection out of the batch's error.
func (b *batch) failure(handle Handle) error {
	if joined, ok := b.err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			if rejection, ok := errors.AsType[*RejectionError](err); ok && rejection.Handle == handle {
				return rejection
			}
		}
	}
	if b.err == nil {
		return &RejectionError{Handle: handle, Reason: "its reply leaves the identity out"}
	}
	return b.err
}
