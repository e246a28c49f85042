package consultoken

import (
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/consul/api"
)

// ErrClosed is returned by a [Manager] or [Keeper] that was closed.
var ErrClosed = errors.New("the Consul token manager is closed")

// ErrStillTrying says that a wait for a running allocation's new token ended first. The keeper goes on.
var ErrStillTrying = errors.New("still trying")

// LoginError says which workload got no token, and why. [Classify] gives its cause.
type LoginError struct {
	Key        Key
	AuthMethod string
	Err        error
}

func (e *LoginError) Error() string {
	message := fmt.Sprintf("no Consul token for %s from auth method %q: %v", e.Key, e.AuthMethod, e.Err)
	if known, ok := errors.AsType[*consulError](e.Err); ok {
		message += "; " + known.cause.Explain().String()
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

func temporary(err error) bool {
	if _, ok := errors.AsType[permanentError](err); ok {
		return false
	}
	return Classify(err).Temporary()
}

// localError is a failure that Consul had no part in.
type localError struct {
	cause Cause
	error
}

func (e localError) Unwrap() error { return e.error }

func noIdentity(err error) error {
	cause := CauseSigningFailed
	if _, ok := errors.AsType[permanentError](err); ok {
		cause = CauseSigningRefused
	}
	return localError{cause, fmt.Errorf("getting its identity: %w", err)}
}

func unknownCluster(name string) error {
	return localError{CauseUnknownCluster, fmt.Errorf("this node has no Consul cluster named %q", name)}
}

// consulError is a classified error from which secrets have been removed.
type consulError struct {
	cause Cause
	err   error
}

const maxQuotedAnswer = 300

func (e *consulError) Error() string {
	if answer, ok := errors.AsType[api.StatusError](e.err); ok {
		return fmt.Sprintf("Consul answered %d %.*q", answer.Code, maxQuotedAnswer, answer.Body)
	}
	return "no answer from Consul: " + e.err.Error()
}

func (e *consulError) Unwrap() error { return e.err }

// classified hides secrets, which a proxy's error page may echo.
func classified(err error, secrets ...Secret) *consulError {
	hide := func(text string) string {
		for _, secret := range secrets {
			if value := secret.Reveal(); value != "" {
				text = strings.ReplaceAll(text, value, redacted)
			}
		}
		return text
	}
	cause := Classify(err)
	if answer, ok := errors.AsType[api.StatusError](err); ok {
		answer.Body = hide(answer.Body)
		err = answer
	} else if text := hide(err.Error()); text != err.Error() {
		err = errors.New(text)
	}
	return &consulError{cause, err}
}
