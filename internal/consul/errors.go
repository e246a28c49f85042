package consul

import (
	"context"
	"errors"
	"fmt"

	"github.com/consulhook/consulhook/consultoken"
)

// Errors for answers that Consul sends with status 200.
var (
	ErrFiltered = consultoken.WithCause(consultoken.CausePermissionDenied, errors.New("Consul left out what the token may not read"))
	ErrNoLeader = consultoken.WithCause(consultoken.CauseNoLeader, errors.New("Consul reports that it has no leader"))
)

var errAgentBehind = consultoken.WithCause(consultoken.CauseServerError, errors.New("the Consul agent does not yet know the token as its servers do"))

// Explain adds what was being done, the likely cause and the next step to an
// error. needs is the permission that the request takes, such as "acl:read".
// Either text may be empty. Explain returns nil for nil.
func (c *Client) Explain(doing, needs string, err error) error {
	if err == nil {
		return nil
	}
	if doing != "" {
		err = fmt.Errorf("%s: %w", doing, err)
	}
	switch cause := consultoken.Classify(err); {
	case errors.Is(err, context.Canceled):
		return err
	case needs == "", cause != consultoken.CausePermissionDenied && cause != consultoken.CauseTokenNotFound:
		return fmt.Errorf("%w; %s", err, cause.Explain())
	case !c.hasToken():
		return fmt.Errorf("%w; %s", err, noToken(needs))
	case cause == consultoken.CauseTokenNotFound:
		return fmt.Errorf("%w; %s; set CONSUL_HTTP_TOKEN to one that has %s", err, cause.Explain().Why, needs)
	}
	return fmt.Errorf("%w; the Consul token lacks %s", err, needs)
}

func noToken(needs string) string {
	return "there is no Consul token: set CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE to one that has " + needs
}
