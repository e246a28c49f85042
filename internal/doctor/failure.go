package doctor

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

const (
	consulAddressVariable = "CONSUL_HTTP_ADDR"
	nomadAddressVariable  = "NOMAD_ADDR"
)

// endpoint is the address that a client uses, and the variable that sets it.
type endpoint struct{ url, variable string }

// printable leaves out a user name and password.
func (e endpoint) printable() string { return request.WithoutPassword(e.url) }

func (e endpoint) String() string {
	if os.Getenv(e.variable) == "" {
		return fmt.Sprintf("%s (the default, as %s is not set)", e.printable(), e.variable)
	}
	return fmt.Sprintf("%s (from %s)", e.printable(), e.variable)
}

func (s System) explain(cause consultoken.Cause) consultoken.Explanation {
	if s == Nomad {
		return nomad.Advice(cause)
	}
	return cause.Explain()
}

func (s System) classify(err error) consultoken.Cause {
	if s == Nomad {
		return nomad.Classify(err)
	}
	return consultoken.Classify(err)
}

// denied reports whether a request failed for lack of a permission.
func (s System) denied(err error) bool { return s.classify(err) == consultoken.CausePermissionDenied }

// quote hides secrets before it shortens, which could cut one in two.
func (s *side) quote(err error) string {
	if answer, ok := errors.AsType[nomadapi.UnexpectedResponseError](err); ok {
		return fmt.Sprintf("Nomad answered %d %.300q", answer.StatusCode(), s.hidden.hide(answer.Body()))
	}
	if answer, ok := errors.AsType[consulapi.StatusError](err); ok {
		return fmt.Sprintf("Consul answered %d %.300q", answer.Code, s.hidden.hide(answer.Body))
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	return fmt.Sprintf("%.400s", s.hidden.hide(err.Error()))
}

// failure explains a request that got no proper answer.
func (s *side) failure(doing string, err error) Finding {
	if finding, wrong := s.wrongScheme(err); wrong {
		return finding
	}
	cause := s.system.classify(err)
	switch cause {
	case consultoken.CauseUnreachable, consultoken.CauseTimeout, consultoken.CauseTLS, consultoken.CauseNoLeader,
		consultoken.CauseRateLimited, consultoken.CauseServerError, consultoken.CauseEnterpriseOnly, consultoken.CauseNotBootstrapped,
		consultoken.CauseNoReplication:
	default:
		cause = consultoken.CauseRejected
	}
	finding := s.system.explained(Error, cause, fmt.Sprintf("%s at %s: %s", doing, s.endpoint, s.quote(err)))
	// Consul's client keeps that slash, and asks for //v1.
	if cause == consultoken.CauseRejected && s.system == Consul && strings.HasSuffix(s.endpoint.url, "/") {
		finding.Fix = fmt.Sprintf(`remove the "/" at the end of %s; if that does not help, %s`, s.endpoint.variable, finding.Fix)
	}
	if cause == consultoken.CauseUnreachable && s.system == Nomad && inTask() {
		finding.Fix += "; in a task, `" + `env { NOMAD_ADDR = "unix://${NOMAD_SECRETS_DIR}/api.sock" }` + "` always reaches it"
	}
	return finding
}

// schemeMismatch returns the scheme that a request used and the one that its port speaks, if they differ.
func schemeMismatch(err error) (used, spoken string, differ bool) {
	if errors.Is(err, http.ErrSchemeMismatch) {
		return "HTTPS", "HTTP", true
	}
	return "HTTP", "HTTPS", err != nil && strings.Contains(err.Error(), "HTTP request to an HTTPS server")
}

func (s *side) wrongScheme(err error) (Finding, bool) {
	used, spoken, differ := schemeMismatch(err)
	if !differ {
		return Finding{}, false
	}
	_, host, _ := strings.Cut(s.endpoint.printable(), "://")
	fix := fmt.Sprintf("run `export %s=%s`", s.endpoint.variable, word(strings.ToLower(spoken)+"://"+host))
	if s.system == Consul && spoken == "HTTP" && os.Getenv("CONSUL_HTTP_SSL") != "" {
		fix += ", and unset CONSUL_HTTP_SSL, which overrides the address"
	}
	return s.system.found(Error, WrongScheme, fmt.Sprintf("%s was used for %s, but that port speaks %s", used, s.endpoint, spoken), fix), true
}

// unchecked explains why a check was not made. A permission that the token
// lacks does not count as a fault.
func (s *side) unchecked(what, permission string, err error) Finding {
	if !s.system.denied(err) {
		return s.failure("checking "+what, err)
	}
	return s.lacks(what, permission)
}

func (s *side) lacks(what, permission string) Finding {
	return s.system.notChecked(fmt.Sprintf("the %s token lacks %s", s.system.title(), permission), what,
		fmt.Sprintf("run doctor with a token that has %s in %s", permission, s.credential.source))
}
