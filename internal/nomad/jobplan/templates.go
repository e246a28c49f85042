package jobplan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

// TemplateNoToken begins the warning for a task whose templates read Consul, and that has no Consul identity.
const TemplateNoToken = "template-no-token"

// AddConsulBlock is the fix for [TemplateNoToken].
const AddConsulBlock = "add `consul {}` to the task"

// Templates is what the templates of one task read from Consul.
type Templates struct {
	Task  string
	Reads []jobtemplate.Read
	// Unread holds the reason for each template that could not be read.
	Unread []error
}

// TemplatesOf returns the group's tasks that have a template which reads Consul, or which cannot be read.
func TemplatesOf(group *api.TaskGroup) (all []Templates) {
	for _, task := range present(group.Tasks) {
		t := Templates{Task: task.Name}
		for _, template := range present(task.Templates) {
			reads, err := jobtemplate.Reads(template)
			if err != nil {
				t.Unread = append(t.Unread, fmt.Errorf("the template for %.300q cannot be read: %w", *cmp.Or(template.DestPath, new("")), err))
			}
			t.Reads = append(t.Reads, reads...)
		}
		if len(t.Reads)+len(t.Unread) > 0 {
			all = append(all, t)
		}
	}
	return all
}

// Templates is [TemplatesOf] for a planned group. It returns none once the job's
// templates have passed their limit, and the plan then has a warning.
func (g Group) Templates() []Templates {
	if g.skipsTemplates {
		return nil
	}
	return TemplatesOf(g.Spec())
}

// limitTemplates marks the groups whose templates would exceed the limit on steps.
func (r *Result) limitTemplates() {
	skip := false
	for i := range r.Groups {
		g, left := &r.Groups[i], r.Budget
		if !skip && spendOnTemplates(&left, g.Spec()) == nil {
			r.Budget = left
			continue
		}
		if !skip {
			g.Warnings = append(g.Warnings, fmt.Sprintf("%stemplates are not checked from this group on, because %v", r.prefix(g.Alloc.TaskGroup), taskenv.ErrTooMuchWork))
		}
		skip, g.skipsTemplates = true, true
	}
}

func spendOnTemplates(budget *taskenv.Budget, group *api.TaskGroup) error {
	for _, task := range present(group.Tasks) {
		for _, template := range present(task.Templates) {
			if err := budget.Spend(jobtemplate.Steps(template), 0); err != nil {
				return err
			}
		}
	}
	return nil
}

// TaskLogin returns the index of a task's own login, or -1 if it has none.
func (g Group) TaskLogin(task string) int {
	return slices.IndexFunc(g.Logins, func(login hooks.Login) bool { return login.Kind == widmgr.KindTask && login.Task == task })
}

func (g Group) templateWarnings(nomadVersion string) (warnings []string) {
	for _, t := range g.Templates() {
		if len(t.Reads) > 0 && g.TaskLogin(t.Task) < 0 {
			warnings = append(warnings, fmt.Sprintf("%s: task %.300q: %s; %s", TemplateNoToken, t.Task, t.WithoutIdentity(nomadVersion), AddConsulBlock))
		}
		for _, err := range t.Unread {
			if !errors.Is(err, jobtemplate.ErrNotInJob) {
				warnings = append(warnings, fmt.Sprintf("task %.300q: %.1000v", t.Task, err))
			}
		}
	}
	return warnings
}

// WithoutIdentity says what a Nomad of that version does with the templates if
// their task has no Consul identity. The version may be empty.
func (t Templates) WithoutIdentity(nomadVersion string) string {
	const (
		inherited = "the CONSUL_HTTP_TOKEN of the Nomad agent's environment, if that is set"
		optedIn   = "the agent's token only if the client has use_client_consul_token"
	)
	var token string
	reads := slices.Clone(t.Reads)
	switch {
	case nomadVersion == "":
		token = "Nomad 1.10 to 2.0.3 sends " + inherited + ", and later versions send " + optedIn
	case LendsTemplatesAToken(nomadVersion):
		token = fmt.Sprintf("Nomad %s still adds the default task identity, or else sends the agent's token, but 1.10 and later do neither", nomadVersion)
	case SendsAnInvalidToken(nomadVersion):
		token = fmt.Sprintf("Nomad %s sends %s, and else one that Consul refuses", nomadVersion, optedIn)
		for i := range reads {
			reads[i].Blocks = true
		}
	default:
		token = fmt.Sprintf("Nomad %s sends %s", nomadVersion, inherited)
	}
	return fmt.Sprintf("its templates read Consul (%s), but it has no Consul identity; %s; without a token, %s", Calls(reads), token, EffectOfDenying(reads))
}

// LendsTemplatesAToken reports whether a Nomad of that version finds a token for
// the templates of a task that has no consul block.
func LendsTemplatesAToken(nomadVersion string) bool { return nomad.Before(nomadVersion, "1.10") }

// SendsAnInvalidToken reports whether a Nomad of that version keeps the templates of a
// task without a Consul identity from reading even what needs no token.
func SendsAnInvalidToken(nomadVersion string) bool {
	return nomadVersion != "" && !nomad.Before(nomadVersion, "2.0.4")
}

// Calls lists the first few reads for a message.
func Calls(reads []jobtemplate.Read) string {
	const most = 3
	var calls []string
	for _, read := range reads[:min(len(reads), most)] {
		calls = append(calls, fmt.Sprintf("`%.200s`", read.Call))
	}
	if len(reads) > most {
		calls = append(calls, fmt.Sprintf("and %d more", len(reads)-most))
	}
	return strings.Join(calls, ", ")
}

// EffectOfDenying says what a task sees if Consul denies the reads.
func EffectOfDenying(reads []jobtemplate.Read) string {
	switch {
	case slices.ContainsFunc(reads, func(r jobtemplate.Read) bool { return r.Blocks && !r.Conditional }):
		return "the task waits for its template and does not start"
	case slices.ContainsFunc(reads, func(r jobtemplate.Read) bool { return r.Blocks }):
		return "the task waits for its template if the template reaches such a call"
	}
	return "the result is empty, and Nomad reports no error"
}
