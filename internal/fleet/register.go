package fleet

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
)

const (
	// lookEvery is how often the proxy is asked for its problems.
	lookEvery = time.Second
	// reportEvery is how often the agent hears from a proxy that has nothing new to say.
	reportEvery = checkTTL / 3
	retryEvery  = 2 * time.Second
	// requestWait keeps a read from hung servers from using up the check's TTL.
	requestWait = 5 * time.Second
	// maxProblems is in bytes. It is the limit that Consul puts on a check's output.
	maxProblems = 4096
)

// Proxy is what a proxy tells Consul about itself.
type Proxy struct {
	// Consul is the local agent, with the node's token.
	Consul *api.Config
	// Token returns that token, which can be rotated.
	Token func() redact.Secret
	// NodeID returns the ID of the Nomad client. It fails until Nomad has first started.
	NodeID   func() (string, error)
	Problems func() []string
	// Used reports whether Nomad is known to call the proxy.
	Used    func() bool
	Version string
	// Address, GRPCAddress and MetricsAddress are where the proxy listens. The last two may be empty.
	Address, GRPCAddress, MetricsAddress string
	Logger                               hclog.Logger
}

// Register keeps the proxy's entry up to date in the background, until stop is
// called. The entry outlives the proxy, so that a restart goes unnoticed and a
// proxy that stays away shows as unhealthy. For the same reason, the problems of
// a proxy that is stopping, which the end of running says, are not reported.
func Register(running context.Context, proxy Proxy) (stop func(), err error) {
	client, err := consulhttp.New(proxy.Consul, 1)
	if err != nil {
		return nil, err
	}
	r := &reporter{proxy: proxy, client: client}
	ctx, cancel := context.WithCancel(context.WithoutCancel(running))
	var done sync.WaitGroup
	done.Go(func() { r.run(ctx, running) })
	return func() {
		cancel()
		done.Wait()
		client.Close()
	}, nil
}

type reporter struct {
	proxy  Proxy
	client *consulhttp.Client
	// want is the entry as it should be, and sent as the agent last accepted it.
	want, sent entry
}

func (r *reporter) run(ctx, running context.Context) {
	warn := rate.Sometimes{Interval: 10 * time.Minute}
	var due time.Time
	var token redact.Secret
	for {
		status, used := r.want.status(), r.want.used
		r.want.used = r.proxy.Used()
		if problems := r.proxy.Problems(); running.Err() == nil {
			r.want.problems = asLines(problems)
		}
		// Other words for the same status can wait, since each change is a write to Consul's servers.
		// A new token cannot, since the old one is about to be deleted.
		if r.want.status() != status || r.want.used != used || r.proxy.Token() != token || !time.Now().Before(due) {
			token = r.proxy.Token()
			err := r.report(ctx)
			due = time.Now().Add(reportEvery)
			if errors.Is(err, errNoNodeID) || consultoken.Classify(err).Temporary() {
				due = time.Now().Add(retryEvery)
			}
			// Before Nomad's first start there is no node to report on.
			if err != nil && !errors.Is(err, errNoNodeID) && ctx.Err() == nil {
				warn.Do(func() {
					r.proxy.Logger.Warn("cannot report to Consul, so `consulhook status --all` will not show this node as healthy", "error", err)
				})
			}
		}
		if request.Sleep(ctx, lookEvery) != nil {
			return
		}
	}
}

func asLines(problems []string) string {
	lines := make([]string, len(problems))
	for i, problem := range problems {
		lines[i] = strings.Join(strings.Fields(problem), " ")
	}
	text := strings.Join(lines, "\n")
	return strings.ToValidUTF8(text[:min(len(text), maxProblems)], "")
}

var errNoNodeID = errors.New("the Nomad client has no ID yet")

// report renews the check, which stays within the agent, and registers only if
// something has changed. So an idle proxy causes no write on Consul's servers.
func (r *reporter) report(ctx context.Context) error {
	if id, err := r.proxy.NodeID(); err == nil && id != "" {
		r.want.nodeID = id
	} else if r.want.nodeID == "" {
		return errNoNodeID
	}
	// This comes first, since a registration keeps the status that the agent has.
	renewErr := r.do(ctx, func(ctx context.Context, client *api.Client) error {
		return client.Agent().UpdateTTLOpts(checkID(r.want.nodeID), r.want.problems, r.want.status(), new(api.QueryOptions).WithContext(ctx))
	})
	// The token can be rotated at any time, and only Consul knows its accessor.
	err := r.do(ctx, func(ctx context.Context, client *api.Client) error {
		token, _, err := client.ACL().TokenReadSelf((&api.QueryOptions{AllowStale: true}).WithContext(ctx))
		if err == nil {
			r.want.accessor = token.AccessorID
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("reading the node's token: %w", err)
	}
	if renewErr == nil && r.want == r.sent {
		return nil
	}
	err = r.do(ctx, func(ctx context.Context, client *api.Client) error {
		return client.Agent().ServiceRegisterOpts(r.want.registration(r.proxy), api.ServiceRegisterOpts{}.WithContext(ctx))
	})
	if err != nil {
		return fmt.Errorf("registering the service %s: %w", Service, err)
	}
	r.sent = r.want
	return nil
}

func (r *reporter) do(ctx context.Context, call func(context.Context, *api.Client) error) error {
	ctx, cancel := context.WithTimeout(ctx, requestWait)
	defer cancel()
	return r.client.Do(ctx, call)
}
