package consultoken

import (
	"errors"
	"fmt"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

var (
	// ErrClosed is returned by a [Manager] that was closed.
	ErrClosed = errors.New("the Consul token manager is closed")
	// ErrStopped says that the allocation is stopping or has ended, or that its host has left.
	ErrStopped = errors.New("the allocation is stopping")
	// ErrStillTrying says that a wait for a running allocation's new token ended first. The logins go on.
	ErrStillTrying = errors.New("still trying")
	// ErrCleanUpPending says that a wait ended before the clean-up did. The [Manager]
	// goes on with it, and so does the next one that opens the same ledger.
	ErrCleanUpPending = errors.New("clean-up in Consul has not finished")
)

// LoginError says which workload got no token, and why. [Classify] gives its cause.
type LoginError struct {
	Key        Key
	AuthMethod string
	Err        error
}

func (e *LoginError) Error() string {
	message := fmt.Sprintf("no Consul token for %s from auth method %q: %v", e.Key, e.AuthMethod, e.Err)
	if _, ok := errors.AsType[*consulhttp.Error](e.Err); ok {
		message += "; " + Classify(e.Err).Explain().String()
	}
	return message
}

// Unwrap returns the underlying error.
func (e *LoginError) Unwrap() error { return e.Err }

func (s Spec) loginError(err error) error {
	return &LoginError{Key: s.Key, AuthMethod: s.AuthMethod, Err: err}
}

// Permanent marks an error of a [JWTSource] or of [Services] that trying again will not cure.
func Permanent(err error) error { return permanentError{err} }

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

func isPermanent(err error) bool {
	_, ok := errors.AsType[permanentError](err)
	return ok
}

func isTemporary(err error) bool { return !isPermanent(err) && Classify(err).Temporary() }

// WithCause returns an error to which [Classify] gives that cause.
func WithCause(cause Cause, err error) error { return causedError{cause, err} }

type causedError struct {
	cause Cause
	error
}

func (e causedError) Unwrap() error { return e.error }

func (e causedError) Cause() Cause { return e.cause }

func noIdentity(err error) error {
	cause := CauseSigningFailed
	if _, classified := errors.AsType[causedError](err); isPermanent(err) && !classified {
		cause = CauseSigningRefused
	}
	return WithCause(cause, fmt.Errorf("getting its identity: %w", err))
}

func unknownCluster(name string) error {
	return WithCause(CauseUnknownCluster, fmt.Errorf("this node has no Consul cluster named %q", name))
}
