package main

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/plan"
	"github.com/consulhook/consulhook/testutil"
)

const casesDir = "../../testdata/cases"

// recordedWant is a case's want.json.
type recordedWant struct {
	Refused  string
	Logins   []plan.Login
	MustWarn bool `json:"must_warn"`
	Env      map[string]map[string]string
}

func readJSON[T recordedWant | api.Allocation](t *testing.T, path string) (decoded T) {
	t.Helper()
	content, err := os.ReadFile(path)
	must.NoError(t, err)
	must.NoError(t, json.Unmarshal(content, &decoded))
	return decoded
}

func planJSON(t *testing.T, env []string, args ...string) (document plan.Report) {
	t.Helper()
	p := finish(t, 0, env, append([]string{"plan", "--json"}, args...)...)
	must.NoError(t, json.Unmarshal([]byte(p.stdout.String()), &document))
	return document
}

func eachCase(t *testing.T, run func(t *testing.T, dir string, want recordedWant)) {
	t.Helper()
	wants, err := filepath.Glob(filepath.Join(casesDir, "*", "want.json"))
	must.NoError(t, err)
	must.SliceNotEmpty(t, wants)
	for _, path := range wants {
		t.Run(filepath.Base(filepath.Dir(path)), func(t *testing.T) {
			run(t, filepath.Dir(path), readJSON[recordedWant](t, path))
		})
	}
}

func TestPlanOfRecordedAllocations(t *testing.T) {
	t.Parallel()
	eachCase(t, func(t *testing.T, dir string, want recordedWant) {
		args := []string{"--alloc-file", dir + "/alloc.json", "--node-file", dir + "/node.json", "--env"}
		if want.Refused != "" {
			p := finish(t, 1, nil, append([]string{"plan", "--json"}, args...)...)
			must.StrContains(t, p.stderr.String(), want.Refused)
			must.StrHasPrefix(t, "{\n  \"error\": ", p.stdout.String())
			return
		}
		got := planJSON(t, nil, args...)
		must.SliceContainsAll(t, want.Logins, got.Logins)
		must.Eq(t, want.MustWarn, len(got.Warnings) > 0, must.Sprint(got.Warnings))
		for task, variables := range want.Env {
			for name, value := range variables {
				must.MapContainsKey(t, got.Env[task], name)
				must.Eq(t, value, got.Env[task][name], must.Sprint(name))
			}
		}
	})
}

// A job file must give the logins of the allocation that a real server made of it.
func TestPlanOfRecordedJobs(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "nomad")
	eachCase(t, func(t *testing.T, dir string, want recordedWant) {
		args := []string{dir + "/job.nomad.hcl", "--node-file", dir + "/node.json"}
		if want.Refused != "" {
			must.StrContains(t, finish(t, 1, nil, append([]string{"plan"}, args...)...).stderr.String(), want.Refused)
			return
		}
		got, group := planJSON(t, nil, args...), readJSON[api.Allocation](t, dir+"/alloc.json").TaskGroup
		logins := slices.DeleteFunc(got.Logins, func(l plan.Login) bool { return l.Group != "" && l.Group != group })
		for i := range logins {
			logins[i].Group = ""
			if sample := fmt.Sprintf("is a sample: its name %q", logins[i].Workload); strings.Contains(strings.Join(got.Warnings, "\n"), sample) {
				logins[i].Name = want.Logins[slices.IndexFunc(want.Logins, func(l plan.Login) bool { return l.Identity == logins[i].Identity })].Name
			}
		}
		must.SliceContainsAll(t, want.Logins, logins)
	})
}

func writeFile(t testing.TB, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func asUTF16(text string, order binary.AppendByteOrder) string {
	var encoded []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		encoded = order.AppendUint16(encoded, unit)
	}
	return string(encoded)
}

const (
	cleanHCL = `job "shop" {
  group "web" {
    task "app" {
      driver = "docker"
      env {
        NOTE = <<EOT
café
EOT
      }
      service { name = "${NOMAD_TASK_NAME}" }
    }
  }
}
`
	cleanJSON = `{
  "ID": "shop",
  "TaskGroups": [{"Name": "web", "Tasks": [{"Name": "app", "Env": {"NOTE": "café\n"}, "Services": [{"Name": "${NOMAD_TASK_NAME}"}]}]}]
}
`
)

func TestPlanReadsFilesAsUsersSaveThem(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "nomad")
	want := planJSON(t, nil, writeFile(t, "job.nomad.hcl", cleanHCL), "--env")
	must.Eq(t, "café\n", want.Env["app"]["NOTE"])
	must.Len(t, 1, want.Logins)

	files := map[string]string{
		"job.nomad":      cleanHCL,
		"MY JOB.HCL":     cleanHCL,
		"my job.JSON":    cleanJSON,
		"wrapped.json":   `{"Job": ` + cleanJSON + `}`,
		"json-in.nomad":  cleanJSON,
		"-dash.nomad":    cleanHCL,
		"job?ref=1.hcl":  cleanHCL,
		"no-newline.hcl": strings.TrimSpace(cleanHCL),
	}
	for extension, clean := range map[string]string{".hcl": cleanHCL, ".json": cleanJSON} {
		crlf := strings.ReplaceAll(clean, "\n", "\r\n")
		files["bom"+extension], files["crlf"+extension] = "\ufeff"+clean, crlf
		files["utf16le"+extension], files["utf16be"+extension] = asUTF16(crlf, binary.LittleEndian), asUTF16(clean, binary.BigEndian)
	}
	for name, content := range files {
		must.Eq(t, want, planJSON(t, nil, writeFile(t, name, content), "--env"), must.Sprint(name))
	}
}

const variableJob = `
variable "name" {}
variable "tier" {}
job "shop" {
  group "web" {
    service { name = "${var.name}-${var.tier}" }
    task "app" { driver = "docker" }
  }
}`

func TestPlanTakesVariablesWithTheProgramOrAServer(t *testing.T) {
	t.Parallel()
	nomad := testutil.StartNomad(t, testutil.NomadOptions{})
	args := []string{writeFile(t, "job.hcl", variableJob), "-var", "name=cart", "-var-file=" + writeFile(t, "prod.vars", asUTF16("tier = \"gold\"\r\n", binary.LittleEndian))}
	must.Eq(t, "cart-gold", planJSON(t, nil, args...).Logins[0].Name)
	onServer := append(nomad.Env(), "NOMAD_BIN=", "PATH=")
	must.Eq(t, "cart-gold", planJSON(t, onServer, args...).Logins[0].Name)
	for _, env := range [][]string{nil, onServer} {
		must.Eq(t, "cart-gold", planJSON(t, env, append(args, "-var", "other=1", "-hcl2-strict=false")...).Logins[0].Name)
		refusal := finish(t, 1, env, "plan", "--json", args[0]).output()
		must.StrContains(t, refusal, "Unset variable")
		must.StrNotContains(t, refusal, "nil")
	}
}

func TestPlanRefusesInputPastItsLimits(t *testing.T) {
	t.Parallel()
	asFile := func(group *api.TaskGroup) string {
		encoded, err := json.Marshal(api.Job{ID: new("shop"), TaskGroups: []*api.TaskGroup{group}})
		must.NoError(t, err)
		return writeFile(t, "job.json", string(encoded))
	}
	doubling := testutil.Task("app", "app")
	doubling.Env = map[string]string{"V0": "xx"}
	for i := range 60 {
		doubling.Env[fmt.Sprint("V", i+1)] = fmt.Sprintf("${V%d}${V%[1]d}", i)
	}
	for path, message := range map[string]string{
		writeFile(t, "big.json", cleanJSON+strings.Repeat(" ", 16<<20)): "the file is over the limit of 16 MiB",
		asFile(testutil.Group(testutil.NumberedServices(4097))):         "the limit of 4096",
		asFile(testutil.Group(nil, doubling)):                           "environment is over the limit of 16 MiB",
	} {
		must.StrContains(t, finish(t, 1, nil, "plan", path).stderr.String(), message)
	}
	must.Len(t, 4096, planJSON(t, nil, asFile(testutil.Group(testutil.NumberedServices(4096)))).Logins)
}
