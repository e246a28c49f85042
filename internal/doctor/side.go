package doctor

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
)

// server is what both systems can be asked, each in its own way.
type server interface {
	// leader is empty if there is none.
	leader(ctx context.Context) (string, error)
	// isOther reports whether the address serves a public path that only the other system has.
	isOther(ctx context.Context) bool
	// identify fails only if the system gave no verdict on the token.
	identify(ctx context.Context, token redact.Secret) (holder, error)
	accessors(ctx context.Context, token redact.Secret) ([]string, error)
	// knownElsewhere looks for an unknown token in the system's other locations.
	knownElsewhere(ctx context.Context) []Finding
}

// standing is a system's verdict on a token.
type standing int

const (
	unasked standing = iota
	valid
	anonymous
	unknown
	expired
	// shutOut means that no token is set, and that even an anonymous request is
	// refused.
	shutOut
	aclsOff
)

// holder is what a system knows about the owner of a token.
type holder struct {
	standing
	accessor    string
	description string
	// local is set for a Consul token that is valid in one datacenter only.
	local bool
}

// side is one system, and what the first round learned of it.
type side struct {
	server
	system     System
	endpoint   endpoint
	credential credential
	hidden     *secrets
	// setup is why there is no client, if there is none.
	setup error

	answers bool
	holder  holder
}

// accepted reports whether requests are worth making with the credential.
func (s *side) accepted() bool {
	return s.holder.standing == valid || s.holder.standing == anonymous || s.holder.standing == aclsOff
}

// connect checks the connection and the credential.
func (s *side) connect(ctx context.Context) []Finding {
	findings := slices.Clone(s.credential.findings)
	if value := os.Getenv(s.endpoint.variable); value != withoutStrays(value) {
		return append(findings, s.system.found(Error, BadSetting, "there are stray characters around the address "+s.endpoint.String(),
			fmt.Sprintf("set %s to the bare address, with no white space, line end or quotes in the value", s.endpoint.variable)))
	}
	if s.setup != nil {
		return append(findings, s.system.found(Error, BadSetting,
			fmt.Sprintf("no client can be made for %s: %v", s.endpoint, s.setup),
			fmt.Sprintf("correct %s, and any %s_* variable that names a certificate or key file", s.endpoint.variable, strings.ToUpper(string(s.system)))))
	}
	connected := fmt.Sprintf("%s answers at %s", s.system.title(), s.endpoint)
	leader, err := s.leader(ctx)
	switch {
	// A task's API socket wants a token for every path.
	case s.system == Nomad && nomad.Refused(err):
	// Until gossip tells it, an agent keeps calling servers that are gone.
	case s.system.classify(err) == consultoken.CauseServerError && strings.Contains(err.Error(), "rpc error"):
		return append(findings, s.system.explained(Error, consultoken.CauseNoLeader, fmt.Sprintf("the agent at %s reaches no server: %s", s.endpoint, s.quote(err))))
	case err != nil:
		return append(findings, s.failure("asking for the leader", err))
	case leader == "":
		return append(findings, s.system.explained(Error, consultoken.CauseNoLeader, fmt.Sprintf("the agent at %s does not name one", s.endpoint)))
	default:
		connected += ", and its leader is " + leader
	}
	var unidentified error
	if !s.credential.broken {
		s.holder, unidentified = s.identify(ctx, s.credential.secret)
	}
	// Both systems have the paths that were asked so far.
	if s.holder.standing != valid && s.isOther(ctx) {
		s.holder = holder{}
		finding := s.system.explained(Error, consultoken.CauseRejected, fmt.Sprintf("it is %s that answers at %s", s.system.other().title(), s.endpoint))
		finding.Fix += fmt.Sprintf(": set %s to the HTTP address of a %s agent", s.endpoint.variable, s.system.title())
		return append(findings, finding)
	}
	findings = slices.Insert(findings, 0, s.system.found(Info, Connected, connected, NoFix))
	if unidentified != nil {
		return append(findings, s.failure("asking about the token", unidentified))
	}
	s.answers = true
	return append(findings, s.verdict()...)
}

// verdict leaves an unknown token to [side.explainUnknown], and an anonymous
// one to the check of its reads.
func (s *side) verdict() []Finding {
	switch s.holder.standing {
	case aclsOff:
		return []Finding{s.system.explained(Warning, consultoken.CauseACLsDisabled, "it ignores tokens, and anyone who reaches it may do anything")}
	case expired:
		return []Finding{s.system.found(Error, TokenExpired,
			fmt.Sprintf("the token in %s has expired, so %s refuses every request that carries it", s.credential.source, s.system.title()),
			"put a new token in "+s.credential.source+", from `nomad login` or `nomad acl token create`; for a workload identity with a ttl, set change_mode = \"restart\"")}
	case shutOut:
		return []Finding{s.missing(Error)}
	case valid:
		whose := "the token in " + s.credential.source
		if s.credential.empty() {
			whose = "no token is set, so the agent uses its default token, which"
		}
		return []Finding{s.system.found(Info, TokenValid, whose+" is valid: "+s.holder.description, NoFix)}
	default:
		return nil
	}
}

func inTask() bool { return os.Getenv("NOMAD_ALLOC_ID") != "" }

func (s *side) missing(level Level) Finding {
	fix := fmt.Sprintf("put the secret ID of a %s token in %s; an administrator makes one with `%s acl token create`", s.system.title(), s.credential.source, s.system)
	switch {
	case inTask() && s.system == Consul:
		fix = "add `consul {}` to the task and run the job again, which sets CONSUL_HTTP_TOKEN"
	case inTask():
		fix = "add `identity { env = true }` to the task and run the job again, which sets NOMAD_TOKEN; " + grantToTask()
	}
	return s.system.found(level, TokenMissing, fmt.Sprintf("%s is empty or not set, so %s takes requests as anonymous; a %s token does not work there",
		s.credential.source, s.system.title(), s.system.other().title()), fix)
}

func grantToTask() string {
	job := os.Getenv("NOMAD_JOB_PARENT_ID")
	if job == "" {
		job = os.Getenv("NOMAD_JOB_ID")
	}
	namespace := os.Getenv("NOMAD_NAMESPACE")
	return fmt.Sprintf("a task's identity may read services and its own variables; to let it read jobs, an administrator runs "+
		"`echo %s | nomad acl policy apply -namespace %s -job %s -group %s -task %s task-%.8s -`",
		word(fmt.Sprintf(`namespace %q { policy = "read" }`, namespace)),
		word(namespace), word(job), word(os.Getenv("NOMAD_GROUP_NAME")), word(os.Getenv("NOMAD_TASK_NAME")), word(os.Getenv("NOMAD_ALLOC_ID")))
}

// explainUnknown finds out what a token is that its own system does not know.
// No other token is ever shown to the other system.
func (s *side) explainUnknown(ctx context.Context, other *side) []Finding {
	if s.holder.standing != unknown {
		return nil
	}
	source := s.credential.source
	// The first explanation that holds is the one to give.
	return together(ctx,
		func(ctx context.Context) []Finding {
			if !other.answers || other.holder.standing == aclsOff {
				return nil
			}
			h, err := other.identify(ctx, s.credential.secret)
			if err != nil || h.standing != valid && h.standing != expired {
				return nil
			}
			fix := fmt.Sprintf("put a %s token in %s; the present one belongs in %s", s.system.title(), source, other.credential.source)
			if other.holder.standing == unknown {
				fix = fmt.Sprintf("exchange the values of %s and %s", source, other.credential.source)
			}
			return []Finding{s.system.found(Error, TokenSwapped,
				fmt.Sprintf("%s holds a %s token, which %s does not know", source, other.system.title(), s.system.title()), fix)}
		},
		func(ctx context.Context) []Finding {
			if !s.isAccessor(ctx) {
				return nil
			}
			return []Finding{s.system.found(Error, TokenIsAccessor,
				source+" holds a token's accessor ID, which only names the token, in place of its secret ID",
				fmt.Sprintf("put the secret ID in %s; an administrator sees it with %s", source, s.showToken()))}
		},
		s.knownElsewhere,
		func(context.Context) []Finding {
			finding := s.system.explained(Error, consultoken.CauseTokenNotFound, "it comes from "+source)
			finding.Fix += fmt.Sprintf("; to learn whether the present value is an accessor ID, run doctor with --%s-lookup-token-file", s.system)
			return []Finding{finding}
		},
	)[:1]
}

func (s *side) showToken() string {
	if s.system == Consul {
		return "`consul acl token read -id ACCESSOR_ID`"
	}
	return "`nomad acl token info ACCESSOR_ID`"
}

// isAccessor compares here, because a value that is put in a URL reaches logs,
// and this one may be another cluster's secret.
func (s *side) isAccessor(ctx context.Context) bool {
	value := s.credential.secret.Reveal()
	for _, token := range s.credential.others {
		if h, err := s.identify(ctx, token); err == nil && strings.EqualFold(h.accessor, value) {
			return true
		}
		if accessors, err := s.accessors(ctx, token); err == nil && slices.Contains(accessors, strings.ToLower(value)) {
			return true
		}
	}
	return false
}

func (s *side) checkVersion(version, oldest, lacks string) Finding {
	message := fmt.Sprintf("the agent runs %s %s", s.system.title(), version)
	if nomad.Before(version, oldest) {
		return s.system.found(Error, VersionTooOld, message+", which has no "+lacks, fmt.Sprintf("upgrade to %s %s or later", s.system.title(), oldest))
	}
	return s.system.found(Info, Version, message, NoFix)
}

// describe says what a token has been given.
func describe(accessor string, expires *time.Time, grants ...string) string {
	description := joinSet(append([]string{"accessor " + accessor}, grants...)...)
	if expires != nil && !expires.IsZero() {
		description += "; expires " + expires.UTC().Format(time.RFC3339)
	}
	return description
}

// joinSet joins the parts that are not empty.
func joinSet(parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
}

// grant is empty if there are no items.
func grant[T any](kind string, items []T, name func(T) string) string {
	if len(items) == 0 {
		return ""
	}
	return kind + " " + quoted(mapped(items, name))
}

func mapped[T, U any](items []T, convert func(T) U) []U {
	converted := make([]U, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}
