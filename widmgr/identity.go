// Package widmgr obtains signed workload identities for one allocation.
//
// A [Signer] only signs: [RPCSigner] asks a Nomad server, and [LocalSigner] uses
// a key of its own. A [Manager] batches the requests, and keeps the results
// until they expire.
package widmgr

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/taskenv"
)

// Kind says what an identity belongs to.
type Kind string

// The kinds of workload.
const (
	KindTask    Kind = "task"
	KindService Kind = "service"
)

// Handle names one identity of an allocation. It is comparable.
type Handle struct {
	Kind Kind
	// Identity is the identity's name in the job.
	Identity string
	// Workload is the task's or service's name as written. Nomad finds the identity by it.
	Workload string
	// Name is Workload interpolated. It goes into the JWT's claims.
	Name string
}

// TaskHandle returns the handle of one of a task's identities.
func TaskHandle(task *api.Task, identity string) Handle {
	return Handle{Kind: KindTask, Identity: identity, Workload: task.Name, Name: task.Name}
}

// ServiceHandle returns the handle of a service's identity, with the service's
// name interpolated from env.
func ServiceHandle(service *api.Service, env taskenv.Env) (Handle, error) {
	if service.Identity == nil {
		return Handle{}, fmt.Errorf("service %q has no identity", service.Name)
	}
	name, err := env.Expand(service.Name)
	if err != nil {
		return Handle{}, err
	}
	return Handle{Kind: KindService, Identity: service.Identity.Name, Workload: service.Name, Name: name}, nil
}

// JWT is a signed identity. It prints and encodes as "[redacted]".
type JWT struct{ redact.Secret }

// NewJWT wraps a compact JWT.
func NewJWT(compact string) JWT { return JWT{redact.NewSecret(compact)} }

// Identity is a signed identity.
type Identity struct {
	Handle
	JWT JWT
	// Expiration is zero for an identity without a TTL.
	Expiration time.Time
}

// Request asks for identities of one allocation.
type Request struct {
	AllocID string
	// MinIndex makes a lagging server wait until it knows the allocation. It is
	// the allocation's CreateIndex less 1: Nomad blocks on any later index.
	MinIndex uint64
	Handles  []Handle
}

// Signer signs identities. One that also has a method BatchSize() int is asked for
// that many at a time, so that the first can be used while the others are being signed.
type Signer interface {
	// Sign returns the identities that it could sign, in any order, and an error
	// for the others; see [ErrRefused].
	Sign(ctx context.Context, req Request) ([]Identity, error)
}

// ErrRefused marks a signing error that trying again will not cure.
var ErrRefused = errors.New("signing was refused")

// RejectionError says why one identity was not signed. It is an [ErrRefused].
type RejectionError struct {
	handle Handle
	reason string
}

func (e *RejectionError) Error() string {
	return fmt.Sprintf("the signer rejected identity %q of %s %q: %s", e.handle.Identity, e.handle.Kind, e.handle.Workload, e.reason)
}

// Unwrap returns [ErrRefused].
func (*RejectionError) Unwrap() error { return ErrRefused }
