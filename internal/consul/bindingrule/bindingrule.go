// Package bindingrule says what Consul's binding rules give a login, without
// logging in. It evaluates selectors and names with the libraries that Consul uses.
package bindingrule

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/hil"
	"github.com/hashicorp/hil/ast"
)

// Rule is a binding rule that is ready to be evaluated.
type Rule struct {
	*api.ACLBindingRule
	selector selector
}

// Parse never fails: a faulty rule does here what it does in Consul.
func Parse(stored ...*api.ACLBindingRule) (rules []Rule) {
	for _, rule := range stored {
		rules = append(rules, Rule{rule, parseSelector(rule.Selector)})
	}
	return rules
}

// Outcome sorts rules by what they do for one login.
type Outcome struct {
	// Bindings are certain, except that Consul skips a role or policy that does not
	// exist. It refuses a login that is left with nothing.
	Bindings []Binding
	// Unmatched are the rules that surely give nothing.
	Unmatched []Rule
	// Unknown are the rules whose effect depends on a claim that cannot be known,
	// such as a namespace's extra_claims. Each may give something, or fail the login.
	Unknown []Rule
}

// Binding is one thing that a rule gives a token.
type Binding struct {
	Rule Rule
	// Name is that of the identity, role or policy. For a templated policy, it is
	// the value of the name variable, if the rule has one.
	Name string
}

// String names what the token gets, as in `service identity "web"`.
func (b Binding) String() string {
	switch r := b.Rule; {
	case r.BindType == api.BindingRuleBindTypeService || r.BindType == api.BindingRuleBindTypeNode:
		return fmt.Sprintf("%s identity %q", r.BindType, b.Name)
	case r.hasNameVariable():
		return fmt.Sprintf("%s %q for %q", r.BindType, r.BindName, b.Name)
	}
	return fmt.Sprintf("%s %q", b.Rule.BindType, b.Name)
}

// Evaluate applies an auth method's rules to a login. With an error, Consul refuses
// the login, because a rule that matches gives a name that is not valid.
func Evaluate(rules []Rule, f Fields) (outcome Outcome, err error) {
	for _, r := range rules {
		switch matches := r.selector.matches(f); {
		case matches == no:
			outcome.Unmatched = append(outcome.Unmatched, r)
		case matches == maybe || slices.ContainsFunc(r.nameVariables(), func(variable string) bool { return !f.knows(variable) }):
			outcome.Unknown = append(outcome.Unknown, r)
		default:
			name, err := r.name(f)
			if err != nil {
				return Outcome{}, fmt.Errorf("rule %s (%s): %w", r.ID, r, err)
			}
			outcome.Bindings = append(outcome.Bindings, Binding{r, name})
		}
	}
	return outcome, nil
}

// String describes the rule as it is written.
func (r Rule) String() string {
	selector := "no selector"
	if r.Selector != "" {
		selector = "selector `" + r.Selector + "`"
	}
	return fmt.Sprintf("%s, binding %s %q", selector, r.BindType, r.BindName)
}

// Effect is equal for rules that do the same, however their selectors are spaced.
func (r Rule) Effect() string {
	return fmt.Sprintf("%q", []string{r.selector.canonical, string(r.BindType), r.BindName, r.template()})
}

// Variables returns those that the selector and the name use, such as "value.nomad_task".
func (r Rule) Variables() []string { return slices.Concat(r.selector.variables, r.nameVariables()) }

// NameParts splits the name that the rule gives into fixed texts and, between each
// two of them, a variable. An empty variable stands for any other expression.
func (r Rule) NameParts() (texts, variables []string) {
	tree, _ := hil.Parse(r.template())
	output, parsed := tree.(*ast.Output)
	if !parsed {
		return []string{r.template()}, nil
	}
	texts = []string{""}
	for _, node := range output.Exprs {
		switch node := node.(type) {
		case *ast.LiteralNode:
			texts[len(texts)-1] += fmt.Sprint(node.Value)
		case *ast.VariableAccess:
			texts, variables = append(texts, ""), append(variables, node.Name)
		default:
			texts, variables = append(texts, ""), append(variables, "")
		}
	}
	return texts, variables
}

func (r Rule) hasNameVariable() bool {
	return r.BindType == api.BindingRuleBindTypeTemplatedPolicy && r.BindVars != nil
}

// template is the text from which the bound name comes.
func (r Rule) template() string {
	if r.hasNameVariable() {
		return r.BindVars.Name
	}
	return r.BindName
}

func (r Rule) nameVariables() (variables []string) {
	if tree, err := hil.Parse(r.template()); err == nil {
		tree.Accept(func(node ast.Node) ast.Node {
			if access, ok := node.(*ast.VariableAccess); ok {
				variables = append(variables, access.Name)
			}
			return node
		})
	}
	return variables
}

func (r Rule) name(f Fields) (string, error) {
	// A mapped claim that the JWT lacks is empty, and the others are put in lower case.
	scope := &ast.BasicScope{VarMap: map[string]ast.Variable{}}
	for _, name := range f.mapped {
		scope.VarMap[ValueFamily+"."+name] = ast.Variable{Type: ast.TypeString, Value: strings.ToLower(f.Values[name])}
	}
	tree, err := hil.Parse(r.template())
	if err != nil {
		return "", err
	}
	result, err := hil.Eval(tree, &hil.EvalConfig{GlobalScope: scope})
	if err != nil {
		return "", err
	}
	name, isText := result.Value.(string)
	if !isText {
		return "", errors.New("it gives no text")
	}
	if !r.allows(name) {
		return "", fmt.Errorf("it gives %q", name)
	}
	return name, nil
}

var (
	identityName = regexp.MustCompile(`^[a-z0-9]([a-z0-9_-]{0,254}[a-z0-9])?$`)
	roleName     = regexp.MustCompile(`^[A-Za-z0-9_-]{1,256}$`)
)

func (r Rule) allows(name string) bool {
	switch {
	// At a login, Consul checks a policy's name as it does a role's.
	case r.BindType == api.BindingRuleBindTypeRole || r.BindType == api.BindingRuleBindTypePolicy:
		return roleName.MatchString(name)
	case r.BindType != api.BindingRuleBindTypeTemplatedPolicy, r.BindName == api.ACLTemplatedPolicyServiceName, r.BindName == api.ACLTemplatedPolicyNodeName:
		return identityName.MatchString(name)
	}
	return r.BindName != api.ACLTemplatedPolicyAPIGatewayName || name != ""
}
