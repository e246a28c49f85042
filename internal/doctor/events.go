package doctor

import (
	"cmp"
	"context"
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
	"github.com/consulhook/consulhook/internal/jobplan"
	"github.com/consulhook/consulhook/internal/jobtemplate"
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
		explanation.Fix += "; stock Nomad tries a login once, while `consulhook proxy` retries it"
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
			fmt.Sprintf("Nomad killed it for want of a signed identity, as it does at a client's restart if a service was added or renamed in place: %.400q", event),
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

// templateEvent returns the event that says what a task's templates wait for or failed on, or "".
func templateEvent(task api.TaskState) string {
	for i, event := range slices.Backward(task.Events) {
		waits := i == len(task.Events)-1 && task.State == taskPending && strings.HasPrefix(event.DisplayMessage, "Missing: ")
		if waits || task.Failed && strings.HasPrefix(event.DisplayMessage, "Template failed") && len(jobtemplate.Awaited(event.DisplayMessage)) > 0 {
			return event.DisplayMessage
		}
	}
	return ""
}

// checkTasks checks the templates of tasks that run, and explains those that wait or failed.
func (l *look) checkTasks(ctx context.Context, a *allocation) (seen []observation) {
	parsed := jobplan.TemplatesOf(a.group)
	for _, task := range a.group.Tasks {
		t := taskTemplates{Templates: jobplan.Templates{Task: task.Name}, nomadVersion: a.node.Attributes["nomad.version"], started: a.task(task.Name).State == taskRunning}
		own := &workload{}
		if i := slices.IndexFunc(a.workloads, func(w *workload) bool { return w.Kind == widmgr.KindTask && w.Task == task.Name }); i >= 0 {
			own = a.workloads[i]
		}
		t.hasIdentity = slices.ContainsFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return strings.HasPrefix(id.Name, "consul_") })
		subject, event := fmt.Sprintf("task %q", task.Name), l.nomad.hidden.hide(templateEvent(a.task(task.Name)))
		i := slices.IndexFunc(parsed, func(other jobplan.Templates) bool { return other.Task == task.Name })
		if own.hasIdentity && (event != "" || i >= 0) {
			t.token = l.tokenOf(own)
		}
		switch {
		case event != "":
			t.Reads = jobtemplate.Awaited(event)
			for _, finding := range about(subject, l.explainStuck(ctx, t, own, event)) {
				seen = append(seen, observation{finding, subject})
			}
		case t.started && a.live() && i >= 0:
			t.Templates = parsed[i]
			for _, finding := range about(subject, l.checkTemplates(ctx, t)) {
				// The call that is denied may never run.
				if finding.Code == TemplateDenied && finding.Level == Warning {
					finding.Level = Info
				}
				seen = append(seen, lasting(finding))
			}
		}
	}
	return seen
}

func (l *look) explainStuck(ctx context.Context, t taskTemplates, own *workload, event string) []Finding {
	const unknown = "run doctor with a Consul token that has acl:read to learn whether the task's token may read it"
	stuck := fmt.Sprintf("it is stuck on a template (%.300q)", event)
	found := func(level Level, cause, fix string) []Finding {
		return []Finding{Job.found(level, TemplateStuck, stuck+": "+cause, fix)}
	}
	cause := causeInText(event)
	switch {
	case len(t.Reads) == 0:
		return found(Warning, "what it waits for is not in Consul", "create that Nomad variable or Vault secret, or let the task read it")
	case cause == consultoken.CauseTokenNotFound:
		return found(Error, "its token was deleted or expired while it ran", "run the job again; keep MaxTokenTTL off the auth method, or use `consulhook proxy`, which replaces tokens")
	case strings.HasPrefix(event, "Template failed") && cause != consultoken.CausePermissionDenied:
		return found(Error, cause.Explain().Why, cause.Explain().Fix)
	case own.loss != nil && len(own.loss.among) == 1:
		return found(Error, "its token is gone", "run "+own.alloc.replace())
	}
	if faults := slices.DeleteFunc(l.checkTemplates(ctx, t), func(f Finding) bool { return !isError(f) }); len(faults) > 0 {
		return about(stuck, faults)
	}
	const create = "write the key with `consul kv put KEY VALUE`, or use keyOrDefault"
	if t.hasIdentity && t.token == nil && l.consul.holder.standing != aclsOff {
		return found(Error, "either that does not exist, or the task's token is denied it", create+"; "+unknown)
	}
	return found(Error, "nothing that doctor sees denies it the read, so what it waits for most likely does not exist", create)
}
