package main

import (
	"fmt"
	"strconv"
	"strings"
)

// numbered joins n copies of item with commas. Each # becomes the copy's number,
// and each + the next one.
func numbered(n int, item string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = strings.ReplaceAll(strings.ReplaceAll(item, "#", strconv.Itoa(i)), "+", strconv.Itoa(i+1))
	}
	return strings.Join(items, ",")
}

// jobJSON takes the job's fields, each with its comma, and its groups.
func jobJSON(fields, groups string) string {
	return `{"ID":"j",` + fields + `"TaskGroups":[` + groups + `]}`
}

// groupJSON returns a job of one group, with the given fields.
func groupJSON(fields string) string { return jobJSON("", `{"Name":"g",`+fields+`}`) }

const plainGroup = `{"Name":"g#","Services":[{"Name":"s#-${meta.rack#}"}],"Tasks":[{"Name":"t"}]}`

const loopingHCL = `
job "j" {
  dynamic "group" {
    for_each = setproduct(range(1000), range(1000))
    labels   = ["g"]
    content {}
  }
}`

// costlyJob stretches one dimension of a job, or a product of several.
type costlyJob struct {
	name string
	// limit is part of the refusal. A job with none must be planned.
	limit string
	text  func() string
}

const tooManySteps = "more steps than the limit"

func costlyJobs() []costlyJob {
	x := func(n int) string { return strings.Repeat("x", n) }
	// NOMAD_META_M is 2 MiB.
	bigMeta := `"Meta":{"K":"` + x(2048) + `","M":"` + strings.Repeat("${NOMAD_META_K}", 1024) + `"},`
	chain := func(n int) string { return `"Env":{` + numbered(n, `"V#":"${V+}"`) + fmt.Sprintf(`,"V%d":"end"},`, n) }
	templates := func(groups int, text string) string {
		return jobJSON("", numbered(groups, `{"Name":"g#","Tasks":[{"Name":"t","Consul":{},"Templates":[{"EmbeddedTmpl":"`+text+`"}]}]}`))
	}
	return []costlyJob{
		{"20,000 groups", "", func() string { return jobJSON("", numbered(20_000, plainGroup)) }},
		{"24,000 identities", "", func() string {
			return jobJSON("", numbered(6, `{"Name":"g#","Services":[`+numbered(4000, `{"Name":"s#-${NOMAD_DC}"}`)+`]}`))
		}},
		{"79,000 groups with nothing", "", func() string { return jobJSON("", numbered(79_000, `{"Name":"g#"}`)) }},
		{"79,000 tasks", "", func() string {
			return groupJSON(`"Services":[{"Name":"s"}],"Tasks":[` + numbered(79_000, `{"Name":"t#"}`) + `]`)
		}},
		{"1,000 groups under 200 meta keys", "", func() string {
			return jobJSON(`"Meta":{`+numbered(200, `"key#":"value"`)+`},`, numbered(1000, `{"Name":"g#","Tasks":[{"Name":"t","Services":[{"Name":"s#"}]}]}`))
		}},
		{"a chain of 70,000 variables", "", func() string {
			return groupJSON(`"Tasks":[{"Name":"t",` + chain(70_000) + `"Services":[{"Name":"${V0}"}]}]`)
		}},
		{"20,000 ports", "", func() string {
			return groupJSON(`"Services":[{"Name":"s"}],"Networks":[{"DynamicPorts":[` + numbered(20_000, `{"Label":"p#"}`) + `]}]`)
		}},
		{"unprintable variables", "", func() string {
			return groupJSON(`"Tasks":[{"Name":"t","Env":{"A":"` + strings.Repeat(`\u0001`, 4000) + `","B":"` + strings.Repeat("${A}", 1000) + `"}}]`)
		}},
		{"590,000 fields", "", func() string {
			return groupJSON(`"Tasks":[{"Name":"t","Config":{` + numbered(450_000, `"#":1`) + `,"maps":[` + numbered(140_000, `{"":1}`) + `]}}]`)
		}},
		{"149,000 null checks", "", func() string {
			return groupJSON(`"Meta":{},"Tasks":[{"Name":"t","Config":{` + numbered(590_000, `"#":1`) + `}}],"Services":[{"Name":"s","Checks":[` + numbered(149_000, `null`) + `]}]`)
		}},
		{"all at once", "", func() string {
			return jobJSON(`"Meta":{`+numbered(2, `"k#":""`)+`},`, numbered(20_000, plainGroup)+
				`,{"Name":"last","Tasks":[{"Name":"t","Config":{`+numbered(480_000, `"#":1`)+`},"Templates":[`+numbered(1, `{"EmbeddedTmpl":"`+strings.Repeat("{{1}}", 100_000)+`"}`)+`]}]}`)
		}},
		{"constraints times groups", "", func() string {
			return jobJSON(`"Constraints":[`+numbered(20_000, `{"LTarget":"a","Operand":"regexp","RTarget":"a|#"}`)+`],`, numbered(5000, plainGroup))
		}},
		{"one huge template", "", func() string { return templates(1, strings.Repeat("{{1}}", 3_000_000)) }},
		{"many large templates", "", func() string { return templates(16, strings.Repeat("{{1}}", 100_000)) }},
		{"20,000 templates", "", func() string { return templates(20_000, `{{key \"#\"}}`) }},
		{"many reads in templates", "", func() string { return templates(16, numbered(30_000, `{{key \"#\"}}`)) }},
		{"deep templates", "", func() string { return templates(16, strings.Repeat("{{if 1}}", 65_000)) }},
		{"long pipes in templates", "", func() string { return templates(16, "{{1"+strings.Repeat("|key", 130_000)+"}}") }},
		{"many variables in templates", "", func() string {
			return templates(16, strings.Repeat("{{$a:=1}}", 3500)+"{{$b:=1}}"+strings.Repeat("{{$b}}", 4500))
		}},

		{"100 port labels of 2 MiB", "add up to more than the limit", func() string {
			return groupJSON(bigMeta + `"Services":[` + numbered(100, `{"Name":"s#","PortLabel":"${NOMAD_META_M}"}`) + `]`)
		}},
		{"4,000 names of 2 MiB", tooManySteps, func() string {
			return groupJSON(bigMeta + `"Services":[` + numbered(4000, `{"Name":"${NOMAD_META_M}"}`) + `]`)
		}},
		{"Connect names of 2 MiB", "add up to more than the limit", func() string {
			return groupJSON(bigMeta + `"Services":[` + numbered(4000, `{"Name":"#${NOMAD_META_M}","Connect":{"SidecarService":{}}}`) + `]`)
		}},
		{"35,000 sidecars", "identities than the limit", func() string {
			return groupJSON(`"Services":[` + numbered(35_000, `{"Name":"s#","Connect":{"SidecarService":{}}}`) + `]`)
		}},
		{"JOB 50,000 times", "add up to more than the limit", func() string {
			return jobJSON(`"Name":"`+x(50_000)+`",`, `{"Name":"g","Services":[{"Name":"`+strings.Repeat("${JOB}", 50_000)+`"}]}`)
		}},
		{"3 million references", tooManySteps, func() string {
			return groupJSON(`"Meta":{"a":"` + strings.Repeat("${a}", 3_000_000) + `"},"Services":[{"Name":"s"}]`)
		}},
		{"a chain of 140,000 variables", tooManySteps, func() string {
			return groupJSON(`"Tasks":[{"Name":"t",` + chain(140_000) + `"Services":[{"Name":"${V0}"}]}]`)
		}},
		{"4,000 services over a chain", tooManySteps, func() string {
			return groupJSON(`"Tasks":[{"Name":"t",` + chain(50_000) + `"Services":[` + numbered(4000, `{"Name":"s#-${V0}"}`) + `]}]`)
		}},
		{"4,000 tasks under much meta", tooManySteps, func() string {
			return groupJSON(`"Meta":{` + numbered(70_000, `"k#":""`) + `},"Tasks":[` + numbered(4000, `{"Name":"t#","Meta":{"a":""},"Services":[{"Name":"s"}]}`) + `]`)
		}},
		{"20,000 groups under much meta", tooManySteps, func() string {
			return jobJSON(`"Meta":{`+numbered(70_000, `"k#":""`)+`},`, numbered(20_000, plainGroup))
		}},
		{"590,000 meta keys to dispatch", "more variables than the limit", func() string {
			return jobJSON(`"ParameterizedJob":{},"Meta":{`+numbered(590_000, `"#":""`)+`},`, numbered(100, plainGroup))
		}},
		{"references times templates", tooManySteps, func() string {
			return groupJSON(`"Tasks":[{"Name":"t","Env":{` + numbered(4000, `"V#":"s#"`) + `},"Services":[` + numbered(4000, `{"Name":"${V#}"}`) +
				`],"Templates":[{"Envvars":true,"EmbeddedTmpl":"` + strings.Repeat("V", 8<<20) + `"}]}]`)
		}},
		{"unknown names among long ones", "unknown variable", func() string {
			return jobJSON(`"Meta":{`+numbered(30, `"`+x(250)+`#":""`)+`},`, numbered(1000, `{"Name":"g#","Services":[{"Name":"${`+x(250)+`}"}]}`))
		}},
		{"a million node variables", "node variables than the limit", func() string {
			return groupJSON(`"Meta":{"a":"` + numbered(1_000_000, `${meta.#}`) + `"}`)
		}},
		{"a long task name", "longer than the limit", func() string {
			return groupJSON(`"Consul":{},"Tasks":[{"Name":"` + x(8<<20) + `"},` + numbered(4000, `{"Name":"t#"}`) + `]`)
		}},
		{"an unprintable group name", "add up to more than the limit", func() string {
			return jobJSON("", numbered(10, `{"Name":"#`+strings.Repeat(`\u0001`, 1000)+`","Services":[`+numbered(4000, `{"Name":"s#"}`)+`]}`))
		}},
		{"5 million empty tasks", "list items than the limit", func() string { return groupJSON(`"Tasks":[` + numbered(5_000_000, `{}`) + `]`) }},
		{"HCL that loops", "parsing the HCL takes more", func() string { return loopingHCL }},
		{"16 MiB of HCL", "parsing the HCL takes more", func() string { return "job \"j\" {\n" + strings.Repeat("group \"g\" {}\n", 1_200_000) + "}\n" }},
	}
}
