package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

func checkConnection(f *facts, s *side) []Finding {
	system, variable := s.system, s.endpoint.variable
	switch {
	case s.endpoint.hasStrays():
		return system.one(Error, BadSetting, "there are stray characters around the address "+s.endpoint.String(),
			fmt.Sprintf("set %s to the bare address, with no white space, line end or quotes in the value", variable))
	case s.setupErr != nil:
		return system.one(Error, BadSetting, fmt.Sprintf("no client can be made for %s: %v", s.endpoint, s.setupErr),
			fmt.Sprintf("correct %s, and any %s_* variable that names a certificate or key file", variable, strings.ToUpper(string(system))))
	// Until gossip tells it, an agent keeps calling servers that are gone.
	case system.classify(s.leaderErr) == consultoken.CauseServerError && strings.Contains(s.leaderErr.Error(), "rpc error"):
		return []Finding{system.explained(Error, consultoken.CauseNoLeader, fmt.Sprintf("the agent at %s reaches no server: %s", s.endpoint, f.quote(s.leaderErr)))}
	case s.leaderErr != nil:
		return []Finding{f.failure(s, "asking for the leader", s.leaderErr)}
	case s.isOther:
		return []Finding{system.explained(Error, consultoken.CauseRejected, fmt.Sprintf("it is %s that answers at %s", system.other().title(), s.endpoint)).
			andFix(fmt.Sprintf(": set %s to the HTTP address of a %s agent", variable, system.title()))}
	}
	connected := fmt.Sprintf("%s answers at %s", system.title(), s.endpoint)
	if s.leader != "" {
		connected += ", and its leader is " + s.leader
	}
	return system.one(Info, Connected, connected, NoFix)
}

func checkVersion(_ *facts, s *side) []Finding {
	oldest, lacks := "1.8", "jwt auth method"
	if s.system == Nomad {
		oldest, lacks = "1.7", "workload identities for Consul"
	}
	switch message := fmt.Sprintf("the agent runs %s %s", s.system.title(), s.version); {
	case s.version == "":
		return nil
	case nomad.Before(s.version, oldest):
		return s.system.one(Error, VersionTooOld, message+", which has no "+lacks, fmt.Sprintf("upgrade to %s %s or later", s.system.title(), oldest))
	default:
		return s.system.one(Info, Version, message, NoFix)
	}
}

// checkGaps says why checks were not made. Where the reason is itself a fault, that is an
// error. A permission that doctor's token lacks is no fault.
func checkGaps(f *facts) []Finding {
	gaps := slices.SortedStableFunc(slices.Values(f.gaps), func(a, b gap) int { return cmp.Compare(a.what, b.what) })
	return mapped(gaps, func(g gap) Finding {
		s := f.side(g.system)
		if lacks, ok := errors.AsType[consul.LacksError](g.err); ok {
			g.needs = lacks.Missing.String()
		}
		switch {
		case g.needs != "" && g.system.denied(g.err):
			return s.lacks(g.what, g.needs).at(cmp.Or(g.ifDenied, Info))
		case g.slow && g.system.classify(g.err) == consultoken.CauseTimeout:
			return g.system.notChecked("the time limit ran out", g.what, "raise --timeout")
		case g.remote && g.system == Consul && isUnknownToken(g.err):
			return Consul.notChecked("the Consul token is not known there", g.what, "run doctor with a global token, or against an agent of that datacenter")
		case g.remote:
			return g.system.notChecked(fmt.Sprintf("a request failed (%.600s)", f.hidden.hide(g.err.Error())), g.what, "remove the cause of that failure").at(Error)
		}
		return f.failure(s, "checking "+g.what, g.err)
	})
}

func (s *side) lacks(what, permission string) Finding {
	return s.system.notChecked(fmt.Sprintf("the %s token lacks %s", s.system.title(), permission), what,
		fmt.Sprintf("run doctor with a token that has %s in %s", permission, s.credential.source))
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
func (f *facts) quote(err error) string {
	if answer, ok := errors.AsType[nomadapi.UnexpectedResponseError](err); ok {
		return fmt.Sprintf("Nomad answered %d %.300q", answer.StatusCode(), f.hidden.hide(answer.Body()))
	}
	if answer, ok := errors.AsType[consulapi.StatusError](err); ok {
		return fmt.Sprintf("Consul answered %d %.300q", answer.Code, f.hidden.hide(answer.Body))
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	return fmt.Sprintf("%.400s", f.hidden.hide(err.Error()))
}

// failure explains a request that got no proper answer.
func (f *facts) failure(s *side, doing string, err error) Finding {
	if used, spoken, differ := schemeMismatch(err); differ {
		_, host, _ := strings.Cut(request.WithoutPassword(s.endpoint.url), "://")
		fix := fmt.Sprintf("run `export %s=%s`", s.endpoint.variable, word(strings.ToLower(spoken)+"://"+host))
		if s.system == Consul && spoken == "HTTP" && f.env["CONSUL_HTTP_SSL"] != "" {
			fix += ", and unset CONSUL_HTTP_SSL, which overrides the address"
		}
		return s.system.found(Error, WrongScheme, fmt.Sprintf("%s was used for %s, but that port speaks %s", used, s.endpoint, spoken), fix)
	}
	cause := s.system.classify(err)
	switch cause {
	case consultoken.CauseUnreachable, consultoken.CauseTimeout, consultoken.CauseTLS, consultoken.CauseNoLeader, consultoken.CauseRateLimited,
		consultoken.CauseServerError, consultoken.CauseEnterpriseOnly, consultoken.CauseNotBootstrapped, consultoken.CauseNoReplication:
	default:
		cause = consultoken.CauseRejected
	}
	finding := s.system.explained(Error, cause, fmt.Sprintf("%s at %s: %s", doing, s.endpoint, f.quote(err))).andFix(ifTooManyConnections(s.system, err.Error()))
	// Consul's client keeps that slash, and asks for //v1.
	if cause == consultoken.CauseRejected && s.system == Consul && strings.HasSuffix(s.endpoint.url, "/") {
		finding.Fix = fmt.Sprintf(`remove the "/" at the end of %s; if that does not help, %s`, s.endpoint.variable, finding.Fix)
	}
	if cause == consultoken.CauseUnreachable && s.system == Nomad && f.env.inTask() {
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

// turnedAway matches what a caller sees past an agent's limit on connections. Older agents
// reset the connection. Newer ones answer 429 before the request is sent, which Go may take for a broken connection.
var turnedAway = regexp.MustCompile(`too many concurrent connections|connection reset|broken pipe|: EOF|closed idle connection|readLoopPeekFailLocked|unsolicited response`)

const raiseConnectionLimit = "raise limits.http_max_conns_per_client on the Consul agent: it allows 200 connections from one address by default, " +
	"and each key or service that a template watches holds one"

// ifTooManyConnections returns more advice for a failure that this limit can cause, and else "".
func ifTooManyConnections(system System, failure string) string {
	switch {
	case !turnedAway.MatchString(failure):
		return ""
	case system == Nomad:
		return "; if the agent runs, raise limits.http_max_conns_per_client on it"
	}
	return "; if the agent runs, " + raiseConnectionLimit
}
