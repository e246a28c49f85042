package workloadauth

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/consul/api"
)

// sidecarSuffix makes the second name that a service identity may register.
const sidecarSuffix = "-sidecar-proxy"

// Prefixes maps each Nomad namespace to the lower-case text with which its
// service names must begin. A name belongs to the longest prefix that it has.
type Prefixes map[string]string

// Within returns, sorted, the namespaces whose prefix extends this namespace's.
func (p Prefixes) Within(namespace string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(p)), func(other string) bool {
		return p[other] == p[namespace] || !strings.HasPrefix(p[other], p[namespace])
	})
}

// ServiceRule is [ServiceRule] for the names that belong to one namespace.
func (p Prefixes) ServiceRule(method, namespace string) *api.ACLBindingRule {
	rule := ServiceRule(method)
	// Consul lower-cases a name after it has selected it, so any other
	// character could turn into another namespace's prefix.
	own := "^" + regexp.QuoteMeta(p[namespace]) + "[a-z0-9_-]*$"
	rule.Selector += fmt.Sprintf(" and value.nomad_namespace == %q and value.nomad_service matches %q", namespace, own)

	var taken []string
	for _, other := range p.Within(namespace) {
		prefix := p[other]
		taken = append(taken, regexp.QuoteMeta(prefix))
		for end := max(len(p[namespace]), 1); end < len(prefix); end++ {
			if strings.HasPrefix(sidecarSuffix, prefix[end:]) {
				taken = append(taken, regexp.QuoteMeta(prefix[:end])+"$")
			}
		}
	}
	if len(taken) > 0 {
		rule.Selector += fmt.Sprintf(" and value.nomad_service not matches %q", "^("+strings.Join(taken, "|")+")")
	}
	return rule
}

// QuoteSelector makes a selector's string of any text. Such a string ends at its
// first quote, even after a backslash.
func QuoteSelector(text string) string {
	quoted := strconv.Quote(text)
	return `"` + strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `\x22`) + `"`
}
