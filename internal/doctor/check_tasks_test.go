package doctor

import (
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/widmgr"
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

func TestTheFixForAMissingIdentityNamesOnlyWhatIsLacking(t *testing.T) {
	const block, identity, again = "`consul {}`", "task_identity", "submit the job again"
	for _, c := range []struct {
		hasBlock, hasDefault bool
		version              string
		want                 []string
	}{
		{false, true, "2.0.5", []string{block, again}},
		{true, false, "2.0.5", []string{identity, again}},
		{true, true, "2.0.5", []string{again}},
		{true, true, "1.9.7", []string{"an identity block", again}},
	} {
		f, a := soundFacts(), running(t, 0, 100)
		f.nomad.serverVersion, a.trust = c.version, f.trust
		if c.hasBlock {
			a.tasks[0].spec.Consul = &api.Consul{}
		}
		if !c.hasDefault {
			delete(f.trust.signs.defaults, widmgr.KindTask)
		}
		fix := f.identityFix(a.tasks[0])
		test.Eq(t, c.want, where([]string{block, identity, "an identity block", again}, func(step string) bool { return strings.Contains(fix, step) }), test.Sprint(fix))
	}
}
