package hooks_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

var (
	logins  = testutil.Match{Path: "/v1/acl/login"}
	reads   = testutil.Match{Path: "/v1/acl/token/self"}
	logouts = testutil.Match{Path: "/v1/acl/logout"}
)

// once narrows a match to its first request.
func once(match testutil.Match) testutil.Match {
	match.Times = 1
	return match
}

func loginOf(name string) testutil.Match {
	return testutil.Match{Path: logins.Path, Contains: `"nomad_service_` + name + `"`}
}

// rig is a node whose hooks reach a real Consul through the fault proxy.
type rig struct {
	t testing.TB
	// consul is the node's agent. It is also the server, unless that is one of its own.
	consul *testutil.Consul
	server *testutil.Consul
	proxy  *testutil.Proxy
	signer *testutil.MockSigner
	host   *api.Node
	logs   *testutil.Buffer
	events *eventLog
	config hooks.Config
	node   *hooks.Node
}

type rigOptions struct {
	maxTokenTTL, budget, checkEvery time.Duration
	// clientAgent puts a client agent before the server. It remembers a token, or that it found none, for 5 s.
	clientAgent bool
}

func newRig(t testing.TB, options rigOptions) *rig {
	t.Helper()
	r := &rig{t: t, consul: testutil.StartConsul(t, testutil.ConsulOptions{}), signer: testutil.NewMockSigner(t), host: testutil.Node(), logs: &testutil.Buffer{}, events: &eventLog{}}
	if r.server = r.consul; options.clientAgent {
		r.consul = testutil.StartConsul(t, testutil.ConsulOptions{NodeName: "agent1", Join: r.server, Config: `acl { token_ttl = "5s" }`})
	}
	r.proxy = testutil.StartProxy(t, r.consul.Address)
	r.consul.Trust(t, testutil.Trust{PublicKey: r.signer.PublicKey(), MaxTokenTTL: options.maxTokenTTL})
	r.config = hooks.Config{
		Clusters:   map[string]hooks.Cluster{"default": {Config: r.proxy.Config(r.consul.NodeToken(t))}},
		LedgerPath: filepath.Join(t.TempDir(), "ledger.db"),
		Budget:     options.budget,
		CheckEvery: options.checkEvery,
		OnEvent:    r.events.add,
		Logger:     hclog.New(&hclog.LoggerOptions{Output: r.logs, Level: hclog.Trace}),
	}
	r.restart()
	t.Cleanup(func() {
		must.NoError(t, r.node.Close())
		if t.Failed() {
			t.Log(r.logs.String())
		}
	})
	return r
}

// restart opens the node again, with the rig's present config.
func (r *rig) restart() {
	r.t.Helper()
	if r.node != nil {
		must.NoError(r.t, r.node.Close())
	}
	node, err := hooks.Open(r.config)
	must.NoError(r.t, err)
	r.node = node
}

func (r *rig) drain() {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	must.NoError(r.t, r.node.Drain(ctx))
}

// eventLog holds what a node has told of itself.
type eventLog struct {
	mu  sync.Mutex
	all []consultoken.Event
}

func (l *eventLog) add(event consultoken.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all = append(l.all, event)
}

// eventFilter selects events.
type eventFilter func(consultoken.Event) bool

func succeeded(kind consultoken.EventKind) eventFilter {
	return func(event consultoken.Event) bool { return event.Kind == kind && event.Err == nil }
}

func failed(kind consultoken.EventKind) eventFilter {
	return func(event consultoken.Event) bool { return event.Kind == kind && event.Err != nil }
}

func (f eventFilter) of(token consultoken.Token) eventFilter {
	return func(event consultoken.Event) bool { return f(event) && event.AccessorID == token.AccessorID }
}

func (l *eventLog) that(filter eventFilter) []consultoken.Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.all), func(event consultoken.Event) bool { return !filter(event) })
}

// awaitEvent returns the first event that the filter selects.
func (r *rig) awaitEvent(filter eventFilter) consultoken.Event {
	r.t.Helper()
	testutil.Eventually(r.t, func() error {
		if len(r.events.that(filter)) == 0 {
			return errors.New("the event has not come")
		}
		return nil
	})
	return r.events.that(filter)[0]
}

func (r *rig) awaitRequests(match testutil.Match, count int) {
	r.t.Helper()
	testutil.Eventually(r.t, func() error {
		if got := len(r.proxy.Requests(match)); got < count {
			return fmt.Errorf("%d of %d requests have arrived", got, count)
		}
		return nil
	})
}

func awaitHits(t *testing.T, rule *testutil.Rule, count int) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if rule.Hits() < count {
			return fmt.Errorf("the fault has hit %d of %d requests", rule.Hits(), count)
		}
		return nil
	})
}

// shop wants the tokens "service web", "service app" and "task app".
func shop(moreServices ...string) *api.TaskGroup {
	return testutil.Group(testutil.Services(append([]string{"${NOMAD_GROUP_NAME}"}, moreServices...)...), testutil.Task("app", "${NOMAD_TASK_NAME}"))
}

var shopTokens = []string{"service app", "service web", "task app"}

// placed is an allocation on the rig's node.
type placed struct {
	*rig
	alloc *api.Allocation
}

// workload is an allocation whose hook the test calls itself.
type workload struct {
	*hooks.Hook
	placed

	mu        sync.Mutex
	published [][]consultoken.Token
	onPublish func([]consultoken.Token) error
}

func (r *rig) place(group *api.TaskGroup) *workload {
	r.t.Helper()
	return r.attach(testutil.Alloc(r.t, group))
}

// start places a group and has it run.
func (r *rig) start(group *api.TaskGroup) *workload {
	r.t.Helper()
	w := r.place(group)
	must.NoError(r.t, w.Prerun())
	return w
}

func (r *rig) attach(alloc *api.Allocation) *workload {
	r.t.Helper()
	must.NoError(r.t, r.signer.Admit(alloc))
	w := &workload{placed: placed{r, alloc}}
	var err error
	w.Hook, err = r.node.NewHook(hooks.HookConfig{Alloc: alloc, Node: r.host, Signer: r.signer, Publish: w.publish})
	must.NoError(r.t, err)
	r.t.Cleanup(w.Shutdown)
	return w
}

// restarted stops the client gracefully, and returns the hook that it makes afterwards.
func (w *workload) restarted() *workload {
	w.t.Helper()
	w.Shutdown()
	w.restart()
	return w.attach(w.alloc)
}

func (w *workload) publish(tokens []consultoken.Token) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.onPublish != nil {
		if err := w.onPublish(tokens); err != nil {
			return err
		}
	}
	w.published = append(w.published, tokens)
	return nil
}

func (w *workload) intercept(onPublish func([]consultoken.Token) error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.onPublish = onPublish
}

func (w *workload) publishes() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.published)
}

func labelOf(key consultoken.Key) string {
	if key.Service {
		return "service " + key.Name
	}
	return "task " + key.Name
}

// tokens returns what was last published, by label.
func (w *workload) tokens() map[string]consultoken.Token {
	w.mu.Lock()
	defer w.mu.Unlock()
	byLabel := map[string]consultoken.Token{}
	if len(w.published) > 0 {
		for _, token := range w.published[len(w.published)-1] {
			byLabel[labelOf(token.Spec.Key)] = token
		}
	}
	return byLabel
}

func (w *workload) accessors() map[string]string {
	accessors := map[string]string{}
	for label, token := range w.tokens() {
		accessors[label] = token.AccessorID
	}
	return accessors
}

// update waits for the outcome, which on a busy machine can take longer than one Update does.
func (w *workload) update(group *api.TaskGroup) (outcome error) {
	w.t.Helper()
	w.change(group)
	testutil.Eventually(w.t, func() error {
		if outcome = w.Update(w.alloc); errors.Is(outcome, consultoken.ErrStillTrying) {
			return outcome
		}
		return nil
	})
	return outcome
}

// change updates the allocation on Nomad's servers only.
func (w *placed) change(group *api.TaskGroup) {
	w.t.Helper()
	w.alloc = testutil.Updated(w.t, w.alloc, group)
	must.NoError(w.t, w.signer.Admit(w.alloc))
}

// inConsul returns the labels of the allocation's tokens in Consul, sorted.
func (w *placed) inConsul() []string {
	w.t.Helper()
	var labels []string
	for _, token := range w.consul.TokensOf(w.t, w.alloc.ID) {
		stamp, _ := consultoken.ParseStamp(token.Description)
		labels = append(labels, strings.Replace(strings.TrimPrefix(stamp.RequestedBy, "nomad_"), "_", " ", 1))
	}
	slices.Sort(labels)
	return labels
}

// awaitTokens waits until Consul has just these tokens, and they are the published ones.
func (w *workload) awaitTokens(labels ...string) {
	w.t.Helper()
	labels = slices.Sorted(slices.Values(labels))
	testutil.Eventually(w.t, func() error {
		if got := w.inConsul(); !slices.Equal(labels, got) {
			return fmt.Errorf("Consul has %q", got)
		}
		var errs []error
		for _, label := range labels {
			errs = append(errs, w.usable(w.tokens()[label]))
		}
		return cmp.Or(errs...)
	})
}

func (r *rig) usable(token consultoken.Token) error {
	_, _, err := r.consul.Client.ACL().TokenRead(cmp.Or(token.AccessorID, "none-was-published"), &consulapi.QueryOptions{RequireConsistent: true})
	return err
}

// register registers services with their own tokens and a check each; with no
// names, it registers all.
func (w *workload) register(names ...string) {
	w.t.Helper()
	for _, token := range w.tokens() {
		if !token.Spec.Service || len(names) > 0 && !slices.Contains(names, token.Spec.Name) {
			continue
		}
		must.NoError(w.t, w.consul.Client.Agent().ServiceRegisterOpts(&consulapi.AgentServiceRegistration{
			ID: token.Spec.ID, Name: token.Spec.Name,
			Check: &consulapi.AgentServiceCheck{CheckID: "_nomad-check-" + token.AccessorID, TTL: "1h"},
		}, consulapi.ServiceRegisterOpts{Token: token.Secret.Reveal()}))
		w.awaitInstance(token.Spec.ID)
	}
}

func (w *placed) awaitInstance(id string) {
	w.t.Helper()
	testutil.Eventually(w.t, func() error {
		if !slices.Contains(w.consul.InstancesOf(w.t, w.alloc.ID), id) {
			return fmt.Errorf("%s is not in the catalog", id)
		}
		return nil
	})
}

func (w *workload) deleteToken(label string) {
	w.t.Helper()
	w.deleteFromConsul(w.tokens()[label])
}

func (r *rig) deleteFromConsul(token consultoken.Token) {
	r.t.Helper()
	_, err := r.consul.Client.ACL().TokenDelete(token.AccessorID, nil)
	must.NoError(r.t, err)
}

// requesterOf returns the workload that a live token's stamp names, such as "nomad_service_web".
func (r *rig) requesterOf(secret string) string {
	r.t.Helper()
	token, _, err := r.consul.ClientWith(r.t, secret).ACL().TokenReadSelf(nil)
	must.NoError(r.t, err)
	stamp, _ := consultoken.ParseStamp(token.Description)
	return stamp.RequestedBy
}

// end tears down, waits for the node, and asks Consul what is left.
func (w *workload) end() {
	w.t.Helper()
	must.NoError(w.t, w.Postrun())
	w.drain()
	w.mustBeGone()
}

func (w *placed) mustBeGone() {
	w.t.Helper()
	must.SliceEmpty(w.t, w.inConsul())
	must.SliceEmpty(w.t, w.consul.InstancesOf(w.t, w.alloc.ID))
	services, err := w.consul.Client.Agent().Services()
	must.NoError(w.t, err)
	for id := range services {
		must.StrNotContains(w.t, id, w.alloc.ID)
	}
	checks, _, err := w.consul.Client.Health().Node(w.consul.NodeName, nil)
	must.NoError(w.t, err)
	for _, check := range checks {
		must.StrNotContains(w.t, check.ServiceID, w.alloc.ID)
	}
}

func inBackground(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}
