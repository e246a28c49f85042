package doctor

import (
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
)

func TestVerdictsOnTemplates(t *testing.T) {
	var rules aclrules.Rules
	must.NoError(t, rules.AddPolicy(`
key_prefix "app/" { policy = "read" }
key "app/secret" { policy = "deny" }
service "db" { policy = "read" }
node_prefix "" { policy = "read" }`))
	for text, want := range map[string]string{
		`{{ key "/app/colour" }}`:     "allowed",
		`{{ service "main.db|any" }}`: "allowed",
		`{{ services }}`:              "allowed",
		`{{ key "app/secret" }}`:      "denied",
		`{{ ls "application" }}`:      "denied",
		`{{ service "web" }}`:         "denied",
		`{{ caLeaf "db" }}`:           "denied",
		`{{ ls "app" }}`:              "partial",
		`{{ key (env "KEY") }}`:       "unknown",
	} {
		reads, err := jobtemplate.Reads(&api.Template{EmbeddedTmpl: &text})
		must.NoError(t, err)
		must.Len(t, 1, reads)
		var v verdicts
		v.add(reads[0], rules)
		test.Eq(t, [3]bool{want == "denied", want == "partial", want == "unknown"}, [3]bool{v.denied != nil, v.partial != nil, v.unknown != nil}, test.Sprint(text))

		// Rules that could not all be evaluated deny nothing for certain.
		incomplete := rules
		incomplete.Incomplete, v = true, verdicts{}
		v.add(reads[0], incomplete)
		test.SliceEmpty(t, v.denied)
	}
}
