package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/widmgr"
)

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
		t.datacenter = l.datacenterOf(a)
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
	why, fix := l.whyUnanswered(ctx, t)
	return found(Error, why, fix)
}

// whyUnanswered explains a wait for reads that nothing is known to deny.
func (l *look) whyUnanswered(ctx context.Context, t taskTemplates) (cause, fix string) {
	const create = "write the key with `consul kv put KEY VALUE`, or use keyOrDefault"
	unsure := false
	for _, read := range t.Reads {
		if !read.AwaitsKey {
			continue
		}
		switch exists, known := l.consul.hasKey(ctx, cmp.Or(read.Datacenter, t.datacenter), read.Needs[0]); {
		case !known:
			unsure = true
		case !exists:
			return fmt.Sprintf("%q does not exist in Consul", read.Needs[0].Name), create
		}
	}
	switch {
	case t.hasIdentity && t.token == nil && l.consul.holder.standing != aclsOff:
		return "either that does not exist, or the task's token is denied it", create + "; to learn which, run doctor with a Consul token that has acl:read and key:read"
	case unsure:
		return "doctor sees no rule that denies it the read, so what it waits for most likely does not exist", create
	}
	return "nothing is missing or denied, so the Nomad client most likely gets no answer from its Consul agent", "read the Nomad client's log, and check that agent"
}

// hasKey asks for the names of keys only, never for a value.
func (c *consulSide) hasKey(ctx context.Context, datacenter string, key jobtemplate.Need) (exists, known bool) {
	if allowed, _ := c.may(ctx, ownToken, datacenter, needs("key", key.Name, "read")); !allowed || !consul.FitsInURL(key.Name) {
		return false, false
	}
	names, err := c.keyNames.get([2]string{datacenter, key.Name}, func() ([]string, error) {
		return consul.Read(ctx, c.client, func(client *consulapi.Client, options *consulapi.QueryOptions) ([]string, *consulapi.QueryMeta, error) {
			options.Datacenter = datacenter
			return client.KV().Keys(key.Name, "/", options)
		})
	})
	exists = slices.Contains(names, key.Name) || key.Prefix && len(names) > 0
	return exists, exists || err == nil
}
