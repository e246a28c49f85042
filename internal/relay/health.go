package relay

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/reload"
	"github.com/consulhook/consulhook/internal/transport"
)

const (
	// checkEvery is how often Consul is asked about the node's token, and recheckEvery how often while that fails.
	checkEvery   = 10 * time.Second
	recheckEvery = 2 * time.Second
	// refusalsToForget ends the checks of an earlier token. One refusal is not
	// enough, since a server that has just restarted refuses live tokens too.
	refusalsToForget = 12
)

// health knows whether Consul answers, and which of the node's tokens it accepts.
type health struct {
	to     *upstream
	files  *reload.Watcher
	client *consulhttp.Client
	// found is nil until checked is closed.
	found   atomic.Pointer[findings]
	checked chan struct{}
	// earlierShown says that a caller has shown an earlier token since the last check.
	earlierShown atomic.Bool
}

// findings are the result of one check.
type findings struct {
	at    time.Time
	token redact.Secret
	// problem is empty if Consul accepted the token. outage says that the problem is Consul's.
	problem string
	outage  bool
	// refusals counts, for each secret, the checks in a row at which Consul did not know it.
	refusals map[string]int
}

func newHealth(to *upstream, files *reload.Watcher) (*health, error) {
	// Without the transport that puts in the current token, since it asks about the earlier ones too.
	config := to.ConsulConfig()
	config.HttpClient = &http.Client{Transport: to.transport}
	client, err := consulhttp.New(config, 1)
	return &health{to: to, files: files, client: client, checked: make(chan struct{})}, err
}

func (h *health) run(ctx context.Context) {
	firstDone := sync.OnceFunc(func() { close(h.checked) })
	tick := time.NewTicker(recheckEvery / 4)
	defer tick.Stop()
	for last := new(findings); ; {
		if h.due(last) {
			h.earlierShown.Store(false)
			now := h.check(ctx, last)
			if ctx.Err() != nil {
				return
			}
			h.logChange(last, now)
			h.found.Store(now)
			firstDone()
			last = now
		}
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

func (h *health) due(last *findings) bool {
	wait := checkEvery
	if last.problem != "" || h.earlierShown.Load() {
		wait = recheckEvery
	}
	return time.Since(last.at) >= wait || last.token.Reveal() != h.to.consul.Token().Reveal()
}

func (h *health) logChange(last, now *findings) {
	switch {
	case now.problem != "" && (last.problem == "" || last.outage != now.outage):
		h.to.log.Warn(now.problem)
	case now.problem == "" && last.problem != "":
		h.to.log.Info("Consul answers, and accepts the node's token")
	}
}

func (h *health) check(ctx context.Context, last *findings) *findings {
	tokens := h.to.consul.Tokens()
	now := &findings{token: tokens[0], refusals: map[string]int{}}
	for i, token := range tokens {
		refusals := last.refusals[token.Reveal()]
		if i == 0 || refusals < refusalsToForget && !now.outage {
			err := h.readSelf(ctx, token)
			if err == nil {
				refusals = 0
			} else if consultoken.Classify(err) == consultoken.CauseTokenNotFound {
				refusals++
			}
			if i == 0 {
				now.problem, now.outage = h.describe(err)
			}
		}
		now.refusals[token.Reveal()] = refusals
	}
	now.at = time.Now()
	return now
}

// readSelf asks any server, to spare the leader. Only the leader's word counts against a token.
func (h *health) readSelf(ctx context.Context, token redact.Secret) (err error) {
	for _, stale := range []bool{true, false} {
		var meta *api.QueryMeta
		limited, cancel := context.WithTimeout(ctx, stockTimeout)
		err = h.client.Do(limited, func(ctx context.Context, client *api.Client) (err error) {
			_, meta, err = client.ACL().TokenReadSelf((&api.QueryOptions{Token: token.Reveal(), AllowStale: stale}).WithContext(ctx))
			return err
		}, token)
		cancel()
		if err == nil && meta.KnownLeader {
			return nil
		}
	}
	return err
}

func (h *health) describe(err error) (problem string, outage bool) {
	cause := consultoken.Classify(err)
	_, answered := errors.AsType[api.StatusError](err)
	dial, failed := errors.AsType[*net.OpError](err)
	switch {
	case err == nil:
		return "", false
	// With TLS 1.3, a refused certificate can look like any other hang-up.
	case cause == consultoken.CauseUnreachable && h.to.agent.url.Scheme == "https" && (!failed || dial.Op != "dial"):
		return fmt.Sprintf("Consul at %s hangs up on the proxy: %v; check that it accepts the certificate in CONSUL_CLIENT_CERT", h.to.agent, err), false
	case cause.Temporary():
		return fmt.Sprintf("Consul at %s is not available, which is no fault of the proxy: %v", h.to.agent, err), true
	case answered && cause != consultoken.CauseTLS:
		return fmt.Sprintf("Consul refuses the node's token: %v; put the token from Nomad's consul block in CONSUL_HTTP_TOKEN_FILE or CONSUL_HTTP_TOKEN", err), false
	}
	return fmt.Sprintf("the proxy cannot talk to Consul at %s: %v; %s", h.to.agent, err, cause.Explain()), false
}

// IsNodeToken reports whether a secret is the token in Nomad's consul block. During a
// rotation that may be an earlier one, so each counts for as long as Consul accepts it.
func (h *health) IsNodeToken(secret redact.Secret) bool {
	shown := secret.Reveal()
	for i, token := range h.to.consul.Tokens() {
		if shown == "" || subtle.ConstantTimeCompare([]byte(shown), []byte(token.Reveal())) != 1 {
			continue
		}
		if found := h.found.Load(); found != nil && found.refusals[shown] > 0 {
			return false
		}
		if i > 0 {
			h.earlierShown.Store(true)
		}
		return true
	}
	return false
}

// NodeToken returns the token that the node uses now.
func (h *health) NodeToken() redact.Secret { return h.to.consul.Token() }

func (h *health) fromNode(r *http.Request) bool { return h.IsNodeToken(transport.RequestToken(r)) }

// Problems says what keeps the relay from doing its job, in one sentence each.
func (h *health) Problems() []string {
	problems := h.files.Expired()
	if found := h.latest(); found.problem != "" {
		problems = append(problems, found.problem)
	}
	if h.to.traffic.stopping.Load() {
		problems = append(problems, "the proxy is stopping")
	}
	return problems
}

// latest waits a moment for the first check, so that a sound start shows no problem.
func (h *health) latest() *findings {
	select {
	case <-h.checked:
		return h.found.Load()
	case <-time.After(recheckEvery):
		return &findings{problem: fmt.Sprintf("Consul at %s has not answered yet", h.to.agent), outage: true}
	}
}

// Collectors returns the relay's metrics.
func (h *health) Collectors() []prometheus.Collector {
	const prefix = "consulhook_proxy_"
	return []prometheus.Collector{
		h.files.Collector(prefix),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + "consul_outage", Help: "1 while Consul is unreachable, hung or without a leader."}, func() float64 {
			if h.latest().outage {
				return 1
			}
			return 0
		}),
	}
}
