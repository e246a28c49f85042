package bypass

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// textOf returns what a job shows of a task's program: its command line, its variables' values and its templates.
func textOf(task *api.Task) string {
	lines := []string{commandLine(task.Config)}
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

func commandLine(config map[string]any) string {
	var words []string
	for _, key := range []string{"image", "entrypoint", "command", "args"} {
		switch value := config[key].(type) {
		case string:
			words = append(words, value)
		case []any:
			for _, word := range value {
				words = append(words, fmt.Sprint(word))
			}
		}
	}
	return strings.Join(words, " ")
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
