package proxy

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/follow"
	"github.com/consulhook/consulhook/internal/transport"
	"github.com/consulhook/consulhook/widmgr"
)

var (
	// errNotOurs sends a login to Consul as it came.
	errNotOurs = errors.New("the login is not for an allocation of this node")
	errEnded   = errors.New("the allocation has ended")
)

// login is a login that looks like one of Nomad's.
type login struct {
	api.ACLLoginParams
	// claims are the caller's word until the JWT is verified.
	claims    widmgr.Claims
	partition string
	// fromNode says that the caller showed the node's Consul token.
	fromNode bool
}

func (p *Proxy) serveLogin(w http.ResponseWriter, r *http.Request) {
	began := time.Now()
	body, err := transport.ReadBody(r)
	if errors.Is(err, transport.ErrBodyTooLarge) {
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
		return
	} else if err != nil {
		http.Error(w, "reading the request: "+err.Error(), http.StatusBadRequest)
		return
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	l, ok := p.nomadsLogin(r, body)
	if !ok {
		p.forward.ServeHTTP(w, r)
		return
	}

	token, err := p.hooksToken(r.Context(), l)
	confirmed := err == nil
	if reason, ok := errors.AsType[*fallback](err); ok && r.Context().Err() == nil {
		token, err = p.exchange(r.Context(), l, reason)
	}
	switch {
	case r.Context().Err() != nil:
		p.metrics.hangUps.Inc()
		p.log.Warn(`Nomad hung up on a login; raise the timeout in its consul block, as in consul { timeout = "2m" }`,
			"alloc_id", l.claims.AllocID, "after", time.Since(began).Round(100*time.Millisecond), "retry_for", p.options.Budget)
		p.hint(l.claims.AllocID)
	case errors.Is(err, errNotOurs):
		p.forward.ServeHTTP(w, r)
	case err != nil:
		http.Error(w, "consulhook: "+err.Error(), statusOf(err))
		p.hint(l.claims.AllocID)
	default:
		answer := &api.ACLToken{
			AccessorID: token.AccessorID, SecretID: token.Secret.Reveal(), AuthMethod: token.Spec.AuthMethod,
			Namespace: token.Namespace, Partition: token.Partition, Local: true,
		}
		if confirmed {
			p.unread.add(answer)
		}
		writeJSON(w, answer)
	}
}

// nomadsLogin tells Nomad's logins from a task's own, which have no stamp or a whole one.
func (p *Proxy) nomadsLogin(r *http.Request, body []byte) (l login, ok bool) {
	if json.Unmarshal(body, &l.ACLLoginParams) != nil || !strings.HasPrefix(l.Meta["requested_by"], "nomad_") || l.Meta["alloc_id"] != "" {
		return l, false
	}
	// The hook logs in where its own settings say, which may be somewhere else.
	query := r.URL.Query()
	if query.Get("dc") != "" || cmp.Or(query.Get("ns"), "default") != cmp.Or(p.options.Consul.Config.Namespace, "default") {
		return l, false
	}
	l.partition, l.fromNode = query.Get("partition"), p.options.Upstream.IsNodeToken(transport.RequestToken(r))
	l.claims, ok = widmgr.NewJWT(l.BearerToken).UnverifiedClaims()
	return l, ok && uuid.Validate(l.claims.AllocID) == nil
}

// hooksToken returns the token that the hook holds for the login's identity. Its error may be a [*fallback].
func (p *Proxy) hooksToken(ctx context.Context, l login) (none consultoken.Token, err error) {
	id := l.claims.AllocID
	if a := p.find(id); a != nil && a.fallback.Load() != nil {
		return none, a.fallback.Load()
	}
	if err := p.keys.verify(ctx, l.BearerToken); errors.Is(err, errNotSigned) {
		return none, errNotOurs
	} else if err != nil {
		return none, fallBack(nomadUnreadable, err)
	}
	if !l.fromNode {
		p.warnOfToken.Do(func() {
			p.log.Warn("a login did not show the proxy's Consul token; CONSUL_HTTP_TOKEN must be the token in Nomad's consul block, or some services will not get their own", "alloc_id", id)
		})
		if !inDate(l.claims, time.Now()) {
			return none, fallBack(jwtOutOfDate, errors.New("the JWT has expired, has no expiry, or is not valid yet"))
		}
	}
	a := p.find(id)
	status, _ := p.tokens.Status(id)
	// After a logout the allocation has probably ended, which the follower may not have seen yet.
	loggedOut := slices.ContainsFunc(status.Tokens, func(t consultoken.TokenStatus) bool {
		return t.State == consultoken.StateLoggedOut || t.State == consultoken.StateLogoutPending
	})
	if a == nil || a.identities.Load() == nil || loggedOut || !status.Started && !status.Starting && status.StartErr == nil {
		if a, err = p.read(ctx, id); err != nil {
			return none, err
		}
		status, _ = p.tokens.Status(id)
	}
	own, err := a.identities.Load().loginFor(l, p.options.Consul)
	if err != nil {
		return none, err
	}
	// Stock Nomad can have signed another name than the service will have.
	if cmp.Or(l.claims.Service, l.claims.Task) == own.Name && !status.Started {
		a.signer.presented.Store(&widmgr.Identity{Handle: own.Handle, JWT: widmgr.NewJWT(l.BearerToken), Expiration: l.claims.Expiry.Time()})
	}
	return a.token(ctx, own.Key(), status)
}

// read returns an allocation that is on this node and has not ended, as Nomad has it now.
func (p *Proxy) read(ctx context.Context, id string) (a *allocation, _ error) {
	ctx, cancel := context.WithTimeout(ctx, p.options.nomadWait())
	defer cancel()
	var seen follow.Sighting
	err := askNomad(ctx, func() error {
		a = p.follow(id)
		seen = a.Read(ctx)
		return seen.Err
	})
	switch {
	case err != nil:
		return nil, fallBack(nomadUnreadable, err)
	case seen.Phase == follow.Elsewhere:
		return nil, errNotOurs
	case seen.Phase == follow.Ended:
		return nil, fmt.Errorf("no Consul token for allocation %s: %w", id, errEnded)
	}
	return a, nil
}

// statusOf is Consul's own status where Consul refused the login.
func statusOf(err error) int {
	if answer, ok := errors.AsType[api.StatusError](err); ok {
		return answer.Code
	}
	if errors.Is(err, errEnded) {
		return http.StatusForbidden
	}
	return http.StatusBadGateway
}
