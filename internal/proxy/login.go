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
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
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
	body, err := consultoken.ReadBody(r)
	if errors.Is(err, consultoken.ErrBodyTooLarge) {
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
		p.hintAtChange(l.claims.AllocID)
	case errors.Is(err, errNotOurs):
		p.forward.ServeHTTP(w, r)
	case err != nil:
		http.Error(w, "consulhook: "+err.Error(), statusOf(err))
		p.hintAtChange(l.claims.AllocID)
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
	l.partition, l.fromNode = query.Get("partition"), p.options.Upstream.IsNodeToken(consultoken.RequestToken(r))
	l.claims, ok = widmgr.NewJWT(l.BearerToken).UnverifiedClaims()
	return l, ok && uuid.Validate(l.claims.AllocID) == nil
}

// hooksToken returns the token that the hook holds for the login's identity. Its error may be a [*fallback].
func (p *Proxy) hooksToken(ctx context.Context, l login) (none consultoken.Token, err error) {
	id := l.claims.AllocID
	if a := p.find(id); a != nil && a.gaveUp.Load() != nil {
		return none, a.gaveUp.Load()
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
	a, err := p.ownAllocation(ctx, id)
	if err != nil {
		return none, err
	}
	granted, err := a.view.Load().grantFor(l, p.options.Consul)
	if err != nil {
		return none, err
	}
	// Stock Nomad can have signed another name than the service will have.
	if cmp.Or(l.claims.Service, l.claims.Task) == granted.Name && !p.tokens.Started(id) {
		a.signer.presented.Store(&widmgr.Identity{Handle: granted.Handle, JWT: widmgr.NewJWT(l.BearerToken), Expiration: l.claims.Expiry.Time()})
	}
	return a.lend(ctx, granted.Key())
}

// ownAllocation returns an allocation that is on this node, with a view of it.
func (p *Proxy) ownAllocation(ctx context.Context, id string) (*allocation, error) {
	if a := p.find(id); a != nil && a.view.Load() != nil {
		return a, nil
	}
	ctx, cancel := context.WithTimeout(ctx, p.options.nomadWait())
	defer cancel()
	var alloc *nomadapi.Allocation
	var node *nomadapi.Node
	err := askNomad(ctx, func() (err error) {
		var reading errgroup.Group
		reading.Go(func() (err error) {
			node, err = p.options.Nomad.Node(ctx)
			return err
		})
		alloc, err = p.options.Nomad.Allocation(ctx, id, 0)
		return cmp.Or(err, reading.Wait())
	})
	switch {
	case err != nil:
		return nil, fallBack(nomadUnreadable, err)
	case alloc.NodeID != node.ID:
		return nil, errNotOurs
	case p.options.Nomad.HasEnded(alloc):
		return nil, fmt.Errorf("no Consul token for allocation %s: %w", id, errEnded)
	}
	a := p.follow(id)
	return a, a.learn(alloc, node)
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
