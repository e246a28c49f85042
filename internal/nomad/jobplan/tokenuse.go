package jobplan

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/widmgr"
)

// GetsDefaultIdentity reports whether servers of that version, which may be empty, add their task_identity to a task.
func GetsDefaultIdentity(group *api.TaskGroup, task *api.Task, nomadVersion string) bool {
	if LendsTemplatesAToken(nomadVersion) {
		return len(task.Templates) > 0
	}
	return task.Consul != nil || group.Consul != nil
}

// AskForIdentity says what a task that does not get the default identity needs in its job.
func AskForIdentity(nomadVersion string) string {
	if LendsTemplatesAToken(nomadVersion) {
		return `add an identity block with name = "consul_default", aud = ["consul.io"] and ttl = "1h" to the task`
	}
	return AddConsulBlock
}

var (
	// tokenVariable finds a use by Nomad, a shell or a template.
	tokenVariable   = regexp.MustCompile(`(?:\$\{?|\benv\W{1,3}|\bprintenv\s+)(CONSUL_(?:HTTP_)?TOKEN)\b`)
	tokenAssignment = regexp.MustCompile(`\b(CONSUL_(?:HTTP_)?TOKEN)=(\{\{.*?\}\}|\S*)`)
	tokenFile       = regexp.MustCompile(`(?:secrets|SECRETS_DIR\W{0,4})/consul_token(?:$|[^\w.-])`)
	execCommand     = regexp.MustCompile(`(?m)^exec$|consulhook\S* +exec\b`)
	// rootUser also matches a user in root's group.
	rootUser = regexp.MustCompile(`^(root|0)(:|$)|:(root|0)$`)
)

// TokenMisuse says how a task counts on a token from Nomad that it does not get, or cannot
// read. problem is empty if it does not. fix is empty if the task needs a Consul identity.
func TokenMisuse(group *api.TaskGroup, task *api.Task, hasIdentity bool) (problem, fix string) {
	parts, writesFile := AppendTexts(slices.Sorted(maps.Values(task.Env)), task.Config), false
	for _, template := range present(task.Templates) {
		parts = append(parts, *cmp.Or(template.EmbeddedTmpl, new("")))
		writesFile = writesFile || tokenFile.MatchString(*cmp.Or(template.DestPath, new("")))
	}
	text := strings.Join(parts, "\n")
	// This spares most tasks the slower searches.
	if !strings.Contains(text, "_TOKEN") && !strings.Contains(text, "consul_token") {
		return "", ""
	}
	// `consulhook exec` gets a token of its own.
	if strings.Contains(text, "consulhook") && execCommand.MatchString(text) {
		return "", ""
	}
	readsFile, user := !writesFile && tokenFile.MatchString(text), task.User
	if user == "" && (task.Driver == "exec" || task.Driver == "java") {
		user = "nobody"
	}
	switch {
	case readsFile && !hasIdentity:
		return "it reads secrets/consul_token, but it has no Consul identity, so Nomad does not write that file", ""
	case readsFile && user != "" && !rootUser.MatchString(user):
		return fmt.Sprintf("it runs as user %.100q and reads secrets/consul_token, which Nomad writes as root with mode 0640, so it cannot read the file", user),
			"let it use the variable CONSUL_HTTP_TOKEN instead, which Nomad sets, and leave CONSUL_HTTP_TOKEN_FILE unset"
	case hasIdentity || isConnectTask(group, task):
		return "", ""
	}
	used := map[string]bool{}
	for _, use := range tokenVariable.FindAllStringSubmatch(text, -1) {
		value, inEnv := task.Env[use[1]]
		used[use[1]] = !inEnv || tokenVariable.MatchString(value)
	}
	// A template or a script may set the variable, unless it only passes it on.
	for _, set := range tokenAssignment.FindAllStringSubmatch(text, -1) {
		used[set[1]] = used[set[1]] && tokenVariable.MatchString(set[2])
	}
	maps.DeleteFunc(used, func(_ string, unset bool) bool { return !unset })
	if len(used) == 0 {
		return "", ""
	}
	return fmt.Sprintf("it uses %s, but it has no Consul identity, so Nomad does not set that variable", strings.Join(slices.Sorted(maps.Keys(used)), " and ")), ""
}

// commandKeys are the settings that make up a command line, in its order.
var commandKeys = []string{"image", "entrypoint", "command", "args"}

// AppendTexts appends the strings in a driver's config, which Nomad leaves untyped:
// first the command line, and then the rest in the order of their keys.
func AppendTexts(texts []string, config any) []string {
	switch config := config.(type) {
	case string:
		return append(texts, config)
	case []any:
		for _, element := range config {
			texts = AppendTexts(texts, element)
		}
	case map[string]any:
		others := slices.DeleteFunc(slices.Sorted(maps.Keys(config)), func(key string) bool { return slices.Contains(commandKeys, key) })
		for _, key := range slices.Concat(commandKeys, others) {
			texts = AppendTexts(texts, config[key])
		}
	}
	return texts
}

// isConnectTask reports whether Nomad hands the task a service's token.
func isConnectTask(group *api.TaskGroup, task *api.Task) bool {
	return strings.HasPrefix(task.Kind, "connect-") || slices.ContainsFunc(group.Services, func(s *api.Service) bool {
		return s.Connect != nil && s.Connect.Native && s.TaskName == task.Name
	})
}

func (r Result) tokenWarnings(g Group, nomadVersion string) (warnings []string) {
	written := map[string]bool{}
	for i, implicit := range r.Implicit(g) {
		if login := g.Logins[i]; login.Kind == widmgr.KindTask && !implicit {
			written[login.Task] = true
		}
	}
	group := g.Spec()
	for _, task := range present(group.Tasks) {
		// A real allocation has all the identities that it will ever have.
		asks := GetsDefaultIdentity(group, task, nomadVersion)
		problem, fix := TokenMisuse(group, task, written[task.Name] || asks && r.written != nil)
		if fix == "" && asks {
			fix = "see that the servers have a task_identity, and submit the job again"
		}
		if problem != "" {
			warnings = append(warnings, fmt.Sprintf("task %.300q: %s; %s", task.Name, problem, cmp.Or(fix, AskForIdentity(nomadVersion))))
		}
	}
	return warnings
}
