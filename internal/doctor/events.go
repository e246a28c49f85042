package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/widmgr"
)

var (
	// stockLogin matches one line of the error of Nomad's own Consul hook.
	stockLogin = regexp.MustCompile(`failed to derive Consul token for (service|task) (.+?): (.*)`)
	answerText = regexp.MustCompile(`Unexpected response code: (\d{3})(?: \((.*))?`)
)

// failedLogin is a login that a task's event reports.
type failedLogin struct {
	kind widmgr.Kind
	// workload is the name as the job has it.
	workload string
	cause    consultoken.Cause
	text     string
}

func failedLogins(event string) (logins []failedLogin) {
	for _, match := range stockLogin.FindAllStringSubmatch(event, -1) {
		cause := causeInText(match[3])
		// A login carries no token that could be unknown, or lack a permission.
		switch cause {
		case consultoken.CauseTokenNotFound:
			cause = consultoken.CauseAuthMethodMissing
		case consultoken.CausePermissionDenied:
			cause = consultoken.CauseNoBinding
		}
		logins = append(logins, failedLogin{widmgr.Kind(match[1]), match[2], cause, match[3]})
	}
	return logins
}

// causeInText classifies an error of Consul's client, of which only the text is left.
func causeInText(text string) consultoken.Cause {
	switch answer := answerText.FindStringSubmatch(text); {
	case answer != nil:
		status, _ := strconv.Atoi(answer[1])
		return consultoken.Classify(consulapi.StatusError{Code: status, Body: answer[2]})
	case strings.Contains(text, "Client.Timeout") || strings.Contains(text, "deadline exceeded") || strings.Contains(text, "i/o timeout"):
		return consultoken.CauseTimeout
	case strings.Contains(text, "tls: ") || strings.Contains(text, "x509: ") || strings.Contains(text, "HTTP response to HTTPS client"):
		return consultoken.CauseTLS
	}
	return consultoken.CauseUnreachable
}

func (f failedLogin) finding() Finding {
	explanation := f.cause.Explain()
	switch {
	case f.cause == consultoken.CauseJWKSUnreachable && wantsClientCertificate(f.text):
		explanation.Fix = clientCertificateFix("")
	case f.cause == consultoken.CauseTimeout:
		explanation.Fix += ", or raise timeout in Nomad's consul block"
	}
	if explanation.Fix += "; then run the job again"; f.cause.Temporary() {
		explanation.Fix += "; unmodified Nomad tries a login once, while `consulhook proxy` retries it"
	}
	return Job.found(Error, LoginFailed, fmt.Sprintf("the login of %s %q failed (%s): %s: %.400q", f.kind, f.workload, f.cause, explanation.Why, f.text), explanation.Fix)
}

// explainFailure reads the events of an allocation that Nomad could not set up.
func (l *look) explainFailure(a *allocation) (findings []Finding) {
	for _, name := range slices.Sorted(maps.Keys(a.TaskStates)) {
		for _, event := range a.task(name).Events {
			if event.Type == api.TaskSetupFailure {
				// Every task gets the same event.
				findings = append(findings, l.explainSetup(a, l.nomad.hidden.hide(cmp.Or(event.DisplayMessage, event.Message)))...)
			}
		}
		if len(findings) > 0 {
			break
		}
	}
	return findings
}

func (l *look) explainSetup(a *allocation, event string) (findings []Finding) {
	for _, failed := range failedLogins(event) {
		findings = append(findings, failed.finding())
		for _, w := range a.workloads {
			if w.Kind != failed.kind || w.Workload != failed.workload {
				continue
			}
			if _, prediction := l.predictFor(w); isError(prediction) {
				findings = append(findings, about(w.Key().String()+", if it logged in now", []Finding{prediction})...)
			}
			break
		}
	}
	switch {
	case len(findings) > 0 || !strings.Contains(event, `hook "consul" failed`):
	case strings.Contains(event, "signed identity"):
		findings = append(findings, Job.found(Error, RestartUnsafe,
			fmt.Sprintf("Nomad killed it because a signed identity was missing, which happens at a client's restart if a service was added or renamed in place: %.400q", event),
			"let Nomad replace it, or run the job again; from now on, replace an allocation after such an update"))
	default:
		findings = append(findings, Job.found(Error, LoginFailed, fmt.Sprintf("its Consul hook failed: %.800q", event), "remove the cause that the event names, then run the job again"))
	}
	return findings
}

// predictFor returns a nil token and a zero finding if the auth method could not be read.
func (l *look) predictFor(w *workload) (*workloadToken, Finding) {
	claims, err := widmgr.ClaimsOf(w.alloc.Allocation, []widmgr.Handle{w.Handle}, time.Now())
	m := l.trust.methods[w.Kind]
	if err != nil || m == nil || !w.hasIdentity {
		return nil, Finding{}
	}
	l.trust.signs.complete(&claims[0], w.Kind, false)
	return m.predict(w.Login, claims[0], l.datacenterOf(w.alloc))
}

// tokenOf returns the workload's token if that is known, and else the one that a login would get now.
func (l *look) tokenOf(w *workload) *workloadToken {
	token, _ := l.predictFor(w)
	if w.token == nil || !w.grantsSure {
		return token
	}
	token = cmp.Or(token, &workloadToken{datacenter: l.datacenterOf(w.alloc), selector: fmt.Sprintf("%s.nomad_%s == %q", valueFamily, w.Kind, w.Name)})
	token.grants, token.method = w.token.grants, w.token.AuthMethod
	return token
}
