package bypass

import (
	"cmp"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

const (
	addressVariable = "CONSUL_HTTP_ADDR"
	tokenVariable   = "CONSUL_HTTP_TOKEN"
	// defaultAddress is where Consul's own tools and libraries look for the agent.
	defaultAddress = "127.0.0.1:8500"
	// httpSocket is the socket from which Nomad relays a Connect-native task to the address in its consul block.
	httpSocket = "alloc/tmp/consul_http.sock"
	// reading matches the start of a variable's use in a shell, a template or a script.
	reading = `(?:\$\{?|(?i:env|environ|environ\.get)\W{1,3})`
	// word matches one character of an address, or one action of a template.
	word = `(?:\{\{.*?\}\}|[^\s"'=;,()/])`
)

var (
	wrapped   = regexp.MustCompile(`consulhook[^\s/]*\s+(--\S+\s+(\w+\s+)?)*exec\s`)
	tokenRead = regexp.MustCompile(reading + `CONSUL_(HTTP_)?TOKEN\b`)
	tokenFile = regexp.MustCompile(`(secrets|SECRETS_DIR\W{0,4})/(consul|si)_token\b`)
	// consulTool finds programs that take the token from their environment.
	consulTool = regexp.MustCompile(`(?m)(?:^|[\s/;&|("'\x60])(consul-template|envconsul|` +
		`consul +(?:acl|catalog|config|connect|event|exec|intention|kv|lock|maint|members|operator|services|snapshot|watch))(?:$|[\s"':])`)
	// addressUse finds Consul's address in an option or in a URL of its API, and any other host and port.
	addressUse = regexp.MustCompile(`(?:(?:-http-addr|-consul-addr)[= ]|CONSUL_HTTP_ADDR=)["']?((?:` + word + `|/)+)` +
		`|(https?://` + word + `+)/v1/(?:acl|agent|catalog|connect|health/service|kv|txn)\b` +
		`|(` + word + `+:(\d+))`)
	addressRead = regexp.MustCompile(reading + addressVariable + `\b`)
)

// ofTask looks for signs that a task calls Consul itself. Nomad sends the reads
// of templates, and the results of script checks, to its own address: the proxy.
func (n Node) ofTask(group *api.TaskGroup, task *api.Task) verdict {
	if !hasIdentity(task) && !isNative(group, task) {
		return throughProxy
	}
	v := n.ofProgram("it", group, task, textOf(task))
	// A check is a program of its own: `consulhook exec` or an option on the task's command does nothing for it.
	for _, text := range scriptChecksOf(group, task) {
		if (v == throughProxy || v.unsure) && (consulTool.MatchString(text) || tokenRead.MatchString(text) || tokenFile.MatchString(text)) {
			v = cmp.Or(n.ofProgram("its script check", group, task, text), v)
		}
	}
	return v
}

// ofProgram judges one program that runs in the task's environment. subject names it in the reason.
func (n Node) ofProgram(subject string, group *api.TaskGroup, task *api.Task, text string) verdict {
	addresses := n.addresses(task, text)
	sign, sure := signOfUse(group, task, text)
	switch {
	case sign == "", !sure && len(addresses) == 0, wrapped.MatchString(text):
		return throughProxy
	case len(addresses) > 0:
	// Nomad gives a Connect-native task its own address.
	case isNative(group, task), reaches(defaultAddress, n.Proxy) == yes:
		return throughProxy
	default:
		return verdict{reason: subject + " " + sign + ", and nothing points it at the proxy", fix: n.fixFor(group, task)}
	}
	v := throughProxy
	for _, address := range addresses {
		reason := fmt.Sprintf("%s %s, and calls Consul at %s", subject, sign, address)
		switch reached := reaches(address, n.Proxy); {
		case reached == yes, strings.HasSuffix(address, httpSocket):
		case reached == no:
			return verdict{reason, n.fixFor(group, task), !sure}
		default:
			v = verdict{reason + ", which may not be the proxy's " + n.Proxy, n.fixFor(group, task), true}
		}
	}
	return v
}

func (n Node) fixFor(group *api.TaskGroup, task *api.Task) string {
	const wrap = "run it under `consulhook exec`"
	inContainer := (task.Driver == "docker" || task.Driver == "podman") && task.Config["network_mode"] != "host"
	switch {
	case isNative(group, task) && !hostNetwork(group):
		return fmt.Sprintf(`set %s = "unix:///%s" in its env block, which Nomad relays to the proxy`, addressVariable, httpSocket)
	case isNative(group, task):
		return "give it no address of Consul, so that it uses the one that Nomad puts in " + addressVariable
	case n.Proxy == "" || !hostNetwork(group) || inContainer:
		return wrap
	}
	return fmt.Sprintf("send its calls to the proxy, as with %s = %q in its env block, or %s", addressVariable, dialable(n.Proxy), wrap)
}

func isNative(group *api.TaskGroup, task *api.Task) bool {
	return slices.ContainsFunc(group.Services, func(s *api.Service) bool { return s.Connect != nil && s.Connect.Native && s.TaskName == task.Name })
}

func hasIdentity(task *api.Task) bool {
	return slices.ContainsFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return id != nil && strings.HasPrefix(id.Name, "consul_") })
}

// signOfUse says what shows that the task uses its token from Nomad, or returns "" if it has another.
func signOfUse(group *api.TaskGroup, task *api.Task, text string) (sign string, sure bool) {
	// A task's identity puts its token over one from the env block, but not over one from a template.
	own := fromTemplate(task, tokenVariable)
	if !hasIdentity(task) {
		own = variable(task, tokenVariable)
	}
	switch tool := consulTool.FindStringSubmatch(text); {
	case tokenFile.MatchString(text):
		return "reads its token's file", true
	case own != "" && !tokenRead.MatchString(own), variable(task, tokenVariable+"_FILE") != "":
		return "", false
	case isNative(group, task):
		return "is Connect-native", true
	case tokenRead.MatchString(text):
		return "uses its token's variable", true
	case tool != nil:
		return "runs `" + tool[1] + "`", true
	case variable(task, addressVariable) != "":
		return "sets " + addressVariable, true
	}
	return "may take its token from " + tokenVariable + ", as Consul's libraries do", false
}

// addresses returns where the job says that the task calls Consul.
func (n Node) addresses(task *api.Task, text string) (found []string) {
	if address := variable(task, addressVariable); address != "" {
		found = append(found, address)
	}
	_, proxyPort, _ := net.SplitHostPort(n.Proxy) // Without a proxy there is no port.
	for _, match := range addressUse.FindAllStringSubmatch(text, -1) {
		address, port := cmp.Or(match[1:4]...), match[4]
		if slices.Contains([]string{"", "8500", "8501", proxyPort}, port) && !addressRead.MatchString(address) {
			found = append(found, address)
		}
	}
	return found
}
