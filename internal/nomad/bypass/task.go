package bypass

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

const (
	addressVariable = "CONSUL_HTTP_ADDR"
	// defaultAddress is where Consul's own tools and libraries look for the agent.
	defaultAddress = "127.0.0.1:8500"
	// httpSocket is the socket from which Nomad relays a Connect-native task to the address in its consul block.
	httpSocket = "consul_http.sock"
)

var (
	wrapped = regexp.MustCompile(`consulhook[^\s/]*\s+(--\S+\s+)*exec\s`)
	// tokenUse finds the variables and files in which Nomad hands a task its token.
	tokenUse = regexp.MustCompile(`\$\{?CONSUL_(HTTP_)?TOKEN\b|env\W{1,3}CONSUL_(HTTP_)?TOKEN\b|environ\W{1,2}(get\W{1,2})?CONSUL_(HTTP_)?TOKEN\b|(secrets|SECRETS_DIR\W{0,4})/(consul|si)_token\b`)
	// consulTool finds programs that take the token from their environment.
	consulTool = regexp.MustCompile(`(?m)(?:^|[\s/;&|("'` + "`" + `])(consul-template|envconsul|consul +(?:acl|catalog|config|connect|event|exec|intention|kv|lock|maint|members|operator|services|snapshot|watch))(?:$|[\s"':])`)
	// addressUse finds an address of Consul: in an option, in a URL of its API, or by its usual ports.
	addressUse = regexp.MustCompile(`(?:-http-addr|-consul-addr|CONSUL_HTTP_ADDR)[= ]["']?([^\s"';]+)|(https?://[^\s"'/]+)/v1/(?:acl|agent|catalog|config|connect|health|kv|query|session|txn)\b|([^\s"'=/]+:850[01])\b`)
	// ownAddress is a use of the task's own CONSUL_HTTP_ADDR.
	ownAddress = regexp.MustCompile(`\$\{?CONSUL_HTTP_ADDR\b|env\W{1,3}CONSUL_HTTP_ADDR\b`)
)

// ofTask looks for signs that a task calls Consul itself. Nomad sends the reads
// of templates, and the results of script checks, to its own address: the proxy.
func (n Node) ofTask(group *api.TaskGroup, task *api.Task) verdict {
	command := words(task.Config)
	text := strings.Join(slices.Concat([]string{command}, envValues(task), templates(task)), "\n")
	sign := signOfUse(task, text)
	if sign == "" || wrapped.MatchString(text) {
		return throughProxy
	}
	v := verdict{fix: "run it under `consulhook exec`"}
	if n.Proxy != "" && hostNetwork(group) {
		v.fix = fmt.Sprintf("send its calls to the proxy, as with %s = %q in its env block, or %s", addressVariable, dialable(n.Proxy), v.fix)
	}
	for _, address := range addresses(task, text) {
		switch reached := reaches(address, n.Proxy); {
		case reached == yes, n.Proxy != "" && strings.HasSuffix(address, httpSocket):
		case reached == no:
			v.reason, v.unsure = fmt.Sprintf("it %s, and calls Consul at %s", sign, address), false
			return v
		default:
			v.reason, v.unsure = fmt.Sprintf("it %s, and calls Consul at %s, which may not be the proxy's %s", sign, address, n.Proxy), true
		}
	}
	if v.reason == "" {
		return throughProxy
	}
	return v
}

func isNative(task *api.Task) bool { return strings.HasPrefix(task.Kind, "connect-native:") }

// signOfUse says what shows that the task uses a token from Nomad, or returns "".
func signOfUse(task *api.Task, text string) string {
	hasIdentity := slices.ContainsFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return id != nil && strings.HasPrefix(id.Name, "consul_") })
	// Nomad's token takes the place of one in the env block, but not of one from a template or in a file.
	hasOwn := fromTemplate(task, "CONSUL_HTTP_TOKEN") != "" || variable(task, "CONSUL_HTTP_TOKEN_FILE") != "" ||
		!hasIdentity && task.Env["CONSUL_HTTP_TOKEN"] != ""
	use, tool := tokenUse.FindString(text), consulTool.FindStringSubmatch(text)
	switch {
	case !hasIdentity && !isNative(task):
		return ""
	case strings.HasSuffix(use, "_token"):
		return "reads its token's file"
	case hasOwn && !tokenUse.MatchString(fromTemplate(task, "CONSUL_HTTP_TOKEN")):
		return ""
	case isNative(task):
		return "is Connect-native"
	case use != "":
		return "uses its token's variable"
	case tool != nil:
		return "runs `" + tool[1] + "`"
	case variable(task, addressVariable) != "":
		return "sets " + addressVariable
	}
	return ""
}

// addresses returns where the task calls Consul. Nomad gives a Connect-native task its own address.
func addresses(task *api.Task, text string) (found []string) {
	if address := variable(task, addressVariable); address != "" {
		found = append(found, address)
	}
	for _, match := range addressUse.FindAllStringSubmatch(text, -1) {
		if address := cmp.Or(match[1:]...); !ownAddress.MatchString(address) {
			found = append(found, address)
		}
	}
	if len(found) == 0 && !isNative(task) {
		return []string{defaultAddress}
	}
	return found
}

// variable returns a variable of the task's environment, as its job writes it.
func variable(task *api.Task, name string) string {
	return cmp.Or(fromTemplate(task, name), task.Env[name])
}

func fromTemplate(task *api.Task, name string) (value string) {
	for _, template := range task.Templates {
		if template.Envvars == nil || !*template.Envvars || template.EmbeddedTmpl == nil {
			continue
		}
		for line := range strings.Lines(*template.EmbeddedTmpl) {
			// An action, such as {{ with secret "..." }}, may come first on the line.
			key, rest, _ := strings.Cut(line, name+"=")
			if key = strings.TrimSpace(key); rest != "" && (key == "" || key == "export" || strings.HasSuffix(key, "}}")) {
				value = strings.Trim(strings.TrimSpace(rest), `"'`)
			}
		}
	}
	return value
}

func envValues(task *api.Task) (values []string) {
	for _, name := range slices.Sorted(maps.Keys(task.Env)) {
		values = append(values, task.Env[name])
	}
	return values
}

func templates(task *api.Task) (texts []string) {
	for _, template := range task.Templates {
		if template.EmbeddedTmpl != nil {
			texts = append(texts, *template.EmbeddedTmpl)
		}
	}
	return texts
}

// words joins the parts of a driver's configuration that make up the command line.
func words(config map[string]any) string {
	var line []string
	for _, key := range []string{"image", "entrypoint", "command", "args"} {
		switch value := config[key].(type) {
		case string:
			line = append(line, value)
		case []string:
			line = append(line, value...)
		case []any:
			for _, word := range value {
				line = append(line, fmt.Sprint(word))
			}
		}
	}
	return strings.Join(line, " ")
}
