package main

import (
	"flag"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

var unpackedPackage = flag.String("unpacked-package", "", "`folder` with an unpacked .deb, whose units and program replace the checkout's")

// readUnit returns the variables and the command line that systemd would start a service with.
// local moves the unit's paths to this test's.
func readUnit(t *testing.T, path string, local *strings.Replacer) (env, command []string) {
	t.Helper()
	var execStart string
	for line := range strings.Lines(local.Replace(bootstrapRead(t, path))) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
		case "Environment":
			env = append(env, value)
		case "EnvironmentFile":
			env = append(env, strings.Split(strings.TrimSpace(bootstrapRead(t, value)), "\n")...)
		case "StateDirectory":
			env = append(env, "STATE_DIRECTORY="+local.Replace("/var/lib/"+value))
		case "ExecStart":
			execStart = value
		}
	}
	values := map[string]string{}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		values[name] = value
	}
	for _, word := range strings.Fields(execStart) {
		expanded := os.Expand(word, func(name string) string {
			must.MapContainsKey(t, values, name, must.Sprint(path))
			return values[name]
		})
		// systemd splits $NAME into words, but not ${NAME}.
		if strings.HasPrefix(word, "$") && !strings.HasPrefix(word, "${") {
			command = append(command, strings.Fields(expanded)...)
		} else {
			command = append(command, expanded)
		}
	}
	return env, command
}

func TestTheSystemdUnitsServeAJob(t *testing.T) {
	t.Parallel()
	units, program, root := "../../examples/systemd", "consulhook", t.TempDir()
	if *unpackedPackage != "" {
		units, program = filepath.Join(*unpackedPackage, "usr/lib/systemd/system"), filepath.Join(*unpackedPackage, "usr/bin/consulhook")
	}
	local := strings.NewReplacer("/usr/bin/consulhook", program, "/etc/consulhook", root, "/var/lib", root)
	service := func(t *testing.T, name string, settings ...string) ([]string, *exec.Cmd) {
		settings = append(settings, "CONSULHOOK_METRICS_ADDR=127.0.0.1:0")
		must.NoError(t, os.WriteFile(filepath.Join(root, name+".env"), []byte(strings.Join(settings, "\n")), 0o600))
		env, command := readUnit(t, filepath.Join(units, "consulhook-"+name+".service"), local)
		return env, exec.Command(command[0], command[1:]...)
	}

	r := &proxyRig{consul: testutil.StartConsul(t, testutil.ConsulOptions{}), owner: t}
	r.nodeToken = r.consul.NodeToken(t)
	r.nomad = testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, ConsulAddress: r.consul.Address, ConsulToken: r.nodeToken,
		BeforeStart: func(n *testutil.Nomad) {
			var cmd *exec.Cmd
			r.env, cmd = service(t, "proxy", append(r.consul.Env(r.nodeToken),
				"NOMAD_ADDR="+n.Address, "CONSULHOOK_NOMAD_DATA_DIR="+n.DataDir, "CONSULHOOK_LISTEN=127.0.0.1:0", "CONSULHOOK_GRPC_LISTEN=127.0.0.1:0")...)
			r.startProxyCommand(t, cmd)
			n.Reconfigure(t, r.pointAtProxy)
		},
	})
	r.consul.Trust(t, testutil.Trust{JWKSURL: r.nomad.JWKSURL()})

	alloc := r.nomad.Run(t, newProxyJob("a").withTemplate(t, r).String())
	r.awaitInstances(t, alloc, 1)
	r.awaitRendered(t, alloc, "second")
	r.awaitTokens(t, alloc, 2)
	must.Eq(t, 2, r.metric(t, "tokens_held"))
	state, err := os.ReadDir(filepath.Join(root, "consulhook"))
	must.NoError(t, err)
	must.SliceNotEmpty(t, state)

	env, cmd := service(t, "reap", append(r.consul.Env(r.consul.ManagementToken), r.nomad.Env()...)...)
	must.SliceNotContains(t, cmd.Args, "--apply")
	reaper := startCommand(t, env, cmd)
	reaper.awaitOutput(t, "serving /metrics")
	reapAwaitPage(t, reapMetricsURL(reaper)+"/metrics", http.StatusOK, `consulhook_reap_items{kind="token",outcome="kept"} 2`)

	r.stopAndLeaveNothing(t, alloc)
	for _, p := range []*process{reaper, r.process} {
		p.signal(t, syscall.SIGTERM)
		p.mustExit(t, 0)
	}
}

func TestTheSocketUnitHasTheProxysAddresses(t *testing.T) {
	t.Parallel()
	const unit = "../../examples/systemd/consulhook-proxy"
	listed := func(path, pattern string) (addresses []string) {
		for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(bootstrapRead(t, path), -1) {
			addresses = append(addresses, match[1])
		}
		return addresses
	}
	held := listed(unit+".socket", `(?m)^ListenStream=(.+)`)
	must.Len(t, 2, held)
	must.Eq(t, listed(unit+".service", `(?m)^Environment=\w+_LISTEN=(.+)`), held)
	must.StrContains(t, bootstrapRead(t, unit+".socket"), "\nFreeBind=yes\n")
}

// A minimal system has no /bin/kill, only the shell's own.
func TestTheSystemdUnitsReloadWithTheShellsKill(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"proxy", "reap"} {
		must.StrContains(t, bootstrapRead(t, "../../examples/systemd/consulhook-"+name+".service"), "\nExecReload=/bin/sh -c 'kill -HUP $$MAINPID'\n")
	}
}

// Go exits with 2 after a crash, as consulhook does after a wrong flag, so no exit code may stop the restarts.
func TestTheSystemdUnitsRestartAfterACrash(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"proxy", "reap"} {
		unit := bootstrapRead(t, "../../examples/systemd/consulhook-"+name+".service")
		must.StrContains(t, unit, "\nRestart=always\n")
		must.StrNotContains(t, unit, "\nRestartPreventExitStatus=")
	}
}
