package nomad

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
)

// ErrUnexpected marks an answer with status 200 that makes no sense.
var ErrUnexpected = errors.New("Nomad's answer makes no sense")

var (
	errStale       = errors.New("the list is not from the leader, and may be stale")
	errPagesRepeat = fmt.Errorf("%w: the pages of the list repeat", ErrUnexpected)
)

// answerError prints an answer from Nomad briefly, and without secrets.
type answerError struct{ answer api.UnexpectedResponseError }

func redacted(err error) error {
	if answer, ok := errors.AsType[api.UnexpectedResponseError](err); ok {
		return answerError{answer}
	}
	return err
}

// A proxy's error page may echo the token, which is a UUID or a JWT.
var secretLike = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|eyJ[\w.-]+`)

func (e answerError) Error() string {
	return fmt.Sprintf("Nomad answered %d %.300q", e.answer.StatusCode(), secretLike.ReplaceAllString(e.answer.Body(), "[redacted]"))
}

func (e answerError) Unwrap() error { return e.answer }

// Status returns the HTTP status of Nomad's answer, or 0 if err holds none.
func Status(err error) int {
	answer, _ := errors.AsType[api.UnexpectedResponseError](err)
	return answer.StatusCode()
}

// NotFound reports whether Nomad itself said that an object does not exist, such as
// an "alloc" or a "node". A bare 404, which any proxy can send, does not count.
func NotFound(err error, thing string) bool {
	answer, _ := errors.AsType[api.UnexpectedResponseError](err)
	return answer.StatusCode() == http.StatusNotFound && strings.Contains(answer.Body(), thing+" not found")
}

// ACLsOff reads the answer of /v1/acl/token/self, which differs by version.
func ACLsOff(self api.ACLToken, err error) bool {
	return err == nil && self.AccessorID == "acls-disabled" || Classify(err) == consultoken.CauseACLsDisabled
}

// answers recognizes errors by their text where the HTTP status is not enough:
// Nomad answers 500 for many kinds of bad token, and for an allocation that the
// token may not see.
var answers = []struct {
	text  *regexp.Regexp
	cause consultoken.Cause
}{
	{regexp.MustCompile(`token (is )?expired`), consultoken.CauseJWTExpired},
	{regexp.MustCompile(`ACL token not found|acl token lookup failed|signed token|invalid signature|no such key|not found in keyring|allocation (is terminal|does not exist)`), consultoken.CauseTokenNotFound},
	{regexp.MustCompile(`Unknown allocation`), consultoken.CausePermissionDenied},
	{regexp.MustCompile(`no servers`), consultoken.CauseNoLeader},
}

// Classify returns the cause of an error from this package, and "" for nil. An
// expired token or workload identity is [consultoken.CauseJWTExpired].
func Classify(err error) consultoken.Cause {
	answer, answered := errors.AsType[api.UnexpectedResponseError](err)
	_, lacking := errors.AsType[LacksError](err)
	switch {
	case lacking:
		return consultoken.CausePermissionDenied
	case errors.Is(err, errStale):
		return consultoken.CauseNoLeader
	case errors.Is(err, ErrUnexpected):
		return consultoken.CauseRejected
	case !answered:
		return consultoken.Classify(err)
	}
	for _, known := range answers {
		if known.text.MatchString(answer.Body()) {
			return known.cause
		}
	}
	if answer.StatusCode() == http.StatusUnauthorized || answer.StatusCode() == http.StatusForbidden {
		return consultoken.CausePermissionDenied
	}
	// The two systems word their other faults alike.
	cause := consultoken.Classify(consulapi.StatusError{Code: answer.StatusCode(), Body: answer.Body()})
	if _, known := advice[cause]; !known {
		return consultoken.CauseRejected
	}
	return cause
}

// Refused reports whether Nomad turned the token down: as unknown, as expired,
// or for lack of a permission.
func Refused(err error) bool {
	cause := Classify(err)
	return cause == consultoken.CausePermissionDenied || cause == consultoken.CauseTokenNotFound || cause == consultoken.CauseJWTExpired
}

// Advice is [consultoken.Cause.Explain] for Nomad. It knows every cause that [Classify] returns.
func Advice(cause consultoken.Cause) consultoken.Explanation { return advice[cause] }

// Explain adds what was being done, the likely cause and the next step to an
// error. needs is the permission that the request takes, such as "node:read",
// or empty. Explain returns nil for nil.
func (c *Client) Explain(doing, needs string, err error) error {
	if c.region != "" {
		doing += fmt.Sprintf(" in region %q", c.region)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, context.Canceled):
		return fmt.Errorf("%s: %w", doing, err)
	case needs != "" && Refused(err):
		return fmt.Errorf("%s: %w; the Nomad token (NOMAD_TOKEN) is not valid there, or lacks %s", doing, err, needs)
	}
	return fmt.Errorf("%s: %w; %s", doing, err, Advice(Classify(err)))
}

var advice = map[consultoken.Cause]consultoken.Explanation{
	consultoken.CauseUnreachable: {
		Why: "Nomad cannot be reached",
		Fix: "check that its agent runs, and that the address (NOMAD_ADDR) is its HTTP port",
	},
	consultoken.CauseTimeout: {
		Why: "Nomad did not answer in time",
		Fix: "check its load, and any firewall or proxy on the way",
	},
	consultoken.CauseTLS: {
		Why: "the TLS settings do not fit Nomad's",
		Fix: "check the CA (NOMAD_CACERT), the server's name (NOMAD_TLS_SERVER_NAME) and the client certificate (NOMAD_CLIENT_CERT, NOMAD_CLIENT_KEY)",
	},
	consultoken.CauseNoLeader: {
		Why: "Nomad has no leader",
		Fix: "check that a majority of its servers run and reach one another, with `nomad server members`",
	},
	consultoken.CauseRateLimited: {
		Why: "Nomad is limiting requests",
		Fix: "lower the load, or raise the limits block in its configuration",
	},
	consultoken.CauseServerError: {
		Why: "Nomad, or a proxy in front of it, failed",
		Fix: "check NOMAD_REGION, and read the logs of the agent and of the servers",
	},
	consultoken.CauseRejected: {
		Why: "the answer is not one that Nomad is known to give",
		Fix: "check that the address is Nomad's, and that no proxy answers in its place",
	},
	consultoken.CauseACLsDisabled: {
		Why: "Nomad's ACLs are off",
		Fix: "set acl.enabled = true on every Nomad agent, then run `nomad acl bootstrap`",
	},
	consultoken.CauseTokenNotFound: {
		Why: "Nomad does not know the token (it was deleted, is another cluster's, or is an accessor ID in place of the secret)",
		Fix: "use the Secret ID that `nomad acl token info` or `nomad acl token create` prints",
	},
	consultoken.CauseJWTExpired: {
		Why: "the Nomad token has expired",
		Fix: "set NOMAD_TOKEN to a new one",
	},
	consultoken.CausePermissionDenied: {
		Why: "the Nomad token (NOMAD_TOKEN) is missing or not valid, or lacks a permission",
		Fix: "see what it may do with `consulhook doctor`",
	},
}
