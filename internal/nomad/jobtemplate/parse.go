// Package jobtemplate finds the calls in a Nomad job's templates that read Consul.
package jobtemplate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"text/template/parse"

	"github.com/hashicorp/nomad/api"
)

// ErrNotInJob reports a template whose text is in a file on the node.
var ErrNotInJob = errors.New("its text is in a file that only the task's node has")

const maxKiB = 512

// size measures a template in bytes of ordinary text. One with no actions costs nothing.
func size(template *api.Template) int64 {
	text := valueOf(template.EmbeddedTmpl)
	if !strings.Contains(text, cmp.Or(valueOf(template.LeftDelim), "{{")) {
		return 0
	}
	// The parser searches all the variables so far for each use of one.
	searches := int64(strings.Count(text, "=")) * int64(strings.Count(text, "$"))
	return int64(len(text)) + searches/64
}

// Steps returns the most work that [Reads] can take, as taskenv.Budget counts it.
func Steps(template *api.Template) int {
	const least = 200
	if n := size(template); n <= maxKiB<<10 {
		return max(least, int(n))
	}
	return least
}

// Reads returns the calls of a template that read Consul, in order and without repeats.
func Reads(template *api.Template) ([]Read, error) {
	text := valueOf(template.EmbeddedTmpl)
	if text == "" && valueOf(template.SourcePath) != "" {
		return nil, ErrNotInJob
	}
	if size(template) > maxKiB<<10 {
		return nil, fmt.Errorf("it is over the limit of %d KiB for one template", maxKiB)
	}
	const root = "data"
	w := walker{defined: map[string]*parse.Tree{}, visited: map[visit]bool{}, found: map[string]int{}, quotable: 4 * len(text)}
	tree := parse.New(root)
	// The functions are Nomad's, and differ by version.
	tree.Mode = parse.SkipFuncCheck
	if _, err := tree.Parse(text, valueOf(template.LeftDelim), valueOf(template.RightDelim), w.defined); err != nil {
		return nil, err
	}
	w.include(root, false)
	return w.reads, nil
}

func valueOf(text *string) string {
	if text == nil {
		return ""
	}
	return *text
}

// walker follows a template as it would run, so it skips a definition that nothing uses.
type walker struct {
	defined map[string]*parse.Tree
	visited map[visit]bool
	reads   []Read
	// found maps each call to its index in reads.
	found map[string]int
	// quotable is how many more bytes of computed arguments the reads may show.
	// Nested calls repeat each other's text.
	quotable int
}

type visit struct {
	template    string
	conditional bool
}

func (w *walker) include(name string, conditional bool) {
	if v := (visit{name, conditional}); !w.visited[v] && w.defined[name] != nil {
		w.visited[v] = true
		w.walk(w.defined[name].Root, conditional)
	}
}

func (w *walker) walk(node parse.Node, conditional bool) {
	switch n := node.(type) {
	case *parse.ListNode:
		if n == nil {
			return
		}
		for _, child := range n.Nodes {
			w.walk(child, conditional)
		}
	case *parse.IfNode:
		w.branch(&n.BranchNode, conditional)
	case *parse.RangeNode:
		w.branch(&n.BranchNode, conditional)
	case *parse.WithNode:
		w.branch(&n.BranchNode, conditional)
	case *parse.ActionNode:
		w.pipeline(n.Pipe, conditional)
	case *parse.PipeNode:
		w.pipeline(n, conditional)
	case *parse.TemplateNode:
		w.pipeline(n.Pipe, conditional)
		w.include(n.Name, conditional)
	case *parse.ChainNode:
		w.walk(n.Node, conditional)
	case *parse.IdentifierNode:
		w.call(n.Ident, nil, conditional)
	}
}

func (w *walker) branch(branch *parse.BranchNode, conditional bool) {
	w.pipeline(branch.Pipe, conditional)
	w.walk(branch.List, true)
	w.walk(branch.ElseList, true)
}

func (w *walker) pipeline(pipe *parse.PipeNode, conditional bool) {
	if pipe == nil {
		return
	}
	for i, command := range pipe.Cmds {
		name, isCall := command.Args[0].(*parse.IdentifierNode)
		if !isCall {
			for _, argument := range command.Args {
				w.walk(argument, conditional)
			}
			continue
		}
		arguments := slices.Clone(command.Args[1:])
		for j, argument := range arguments {
			// These two stop at the first argument that decides their result.
			w.walk(argument, conditional || j > 0 && (name.Ident == "and" || name.Ident == "or"))
		}
		// A pipe gives what came before it as the last argument.
		if i > 0 {
			arguments = append(arguments, &parse.PipeNode{Cmds: pipe.Cmds[:i]})
		}
		w.call(name.Ident, arguments, conditional)
	}
}

func (w *walker) call(name string, arguments []parse.Node, conditional bool) {
	f, readsConsul := functions[name]
	if !readsConsul && name != "executeTemplate" {
		return
	}
	argument, known, call := "", true, name
	if len(arguments) > 0 {
		argument, known = literal(arguments[0])
		call = fmt.Sprintf("%s %q", name, argument)
	}
	switch {
	case !readsConsul:
		w.include(argument, conditional)
	case !known:
		shown := "..."
		if w.quotable > 0 {
			shown = arguments[0].String()
			w.quotable -= len(shown)
		}
		if _, nested := arguments[0].(*parse.PipeNode); nested {
			shown = "(" + shown + ")"
		}
		w.add(f.computed(name+" "+shown), conditional)
	case argument != "" || !f.takesName:
		w.add(f.read(call, argument), conditional)
	}
}

func (w *walker) add(read Read, conditional bool) {
	if index, repeated := w.found[read.Call]; repeated {
		w.reads[index].Conditional = w.reads[index].Conditional && conditional
		return
	}
	read.Conditional, w.found[read.Call] = conditional, len(w.reads)
	w.reads = append(w.reads, read)
}

// literal returns the text of a string, which may stand in parentheses.
func literal(node parse.Node) (text string, known bool) {
	switch n := node.(type) {
	case *parse.StringNode:
		return n.Text, true
	case *parse.PipeNode:
		if len(n.Cmds) == 1 && len(n.Cmds[0].Args) == 1 {
			return literal(n.Cmds[0].Args[0])
		}
	}
	return "", false
}
