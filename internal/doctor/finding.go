package doctor

import (
	"fmt"
	"strings"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
)

// Level says how much a finding matters.
type Level string

// The levels.
const (
	Error   Level = "error"
	Warning Level = "warning"
	Info    Level = "info"
)

// System is what a finding is about, and so where its fix applies.
type System string

// The systems.
const (
	Consul System = "consul"
	Nomad  System = "nomad"
	Job    System = "job"
)

// Code names a kind of finding. Its values are stable. Where a
// [consultoken.Cause] applies, the code is that cause, and is not listed here.
type Code string

// The codes.
const (
	Connected     Code = "connected"
	BadSetting    Code = "bad-setting"
	WrongScheme   Code = "wrong-scheme"
	Version       Code = "version"
	VersionTooOld Code = "version-too-old"
	NotChecked    Code = "not-checked"

	Proxy            Code = "proxy"
	ProxyUnreachable Code = "proxy-unreachable"
	ProxyTimeout     Code = "proxy-timeout"
	ProxyUnhealthy   Code = "proxy-unhealthy"
	ProxyBypassed    Code = "proxy-bypassed"
	ConsulNotFound   Code = "consul-not-found"

	TokenValid           Code = "token-valid"
	TokenMissing         Code = "token-missing"
	TokenExpired         Code = "token-expired"
	TokenLocal           Code = "token-local"
	TokenSwapped         Code = "token-swapped"
	TokenIsAccessor      Code = "token-is-accessor"
	TokenWhitespace      Code = "token-whitespace"
	TokenVariableIgnored Code = "token-variable-ignored"
	TokenFileOverrides   Code = "token-file-overrides"
	TokenReads           Code = "token-reads"
	UseAllowed           Code = "use-allowed"
	UseRefused           Code = "use-refused"

	Trusted               Code = "trusted"
	StaticKeys            Code = "static-keys"
	ClaimMappings         Code = "claim-mappings"
	MaxTokenTTL           Code = "max-token-ttl"
	BindingRulesMissing   Code = "binding-rules-missing"
	BindingRuleDuplicated Code = "binding-rule-duplicated"
	NoDefaultIdentity     Code = "no-default-identity"

	JobInvalid       Code = "job-invalid"
	NameRefused      Code = "name-refused"
	PlanWarning      Code = "plan-warning"
	InterpolatedName Code = "interpolated-name"
	LoginAllowed     Code = "login-allowed"
	LoginNotMade     Code = "login-not-made"
	LoginWrongName   Code = "login-wrong-name"
	NoRuleMatches    Code = "no-rule-matches"
	RoleMissing      Code = "role-missing"
	TemplateNoToken  Code = jobplan.TemplateNoToken
	TemplateDenied   Code = "template-denied"
	GatewayDenied    Code = "gateway-denied"
	ConnectNoToken   Code = "connect-no-token"

	Allocations     Code = "allocations"
	NoAllocation    Code = "no-allocation"
	TokenGone       Code = "token-gone"
	HealthFrozen    Code = "health-frozen"
	InstanceMissing Code = "instance-missing"
	InstanceStale   Code = "instance-stale"
	RestartUnsafe   Code = "restart-unsafe"
	AgentShared     Code = "agent-shared"
	TemplateStuck   Code = "template-stuck"
	LoginFailed     Code = "login-failed"

	Leftovers Code = "leftovers"
)

// NoFix is the fix of a finding that reports something sound.
const NoFix = "none is needed"

// Finding is one thing that was seen. It holds no secret.
type Finding struct {
	Code    Code   `json:"code"`
	Level   Level  `json:"level"`
	System  System `json:"system"`
	Message string `json:"message"`
	Fix     string `json:"fix"`
	// File is set if the run has several job files, and this is about one of them.
	File string `json:"file,omitempty"`
	// Allocation is the ID of the allocation that this is about, if any.
	Allocation string `json:"allocation,omitempty"`

	// transient is set for a fault that also shows for a moment while an allocation starts
	// or stops, and says what the fault is about. It counts only if it is seen twice.
	transient string
}

func (s System) found(level Level, code Code, message, fix string) Finding {
	return Finding{Code: code, Level: level, System: s, Message: message, Fix: fix}
}

// one is the result of a check that has one finding.
func (s System) one(level Level, code Code, message, fix string) []Finding {
	return []Finding{s.found(level, code, message, fix)}
}

// notChecked says why a check was not made, and how to get it made.
func (s System) notChecked(why, what, how string) Finding {
	return s.found(Info, NotChecked, fmt.Sprintf("not checked, as %s: %s", why, what), "to check that too, "+how)
}

// explained gives a finding the same text as the hook's error for that cause,
// with the evidence added.
func (s System) explained(level Level, cause consultoken.Cause, evidence string) Finding {
	explanation := cause.Explain()
	if s == Nomad {
		explanation = nomad.Advice(cause)
	}
	return s.found(level, Code(cause), explanation.Why+": "+evidence, explanation.Fix)
}

func (s System) title() string { return strings.ToUpper(string(s[:1])) + string(s[1:]) }

func (s System) other() System {
	if s == Consul {
		return Nomad
	}
	return Consul
}

// about puts a subject before the message.
func (f Finding) about(subject string) Finding {
	f.Message = subject + ": " + f.Message
	return f
}

func about(subject string, findings []Finding) []Finding {
	return mapped(findings, func(f Finding) Finding { return f.about(subject) })
}

func (f Finding) at(level Level) Finding {
	f.Level = level
	return f
}

// andFix adds to the fix.
func (f Finding) andFix(more string) Finding {
	f.Fix += more
	return f
}

func (f Finding) ifSeenTwice(subject string) Finding {
	f.transient = subject
	return f
}

func isError(f Finding) bool { return f.Level == Error }

// errorIf returns Error if the fault is certain, and else Warning.
func errorIf(certain bool) Level {
	if certain {
		return Error
	}
	return Warning
}
