package proxy

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/services"
	"github.com/consulhook/consulhook/internal/transport"
	"github.com/consulhook/consulhook/widmgr"
)

// An allocation that ran before the proxy came, or whose file in the ledger was lost, is adopted.
// Its tasks' tokens are in their secrets folders. Its services' tokens and registrations are only
// in Nomad's memory. But if the agent's list of services lacks an instance, Nomad registers it again,
// unchanged and with its saved token. So the proxy leaves each such instance out until Nomad has done that.
const (
	servicesPath = "/v1/agent/services"
	// searchEvery spares Nomad's health polls, which ask for that list twice a second.
	searchEvery = 10 * time.Second
	// syncEvery is how often Nomad compares that list with its own, and hideFor how long it is given to act.
	syncEvery = 30 * time.Second
	hideFor   = 3 * syncEvery
	adoptWait = 5 * time.Second
)

// adoption is how far the adoption of one allocation has come.
type adoption struct {
	mu     sync.Mutex
	hidden map[consultoken.Key]hiding
	// results has an element for each workload that is not to be tried again. It is nil if that was adopted.
	results map[consultoken.Key]error
}

// hiding says how long Nomad has had to register an instance again, and when it last missed it.
type hiding struct {
	total time.Duration
	last  time.Time
}

func (a *adoption) finish(key consultoken.Key, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.results == nil {
		a.results = map[consultoken.Key]error{}
	}
	a.results[key] = err
}

func (a *adoption) isFinished(key consultoken.Key) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, finished := a.results[key]
	return finished
}

// failures says what could not be adopted, and why.
func (a *adoption) failures() (failures []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for key, err := range a.results {
		if err != nil {
			failures = append(failures, fmt.Sprintf("%s: %v", key, err))
		}
	}
	slices.Sort(failures)
	return failures
}

func isIssued(status consultoken.Status, key consultoken.Key) bool {
	return slices.ContainsFunc(status.Tokens, func(token consultoken.TokenStatus) bool { return token.Key == key && token.Issued })
}

func (a *allocation) adoptTasks(known *identities, status consultoken.Status) {
	for _, login := range known.logins {
		if login.Kind != widmgr.KindTask || isIssued(status, login.Key()) || a.isFinished(login.Key()) {
			continue
		}
		// A task that has yet to start has no file.
		if secret, err := a.proxy.options.Nomad.TaskToken(a.ID, login.Task); err == nil {
			a.adopt(a.proxy.closing, login.Key(), secret)
		} else if !errors.Is(err, fs.ErrNotExist) {
			a.giveUp(login.Key(), err)
		}
	}
}

func (a *allocation) adopt(ctx context.Context, key consultoken.Key, secret redact.Secret) {
	ctx, cancel := context.WithTimeout(ctx, adoptWait)
	defer cancel()
	switch err := a.proxy.tokens.Adopt(ctx, a.ID, key, secret); {
	case err == nil:
		a.finish(key, nil)
	case consultoken.Classify(err) == consultoken.CauseTokenNotFound:
		a.giveUp(key, errors.New("its token was deleted, or has expired"))
	case !consultoken.Classify(err).Temporary():
		a.giveUp(key, err)
	default:
		// Nomad has done its part, so it gets its time again.
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.hidden, key)
	}
}

func (a *allocation) giveUp(key consultoken.Key, err error) {
	a.proxy.log.Warn("could not adopt a running workload; `nomad alloc stop` replaces its allocation", "alloc_id", a.ID, "workload", key.String(), "error", err)
	a.finish(key, err)
}

// unrecorded returns the login of a running allocation's instance whose registration the ledger lacks.
func (a *allocation) unrecorded(instance string, status consultoken.Status) (hooks.Login, bool) {
	if known := a.identities.Load(); known != nil && status.Started && !slices.Contains(status.Instances, instance) {
		for _, login := range known.logins {
			if login.Instance == instance {
				return login.Login, true
			}
		}
	}
	return hooks.Login{}, false
}

// Registering implements [transport.Guard].
func (g guard) Registering(ctx context.Context, allocID, instance string, shown redact.Secret) {
	a := g.find(allocID)
	if a == nil {
		return
	}
	holder, known := g.tokens.Resolve(shown)
	a.mu.Lock()
	hasHidden := a.hidden != nil
	a.mu.Unlock()
	if known && !hasHidden || g.IsNodeToken(shown) {
		return
	}
	status, _ := g.tokens.Status(allocID)
	switch login, ok := a.unrecorded(instance, status); {
	case !ok || a.isFinished(login.Key()):
	case !known && !isIssued(status, login.Key()):
		a.adopt(ctx, login.Key(), shown)
	case holder.Token == nil:
		a.giveUp(login.Key(), errors.New("Nomad registers it with a token that is dead, or is not its own"))
	}
}

// hides reports whether to leave an instance out of the agent's list.
func (a *allocation) hides(instance string, status consultoken.Status) bool {
	login, ok := a.unrecorded(instance, status)
	if !ok || a.isFinished(login.Key()) {
		return false
	}
	a.mu.Lock()
	if a.hidden == nil {
		a.hidden = map[consultoken.Key]hiding{}
	}
	h, seen := a.hidden[login.Key()]
	if seen {
		// A longer gap means that Nomad was down.
		h.total += min(time.Since(h.last), syncEvery)
	}
	a.hidden[login.Key()] = hiding{h.total, time.Now()}
	late := h.total > hideFor
	a.mu.Unlock()
	if late {
		a.giveUp(login.Key(), errors.New("Nomad did not register it again"))
	}
	return !late
}

// adopter looks for what there is to adopt whenever Nomad lists the agent's services,
// since only that shows that Nomad is behind the proxy.
type adopter struct {
	*Proxy
	next http.RoundTripper
}

func (d adopter) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Path != servicesPath || r.URL.Query().Get("filter") != "" || !d.options.Upstream.IsNodeToken(transport.RequestToken(r)) {
		return d.next.RoundTrip(r)
	}
	due := d.searches.Allow()
	if due {
		d.followFolders()
	}
	if !due && !d.adopting.Load() {
		return d.next.RoundTrip(r)
	}
	return transport.Rewrite(d.next, r, d.hideUnrecorded)
}

func (p *Proxy) followFolders() {
	ids := p.options.Nomad.Folders()
	p.mu.Lock()
	maps.DeleteFunc(p.finished, func(id string, _ bool) bool { return !slices.Contains(ids, id) })
	ids = slices.DeleteFunc(ids, func(id string) bool { return p.finished[id] })
	p.mu.Unlock()
	for _, id := range ids {
		p.follow(id)
	}
}

func (p *Proxy) hideUnrecorded(list []byte) []byte {
	var instances map[string]json.RawMessage
	if json.Unmarshal(list, &instances) != nil {
		return list
	}
	count, unread, statuses := len(instances), false, map[*allocation]consultoken.Status{}
	maps.DeleteFunc(instances, func(instance string, _ json.RawMessage) bool {
		allocID, _ := services.AllocationOf(instance)
		a := p.find(allocID)
		if a == nil {
			return false
		}
		if _, known := statuses[a]; !known {
			statuses[a], _ = p.tokens.Status(allocID)
		}
		unread = unread || a.identities.Load() == nil
		return a.hides(instance, statuses[a])
	})
	// Nomad's sync cannot be told from its health polls, so each list is changed until the work is done.
	p.adopting.Store(unread || len(instances) < count)
	if changed, err := json.Marshal(instances); err == nil && len(instances) < count {
		return changed
	}
	return list
}
