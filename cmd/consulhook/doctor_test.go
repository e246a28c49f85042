package main

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// doctorCluster is a healthy Consul and Nomad, both with ACLs, that cases share.
type doctorCluster struct {
	consul *testutil.Consul
	nomad  *testutil.Nomad
	// strict is another Nomad, with mutual TLS, an issuer, and no default identities.
	strict *testutil.Nomad
	// west is another region of strict, and second another client of nomad.
	west, second *testutil.Nomad
	// These are secondary datacenters: dc2 without token replication, and dc3 with it.
	secondary, replicating *testutil.Consul
}

func startDoctorCluster(t *testing.T) *doctorCluster {
	t.Helper()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{WAN: true})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(t),
		Config: `acl { token_min_expiration_ttl = "1ms" }`,
	})
	consul.Trust(t, testutil.Trust{JWKSURL: nomad.JWKSURL()})
	return &doctorCluster{consul: consul, nomad: nomad}
}

// doctorRun is a run of the command. Later variables win over earlier ones.
type doctorRun struct {
	*doctorCluster
	t         *testing.T
	env, args []string
	// alloc and hcl are those of the job that the case last ran.
	alloc *nomadapi.Allocation
	hcl   string
}

// newRun has a time limit that a loaded machine does not reach.
func (c *doctorCluster) newRun(t *testing.T) *doctorRun {
	return &doctorRun{doctorCluster: c, t: t, args: []string{"doctor", "--timeout", "80s"},
		env: append(c.nomad.Env(), "CONSUL_HTTP_ADDR="+c.consul.Address, "CONSUL_HTTP_TOKEN="+c.consul.ManagementToken)}
}

func (r *doctorRun) set(variables ...string) { r.env = append(r.env, variables...) }

func (r *doctorRun) add(args ...string) { r.args = append(r.args, args...) }

func (r *doctorRun) file(name, text string) string {
	path := filepath.Join(r.t.TempDir(), name)
	must.NoError(r.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func (r *doctorRun) proxy(system doctor.System) *testutil.Proxy {
	if system == doctor.Nomad {
		proxy := testutil.StartProxy(r.t, r.nomad.Address)
		r.set("NOMAD_ADDR=http://" + proxy.Address)
		return proxy
	}
	proxy := testutil.StartProxy(r.t, r.consul.Address)
	r.set("CONSUL_HTTP_ADDR=" + proxy.Address)
	return proxy
}

// findings checks what holds for every run: the exit code, the fields, and that no secret shows.
func (r *doctorRun) findings() doctorFindings {
	t := r.t
	t.Helper()
	p := start(t, r.env, append(slices.Clone(r.args), "--json")...)
	<-p.exited
	findings := parseDoctorFindings(t, p.stdout.String())
	must.Eq(t, min(len(findings.at(doctor.Error)), 1), p.ProcessState.ExitCode(), must.Sprint(p.output()))
	secrets := []string{r.consul.ManagementToken, r.nomad.ManagementToken}
	for _, variable := range r.env {
		if name, value, _ := strings.Cut(variable, "="); strings.HasSuffix(name, "_TOKEN") {
			secrets = append(secrets, strings.Fields(value)...)
		}
	}
	for _, secret := range secrets {
		must.StrNotContains(t, p.output(), secret)
	}
	return findings
}

// follow runs the commands that a fix quotes, as an administrator would.
func (r *doctorRun) follow(fix string, replacements ...string) {
	r.t.Helper()
	ran := false
	for _, match := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(fix, -1) {
		if command := strings.NewReplacer(replacements...).Replace(match[1]); strings.Contains(command, " acl ") || strings.HasPrefix(command, "nomad alloc ") {
			r.shell(command)
			ran = true
		}
	}
	must.True(r.t, ran, must.Sprint("no command in: ", fix))
}

func (r *doctorRun) shell(command string) {
	r.t.Helper()
	shell := exec.Command("sh", "-c", `consul() { "$CONSUL_BIN" "$@"; }; nomad() { "$NOMAD_BIN" "$@"; }; `+command)
	shell.Env = append(baseEnv(r.t), r.newRun(r.t).env...)
	output, err := shell.CombinedOutput()
	must.NoError(r.t, err, must.Sprintf("%s\n%s", command, output))
}

type doctorFindings []doctor.Finding

func parseDoctorFindings(t *testing.T, output string) doctorFindings {
	t.Helper()
	var document doctorDocument
	must.NoError(t, json.Unmarshal([]byte(output), &document), must.Sprint(output))
	codes := documentedDoctorCodes(t)
	for _, finding := range document.Findings {
		must.SliceContains(t, codes, finding.Code)
		must.NotEq(t, "", finding.Fix, must.Sprint(finding))
		must.StrNotHasPrefix(t, ":", finding.Message, must.Sprint("a cause has no explanation"))
		// Go's own error for a connection that is turned away has that flaw.
		must.StrNotContains(t, strings.ReplaceAll(finding.Message+finding.Fix, "readLoopPeekFailLocked: %!", ""), "%!")
	}
	return document.Findings
}

func (f doctorFindings) where(keep func(doctor.Finding) bool) doctorFindings {
	return slices.DeleteFunc(slices.Clone(f), func(finding doctor.Finding) bool { return !keep(finding) })
}

func (f doctorFindings) at(level doctor.Level) doctorFindings {
	return f.where(func(finding doctor.Finding) bool { return finding.Level == level })
}

func (f doctorFindings) of(system doctor.System) doctorFindings {
	return f.where(func(finding doctor.Finding) bool { return finding.System == system })
}

// find fails unless a finding has the code, and every text in its message or fix.
func (f doctorFindings) find(t testing.TB, code doctor.Code, texts ...string) doctor.Finding {
	t.Helper()
	found := f.where(func(finding doctor.Finding) bool {
		return finding.Code == code && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(finding.Message+"\n"+finding.Fix, text) })
	})
	must.SliceNotEmpty(t, found, must.Sprintf("no %s with %q in:%s", code, texts, f))
	return found[0]
}

func (f doctorFindings) String() (text string) {
	for _, finding := range f {
		text += fmt.Sprintf("\n%+v", finding)
	}
	return text
}

// doctorCase causes a fault, and names the finding that must result. Unless
// that is an error, no error may result. If it is, no other system may have one.
type doctorCase struct {
	name   string
	system doctor.System
	level  doctor.Level
	code   doctor.Code
	says   []string
	cause  func(r *doctorRun)
	// then checks more.
	then func(r *doctorRun, found doctor.Finding, all doctorFindings)
}

func doctorCases() []doctorCase {
	return slices.Concat(doctorConnectionCases(), doctorTokenCases(), doctorTrustCases(), doctorJobCases(), doctorInputCases(), doctorProxyCases())
}

func (c *doctorCluster) runCases(t *testing.T, cases []doctorCase) {
	for _, one := range cases {
		t.Run(fmt.Sprintf("%s %s %s", one.system, one.code, one.name), func(t *testing.T) {
			t.Parallel()
			one.run(c.newRun(t))
		})
	}
}

// mustOnlyRead runs the command through proxies, and checks what it sent.
func (r *doctorRun) mustOnlyRead() doctorFindings {
	r.t.Helper()
	consul, nomad := r.proxy(doctor.Consul), r.proxy(doctor.Nomad)
	all := r.findings()
	for proxy, token := range map[*testutil.Proxy]string{consul: r.consul.ManagementToken, nomad: r.nomad.ManagementToken} {
		must.SliceNotEmpty(r.t, proxy.Requests(testutil.Match{}))
		for _, request := range proxy.Requests(testutil.Match{}) {
			asks := request.Path == "/v1/internal/acl/authorize"
			must.True(r.t, request.Method == http.MethodGet || asks, must.Sprint(request.Method, request.Path))
			must.True(r.t, request.Token == token || asks && request.Token == "anonymous", must.Sprint("another system's token went to ", request.Path))
		}
	}
	return all
}

func (c doctorCase) run(r *doctorRun) {
	t := r.t
	if c.cause != nil {
		c.cause(r)
	}
	all := r.findings()
	found := all.of(c.system).find(t, c.code, c.says...)
	must.Eq(t, c.level, found.Level, must.Sprint(all))
	for _, failure := range all.at(doctor.Error) {
		must.True(t, c.level == doctor.Error && (failure.System == c.system || c.system == doctor.Job && failure.System == doctor.Consul), must.Sprint(all))
	}
	if shared := consultoken.Cause(c.code).Explain(); shared.Why != "" && c.system != doctor.Nomad {
		must.StrContains(t, found.Message, shared.Why)
		must.True(t, strings.Contains(found.Fix, shared.Fix) || strings.HasPrefix(found.Fix, "Consul cannot present a client certificate"), must.Sprint(found.Fix))
	}
	if c.then != nil {
		c.then(r, found, all)
	}
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	cluster := startDoctorCluster(t)
	cluster.strict = testutil.StartNomad(t, testutil.NomadOptions{
		ACLs: true, MutualTLS: true, NoDefaultIdentities: true, Config: `server { oidc_issuer = "https://nomad.invalid" }`,
	})
	cluster.west = testutil.StartNomad(t, testutil.NomadOptions{Primary: cluster.strict})
	cluster.secondary = testutil.StartConsul(t, testutil.ConsulOptions{Primary: cluster.consul})
	cluster.replicating = testutil.StartConsul(t, testutil.ConsulOptions{Primary: cluster.consul, Datacenter: "dc3", ReplicateTokens: true})
	cluster.runCases(t, doctorCases())
	t.Run("a healthy cluster gives nothing but information, and is only read", func(t *testing.T) {
		t.Parallel()
		r := cluster.newRun(t)
		r.job(doctorJob{group: `service { name = "web" }`, task: "consul {}"})
		r.add("--for", "reaper,nomad-client")
		all := r.mustOnlyRead()
		must.Eq(t, all, all.at(doctor.Info))
		must.SliceEmpty(t, all.where(func(f doctor.Finding) bool { return f.Code == doctor.NotChecked }))
	})
	t.Run("the text says whose fault it is", func(t *testing.T) {
		t.Parallel()
		r := cluster.newRun(t)
		r.proxy(doctor.Nomad).Inject(testutil.Match{}, testutil.Answer(http.StatusBadGateway, "\x1b[2Jgone"))
		output := finish(t, 1, r.env, r.args...).stdout.String()
		must.StrHasPrefix(t, "nomad\n  error    server-error: ", output)
		must.StrContains(t, output, "\n\nPassed: consul connected, consul token-valid, consul version")
		must.StrContains(t, output, "\nChecks not made: 1; --verbose says why.\n")
		must.StrNotContains(t, output, "  info  ")
		must.StrHasPrefix(t, "consul\n  info     connected: Consul answers at", finish(t, 1, r.env, append(r.args, "--verbose")...).stdout.String())
		must.StrContains(t, output, "\n           fix: check NOMAD_REGION")
		must.StrHasSuffix(t, "\nErrors: 1, in nomad. Warnings: 0.\n", output)
		must.StrNotContains(t, output, "\x1b")
	})
	t.Run("wrong usage", func(t *testing.T) {
		t.Parallel()
		for _, args := range [][]string{{"--for", "fun"}, {"--timeout", "0"}, {"-var", "a=b"}, {"job.hcl", "-var", "a"}, {"a.hcl", "--all"}, {"--job", "a", "--alloc", "b"}, {"--alloc", ""}} {
			must.Eq(t, "", finish(t, 2, cluster.newRun(t).env, append([]string{"doctor"}, args...)...).stdout.String())
		}
	})
}

func documentedDoctorCodes(t *testing.T) (codes []doctor.Code) {
	t.Helper()
	page, err := os.ReadFile("../../docs/doctor.md")
	must.NoError(t, err)
	_, tables, _ := strings.Cut(string(page), "\n## Codes\n")
	tables, _, _ = strings.Cut(tables, "\n## ")
	for _, row := range regexp.MustCompile("(?m)^\\| `([^`]+)` \\|").FindAllStringSubmatch(tables, -1) {
		codes = append(codes, doctor.Code(row[1]))
	}
	return slices.Sorted(slices.Values(codes))
}

func TestDoctorCodesAreCausedAndDocumented(t *testing.T) {
	t.Parallel()
	var caused []doctor.Code
	for _, c := range append(slices.Concat(doctorCases(), doctorLiveCases(), doctorAgentCases()), doctorSecondClientCase(), doctorSecondNomadCase()) {
		caused = append(caused, c.code)
	}
	documented := documentedDoctorCodes(t)
	must.Eq(t, documented, slices.Compact(slices.Sorted(slices.Values(caused))))
	source, err := os.ReadFile("../../internal/doctor/finding.go")
	must.NoError(t, err)
	declared := regexp.MustCompile(`Code = "(.+)"`).FindAllStringSubmatch(string(source), -1)
	must.SliceNotEmpty(t, declared)
	for _, code := range declared {
		must.SliceContains(t, documented, doctor.Code(code[1]))
	}
}

func doctorName() string { return "n" + strings.ToLower(rand.Text()[:10]) }
