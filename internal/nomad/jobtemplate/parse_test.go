package jobtemplate

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

// summary writes a need as resource:name, with * after a prefix.
func summary(reads []Read) string {
	var all []string
	for _, r := range reads {
		var words []string
		for _, need := range r.Needs {
			words = append(words, need.Resource+":"+need.Name+map[bool]string{true: "*"}[need.Prefix])
		}
		for _, flag := range []struct {
			set  bool
			word string
		}{{r.Unknown != "", "unknown " + r.Call}, {r.Datacenter != "", "@" + r.Datacenter}, {r.Blocks, "blocks"}, {r.Conditional, "maybe"}} {
			if flag.set {
				words = append(words, flag.word)
			}
		}
		all = append(all, strings.Join(words, " "))
	}
	return strings.Join(all, "; ")
}

func TestReads(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		``:                                 "",
		`key "a" {{/* key "b" */}}`:        "",
		`{{ "key" }}{{ .key }}{{ $.ls }}`:  "",
		`{{ datacenters }}{{ caRoots }}`:   "",
		`{{ key "" }}{{ service "" }}`:     "",
		`{{ nomadService "a" | toJSON }}`:  "",
		`{{ with secret "a" }}{{ end }}`:   "",
		`{{- key "/a/b@dc2" -}}`:           "key:a/b @dc2 blocks",
		"{{ keyOrDefault `a` \"b\" }}":     "key:a blocks",
		`{{ "b" | keyOrDefault "a" }}`:     "key:a blocks",
		`{{ "a" | key | toUpper }}`:        "key:a blocks",
		`{{ $x := (key ("a")) }}`:          "key:a blocks",
		`{{ (key "a" | parseJSON).port }}`: "key:a blocks",
		`{{ ls "a" }}{{ safeTree "/" }}`:   "key:a/*; key:* blocks",
		`{{ len services }}`:               "service:*",
		`{{ nodes "@dc2~_agent" }}`:        "node:* @dc2",
		`{{ node.Node.Address }}`:          "agent:* node:* blocks",
		`{{ node "n.example" }}`:           "node:n.example",
		`{{ caLeaf "web" }}`:               "service:web blocks",

		`{{ service "v1.2.web@dc2~_agent|any" }}`: "service:web node:* @dc2",
		`{{ connect "web|passing" "any" }}`:       "service:web node:*",
		`{{ service "web?peer=east" }}`:           `unknown service "web?peer=east"`,
		`{{ peerings }}`:                          "unknown peerings blocks",
		`{{ key (printf "a/%s" (env "B")) }}`:     `unknown key (printf "a/%s" (env "B")) blocks`,
		`{{ env "B" | printf "a/%s" | ls }}`:      `unknown ls (env "B" | printf "a/%s")`,
		`{{ key (key "a") }}`:                     `key:a blocks; unknown key (key "a") blocks`,

		`{{ range services }}{{ service .Name }}{{ break }}{{ end }}`:                       "service:*; unknown service .Name maybe",
		`{{ if keyExists "a" }}{{ else if key "b" }}{{ end }}`:                              "key:a blocks; key:b blocks maybe",
		`{{ or (ls "a") (ls "b") }}`:                                                        "key:a/*; key:b/* maybe",
		`{{ with 1 }}{{ key "a" }}{{ end }}{{ key "a" }}`:                                   "key:a blocks",
		`{{ define "idle" }}{{ key "a" }}{{ end }}`:                                         "",
		`{{ define "x" }}{{ key "a" }}{{ template "x" }}{{ end }}{{ template "x" ls "b" }}`: "key:b/*; key:a blocks",
		`{{ define "x" }}{{ key "a" }}{{ end }}{{ executeTemplate "x" }}`:                   "key:a blocks",
		`{{ block "x" . }}{{ key "a" }}{{ end }}`:                                           "key:a blocks",
	} {
		reads, err := Reads(&api.Template{EmbeddedTmpl: &text})
		must.NoError(t, err, must.Sprint(text))
		test.Eq(t, want, summary(reads), test.Sprint(text))
	}
}

func TestReadsUsesTheJobsDelimiters(t *testing.T) {
	t.Parallel()
	reads, err := Reads(&api.Template{EmbeddedTmpl: new(`{{ key "a" }} {{ broken [[ key "b" ]]`), LeftDelim: new("[["), RightDelim: new("]]")})
	must.NoError(t, err)
	must.Eq(t, "key:b blocks", summary(reads))
}

func TestReadsOfWhatCannotBeParsed(t *testing.T) {
	t.Parallel()
	_, err := Reads(&api.Template{SourcePath: new("local/a.tpl"), EmbeddedTmpl: new("")})
	must.ErrorIs(t, err, ErrNotInJob)
	_, err = Reads(&api.Template{EmbeddedTmpl: new("\n{{ if key \"a\" }}")})
	must.ErrorContains(t, err, "data:2: unexpected EOF")
}

func TestReadsVisitsEachDefinitionOnce(t *testing.T) {
	t.Parallel()
	text := `{{ define "0" }}{{ key "a" }}{{ end }}{{ template "200" }}`
	for i := range 200 {
		text += fmt.Sprintf(`{{ define "%d" }}{{ template "%d" }}{{ template "%[2]d" }}{{ end }}`, i+1, i)
	}
	reads, err := Reads(&api.Template{EmbeddedTmpl: &text})
	must.NoError(t, err)
	must.Len(t, 1, reads)
}

func TestAwaited(t *testing.T) {
	t.Parallel()
	must.Eq(t, "key:a/b @dc2 blocks; service:web node:* blocks; agent:* node:* blocks",
		summary(Awaited("Missing: kv.block(a/b@dc2), vault.read(kv/a), health.service(web|passing), catalog.node, and 2 more")))
	must.SliceEmpty(t, Awaited("Missing: nomad.var.block(a@default.global), vault.read(secret/kv.get)"))
}
