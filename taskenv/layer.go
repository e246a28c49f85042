package taskenv

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// definition is a variable as written. In a list, later ones win.
type definition struct{ name, text string }

func (d definition) hasReference() bool {
	return strings.Contains(d.name, "${") || strings.Contains(d.text, "${")
}

type variable struct {
	name, value string
	uses        []*variable
	// unordered marks a value that refers to another of its own layer.
	unordered bool
	// hiddenFrom is the one task that does not see the variable, if any.
	hiddenFrom string
}

// layer is one level of precedence.
type layer struct {
	defined  map[string]*variable
	exported map[string]*variable
	bytes    int
	// ambiguous is [ambiguousMeta] for the layer of meta, and otherwise nil.
	ambiguous func() map[string]bool
}

func sortedDefinitions(values map[string]string) []definition {
	definitions := make([]definition, 0, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		definitions = append(definitions, definition{name, values[name]})
	}
	return definitions
}

func newLayer(size int) layer {
	return layer{defined: make(map[string]*variable, size), exported: make(map[string]*variable, size)}
}

// literalLayer holds values as they are written.
func (b *Budget) literalLayer(definitions []definition) layer {
	l := newLayer(len(definitions))
	variables := make([]variable, len(definitions))
	for i, d := range definitions {
		v := &variables[i]
		v.name, v.value = exportedName(d.name), d.text
		if replaced := l.defined[d.name]; replaced != nil {
			l.bytes -= len(replaced.name) + len(replaced.value)
		}
		l.defined[d.name], l.exported[v.name] = v, v
		l.bytes += len(v.name) + len(v.value)
	}
	_ = b.Spend(stepsToDefine(definitions), l.bytes) // Every environment ends in withLayer, which checks.
	return l
}

// withLayer expands definitions and puts them on top of e.
func (e Env) withLayer(definitions []definition) (Env, error) {
	r := resolver{below: e, room: MaxBytes}
	for _, l := range e.layers {
		r.room -= l.bytes
	}
	if slices.ContainsFunc(definitions, definition.hasReference) {
		r.resolveAll(definitions)
	} else if r.layer = e.budget().literalLayer(definitions); r.layer.bytes > r.room {
		r.err = ErrTooLarge
	}
	if err := cmp.Or(r.err, e.budget().Spend(1, 0)); err != nil {
		return Env{}, err
	}
	e.layers = append(slices.Clip(e.layers), r.layer)
	return e, nil
}

// resolver expands the values of one layer in the order of their references.
type resolver struct {
	below   Env
	layer   layer
	pending map[string]string
	room    int
	// err is the first limit that was passed.
	err error
}

func (r *resolver) resolveAll(definitions []definition) {
	r.err = r.below.budget().Spend(stepsToDefine(definitions), 0)
	r.layer, r.pending = newLayer(len(definitions)), make(map[string]string, len(definitions))
	for _, d := range definitions {
		r.pending[d.name] = d.text
	}
	for _, d := range definitions {
		v := r.resolve(d.name)
		if r.err != nil {
			return
		}
		r.layer.exported[v.name] = v
	}
}

// resolve returns the layer's variable, or nil if it has none by that name. A
// variable that is being resolved counts as absent, which ends cycles.
func (r *resolver) resolve(name string) *variable {
	text, pending := r.pending[name]
	if !pending || r.err != nil {
		return r.layer.defined[name]
	}
	delete(r.pending, name)

	// The references come first, so that the room left is known for this value.
	for _, reference, rest := cutReference(text); reference != ""; _, reference, rest = cutReference(rest) {
		r.resolve(reference)
	}
	if r.err != nil {
		return nil
	}
	v := &variable{name: exportedName(name)}
	r.layer.bytes += len(v.name)
	v.value, r.err = r.below.budget().substitute(text, r.room-r.layer.bytes, func(reference string) *variable {
		target := r.layer.defined[reference]
		if target != nil {
			v.unordered = true
		} else if target = r.below.findAsDefined(reference); target == nil {
			return nil
		}
		v.uses = append(v.uses, target)
		return target
	})
	r.layer.bytes += len(v.value)
	r.layer.defined[name] = v
	return v
}

// Nomad makes only these families of names safe for a shell.
var shellSafePrefixes = []string{"NOMAD_META_", "NOMAD_PORT_", "NOMAD_IP_", "NOMAD_ADDR_", "NOMAD_HOST_PORT_"}

func exportedName(name string) string {
	if slices.ContainsFunc(shellSafePrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
		return shellSafe(name)
	}
	return name
}

// shellSafe works on bytes, as Nomad does: a two-byte letter gives two underscores.
func shellSafe(name string) string {
	if !strings.ContainsFunc(name, func(c rune) bool { return !isShellSafe(c) }) {
		return name
	}
	safe := []byte(name)
	for i, c := range safe {
		if !isShellSafe(rune(c)) {
			safe[i] = '_'
		}
	}
	return string(safe)
}

func isShellSafe(c rune) bool {
	return c == '.' || c == '_' || '0' <= c && c <= '9' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z'
}
