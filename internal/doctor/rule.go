package doctor

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-bexpr"
	"github.com/hashicorp/hil"
	"github.com/hashicorp/hil/ast"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

const (
	valueFamily = "value"
	listFamily  = "list"
)

// fields is what a selector sees of a JWT.
type fields struct {
	Values map[string]string   `bexpr:"value"`
	Lists  map[string][]string `bexpr:"list"`
}

// claimName takes a top-level JSON pointer too, as Consul does.
func claimName(mapped string) string { return strings.TrimPrefix(mapped, "/") }

// mapClaims leaves out a claim that the JWT lacks.
func mapClaims(config workloadauth.JWTConfig, claims widmgr.Claims) (fields, error) {
	var signed map[string]json.RawMessage
	encoded, err := json.Marshal(claims)
	if err == nil {
		err = json.Unmarshal(encoded, &signed)
	}
	f := fields{Values: map[string]string{}, Lists: map[string][]string{}}
	for claim, name := range config.ClaimMappings {
		if raw, found := signed[claimName(claim)]; found {
			values, list := texts(raw)
			if list {
				return fields{}, fmt.Errorf("the claim %q is a list, which only ListClaimMappings takes", claim)
			}
			f.Values[name] = values[0]
		}
	}
	for claim, name := range config.ListClaimMappings {
		if raw, found := signed[claimName(claim)]; found {
			f.Lists[name], _ = texts(raw)
		}
	}
	return f, err
}

func texts(raw json.RawMessage) (values []string, list bool) {
	if json.Unmarshal(raw, &values) == nil {
		return values, true
	}
	text := string(raw)
	_ = json.Unmarshal(raw, &text) // A number stays as it is written.
	return []string{text}, false
}

func (f fields) String() string {
	var pairs []string
	for name, value := range f.Values {
		pairs = append(pairs, fmt.Sprintf("%s.%s = %q", valueFamily, name, value))
	}
	for name, list := range f.Lists {
		pairs = append(pairs, fmt.Sprintf("%s.%s = %q", listFamily, name, list))
	}
	if len(pairs) == 0 {
		return "no mapped claim"
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ", ")
}

// rule is a binding rule, evaluated with the libraries that Consul uses.
type rule struct {
	*api.ACLBindingRule
	// selector is nil if it is empty, or does not parse.
	selector *bexpr.Evaluator
}

func newRule(stored *api.ACLBindingRule) rule {
	selector, _ := bexpr.CreateEvaluatorForType(stored.Selector, nil, fields{}) // To Consul, a faulty one matches nothing.
	return rule{stored, selector}
}

func (r rule) String() string {
	selector := "no selector"
	if r.Selector != "" {
		selector = "selector `" + r.Selector + "`"
	}
	return fmt.Sprintf("%s, binding %s %q", selector, r.BindType, r.BindName)
}

// template is the text from which the bound name comes.
func (r rule) template() string {
	if r.BindType == api.BindingRuleBindTypeTemplatedPolicy && r.BindVars != nil {
		return r.BindVars.Name
	}
	return r.BindName
}

func (r rule) parsed() bexpr.Expression {
	parsed, _ := bexpr.Parse("", []byte(r.Selector))
	expression, _ := parsed.(bexpr.Expression)
	return expression
}

// effect is equal for rules that do the same, however their selectors are spaced.
func (r rule) effect() string {
	selector := r.Selector
	if expression := r.parsed(); expression != nil {
		var dump strings.Builder
		expression.ExpressionDump(&dump, "", 0)
		selector = dump.String()
	}
	return fmt.Sprintf("%q", []string{selector, string(r.BindType), r.BindName, r.template()})
}

// variables returns what the selector and the name use, each as family.name.
func (r rule) variables() []string {
	variables := selected(r.parsed())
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

func selected(expression bexpr.Expression) []string {
	switch e := expression.(type) {
	case *bexpr.UnaryExpression:
		return selected(e.Operand)
	case *bexpr.BinaryExpression:
		return append(selected(e.Left), selected(e.Right)...)
	case *bexpr.MatchExpression:
		if len(e.Selector) > 1 {
			return []string{e.Selector.String()}
		}
		if e.Value != nil {
			return []string{e.Selector.String() + "." + e.Value.Raw}
		}
	}
	return nil
}

func (r rule) matches(f fields) bool {
	if r.selector == nil {
		return r.Selector == ""
	}
	matches, err := r.selector.Evaluate(f)
	return err == nil && matches
}

var (
	identityName = regexp.MustCompile(`^[a-z0-9]([a-z0-9_-]{0,254}[a-z0-9])?$`)
	roleName     = regexp.MustCompile(`^[A-Za-z0-9_-]{1,256}$`)
	policyName   = regexp.MustCompile(`^[A-Za-z0-9_-]{1,128}$`)
)

// boundName returns the name that the rule gives. An error fails the whole login.
func (r rule) boundName(config workloadauth.JWTConfig, f fields) (string, error) {
	// A mapped claim that the JWT lacks is empty, and the others are put in lower case.
	scope := &ast.BasicScope{VarMap: map[string]ast.Variable{}}
	for _, name := range config.ClaimMappings {
		scope.VarMap[valueFamily+"."+name] = ast.Variable{Type: ast.TypeString, Value: strings.ToLower(f.Values[name])}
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
	valid := map[api.BindingRuleBindType]*regexp.Regexp{api.BindingRuleBindTypeRole: roleName, api.BindingRuleBindTypePolicy: policyName}[r.BindType]
	if valid == nil && (r.BindType != api.BindingRuleBindTypeTemplatedPolicy || r.BindVars != nil) {
		valid = identityName
	}
	if valid != nil && !valid.MatchString(name) {
		return "", fmt.Errorf("it gives %q", name)
	}
	return name, nil
}
