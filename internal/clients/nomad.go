// Package clients connects the commands to Consul and Nomad, as the standard
// CONSUL_* and NOMAD_* variables say.
package clients

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// Nomad returns a client for the Nomad that the environment names. It has no
// timeout: give each request a context.
func Nomad() (*api.Client, error) {
	client, err := api.NewClient(api.DefaultConfig())
	if err != nil {
		return nil, fmt.Errorf("configuring the Nomad client from the NOMAD_* variables: %w", err)
	}
	return client, nil
}

// NomadStatus returns the HTTP status of Nomad's answer, or 0 if err holds none.
func NomadStatus(err error) int {
	answer, _ := errors.AsType[api.UnexpectedResponseError](err)
	return answer.StatusCode()
}

// AllocNotFound reports whether Nomad itself said that it has no such
// allocation. A bare 404, which any proxy can send, does not count.
func AllocNotFound(err error) bool {
	answer, ok := errors.AsType[api.UnexpectedResponseError](err)
	return ok && answer.StatusCode() == http.StatusNotFound && strings.Contains(answer.Body(), "alloc not found")
}
