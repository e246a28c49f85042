package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

func TestEveryCommandsHelpHasAnExample(t *testing.T) {
	t.Parallel()
	commands := newRootCommand().Commands()
	must.SliceNotEmpty(t, commands)
	for _, command := range commands {
		_, examples, _ := strings.Cut(finish(t, 0, nil, command.Name(), "--help").stdout.String(), "Examples:")
		must.StrContains(t, examples, "consulhook "+command.Name())
	}
}

func TestEveryWayToAskForHelpGivesTheSameText(t *testing.T) {
	t.Parallel()
	help := func(args ...string) string { return finish(t, 0, nil, args...).stdout.String() }
	must.StrContains(t, help(), "Available Commands:")
	must.Eq(t, help(), help("help"))
	must.Eq(t, help(), help("--help"))
	must.Eq(t, help("reap", "--help"), help("help", "reap"))
	must.Eq(t, help("reap", "--help"), help("--help", "reap"))
	must.StrHasPrefix(t, "reap\t", help("__complete", "help", "rea"))
}

func TestTheHelpsExamplesNameJobsThatWork(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "nomad")
	root := newRootCommand()
	examples := root.Example
	for _, command := range root.Commands() {
		examples += "\n" + command.Example
	}
	jobs := regexp.MustCompile(`\S+\.nomad\.hcl.*`).FindAllString(examples, -1)
	must.SliceNotEmpty(t, jobs)
	for _, job := range jobs {
		// Every command reads its job file and variables as plan does.
		finish(t, 0, nil, strings.Fields("plan ../../"+job)...)
	}
}

func TestCompletionOffersCommandsInEveryShell(t *testing.T) {
	t.Parallel()
	for _, shell := range newCompletionCommand().ValidArgs {
		must.StrContains(t, finish(t, 0, nil, "completion", shell).stdout.String(), shell+" completion")
	}
	must.StrHasPrefix(t, "smoke", finish(t, 0, nil, "__complete", "smo").stdout.String())
}

func TestTheDocsLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	pages, err := filepath.Glob("../../docs/*.md")
	must.NoError(t, err)
	must.SliceNotEmpty(t, pages)
	read := func(path string) string {
		content, err := os.ReadFile(path)
		must.NoError(t, err)
		return string(content)
	}
	const readme = "../../README.md"
	link := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	for _, page := range append(pages, readme) {
		test.True(t, page == readme || strings.Contains(read(readme), "(docs/"+filepath.Base(page)+")"), test.Sprintf("the README does not list %s", page))
		for _, match := range link.FindAllStringSubmatch(read(page), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			_, err := os.Stat(target)
			must.NoError(t, err, must.Sprint(page))
			if match[2] != "" {
				headings := strings.NewReplacer(" ", "-", "'", "", ".", "").Replace(strings.ToLower(read(target)))
				test.True(t, strings.Contains(headings, "#-"+match[2]+"\n"), test.Sprintf("%s: %s", page, match[0]))
			}
		}
	}
}

func TestWrongUsageExitsWithTwo(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{
		{"nonsense"},
		{""},
		{"--", "nonsense"},
		{"--help", "nonsense"},
		{"nonsense", "--help"},
		{"help", "nonsense"},
		{"help", ""},
		{"help", "reap", "nonsense"},
		{"version", "nonsense"},
		{"completion", "bash", "nonsense"},
		{"plan"},
		{"plan", "a.json", "--alloc-file", "b.json"},
		{"plan", "--alloc-file", "b.json"},
		{"plan", "a.hcl", "-var", "novalue"},
		{"smoke"},
		{"smoke", "--nonsense", "a.json"},
		{"run"},
		{"run", "--alloc", "ab", "--nomad-data-dir", "d", "--check-every", "0s"},
		{"run", "--alloc", "ab", "--nomad-data-dir", "d", "--nomad-rpc", "no-port"},
		{"completion"},
		{"completion", "bsh"},
		{"version", "--log-level", "loud"},
	} {
		must.StrContains(t, finish(t, 2, nil, args...).stderr.String(), "--help' for usage")
	}
}
