package bypass

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad/jobplan"
)

// textOf returns what a job shows of a task's program: its driver's config, its variables' values and its templates.
func textOf(task *api.Task) string {
	lines := []string{strings.Join(jobplan.AppendTexts(nil, task.Config), " ")}
	for _, name := range slices.Sorted(maps.Keys(task.Env)) {
		// A template may set this one anew.
		if name != addressVariable {
			lines = append(lines, task.Env[name])
		}
	}
	for _, template := range task.Templates {
		lines = append(lines, dataOf(template))
	}
	return strings.Join(lines, "\n")
}

// scriptChecksOf returns the text of each script check that runs in the task: its
// command line, and the templates that it names.
func scriptChecksOf(group *api.TaskGroup, task *api.Task) (texts []string) {
	for _, service := range slices.Concat(task.Services, group.Services) {
		for _, check := range service.Checks {
			runsHere := cmp.Or(check.TaskName, service.TaskName) == task.Name || slices.Contains(task.Services, service)
			if !runsHere || !strings.EqualFold(check.Type, "script") {
				continue
			}
			lines := []string{check.Command + " " + strings.Join(check.Args, " ")}
			for _, template := range task.Templates {
				if template != nil && template.DestPath != nil && strings.Contains(lines[0], path.Base(*template.DestPath)) {
					lines = append(lines, dataOf(template))
				}
			}
			texts = append(texts, strings.Join(lines, "\n"))
		}
	}
	return texts
}

func dataOf(template *api.Template) string {
	if template == nil || template.EmbeddedTmpl == nil {
		return ""
	}
	return *template.EmbeddedTmpl
}

// variable returns a variable of the task's environment, as its job writes it.
func variable(task *api.Task, name string) string {
	return cmp.Or(fromTemplate(task, name), task.Env[name])
}

func fromTemplate(task *api.Task, name string) (value string) {
	for _, template := range task.Templates {
		if template == nil || template.Envvars == nil || !*template.Envvars {
			continue
		}
		for line := range strings.Lines(dataOf(template)) {
			before, after, _ := strings.Cut(line, name)
			before = strings.TrimSpace(before)
			after, assigns := strings.CutPrefix(strings.TrimSpace(after), "=")
			// An action, such as {{ with secret "..." }}, may come first on the line.
			if assigns && (before == "" || before == "export" || strings.HasSuffix(before, "}}")) {
				value = strings.Trim(strings.TrimSpace(after), `"'`)
			}
		}
	}
	return value
}
