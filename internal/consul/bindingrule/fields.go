package bindingrule

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/widmgr"
)

// A variable's name begins with one of these and a dot.
const (
	// ValueFamily holds the claims of an auth method's ClaimMappings.
	ValueFamily = "value"
	// ListFamily holds those of its ListClaimMappings.
	ListFamily = "list"
)

// Fields is what the rules of one auth method see of one JWT.
type Fields struct {
	// Values and Lists leave out a claim that the JWT lacks, or that cannot be known.
	Values map[string]string   `bexpr:"value"`
	Lists  map[string][]string `bexpr:"list"`

	// mapped are the names in ClaimMappings. A bind name may use any of them.
	mapped []string
	// unknown are the variables whose claims cannot be known.
	unknown []string
}

// ClaimName returns the claim that a key of ClaimMappings names. As in Consul, the
// key may be a JSON pointer.
func ClaimName(key string) string { return strings.TrimPrefix(key, "/") }

// IsExtraClaim reports whether a key of ClaimMappings names one of the claims that
// a Nomad namespace can add to its JWTs.
func IsExtraClaim(key string) bool { return strings.HasPrefix(key, "/extra_claims/") }

// knowable reports whether [widmgr.Claims] can say what a later JWT of the workload holds.
func knowable(key string, claims widmgr.Claims) bool {
	switch ClaimName(key) {
	case "jti", "iat", "nbf", "exp", "extra_claims":
		return false
	case "iss":
		return claims.Issuer != ""
	}
	return !IsExtraClaim(key)
}

// Map applies an auth method's claim mappings. With an error, Consul refuses the login.
func Map(config workloadauth.JWTConfig, claims widmgr.Claims) (Fields, error) {
	var signed map[string]json.RawMessage
	encoded, err := json.Marshal(claims)
	if err == nil {
		err = json.Unmarshal(encoded, &signed)
	}
	f := Fields{Values: map[string]string{}, Lists: map[string][]string{}}
	for key, name := range config.ClaimMappings {
		f.mapped = append(f.mapped, name)
		if !knowable(key, claims) {
			f.unknown = append(f.unknown, ValueFamily+"."+name)
		} else if raw, found := signed[ClaimName(key)]; found && json.Unmarshal(raw, new([]string)) == nil {
			return Fields{}, fmt.Errorf("the claim %q is a list, which only ListClaimMappings takes", key)
		} else if found {
			f.Values[name] = texts(raw)[0]
		}
	}
	for key, name := range config.ListClaimMappings {
		if !knowable(key, claims) {
			f.unknown = append(f.unknown, ListFamily+"."+name)
		} else if raw, found := signed[ClaimName(key)]; found {
			f.Lists[name] = slices.DeleteFunc(texts(raw), func(text string) bool { return text == "" })
		}
	}
	return f, err
}

// texts reads a claim, which is a string or a list of them.
func texts(raw json.RawMessage) []string {
	list := []string{""}
	if json.Unmarshal(raw, &list[0]) != nil {
		_ = json.Unmarshal(raw, &list)
	}
	return list
}

// knows takes a variable, or a whole family.
func (f Fields) knows(variable string) bool {
	return !slices.ContainsFunc(f.unknown, func(unknown string) bool { return strings.HasPrefix(unknown+".", variable+".") })
}

// String lists the variables and their values.
func (f Fields) String() string {
	var pairs []string
	for name, value := range f.Values {
		pairs = append(pairs, fmt.Sprintf("%s.%s = %q", ValueFamily, name, value))
	}
	for name, list := range f.Lists {
		pairs = append(pairs, fmt.Sprintf("%s.%s = %q", ListFamily, name, list))
	}
	if len(pairs) == 0 {
		return "no mapped claim"
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ", ")
}
