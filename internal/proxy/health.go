package proxy

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/follow"
	"github.com/consulhook/consulhook/internal/nodestatus"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/widmgr"
)

const (
	// signingStuckAfter outlasts an election among Nomad's servers.
	signingStuckAfter = 15 * time.Second
	signingProbeEvery = 5 * time.Second
	// nomadStuckAfter outlasts a restart of the Nomad client.
	nomadStuckAfter = time.Minute
)

// Problems says what keeps the proxy from doing its job, in one sentence each.
func (p *Proxy) Problems() []string {
	problems := append([]string{}, p.options.Problems()...)
	if failure := p.signing.Load(); failure != nil && time.Since(failure.Since) > signingStuckAfter {
		problems = append(problems, fmt.Sprintf("Nomad does not sign identities, so no token can be replaced: %v", failure.Err))
	}
	for _, a := range p.followed() {
		if failure := a.Failure(); failure != nil && time.Since(failure.Since) > nomadStuckAfter {
			problems = append(problems, fmt.Sprintf("Nomad cannot be read, so no allocation is adopted or cleaned up: %v", failure.Err))
			break
		}
	}
	if _, err := p.options.Nomad.NodeID(); err != nil && p.Used() {
		problems = append(problems, fmt.Sprintf("the Nomad client's files cannot be read, so no allocation is looked after: %v", err))
	}
	if p.callers.onlyStrangers() {
		problems = append(problems, "Nomad seems to call with another token than the proxy's; put the token from Nomad's consul block in CONSUL_HTTP_TOKEN_FILE or CONSUL_HTTP_TOKEN")
	}
	statuses := p.tokens.Statuses()
	problems = append(problems, p.firstTokenProblem(statuses)...)
	return append(problems, nodestatus.Problems(statuses, p.tokens.CheckLedger(), 2*p.options.Budget)...)
}

// firstTokenProblem names a token that will cut its workload off, or a fallback that comes from a wrong setting and so will recur.
func (p *Proxy) firstTokenProblem(statuses []consultoken.Status) []string {
	for _, status := range statuses {
		for _, token := range status.Tokens {
			if since := token.UpkeepFailsSince; !since.IsZero() && time.Since(since) > p.options.Budget {
				return []string{fmt.Sprintf("the token of %s in allocation %s cannot be replaced: %v", token.Key, status.ID, token.Err)}
			}
			if !token.Fallback || !token.Live && token.State != consultoken.StateExpired {
				continue
			}
			if err := checkAuthMethod(token.AuthMethod, token.Key.Service, p.options.Consul); err != nil {
				return []string{fmt.Sprintf("the proxy cannot look after the tokens of allocation %s: %v", status.ID, err)}
			}
			if !token.Expires.IsZero() {
				return []string{fmt.Sprintf("the token of %s expires and cannot be replaced, since its login fell back; run `nomad alloc stop %s`", token.Key, status.ID)}
			}
		}
	}
	return nil
}

// Report describes the node, for `consulhook status`.
func (p *Proxy) Report() nodestatus.Report {
	notAdopted := map[string][]string{}
	for _, a := range p.followed() {
		notAdopted[a.ID] = a.failures()
	}
	report := nodestatus.New(p.tokens.Statuses(), notAdopted)
	report.Running, report.Version, report.Problems = true, p.options.Version, p.Problems()
	return report
}

func (p *Proxy) followed() []*allocation {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.allocations))
}

// noteSigning keeps track of whether signing works. After a failure it repeats the request
// until that does, since the next start or replacement may be hours away.
func (p *Proxy) noteSigning(err error, probe widmgr.Signer, req widmgr.Request) {
	if reachedServers(err) {
		p.signing.Store(nil)
		return
	}
	failure := &follow.Failure{Since: time.Now(), Err: err}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closing.Err() != nil || !p.signing.CompareAndSwap(nil, failure) {
		return
	}
	p.running.Go(func() {
		for request.Sleep(p.closing, signingProbeEvery) == nil && p.signing.Load() == failure {
			var next *follow.Failure
			if _, err := p.sign(p.closing, probe, req); !reachedServers(err) {
				next = &follow.Failure{Since: failure.Since, Err: err}
			}
			if !p.signing.CompareAndSwap(failure, next) || next == nil {
				return
			}
			failure = next
		}
	})
}
