package doctor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
)

const (
	consulAddressVariable = "CONSUL_HTTP_ADDR"
	nomadAddressVariable  = "NOMAD_ADDR"
)

// endpoint is the address that a client uses, and the variable that sets it.
type endpoint struct{ url, variable string }

// printable leaves out a user name and password.
func (e endpoint) printable() string {
	scheme, rest, _ := strings.Cut(e.url, "://")
	if at := strings.LastIndex(rest, "@"); at >= 0 && scheme != "unix" {
		return scheme + "://" + rest[at+1:]
	}
	return e.url
}

func (e endpoint) String() string {
	if os.Getenv(e.variable) == "" {
		return fmt.Sprintf("%s (the default, as %s is not set)", e.printable(), e.variable)
	}
	return fmt.Sprintf("%s (from %s)", e.printable(), e.variable)
}

// nomadExplanations are the counterparts of [consultoken.Cause.Explain].
var nomadExplanations = map[consultoken.Cause]consultoken.Explanation{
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
		Why: "Nomad, or a proxy before it, failed",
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
}

func (s System) explain(cause consultoken.Cause) consultoken.Explanation {
	if s == Nomad {
		return nomadExplanations[cause]
	}
	return cause.Explain()
}

// classify reads the errors of both systems, whose servers word most faults alike.
func classify(err error) consultoken.Cause {
	if answer, ok := errors.AsType[nomadapi.UnexpectedResponseError](err); ok {
		switch status := answer.StatusCode(); {
		case status == http.StatusUnauthorized || status == http.StatusForbidden:
			return consultoken.CausePermissionDenied
		case strings.Contains(answer.Body(), "no servers"):
			return consultoken.CauseNoLeader
		default:
			return consultoken.Classify(consulapi.StatusError{Code: status, Body: answer.Body()})
		}
	}
	_, notJSON := errors.AsType[*json.SyntaxError](err)
	_, otherJSON := errors.AsType[*json.UnmarshalTypeError](err)
	_, inTransit := errors.AsType[*url.Error](err)
	if notJSON || otherJSON || !inTransit && errors.Is(err, io.EOF) {
		return consultoken.CauseRejected
	}
	return consultoken.Classify(err)
}

// quote hides secrets before it shortens, which could cut one in two.
func (s *side) quote(err error) string {
	if answer, ok := errors.AsType[nomadapi.UnexpectedResponseError](err); ok {
		return fmt.Sprintf("Nomad answered %d %.300q", answer.StatusCode(), s.hidden.hide(answer.Body()))
	}
	if answer, ok := errors.AsType[consulapi.StatusError](err); ok {
		return fmt.Sprintf("Consul answered %d %.300q", answer.Code, s.hidden.hide(answer.Body))
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err
	}
	return fmt.Sprintf("%.400s", s.hidden.hide(err.Error()))
}

// failure explains a request that got no proper answer.
func (s *side) failure(doing string, err error) Finding {
	if finding, wrong := s.wrongScheme(err); wrong {
		return finding
	}
	cause := classify(err)
	switch cause {
	case consultoken.CauseUnreachable, consultoken.CauseTimeout, consultoken.CauseTLS, consultoken.CauseNoLeader,
		consultoken.CauseRateLimited, consultoken.CauseServerError:
	case consultoken.CauseEnterpriseOnly, consultoken.CauseNotBootstrapped:
		if s.system == Nomad {
			cause = consultoken.CauseRejected
		}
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

func (s *side) wrongScheme(err error) (Finding, bool) {
	used, spoken := "HTTP", "HTTPS"
	if errors.Is(err, http.ErrSchemeMismatch) {
		used, spoken = spoken, used
	} else if !strings.Contains(err.Error(), "HTTP request to an HTTPS server") {
		return Finding{}, false
	}
	_, host, _ := strings.Cut(s.endpoint.printable(), "://")
	fix := fmt.Sprintf("run `export %s=%s`", s.endpoint.variable, word(strings.ToLower(spoken)+"://"+host))
	if s.system == Consul && spoken == "HTTP" && os.Getenv("CONSUL_HTTP_SSL") != "" {
		fix += ", and unset CONSUL_HTTP_SSL, which overrides the address"
	}
	return s.system.found(Error, WrongScheme, fmt.Sprintf("%s was used for %s, but that port speaks %s", used, s.endpoint, spoken), fix), true
}

// unchecked explains why a check was not made. A permission that the token lacks is no fault.
func (s *side) unchecked(what, permission string, err error) Finding {
	if classify(err) != consultoken.CausePermissionDenied {
		return s.failure("checking "+what, err)
	}
	return s.lacks(what, permission)
}

func (s *side) lacks(what, permission string) Finding {
	return s.system.found(Info, NotChecked,
		fmt.Sprintf("not checked, as the %s token lacks %s: %s", s.system.title(), permission, what),
		fmt.Sprintf("to check that too, run doctor with a token that has %s in %s", permission, s.credential.source))
}
