package proxy

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

// nomadRetry is how long errors from Nomad are retried before a login falls back.
const nomadRetry = 2 * time.Second

func askNomad(ctx context.Context, ask func() error) error {
	return request.Retry{For: nomadRetry}.Do(ctx, nomad.Classify, ask)
}

// reason is why the hook did not serve a request. Its values are metric labels.
type reason string

const (
	nomadUnreadable     reason = "nomad-unreadable"
	signingFailed       reason = "signing-failed"
	noSuchLogin         reason = "no-such-login"
	otherAuthMethod     reason = "other-auth-method"
	loginRefused        reason = "login-refused"
	jwtOutOfDate        reason = "jwt-out-of-date"
	ledgerUnwritable    reason = "ledger-unwritable"
	registrationRefused reason = "registration-refused"
)

var reasons = []reason{nomadUnreadable, signingFailed, noSuchLogin, otherAuthMethod, loginRefused, jwtOutOfDate, ledgerUnwritable, registrationRefused}

// fallback is the error of a login that the hook cannot serve, though Consul might accept it.
type fallback struct {
	reason reason
	error
	// warn logs once for all of an allocation's logins that share this fallback.
	warn sync.Once
}

func fallBack(why reason, err error) *fallback { return &fallback{reason: why, error: err} }

// exchange does what stock Nomad would: one login, with the JWT that the caller
// presented. But the token is stamped and recorded, so it cannot be left behind.
func (p *Proxy) exchange(ctx context.Context, l login, why *fallback) (consultoken.Token, error) {
	id := l.claims.AllocID
	why.warn.Do(func() {
		p.log.Warn("passing Nomad's own login on; its token will not be replaced if it expires or is deleted",
			"alloc_id", id, "reason", why.reason, "error", why.error)
	})
	// A node that has no ID yet has no allocation either, and a stamp without one is still sound.
	nodeID, _ := p.options.Nomad.NodeID()
	token, err := p.tokens.Exchange(ctx, id, l.spec(nodeID), redact.NewSecret(l.BearerToken))
	if consultoken.Classify(err) == consultoken.CauseLedger {
		p.metrics.fellBack(ledgerUnwritable)
		return token, errNotOurs
	}
	p.metrics.fellBack(why.reason)
	switch {
	case err == nil:
		a := p.follow(id)
		if status, _ := p.tokens.Status(id); why.reason == nomadUnreadable && !status.Started {
			// Its other logins need not wait for Nomad again.
			a.fallback.CompareAndSwap(nil, why)
		}
	case why.reason == noSuchLogin:
		err = fmt.Errorf("%w; %w", why.error, err)
	}
	return token, err
}

// spec describes the token that the login asks for, from its JWT alone.
func (l login) spec(nodeID string) consultoken.Spec {
	// The subject is region:namespace:job:group:workload:identity.
	subject := strings.Split(l.claims.Subject, ":")
	name := cmp.Or(l.claims.Service, l.claims.Task)
	return consultoken.Spec{
		Key: consultoken.Key{
			Cluster: consultoken.DefaultCluster, Service: l.claims.Service != "", Task: l.claims.Task,
			Identity: subject[len(subject)-1], Workload: name, Name: name,
		},
		AuthMethod: l.AuthMethod, Partition: l.partition,
		Stamp: consultoken.Stamp{AllocID: l.claims.AllocID, NodeID: nodeID, JobID: l.claims.JobID, Namespace: l.claims.Namespace, Region: subject[0]},
	}
}
