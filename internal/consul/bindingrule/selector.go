package bindingrule

import (
	"fmt"

	"github.com/hashicorp/go-bexpr"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// answer is ordered so that "and" is the least of two answers, and "or" the greatest.
type answer int

const (
	no answer = iota - 1
	maybe
	yes
)

// selector is a selector, or a part of one.
type selector struct {
	matches   func(Fields) answer
	variables []string
	// canonical is the same for selectors that differ only in spaces, quotes and brackets.
	canonical string
}

func parseSelector(text string) selector {
	if text == "" {
		return selector{matches: func(Fields) answer { return yes }}
	}
	parsed := selector{canonical: text}
	if tree, err := bexpr.Parse("", []byte(text)); err == nil {
		parsed = compile(tree.(bexpr.Expression))
	}
	// To Consul, a faulty selector matches nothing.
	if _, err := bexpr.CreateEvaluatorForType(text, nil, Fields{}); err != nil {
		parsed.matches = func(Fields) answer { return no }
	}
	return parsed
}

// compile evaluates each comparison by itself, so that one which cannot be known
// decides nothing that the others already decide.
func compile(expression bexpr.Expression) selector {
	switch e := expression.(type) {
	case *bexpr.UnaryExpression:
		operand := compile(e.Operand)
		return selector{func(f Fields) answer { return -operand.matches(f) }, operand.variables, "not " + operand.canonical}
	case *bexpr.BinaryExpression:
		left, right := compile(e.Left), compile(e.Right)
		return selector{func(f Fields) answer {
			if e.Operator == bexpr.BinaryOpAnd {
				return min(left.matches(f), right.matches(f))
			}
			return max(left.matches(f), right.matches(f))
		}, append(left.variables, right.variables...), fmt.Sprintf("(%s %s %s)", left.canonical, e.Operator, right.canonical)}
	}
	return compileComparison(expression.(*bexpr.MatchExpression))
}

var operators = map[bexpr.MatchOperator]string{
	bexpr.MatchEqual: "==", bexpr.MatchNotEqual: "!=", bexpr.MatchIn: "contains", bexpr.MatchNotIn: "not contains",
	bexpr.MatchIsEmpty: "is empty", bexpr.MatchIsNotEmpty: "is not empty", bexpr.MatchMatches: "matches", bexpr.MatchNotMatches: "not matches",
}

func compileComparison(e *bexpr.MatchExpression) (s selector) {
	variable := e.Selector.String()
	s.canonical = variable + " " + operators[e.Operator]
	if e.Value != nil {
		s.canonical += " " + workloadauth.QuoteSelector(e.Value.Raw)
	}
	if len(e.Selector) == 1 && e.Value != nil {
		variable += "." + e.Value.Raw
	}
	if len(e.Selector) > 1 || e.Value != nil {
		s.variables = []string{variable}
	}
	evaluator, faulty := bexpr.CreateEvaluatorForType(s.canonical, nil, Fields{})
	s.matches = func(f Fields) answer {
		if faulty != nil || !f.knows(variable) {
			return maybe
		}
		switch matches, err := evaluator.Evaluate(f); {
		case err != nil:
			return maybe
		case matches:
			return yes
		}
		return no
	}
	return s
}
