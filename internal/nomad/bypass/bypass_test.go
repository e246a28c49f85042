package bypass

import (
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/nomad/submit"
)

var routed = Node{Proxy: "127.0.0.1:8510", ProxyGRPC: "127.0.0.1:8512", NomadGRPC: new("127.0.0.1:8512")}

// want is what is found. Its texts are parts of the real ones, and its zero value is nothing.
type want struct {
	reason, fix string
	unsure      bool
}

func (w want) check(t *testing.T, name string, node Node, mode string, connect *api.ConsulConnect, task *api.Task) []Workload {
	t.Helper()
	task.Name = "app"
	job := &api.Job{ID: new("shop"), TaskGroups: []*api.TaskGroup{{
		Name: new("g"), Networks: []*api.NetworkResource{{Mode: mode}}, Tasks: []*api.Task{task},
		Services: []*api.Service{{Name: "web", Connect: connect}},
	}}}
	must.NoError(t, submit.Register(job))
	found, about := Find(job, node), test.Sprint(name)
	if w.reason == "" {
		test.SliceEmpty(t, found, about)
	} else if test.Len(t, 1, found, about); len(found) == 1 {
		test.StrContains(t, found[0].Reason, w.reason, about)
		test.StrContains(t, found[0].Fix, w.fix, about)
		test.Eq(t, w.unsure, found[0].Unsure, about)
	}
	return found
}

func TestEnvoy(t *testing.T) {
	t.Parallel()
	nomadAt := func(address *string) Node { return Node{routed.Proxy, routed.ProxyGRPC, address} }
	const setVariable, setNomad = `set CONSUL_GRPC_ADDR = "127.0.0.1:8512"`, `set grpc_address = "127.0.0.1:8512"`
	for name, c := range map[string]struct {
		node           Node
		mode, variable string
		want           want
	}{
		"bridge":                      {routed, "bridge", "", want{}},
		"CNI":                         {routed, "cni/mesh", "", want{}},
		"bridge, naming its socket":   {routed, "bridge", "unix://alloc/tmp/consul_grpc.sock", want{}},
		"bridge, Nomad at Consul":     {nomadAt(new("127.0.0.1:8502")), "bridge", "", want{"grpc_address, 127.0.0.1:8502", setNomad, false}},
		"bridge, Nomad's not set":     {nomadAt(new("")), "bridge", "", want{"grpc_address is not set", setNomad, false}},
		"bridge, Nomad's not known":   {nomadAt(nil), "bridge", "", want{"could not be read", setNomad, true}},
		"bridge, Nomad's a template":  {nomadAt(new("{{ GetPrivateIP }}:8502")), "bridge", "", want{"GetPrivateIP", setNomad, false}},
		"bridge, with an own address": {routed, "bridge", "10.0.0.1:8502", want{"10.0.0.1:8502", "take CONSUL_GRPC_ADDR out", false}},
		"host":                        {routed, "host", "", want{"dials 127.0.0.1:8502 whatever", setVariable, false}},
		"host by default":             {routed, "", "", want{"dials 127.0.0.1:8502 whatever", setVariable, false}},
		"host, pointed at the proxy":  {nomadAt(nil), "host", "https://localhost:8512", want{}},
		"host, pointed at Consul":     {routed, "host", "127.0.0.1:8503", want{"is 127.0.0.1:8503", setVariable, false}},
		"host, with a variable":       {routed, "host", "${meta.grpc}", want{"may not be the proxy's", setVariable, true}},
		"host, the proxy on 8502":     {Node{ProxyGRPC: ":8502"}, "host", "", want{}},
		"a proxy without gRPC":        {Node{Proxy: routed.Proxy}, "bridge", "", want{"no proxy on its node passes on gRPC", "--grpc-listen 127.0.0.1:8512; then " + setNomad, false}},
		"no proxy":                    {Node{}, "host", "", want{"no proxy on its node", "; then " + setVariable, false}},
	} {
		for workload, connect := range map[string]*api.ConsulConnect{
			`sidecar "connect-proxy-web"`:       {SidecarService: &api.ConsulSidecarService{}},
			`gateway "connect-ingress-web"`:     {Gateway: &api.ConsulGateway{Ingress: &api.ConsulIngressConfigEntry{}}},
			`gateway "connect-terminating-web"`: {Gateway: &api.ConsulGateway{Terminating: &api.ConsulTerminatingConfigEntry{}}},
			`gateway "connect-mesh-web"`:        {Gateway: &api.ConsulGateway{Mesh: &api.ConsulMeshConfigEntry{}}},
		} {
			connect.SidecarTask = &api.SidecarTask{Env: map[string]string{grpcVariable: c.variable}}
			for _, found := range c.want.check(t, name, c.node, c.mode, connect, &api.Task{}) {
				test.Eq(t, workload+` of group "g"`, found.String())
			}
		}
	}
}

// shell returns a task with a token. Each further text is NAME=value for its env
// block, or a template; one that starts with "env:" sets variables.
func shell(script string, more ...string) *api.Task {
	task := &api.Task{Consul: &api.Consul{}, Config: map[string]any{"command": "/bin/sh", "args": []any{"-c", script}}, Env: map[string]string{}}
	for _, text := range more {
		if name, value, _ := strings.Cut(text, "="); strings.HasPrefix(name, "CONSUL_") {
			task.Env[name] = value
			continue
		}
		data, isEnv := strings.CutPrefix(text, "env:")
		task.Templates = append(task.Templates, &api.Template{EmbeddedTmpl: &data, Envvars: &isEnv})
	}
	return task
}

// checked gives a task a script check.
func checked(task *api.Task, command string, args ...string) *api.Task {
	task.Services = []*api.Service{{Name: "db", Checks: []api.ServiceCheck{{Type: "script", Command: command, Args: args}}}}
	return task
}

func TestTask(t *testing.T) {
	t.Parallel()
	const atProxy, setVariable = "CONSUL_HTTP_ADDR=http://127.0.0.1:8510", `CONSUL_HTTP_ADDR = "127.0.0.1:8510"`
	const curl, vault = `curl -H "X-Consul-Token: $CONSUL_TOKEN" `, `env:{{ with secret "consul/creds/a" }}CONSUL_HTTP_TOKEN={{ .Data.token }}{{ end }}`
	direct := func(reason string) want { return want{reason, setVariable, false} }
	configured := func(config map[string]any) *api.Task { return &api.Task{Consul: &api.Consul{}, Config: config} }
	withScript := shell("consulhook exec -- app", "consul kv get a")
	withScript.Templates[0].DestPath = new("local/check.sh")
	for name, c := range map[string]struct {
		task *api.Task
		want want
	}{
		"no sign":                     {shell("exec server --listen 0.0.0.0:8080 --name consul"), want{}},
		"a template that reads":       {shell("server", `{{ key "a" }} {{ range service "db" }}{{ .Address }}:5432{{ end }}`), want{}},
		"no identity":                 {&api.Task{Config: shell("consul kv get a").Config}, want{}},
		"a tool that needs no token":  {shell("consul version; cat /etc/consul-template.d/a"), want{}},
		"Consul's program":            {shell("while /usr/bin/consul kv get a; do :; done"), direct("runs `consul kv`, and nothing points it at the proxy")},
		"a script in a template":      {shell("local/run", "#!/bin/sh\r\nenvconsul -prefix a app\r\n"), direct("runs `envconsul`")},
		"curl":                        {shell(curl + "http://localhost:8500/v1/kv/a"), direct("variable, and calls Consul at http://localhost:8500")},
		"the variable in a template":  {shell("app", `token: {{ env "CONSUL_HTTP_TOKEN" }}`), direct("uses its token's variable")},
		"the variable in a script":    {shell("app", `os.environ.get("CONSUL_TOKEN")`), direct("uses its token's variable")},
		"the file":                    {shell("app", "CONSUL_HTTP_TOKEN_FILE=${NOMAD_SECRETS_DIR}/consul_token"), direct("reads its token's file")},
		"only the address's variable": {shell("app", "CONSUL_HTTP_ADDR=${attr.unique.network.ip-address}:8500"), direct("sets CONSUL_HTTP_ADDR")},
		"Consul's socket":             {shell("app", "CONSUL_HTTP_ADDR=unix:///run/consul.sock"), direct("at unix:///run/consul.sock")},
		"only Consul's port":          {shell("router", `address: {{ env "NOMAD_IP_a" }}:8501`), want{`at {{ env "NOMAD_IP_a" }}:8501`, setVariable, true}},
		"an address that is unknown":  {shell("consul kv get a", "CONSUL_HTTP_ADDR=${meta.consul}"), want{"may not be the proxy's", setVariable, true}},

		"Java's options":         {configured(map[string]any{"jar_path": "a.jar", "jvm_options": []any{"-Dtoken=${CONSUL_TOKEN}"}}), direct("uses its token's variable")},
		"a nested setting":       {configured(map[string]any{"mount": []any{map[string]any{"source": "secrets/consul_token"}}}), direct("reads its token's file")},
		"a command and its args": {configured(map[string]any{"args": []any{"kv", "get", 1}, "cap_add": "a", "command": "consul"}), direct("runs `consul kv`")},

		"a check":                  {checked(shell("app"), "consul", "kv", "get", "a"), direct("its script check runs `consul kv`")},
		"a check's script":         {checked(withScript, "${NOMAD_TASK_DIR}/check.sh"), direct("its script check runs `consul kv`")},
		"a check beside an option": {checked(shell("consul watch -http-addr=127.0.0.1:8510"), "consul", "kv"), direct("its script check")},
		"exec only in the check":   {checked(shell("consul watch"), "consulhook", "exec", "consul", "kv"), direct("it runs `consul watch`")},
		"a check at the proxy":     {checked(shell("app", atProxy), "consul", "kv"), want{}},
		"a check with no sign":     {checked(shell("consulhook exec -- app", "CONSUL_HTTP_ADDR=127.0.0.1:8500"), "pg_isready"), want{}},

		"pointed at the proxy":      {shell("consul kv get a; curl https://shop/v1/health", atProxy), want{}},
		"pointed by a template":     {shell("consul kv get a", "CONSUL_HTTP_ADDR=127.0.0.1:8500", "env:A=b\r\nCONSUL_HTTP_ADDR = \"127.0.0.1:8510\"\r\n"), want{}},
		"pointed by an option":      {shell("consul kv get -http-addr=127.0.0.1:8510 a"), want{}},
		"pointed by its settings":   {shell("router", "address = \"localhost:8510\"\ntoken = \"{{ env \"CONSUL_TOKEN\" }}\""), want{}},
		"pointed through a URL":     {shell(curl+"http://${CONSUL_HTTP_ADDR}/v1/kv/a", "CONSUL_HTTP_ADDR=127.0.0.1:8510"), want{}},
		"one call goes past":        {shell("consul kv get a; consul kv get -http-addr 10.0.0.1:9500 b", atProxy), direct("at 10.0.0.1:9500")},
		"a token from a template":   {shell("consul kv get a", vault), want{}},
		"a token in its own file":   {shell("consul kv get a", "CONSUL_HTTP_TOKEN_FILE=secrets/other"), want{}},
		"a token that Nomad hides":  {shell("consul kv get a", "CONSUL_HTTP_TOKEN=static"), direct("runs `consul kv`")},
		"its token under each name": {shell("app", `env:CONSUL_HTTP_TOKEN={{ env "CONSUL_TOKEN" }}`), direct("uses its token's variable")},
		"exec in a script":          {shell("exec local/consulhook --log-level debug exec -- consul kv get a"), want{}},
		"exec as the command": {
			&api.Task{Consul: &api.Consul{}, Config: map[string]any{"command": "/usr/bin/consulhook", "args": []any{"exec", "--", "consul", "kv", "get", "a"}}}, want{},
		},
	} {
		c.want.check(t, name, routed, "host", nil, c.task)
	}
	want{}.check(t, "the proxy has Consul's usual port", Node{Proxy: "127.0.0.1:8500"}, "host", nil, shell("consul kv get a"))
}

func TestAGroupsCheckCountsForTheTaskThatRunsIt(t *testing.T) {
	t.Parallel()
	group := &api.TaskGroup{Services: checked(shell(""), "consul", "kv").Services}
	for _, name := range []string{"a", "b"} {
		group.Tasks = append(group.Tasks, &api.Task{Name: name, Identities: []*api.WorkloadIdentity{{Name: "consul_default"}}})
	}
	group.Services[0].TaskName = "a"
	for ofCheck, want := range map[string]string{"": "a", "b": "b"} {
		group.Services[0].Checks[0].TaskName = ofCheck
		found := InGroup(group, routed)
		must.Len(t, 1, found)
		must.Eq(t, want, found[0].Task)
	}
}

func TestAdviceNamesTheProxyOnlyToATaskThatCanReachIt(t *testing.T) {
	t.Parallel()
	container := &api.Task{Driver: "docker", Consul: &api.Consul{}, Config: map[string]any{"image": "hashicorp/consul-template:0.39"}}
	for _, found := range [][]Workload{
		want{reason: "runs"}.check(t, "a container", routed, "host", nil, container),
		want{reason: "runs"}.check(t, "bridge", routed, "bridge", nil, shell("consul kv get a")),
		want{reason: "runs"}.check(t, "no proxy", Node{}, "host", nil, shell("consul kv get a")),
	} {
		must.Eq(t, "run it under `consulhook exec`", found[0].Fix)
	}
}

func TestConnectNativeTask(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode string
		env  map[string]string
		want want
	}{
		"host":              {"host", nil, want{}},
		"bridge":            {"bridge", nil, want{}},
		"CNI, with socket":  {"cni/mesh", map[string]string{addressVariable: "unix:///alloc/tmp/consul_http.sock"}, want{}},
		"host, at Consul":   {"host", map[string]string{addressVariable: "127.0.0.1:8500"}, want{"is Connect-native", "give it no address", false}},
		"bridge, at Consul": {"bridge", map[string]string{addressVariable: "10.0.0.1:8500"}, want{"is Connect-native", "unix:///alloc/tmp/consul_http.sock", false}},
		"its own token":     {"host", map[string]string{addressVariable: "127.0.0.1:8500", tokenVariable: "static"}, want{}},
	} {
		c.want.check(t, name, routed, c.mode, &api.ConsulConnect{Native: true}, &api.Task{Env: c.env})
	}
}

func TestReaches(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		address, listener string
		want              answer
	}{
		{"LOCALHOST:8510", "127.0.0.1:8510", yes},
		{"https://[::1]:8510/prefix", "[::1]:8510", yes},
		{"127.0.0.2:8510", "0.0.0.0:8510", yes},
		{"127.0.0.2:8510", "127.0.0.1:8510", no},
		{"127.0.0.1:85100", "127.0.0.1:8510", no},
		{"consul.service.consul", "127.0.0.1:8510", no},
		{"127.0.0.1:8510", "", no},
		{"10.0.0.7:8510", ":8510", maybe},
		{"node7:8510", "10.0.0.7:8510", maybe},
		{"127.0.0.1:${meta.port}", "127.0.0.1:8510", maybe},
	} {
		test.Eq(t, c.want, reaches(c.address, c.listener), test.Sprint(c))
	}
}
