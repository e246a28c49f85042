package consultoken

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/internal/redact"
)

// A loan is a token's secret that was given to a Nomad client in the answer to
// a login. That client cannot be given a replacement, so the transport
// recognizes the secret for as long as the allocation runs.
type loan struct {
	ledger.Loan
	allocID string
	ended   bool
	// current is the secret to send in its place, if there is one.
	current redact.Secret
}

// Lend returns the current token of a key, for a host that can hand Nomad a
// token only once. Until the allocation ends, the transport puts the token's
// replacement in its place, across restarts too.
//
// It waits for the token until ctx ends, but not for the rest of a start. If the
// start then fails, the token stays, as one from [Manager.Exchange] does.
func (m *Manager) Lend(ctx context.Context, allocID string, key Key) (token Token, err error) {
	err = m.await(ctx, allocID, func(o *owner) bool {
		current := o.current()
		e := current[key]
		// A token from before a restart may be dead, unless Consul has confirmed it since.
		if e == nil || !o.running && e.checkAt.IsZero() {
			return false
		}
		token, e.lent = *e.Token, true
		// Nomad asks for the others next, so one write serves them all.
		if _, recorded := o.loans[digest(e.Secret)]; !recorded {
			for _, e := range current {
				o.lend(e)
			}
			o.saveAllocation()
		}
		return true
	})
	if err != nil {
		return token, fmt.Errorf("allocation %s has no token for %s: %w", allocID, key, err)
	}
	return token, nil
}

// Exchange logs in once with a JWT that a caller presented, and lends the token
// as [Manager.Lend] does. The token gets a [Stamp] and is recorded, and is
// logged out when the allocation ends. It is not replaced, and never stands in
// for another.
func (m *Manager) Exchange(ctx context.Context, allocID string, spec Spec, jwt redact.Secret) (Token, error) {
	var attempt task
	var token Token
	var failure error
	e := &entry{Token: &Token{Spec: spec}, stage: adopted}
	err := m.do(allocID, func(o *owner) {
		o.login(ctx, &attempt, e, func(ctx context.Context, client *Client) (Token, error) { return client.login(ctx, spec, jwt) })
	})
	if err == nil {
		err = m.await(ctx, allocID, func(o *owner) bool {
			switch {
			case attempt.busy || e.stage == adopted && attempt.err == nil && !e.recorded:
				return false
			case attempt.err != nil:
				failure = attempt.err
			case e.stage != adopted:
				failure = WithCause(CauseLedger, errors.New("the token could not be recorded"))
			case !o.endedAt.IsZero():
				release{e}.perform(o)
				failure = errors.New("the allocation has ended")
			default:
				token = *e.Token
				o.lend(e)
				o.saveAllocation()
				o.report(EventLogin, e, nil)
			}
			return true
		})
	}
	if err := cmp.Or(err, failure); err != nil {
		return Token{}, spec.loginError(err)
	}
	return token, nil
}

// Borrower returns the allocation that a secret was lent to.
func (m *Manager) Borrower(secret redact.Secret) (allocID string, ok bool) {
	l, ok := m.loanOf(secret)
	return l.allocID, ok
}

// Loans counts the secrets that were lent to an allocation.
func (m *Manager) Loans(allocID string) int { return len(m.summaryOf(allocID).loans) }

func (m *Manager) loanOf(secret redact.Secret) (loan, bool) {
	digest := digest(secret)
	for _, sum := range m.summaries {
		if l, ok := sum.loans[digest]; ok {
			return l, true
		}
	}
	return loan{}, false
}

func digest(s redact.Secret) string {
	sum := sha256.Sum256([]byte(s.Reveal()))
	return hex.EncodeToString(sum[:])
}

func (s *state) lend(e *entry) {
	s.loans[digest(e.Secret)] = ledger.Loan{Cluster: e.Spec.Cluster, Workload: workloadOf(e.Spec.Key), Namespace: e.Namespace, Adopted: e.stage == adopted}
}

func (s *state) currentLoans() map[string]loan {
	if len(s.loans) == 0 {
		return nil
	}
	current, services := s.current(), s.serviceTokens()
	loans := make(map[string]loan, len(s.loans))
	for digest, record := range s.loans {
		l := loan{Loan: record, allocID: s.allocID, ended: !s.endedAt.IsZero()}
		e := current[keyOf(l.Cluster, l.Workload)]
		if e == nil && l.Service {
			// Nomad uses one token for all services of a name, and that one's service was dropped.
			e = services.of(instanceKey{cluster: l.Cluster}, l.Name)
		}
		if e != nil && !l.Adopted && e.Namespace == l.Namespace {
			l.current = e.Secret
		}
		loans[digest] = l
	}
	return loans
}

// checkSoon is for a token that Consul has just refused. The short wait joins many such calls into one check.
func (m *Manager) checkSoon(allocID string, secret redact.Secret) {
	m.post(allocID, func(o *owner) {
		soon := time.Now().Add(time.Second)
		for _, e := range o.tokens {
			if e.Secret.Reveal() == secret.Reveal() && e.checkAt.After(soon) {
				e.checkAt = soon
			}
		}
	})
}
