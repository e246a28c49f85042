package jobtemplate

import (
	"regexp"
	"strings"

	"github.com/consulhook/consulhook/internal/consul/aclrules"
)

// Read is a call that reads Consul.
type Read struct {
	// Call is the call as a message shows it, such as `key "app/colour"`.
	Call string
	// Needs are the permissions that it takes. It is empty if Unknown is set.
	Needs []aclrules.Need
	// Resource is the kind of thing that it reads, if it has a name that is not known.
	Resource string
	// Unknown says why the permissions cannot be told from the template.
	Unknown string
	// Datacenter is set if the call names one.
	Datacenter string
	// Blocks says that a denied read keeps the task from starting. If it is not
	// set, a denied read renders as an empty list.
	Blocks bool
	// AwaitsKey says that a task waits with this read until the key in Needs exists, or one under that prefix.
	AwaitsKey bool
	// Conditional says that the call runs only in some cases: inside an if, say.
	Conditional bool
}

// function is a template function that needs a Consul token.
type function struct {
	blocks bool
	// needs takes the first argument, less its options.
	needs func(name string) []aclrules.Need
	// takesName is set if the first argument names what is read. With an empty
	// name, such a function returns without asking Consul.
	takesName bool
}

var everyNode = aclrules.Need{Resource: "node", Access: "read", Prefix: true}

func oneKey(name string) []aclrules.Need {
	return []aclrules.Need{{Resource: "key", Name: strings.TrimPrefix(name, "/"), Access: "read"}}
}

func keysUnder(name string) []aclrules.Need {
	// The name is that of a folder, with or without a slash at its end.
	return []aclrules.Need{{Resource: "key", Name: strings.TrimPrefix(strings.TrimSuffix(name, "/")+"/", "/"), Access: "read", Prefix: true}}
}

// oneService takes [tag.]name[~near][|filter]. Consul hides the instances on nodes that the token may not read.
func oneService(name string) []aclrules.Need {
	name = before(name, "~|")
	return []aclrules.Need{{Resource: "service", Name: name[strings.LastIndex(name, ".")+1:], Access: "read"}, everyNode}
}

func oneNode(name string) []aclrules.Need {
	if name == "" {
		// The template first asks the agent for its node's name.
		return []aclrules.Need{{Resource: "agent", Access: "read", Prefix: true}, everyNode}
	}
	return []aclrules.Need{{Resource: "node", Name: name, Access: "read"}}
}

// functions leaves out datacenters and caRoots, which Consul answers without a token.
var functions = map[string]function{
	"key":          {blocks: true, takesName: true, needs: oneKey},
	"keyExists":    {blocks: true, takesName: true, needs: oneKey},
	"keyOrDefault": {blocks: true, takesName: true, needs: oneKey},
	"ls":           {takesName: true, needs: keysUnder},
	"tree":         {takesName: true, needs: keysUnder},
	"safeLs":       {blocks: true, takesName: true, needs: keysUnder},
	"safeTree":     {blocks: true, takesName: true, needs: keysUnder},
	"service":      {takesName: true, needs: oneService},
	"connect":      {takesName: true, needs: oneService},
	"caLeaf": {blocks: true, takesName: true, needs: func(name string) []aclrules.Need {
		return []aclrules.Need{{Resource: "service", Name: name, Access: "write"}}
	}},
	"services": {needs: func(string) []aclrules.Need {
		return []aclrules.Need{{Resource: "service", Access: "read", Prefix: true}}
	}},
	"nodes": {needs: func(string) []aclrules.Need { return []aclrules.Need{everyNode} }},
	"node":  {needs: oneNode},

	"peerings":         {blocks: true},
	"partitions":       {blocks: true},
	"exportedServices": {blocks: true},
	"importedServices": {blocks: true},
}

// read describes a call whose first argument is known. The argument has the
// form name[?query][@datacenter], and for a service it may go on with ~near and |filter.
func (f function) read(call, argument string) Read {
	r := Read{Call: call, Blocks: f.blocks}
	name, datacenter, _ := strings.Cut(argument, "@")
	name, _, hasQuery := strings.Cut(name, "?")
	r.Datacenter = before(datacenter, "~|")
	switch {
	case f.needs == nil:
		r.Unknown = "it needs a permission that is not about keys, nodes or services"
	case hasQuery:
		r.Unknown = "it reads another namespace, partition or peer"
	default:
		r.Needs = f.needs(name)
		r.Blocks = r.Blocks || r.Needs[0].Resource == "agent"
	}
	return r
}

// computed describes a call whose first argument is known only at run time.
func (f function) computed(call string) Read {
	r := Read{Call: call, Blocks: f.blocks, Unknown: "its argument is computed at run time"}
	if f.needs != nil {
		r.Resource = f.needs("name")[0].Resource
	}
	return r
}

func before(text, separators string) string {
	if end := strings.IndexAny(text, separators); end >= 0 {
		return text[:end]
	}
	return text
}

// dependency matches how Nomad's task events name a read of Consul, as in kv.block(app/colour).
var dependency = regexp.MustCompile(`[:,] ((?:kv|health|catalog|connect)\.[a-z]+)(?:\(([^)]*)\))?`)

var functionOfDependency = map[string]string{
	"kv.block": "key", "kv.get": "keyOrDefault", "kv.list": "safeLs",
	"health.service": "service", "health.connect": "connect", "connect.caleaf": "caLeaf",
	"catalog.services": "services", "catalog.nodes": "nodes", "catalog.node": "node",
}

// Awaited returns the reads of Consul that a task's event says its templates
// wait for, or failed on. Unlike a template, an event shows computed names too.
func Awaited(event string) (reads []Read) {
	for _, match := range dependency.FindAllStringSubmatch(event, -1) {
		if name, known := functionOfDependency[match[1]]; known {
			read := functions[name].read(match[0][len(", "):], match[2])
			read.Blocks, read.AwaitsKey = true, len(read.Needs) > 0 && (name == "key" || name == "safeLs")
			reads = append(reads, read)
		}
	}
	return reads
}
