package doctor

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/bypass"
	"github.com/consulhook/consulhook/widmgr"
)

var (
	// stockLogin matches one line of the error of Nomad's own Consul hook.
	stockLogin = regexp.MustCompile(`failed to derive Consul token for (service|task) (.+?): (.*)`)
	answerText = regexp.MustCompile(`Unexpected response code: (\d{3})(?: \((.*))?`)
)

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

// checkSetup reads the event of an allocation that Nomad could not set up.
func checkSetup(f *facts, a *allocation) (findings []Finding) {
	failure := cmp.Or(nomad.SetupFailure(a.TaskStates), &api.TaskEvent{})
	event := f.hidden.hide(cmp.Or(failure.DisplayMessage, failure.Message))
	for _, match := range stockLogin.FindAllStringSubmatch(event, -1) {
		kind, name := widmgr.Kind(match[1]), match[2]
		w := cmp.Or(find(a.workloads, func(w *workload) bool { return w.Kind == kind && w.Workload == name }), &workload{alloc: a})
		findings = append(findings, f.failedLogin(w, fmt.Sprintf("%s %q", kind, name), match[3]))
		if isError(w.login.verdict) {
			findings = append(findings, w.login.verdict.about(w.Key().String()+", if it logged in now"))
		}
	}
	switch {
	case len(findings) > 0 || !strings.Contains(event, `hook "consul" failed`):
		return findings
	case strings.Contains(event, "signed identity"):
		return Job.one(Error, RestartUnsafe,
			fmt.Sprintf("Nomad killed it because a signed identity was missing, which happens at a client's restart if a service was added or renamed in place: %.400q", event),
			"let Nomad replace it, or run the job again; from now on, replace an allocation after such an update")
	}
	return Job.one(Error, LoginFailed, fmt.Sprintf("its Consul hook failed: %.800q", event), "remove the cause that the event names, then run the job again")
}

func (f *facts) failedLogin(w *workload, subject, text string) Finding {
	cause := causeInText(text).AtLogin()
	fix := cause.Explain().Fix + ifTooManyConnections(Consul, text)
	predictable := []consultoken.Cause{consultoken.CauseAuthMethodMissing, consultoken.CauseNoBinding, consultoken.CauseJWTAudience, consultoken.CauseJWTSignature}
	switch {
	case w.login.verdict.Code == LoginAllowed && slices.Contains(predictable, cause) && w.Name == w.Workload:
		fix = "the auth method that doctor checked would now allow this login, so see that the client uses that one"
	case cause == consultoken.CauseJWKSUnreachable && (strings.Contains(text, "certificate required") || strings.Contains(text, "tls: bad certificate")):
		fix = clientCertificateFix("")
	case cause == consultoken.CauseTimeout && !f.behindProxy(w.alloc):
		fix += ", or raise timeout in Nomad's consul block"
	}
	if fix += "; then run the job again"; cause.Temporary() && !f.behindProxy(w.alloc) {
		fix += "; unmodified Nomad tries a login once, while `consulhook proxy` retries it"
	}
	return Job.found(Error, LoginFailed, fmt.Sprintf("the login of %s failed (%s): %s: %.400q", subject, cause, cause.Explain().Why, text), fix)
}

func checkNames(_ *facts, a *allocation) []Finding {
	switch {
	// Without its node, a name that uses a value of the node would be refused for that alone.
	case !a.nodeRead && a.live() && len(a.refused) > 0:
		return []Finding{Job.notChecked("its node could not be read", "the services whose names depend on the node", "use a Nomad token that has node:read, and see that the client is up")}
	case !a.nodeRead || !a.live() && a.ClientStatus != api.AllocClientStatusFailed:
		return nil
	}
	return mapped(a.refused, func(r refusedName) Finding {
		if !r.hasIdentity {
			return Job.notChecked(r.Error(), "that service in the catalog", "write its name without variables")
		}
		// On a live one it was added in place, and Nomad may have registered it with the agent's token.
		return nameRefused(r.Error()).at(errorIf(!a.live()))
	})
}

func checkPlanned(_ *facts, a *allocation) []Finding {
	if a.unplanned == nil {
		return nil
	}
	return []Finding{Job.notChecked("its names cannot be worked out ("+a.unplanned.Error()+")", "its tokens and services", "change the job until `consulhook plan JOBFILE` accepts it").at(Warning)}
}

// checkLostToken reports a loss that several allocations share only for the first of them that is selected.
func checkLostToken(f *facts, w *workload) []Finding {
	// Stock Nomad logs in for only one of two services that clash, and a new allocation would not mend that.
	if w.loss == nil || w.clash != nil {
		return nil
	}
	reported := where(w.loss.among, func(other *workload) bool {
		return f.selected[other.alloc.ID] != nil && other.alloc.live() && other.needsToken()
	})
	slices.SortFunc(reported, func(a, b *workload) int {
		return cmp.Or(cmp.Compare(a.alloc.ID, b.alloc.ID), cmp.Compare(a.Task, b.Task), cmp.Compare(a.Identity, b.Identity))
	})
	if len(reported) == 0 || reported[0] != w {
		return nil
	}
	message, fix := fmt.Sprintf("%s has no live token: it was deleted or has expired", w.Key()), w.alloc.replace()+", since a restart in place makes no new login"
	if suspects := distinct(mapped(w.loss.among, func(other *workload) string { return other.alloc.ID })); len(suspects) > 1 {
		message = fmt.Sprintf("%s may have no live token: Consul lacks %d of the %d tokens of that name that allocations %s got at the same moment, and unmodified Nomad does not record which allocation a token belongs to",
			w.Key(), w.loss.count, len(w.loss.among), firstFew(suspects))
		fix += ", and do the same for the others in turn"
	}
	// It is certain if a workload that the user asked about must be among those that lost a token.
	certain := len(w.loss.among)-len(reported) < w.loss.count && !w.loss.doubtful && (!w.alloc.historyLost || w.Kind != widmgr.KindService)
	switch why := w.usesAgentsToken(); {
	case why != "":
		certain, message = false, message+fmt.Sprintf("; Nomad registered it with the agent's token, as %s, so its health in the catalog is stale only if that one is gone too", why)
	case w.Kind == widmgr.KindService:
		message += "; the agent can no longer update the catalog, so the health shown for the service may be stale"
	default:
		message += "; Consul denies the task and its templates"
	}
	if w.loss.doubtful {
		message += "; Consul has a spare token of that name, which belongs to this allocation only if the clocks of Nomad and Consul differ by more than " + maxSkew.String() + ", or if Nomad logged in again"
	}
	if f.behindProxy(w.alloc) && len(w.holders()) == 0 {
		fix = "the proxy gets a service a new token, and `consulhook status` on its node says why if it cannot; otherwise " + fix
	}
	return []Finding{Job.found(errorIf(certain), TokenGone, message, fix).ifSeenTwice(w.Task + " " + w.Identity)}
}

// holders returns the tasks to which Nomad has handed the workload's first token: the task
// itself, or a service's Envoy, its Connect-native task and those of its script checks.
func (w *workload) holders() (tasks []string) {
	if w.Kind == widmgr.KindTask {
		return []string{w.Task}
	}
	for _, check := range w.service.Checks {
		if check.Type == "script" {
			tasks = append(tasks, cmp.Or(check.TaskName, w.service.TaskName, w.Task))
		}
	}
	for _, task := range w.alloc.group.Tasks {
		if w.service.Connect != nil && (strings.HasSuffix(task.Kind, ":"+w.service.Name) || w.service.Connect.Native && task.Name == w.service.TaskName) {
			tasks = append(tasks, task.Name)
		}
	}
	return distinct(tasks)
}

// replaced reports whether the token that Nomad got is gone, while the workload has a later one.
func (w *workload) replaced() bool {
	if w.oldest == nil || w.added || w.alloc.historyLost && w.Kind == widmgr.KindService {
		return false
	}
	late := w.oldest.CreateTime.Sub(w.alloc.logins.End)
	// Nomad logs in before it registers anything, and Consul's indexes show that order whatever the clocks say.
	if first := w.alloc.firstRegistered(); first > 0 {
		return w.oldest.CreateIndex > first || late > maxDoubtfulSkew
	}
	return late > maxSkew
}

// whyNotSwapped says why the first secret of a workload whose token was replaced no longer works, or is empty.
// The proxy swaps the secret of a token that has expired, but one that was deleted only with --swap-deleted.
func (f *facts) whyNotSwapped(w *workload) string {
	route, known := f.route(w.alloc.NodeID)
	if !w.replaced() || !known {
		return ""
	}
	ends := w.oldest.ExpirationTime
	expired := ends != nil && f.now.Add(maxSkew).After(w.alloc.logins.Start.Add(ends.Sub(w.oldest.CreateTime)))
	past := find(bypass.InGroup(w.alloc.group, route), func(past bypass.Workload) bool { return !past.Unsure && slices.Contains(w.holders(), past.Task) })
	switch swapsDeleted := w.alloc.NodeID == f.nomad.nodeID && f.probe.isProxy() && f.probe.SwapsDeleted; {
	case route.Proxy == "":
		return "that has expired or was deleted, and no proxy is known on its node that would swap it for the current one"
	case !expired && !swapsDeleted:
		return "that was deleted, and the proxy swaps the secret of a deleted token only if it has --swap-deleted"
	case past.Reason != "":
		return fmt.Sprintf("that is gone, and the proxy cannot swap it for %s, since %s", past, past.Reason)
	}
	return ""
}

// checkFirstToken finds tasks that are cut off although their workload has a live token.
func checkFirstToken(f *facts, w *workload) []Finding {
	if !w.replaced() || !w.needsToken() {
		return nil
	}
	holders := where(w.holders(), func(task string) bool { return w.alloc.stateOf(task).State != nomad.TaskDead })
	route, known := f.route(w.alloc.NodeID)
	switch why := f.whyNotSwapped(w); {
	case !known:
		return []Finding{Job.notChecked("its client's proxy could not be read", fmt.Sprintf("whether the first secret of %s, whose token was replaced, still works", w.Key()),
			"use tokens with which `consulhook status --all` works").at(Warning)}
	case why != "" && len(holders) > 0:
		return Job.one(Error, TokenGone, fmt.Sprintf("Consul denies task %s, which still holds the first token of %s: %s", quoted(holders), w.Key(), why),
			w.alloc.replace()+", since a restart in place makes no new login")
	case route.Proxy == "" && w.isRegistered():
		return Job.one(Warning, TokenGone, fmt.Sprintf("unless the client has the hook linked in, Nomad can no longer update %s, as it still holds its first token: %s", w.Key(), why), w.alloc.replace())
	}
	return nil
}

// checkRestart finds a service for which stock Nomad has signed no identity.
// It signs only when an allocation starts, and demands every identity when it restores one.
func checkRestart(_ *facts, w *workload) []Finding {
	what := "was added or renamed in place"
	if !w.added && w.alloc.historyLost && w.Kind == widmgr.KindService && w.loss != nil {
		what = "has no token, and may have been added in place, in a version of the job that Nomad no longer keeps"
	} else if !w.added {
		return nil
	}
	return Job.one(Warning, RestartUnsafe,
		fmt.Sprintf("%s %s, so unmodified Nomad may kill the allocation when its client next restarts; the proxy cannot prevent that, though a linked hook does", w.Key(), what),
		"replace the allocation at a time of your choice: "+w.alloc.replace())
}

// checkServiceIdentity finds a service that Nomad makes no login for. For a running one that the
// servers still have no default for, [checkDefaultIdentities] says enough.
func checkServiceIdentity(_ *facts, w *workload) []Finding {
	const agents = "it is registered with the Nomad agent's token"
	switch {
	case w.hasIdentity || w.Kind != widmgr.KindService:
	case w.alloc.planned:
		return Job.one(Warning, LoginNotMade, "no login is made, as it has no identity and Nomad has no service_identity; "+agents, addDefaultIdentity(w.Kind))
	case w.alloc.trust.signs.defaults[w.Kind] != nil:
		return Job.one(Warning, LoginNotMade, fmt.Sprintf("%s has no identity, as the job was submitted while the servers had no service_identity; %s", w.Key(), agents),
			submitAgain+"; if Nomad updates the allocation in place, "+w.alloc.replace())
	}
	return nil
}
