// Package clients connects the commands to Nomad, as the standard NOMAD_*
// variables say, and reads its answers. For Consul, consultoken does the same.
package clients

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
)

// NomadTimeout bounds a request to Nomad, less the time that it asks to block for.
const NomadTimeout = 20 * time.Second

// Nomad returns a client for the Nomad that the environment names.
func Nomad() (*api.Client, error) {
	client, err := api.NewClient(api.DefaultConfig())
	if err != nil {
		return nil, fmt.Errorf("configuring the Nomad client from the NOMAD_* variables: %w", err)
	}
	return client, nil
}

// NomadGet reads one path within [NomadTimeout]. Its error is a [NomadError].
func NomadGet[T any](ctx context.Context, client *api.Client, path string, options api.QueryOptions) (result T, meta *api.QueryMeta, err error) {
	ctx, cancel := context.WithTimeout(ctx, NomadTimeout+options.WaitTime)
	defer cancel()
	meta, err = client.Raw().Query(path, &result, options.WithContext(ctx))
	return result, meta, NomadError(err)
}

// NomadError makes an answer from Nomad short and safe to print, and keeps it
// for [errors.As]. It returns any other error as it is.
func NomadError(err error) error {
	if answer, ok := errors.AsType[api.UnexpectedResponseError](err); ok {
		return nomadAnswer{answer}
	}
	return err
}

type nomadAnswer struct{ answer api.UnexpectedResponseError }

// A proxy's error page may echo the token, which is a UUID or a JWT.
var secretLike = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|eyJ[\w.-]+`)

func (e nomadAnswer) Error() string {
	return fmt.Sprintf("Nomad answered %d %.300q", e.answer.StatusCode(), secretLike.ReplaceAllString(e.answer.Body(), "[redacted]"))
}

func (e nomadAnswer) Unwrap() error { return e.answer }

// NomadStatus returns the HTTP status of Nomad's answer, or 0 if err holds none.
func NomadStatus(err error) int {
	answer, _ := errors.AsType[api.UnexpectedResponseError](err)
	return answer.StatusCode()
}

func nomadSays(err error, status int, text string) bool {
	answer, ok := errors.AsType[api.UnexpectedResponseError](err)
	return ok && answer.StatusCode() == status && strings.Contains(answer.Body(), text)
}

// NomadNotFound reports whether Nomad itself said that it has no such thing: an
// "alloc" or a "node", say. A bare 404, which any proxy can send, does not count.
func NomadNotFound(err error, thing string) bool {
	return nomadSays(err, http.StatusNotFound, thing+" not found")
}

// NomadACLsOff reads the answer of /v1/acl/token/self, which differs by version.
func NomadACLsOff(self api.ACLToken, err error) bool {
	return err == nil && self.AccessorID == "acls-disabled" || nomadSays(err, http.StatusBadRequest, "ACL support disabled")
}
