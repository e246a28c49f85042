package reap

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
)

// errUnpaired is the start of the error for a Nomad and a Consul that may not belong together.
var errUnpaired = errors.New("reap cannot prove that this Nomad and this Consul belong together")

// trust is how an auth method's keys compare with this Nomad's.
type trust int

const (
	trustUnknown trust = iota
	trustsNone
	// trustsOthersToo may mean another cluster's keys, or keys that this one has retired.
	trustsOthersToo
	trustsOnlyOurs
)

// judgedMethod is an auth method whose keys were compared with this Nomad's.
type judgedMethod struct {
	*authMethod
	trust trust
	// doubt says why its tokens may be another cluster's, whatever --sole-cluster says.
	doubt string
}

func (m *judgedMethod) trustsUs() bool { return m.trust >= trustsOthersToo }

// pairing is what shows that a Nomad uses a Consul, and whether any other Nomad
// does.
type pairing struct {
	methods map[string]*judgedMethod
	// proven holds the regions that are known to use this Consul.
	proven map[string]bool
	// shared says why instances may be another cluster's, whatever --sole-cluster says.
	shared   string
	warnings []string
}

// pair proves that this Nomad uses this Consul, or returns an error. It is pure.
func (e *evidence) pair(found listing) error {
	e.pairing = pairing{methods: map[string]*judgedMethod{}, proven: map[string]bool{}}
	for _, instance := range found.Instances {
		if alloc, known := e.allocs[instance.AllocID]; known {
			e.proven[alloc.region] = true
		}
	}
	// With no keys to compare, this Nomad's instances are the proof, provided that
	// all methods have one URL and so only one Nomad can log in.
	oneNomad := len(e.proven) > 0 && !slices.ContainsFunc(found.methods, func(m *authMethod) bool {
		return m.keysErr == nil || m.keysURL != found.methods[0].keysURL
	})
	var methods []*judgedMethod
	for _, read := range found.methods {
		method := e.judgeMethod(read, oneNomad)
		methods, e.methods[method.name] = append(methods, method), method
	}
	if err := e.checkPair(methods, found.Tokens); err != nil {
		return err
	}
	if len(e.proven) == 0 {
		e.shared = "only token descriptions, which anyone who logs in can write, show that this Nomad uses this Consul"
	}
	for _, method := range methods {
		if e.shared == "" {
			e.shared = method.doubt
		}
		if warning := method.warning(e.soleCluster); warning != "" {
			e.warnings = append(e.warnings, warning)
		}
	}
	return nil
}

func (e *evidence) judgeMethod(read *authMethod, oneNomad bool) *judgedMethod {
	var ours jwks.Keys
	for region, keys := range e.keys {
		if ours = append(ours, keys...); keys.Overlap(read.keys) {
			e.proven[region] = true
		}
	}
	m := &judgedMethod{authMethod: read, trust: trustsOnlyOurs}
	switch {
	case oneNomad:
	case read.keysErr != nil:
		m.trust, m.doubt = trustUnknown, fmt.Sprintf("the keys of auth method %q cannot be checked: %v", read.name, read.keysErr)
	case !read.keys.Overlap(ours):
		m.trust, m.doubt = trustsNone, fmt.Sprintf("auth method %q trusts none of this Nomad's keys", read.name)
	case len(read.keys.Without(ours)) > 0:
		// A copy keeps the keys that Nomad has retired since. A URL does not.
		if m.trust = trustsOthersToo; read.keysURL != "" {
			m.doubt = fmt.Sprintf("auth method %q also trusts keys that are not this Nomad's", read.name)
		}
	}
	return m
}

func (e *evidence) checkPair(methods []*judgedMethod, tokens []consul.Token) error {
	var chosen, against int
	var doubts, trusting []string
	for _, method := range methods {
		switch {
		case !method.chosen && method.trustsUs():
			trusting = append(trusting, "--auth-method "+method.name)
		case method.chosen:
			chosen, doubts = chosen+1, append(doubts, method.doubt)
			if method.trust == trustsNone {
				against++
			}
		}
	}
	switch {
	case against > 0 && against == chosen && len(trusting) > 0:
		return fmt.Errorf("%w: %s; if this is the right Nomad, give its own auth methods: %s", errUnpaired, strings.Join(doubts, "; "), strings.Join(trusting, " "))
	case len(e.proven) > 0:
		return nil
	// Anyone who can log in can write a stamp, so this proof allows removing
	// only the stamped tokens themselves.
	case against == 0 && slices.ContainsFunc(tokens, e.namesThisCluster):
		return nil
	}
	next := "start a job that has a Consul service, or run reap where it can fetch the auth method's keys"
	switch {
	case chosen == 0:
		doubts = []string{"Consul has neither of the default auth methods"}
		next = "give --auth-method the name that it logs in with, or make its auth method with `consulhook bootstrap`"
	case against > 0:
		next = "its logins fail too: run `consulhook doctor`"
	}
	return fmt.Errorf("%w: %s; and the catalog has no instance of this Nomad's allocations; if this is the right Nomad, %s", errUnpaired, strings.Join(doubts, "; "), next)
}

func (e *evidence) namesThisCluster(token consul.Token) bool {
	_, known := e.allocs[token.Stamp.AllocID]
	return known || e.hasKey(token.Stamp.KeyID) || e.hasNode(token.Stamp.NodeID)
}

func (m *judgedMethod) warning(soleCluster bool) string {
	switch {
	case !m.chosen && m.trustsUs():
		return fmt.Sprintf("auth method %q trusts this Nomad too, but its tokens are not examined; add it with --auth-method", m.name)
	case soleCluster && m.doubt != "" && m.chosen:
		return "--sole-cluster does not apply to instances or to this method's tokens, since " + m.doubt
	case soleCluster && m.doubt != "":
		return "--sole-cluster does not apply to instances, since " + m.doubt
	case m.chosen && m.trust == trustsNone:
		return m.doubt + ", so most of its tokens cannot be judged"
	case soleCluster && m.trust == trustsOthersToo:
		return fmt.Sprintf("auth method %q also holds keys that this Nomad does not have; with --sole-cluster, reap assumes that this Nomad has retired them", m.name)
	}
	return ""
}

// rivals records the allocations and services for which another Nomad cluster
// may hold a token. Such a token can only prevent an instance's removal, so a
// false stamp does no harm.
type rivals struct{ allocIDs, names map[string]bool }

// noteRivals takes the tokens of every auth method in [pairing.notOnlyOurs].
func (e *evidence) noteRivals(tokens []consul.Token) {
	e.rivals = rivals{map[string]bool{}, map[string]bool{}}
	for _, token := range tokens {
		switch {
		case e.namesThisCluster(token):
		case token.Stamp.AllocID != "":
			e.rivals.allocIDs[token.Stamp.AllocID] = true
		default:
			e.rivals.names[strings.ToLower(token.Stamp.RequestedBy)] = true
		}
	}
}

// notOnlyOurs returns the auth methods that another Nomad cluster may log in with.
func (p pairing) notOnlyOurs() (names []string) {
	for name, method := range p.methods {
		if method.trust != trustsOnlyOurs {
			names = append(names, name)
		}
	}
	return names
}

func (r rivals) mayHold(instance consul.Instance) bool {
	name := strings.ToLower(servicePrefix + instance.Service)
	return r.allocIDs[instance.AllocID] || r.names[name] || r.names[strings.TrimSuffix(name, "-sidecar-proxy")]
}
