package consultoken

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/hashicorp/consul/api"
)

// Cause is the class of an error on the way to or from Consul. Its values are stable.
type Cause string

// The causes that [Classify] tells apart.
const (
	CauseUnreachable       Cause = "unreachable"
	CauseTimeout           Cause = "timeout"
	CauseTLS               Cause = "tls"
	CauseNoLeader          Cause = "no-leader"
	CauseRateLimited       Cause = "rate-limited"
	CauseServerError       Cause = "server-error"
	CauseRejected          Cause = "rejected"
	CauseACLsDisabled      Cause = "acls-disabled"
	CauseNotBootstrapped   Cause = "not-bootstrapped"
	CauseEnterpriseOnly    Cause = "enterprise-only"
	CauseTokenNotFound     Cause = "token-not-found"
	CausePermissionDenied  Cause = "permission-denied"
	CauseUnknownService    Cause = "unknown-service"
	CauseNotReplicated     Cause = "not-replicated"
	CauseAuthMethodMissing Cause = "auth-method-missing"
	CauseNoBinding         Cause = "no-binding"
	CauseBindName          Cause = "bind-name"
	CauseJWKSUnreachable   Cause = "jwks-unreachable"
	CauseJWTExpired        Cause = "jwt-expired"
	CauseJWTNotYetValid    Cause = "jwt-not-yet-valid"
	CauseJWTSignature      Cause = "jwt-signature"
	CauseJWTAudience       Cause = "jwt-audience"
	CauseJWTClaims         Cause = "jwt-claims"
	CauseJWTMalformed      Cause = "jwt-malformed"
	CauseNoReplication     Cause = "no-token-replication"

	// Consul has no part in these.
	CauseSigningRefused Cause = "signing-refused"
	CauseSigningFailed  Cause = "signing-failed"
	CauseUnknownCluster Cause = "unknown-cluster"
	CauseLedger         Cause = "ledger"
	CausePublish        Cause = "publish"
)

// Temporary reports whether the same request may succeed later.
func (c Cause) Temporary() bool {
	switch c {
	case CauseUnreachable, CauseTimeout, CauseNoLeader, CauseRateLimited, CauseServerError,
		CauseNotReplicated, CauseJWKSUnreachable, CauseJWTNotYetValid, CauseSigningFailed, CausePublish:
		return true
	}
	return false
}

// answers holds the wordings of Consul 1.8 and of 1.15 and later. The first
// match wins. Agents put prefixes before them, so any part of a body may match.
var answers = []struct {
	text  string
	cause Cause
}{
	// First, because these quote names that a user chose.
	{"bind name for bind target is invalid", CauseBindName},
	{"invalid bind name", CauseBindName},
	{"templated policy failed validation", CauseBindName},
	{"Unknown service", CauseUnknownService},
	{"unknown service ID", CauseUnknownService},
	{"Unknown check", CauseUnknownService},
	{"ACL not found: auth method", CauseAuthMethodMissing},

	{"error checking JWKSURL", CauseJWKSUnreachable},
	{"No cluster leader", CauseNoLeader},
	{"No known Consul servers", CauseNoLeader},
	{"currently in legacy mode", CauseNoLeader},
	{"rate limit exceeded", CauseRateLimited},
	{"ACL support disabled", CauseACLsDisabled},
	{"Token replication is required", CauseNoReplication},
	{"must be bootstrapped", CauseNotBootstrapped},
	{"Consul Enterprise feature", CauseEnterpriseOnly},
	{"fetching keys", CauseJWKSUnreachable},
	{"token is expired", CauseJWTExpired},
	{"token not valid yet", CauseJWTNotYetValid},
	{"issued in the future", CauseJWTNotYetValid},
	{"aud claim does not match", CauseJWTAudience},
	{"invalid audience", CauseJWTAudience},
	{"audience claim found in JWT but no audiences are bound", CauseJWTAudience},
	{"error validating claims", CauseJWTClaims},
	{"missing jwt", CauseJWTMalformed},
	{"malformed jwt", CauseJWTMalformed},
	{"error parsing token", CauseJWTMalformed},
	{"failed to verify id token signature", CauseJWTSignature},
	{"no known key successfully validated", CauseJWTSignature},
	{"ACL not found", CauseTokenNotFound},
	{"token does not exist", CauseTokenNotFound},
	{"Cannot find token to delete", CauseTokenNotFound},
	{"Permission denied", CausePermissionDenied},
	{"HTTP request to an HTTPS server", CauseTLS},
}

// Classify returns the cause of an error from Consul, or from code that asks it, and
// "" for nil. An error that has a method Cause says it itself. A status code alone
// never means [CauseTokenNotFound]: any proxy can answer 403 or 404.
func Classify(err error) Cause {
	if err == nil {
		return ""
	}
	var known interface{ Cause() Cause }
	if errors.As(err, &known) {
		return known.Cause()
	}
	if answer, ok := errors.AsType[api.StatusError](err); ok {
		return classifyAnswer(answer)
	}
	failure, ok := errors.AsType[net.Error](err)
	switch {
	case isTLSFault(err):
		return CauseTLS
	case errors.Is(err, context.DeadlineExceeded) || ok && failure.Timeout():
		return CauseTimeout
	case isOtherJSON(err):
		return CauseRejected
	}
	return CauseUnreachable
}

// isOtherJSON is true for a whole reply that is not what was asked for. Asking again would not change it.
func isOtherJSON(err error) bool {
	_, syntax := errors.AsType[*json.SyntaxError](err)
	_, shape := errors.AsType[*json.UnmarshalTypeError](err)
	_, inTransit := errors.AsType[*url.Error](err)
	return syntax || shape || !inTransit && errors.Is(err, io.EOF)
}

func classifyAnswer(answer api.StatusError) Cause {
	for _, known := range answers {
		if strings.Contains(answer.Body, known.text) {
			return known.cause
		}
	}
	switch {
	case answer.Code == http.StatusTooManyRequests:
		return CauseRateLimited
	case answer.Code == http.StatusRequestTimeout:
		return CauseTimeout
	case answer.Code >= http.StatusInternalServerError:
		return CauseServerError
	}
	return CauseRejected
}

func isTLSFault(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	// crypto/tls reports the peer's alerts under this operation.
	operation, ok := errors.AsType[*net.OpError](err)
	return untrusted || notTLS || errors.Is(err, http.ErrSchemeMismatch) || ok && operation.Op == "remote error"
}

// AtLogin reclassifies the answers that mean something else to a login, which
// carries no token that could be unknown or lack a permission.
func (c Cause) AtLogin() Cause {
	switch c {
	case CauseTokenNotFound:
		return CauseAuthMethodMissing
	case CausePermissionDenied:
		return CauseNoBinding
	}
	return c
}
