package hooks_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

// Both tests play random life cycles, faults, and restarts of the node and of Consul. They hold that:
//   - no token is handed out unless it is in the ledger;
//   - a running allocation never loses a token that it wants;
//   - once faults end, each running service is registered with a live token;
//   - once faults end, a finished allocation has nothing left, but for stamped
//     strays whose reply was lost.

func TestRandomLifeCyclesInFakeTime(t *testing.T) {
	t.Parallel()
	for seed := range uint64(24) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ttl := time.Duration(seed%2) * 10 * time.Minute
				g := &game{world: newFakeConsul(ttl), signer: paperSigner{}, admit: func(*api.Allocation) error { return nil }, tick: 20 * time.Second}
				g.play(t, seed, 40)
			})
		})
	}
}

func TestRandomLifeCyclesOnRealConsul(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			r := newRig(t, rigOptions{})
			g := &game{world: realConsul{r}, signer: r.signer, admit: r.signer.Admit, tick: 20 * time.Millisecond, budget: time.Second}
			g.play(t, seed, 30)
		})
	}
}

// game plays Nomad's part at random, and watches what the hooks do.
type game struct {
	world
	signer       widmgr.Signer
	admit        func(*api.Allocation) error
	tick, budget time.Duration

	t       *testing.T
	random  *rand.Rand
	setup   hooks.Config
	node    *hooks.Node
	network http.RoundTripper
	names   int

	mu      sync.Mutex
	players []*player
	// heard holds the accessor IDs in the login replies that reached the node.
	heard map[string]bool
	// registeredWith holds, by instance, the secret of the last registration that Consul is known to have taken.
	registeredWith map[string]string
}

type player struct {
	alloc    *api.Allocation
	hook     *hooks.Hook
	services []string
	running  bool
	// kept holds the published tokens that have been wanted ever since.
	kept map[consultoken.Key]consultoken.Token
}

func (g *game) play(t *testing.T, seed uint64, steps int) {
	g.t, g.random, g.heard = t, rand.New(rand.NewPCG(seed, 0)), map[string]bool{}
	g.registeredWith = map[string]string{}
	config := g.config()
	g.network, config.HttpClient = config.HttpClient.Transport, &http.Client{Transport: g}
	g.setup = hooks.Config{
		Clusters:   map[string]hooks.Cluster{"default": {Config: config}},
		LedgerPath: filepath.Join(t.TempDir(), "ledger.db"),
		Budget:     g.budget, CheckEvery: 5 * g.tick,
	}
	g.restart()
	defer g.shutDown()
	for range steps {
		g.step()
	}
	g.inject(healthy)
	time.Sleep(5 * g.tick)
	g.awaitAllWantedTokens()
	for _, p := range g.players {
		g.finish(p)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	must.NoError(t, g.node.Drain(ctx))
	g.restart()
	must.SliceEmpty(t, g.node.Allocations())
	g.mustHaveOnlyStrays()
}

func (g *game) step() {
	running := slices.DeleteFunc(slices.Clone(g.players), func(p *player) bool { return !p.running })
	move := g.random.IntN(13)
	if len(running) == 0 && move >= 8 {
		move = 0
	}
	pick := func() *player { return running[g.random.IntN(len(running))] }
	switch move {
	case 0, 1:
		g.launch()
	case 2:
		g.inject(fault(g.random.IntN(int(faultCount))))
	case 3, 4:
		g.inject(healthy)
	case 5:
		time.Sleep(time.Duration(g.random.IntN(20)) * g.tick)
	case 6:
		g.restart()
	case 7:
		// The node learns of it in the middle of a teardown, if there is one to make.
		var ending sync.WaitGroup
		if len(running) > 0 {
			p := pick()
			g.locked(func() { p.running = false })
			ending.Go(func() { test.NoError(g.t, p.hook.Postrun()) })
		}
		g.restartServer()
		ending.Wait()
	case 8, 9:
		g.change(pick())
	case 10:
		if tokens := g.keptBy(pick()); len(tokens) > 0 {
			g.deleteToken(tokens[g.random.IntN(len(tokens))])
		}
	case 11:
		g.finish(pick())
	default:
		g.registerServices(pick())
	}
}

func (g *game) newName() string {
	g.names++
	return fmt.Sprint("svc-", g.names)
}

func (g *game) launch() {
	p := &player{services: []string{g.newName()}}
	p.alloc = testutil.Alloc(g.t, shop(p.services...))
	g.attach(p)
	g.locked(func() { g.players = append(g.players, p) })
	stopped := g.random.IntN(5) == 0
	if stopped {
		defer time.AfterFunc(time.Duration(g.random.IntN(30))*time.Millisecond, p.hook.PreKill).Stop()
	}
	if p.hook.Prerun() != nil {
		must.SliceEmpty(g.t, g.keptBy(p), must.Sprint("a Prerun that failed has published"))
		g.finish(p)
		return
	}
	g.locked(func() { p.running = true })
	if g.registerServices(p); stopped {
		g.finish(p)
	}
}

func (g *game) attach(p *player) {
	must.NoError(g.t, g.admit(p.alloc))
	var err error
	p.hook, err = g.node.NewHook(hooks.HookConfig{Alloc: p.alloc, Node: testutil.Node(), Signer: g.signer, Publish: func(tokens []consultoken.Token) error {
		g.published(p, tokens)
		return nil
	}})
	must.NoError(g.t, err)
}

func (g *game) change(p *player) {
	g.locked(func() {
		p.services = append(p.services[g.random.IntN(len(p.services)+1):], g.newName())
		for key := range p.kept {
			if !p.wants(key) {
				delete(p.kept, key)
			}
		}
	})
	p.alloc = testutil.Updated(g.t, p.alloc, shop(p.services...))
	must.NoError(g.t, g.admit(p.alloc))
	_ = p.hook.Update(p.alloc) // It may fail, as long as it takes nothing away.
}

func (p *player) wants(key consultoken.Key) bool {
	return key.Name == "web" || key.Name == "app" || slices.Contains(p.services, key.Name)
}

func (g *game) finish(p *player) {
	g.locked(func() { p.running = false })
	calls := []func() error{p.hook.Postrun, p.hook.Destroy}
	must.NoError(g.t, calls[g.random.IntN(2)]())
}

func (g *game) registerServices(p *player) {
	config := g.config()
	config.HttpClient = &http.Client{Transport: g.node.Transport("default", g)}
	client, err := consulapi.NewClient(config)
	must.NoError(g.t, err)
	for _, token := range g.keptBy(p) {
		if token.Spec.Service {
			// It may fail, as Nomad's may.
			_ = client.Agent().ServiceRegisterOpts(&consulapi.AgentServiceRegistration{ID: token.Spec.ID, Name: token.Spec.Name},
				consulapi.ServiceRegisterOpts{Token: token.Secret.Reveal()})
		}
	}
}

func (g *game) shutDown() {
	for _, p := range g.players {
		p.hook.Shutdown()
	}
	if g.node != nil {
		test.NoError(g.t, g.node.Close())
	}
}

func (g *game) restart() {
	g.shutDown()
	var err error
	g.node, err = hooks.Open(g.setup)
	must.NoError(g.t, err)
	for _, p := range g.players {
		if g.attach(p); !p.running {
			continue
		}
		for _, token := range g.keptBy(p) {
			must.True(g.t, slices.ContainsFunc(g.node.Tokens(p.alloc.ID), func(held consultoken.Token) bool { return held.AccessorID == token.AccessorID }),
				must.Sprintf("the ledger lost the token of %s", token.Spec.Key))
		}
		must.NoError(g.t, p.hook.Prerun(), must.Sprint("a restart killed a running allocation"))
	}
}

func (g *game) locked(do func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	do()
}

func (g *game) keptBy(p *player) (tokens []consultoken.Token) {
	g.locked(func() {
		for _, token := range p.kept {
			tokens = append(tokens, token)
		}
	})
	slices.SortFunc(tokens, func(a, b consultoken.Token) int { return strings.Compare(labelOf(a.Spec.Key), labelOf(b.Spec.Key)) })
	return tokens
}

func (g *game) published(p *player, tokens []consultoken.Token) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := map[consultoken.Key]consultoken.Token{}
	for _, token := range tokens {
		test.True(g.t, g.onDisk(token), test.Sprintf("the token of %s was handed out before it was in the ledger", token.Spec.Key))
		if p.wants(token.Spec.Key) {
			now[token.Spec.Key] = token
		}
	}
	for key := range p.kept {
		test.MapContainsKey(g.t, now, key, test.Sprint("a wanted token was taken away"))
	}
	p.kept = now
}

func (g *game) onDisk(token consultoken.Token) bool {
	record, _ := os.ReadFile(filepath.Join(g.setup.LedgerPath, token.Spec.Stamp.AllocID+".json"))
	return bytes.Contains(record, []byte(token.Secret.Reveal()))
}

// RoundTrip sees all that the node sends and hears.
func (g *game) RoundTrip(r *http.Request) (*http.Response, error) {
	g.locked(func() {
		for _, p := range g.players {
			for key, token := range p.kept {
				if p.running && r.URL.Path == logouts.Path && token.Secret.Reveal() == r.Header.Get("X-Consul-Token") {
					g.t.Errorf("the published token of %s was logged out", key)
				}
			}
		}
	})
	response, err := g.network.RoundTrip(r)
	if err == nil && r.URL.Path == registrations.Path && response.StatusCode == http.StatusOK {
		var service consulapi.AgentServiceRegistration
		body, _ := r.GetBody()
		test.NoError(g.t, json.NewDecoder(body).Decode(&service))
		g.locked(func() { g.registeredWith[service.ID] = r.Header.Get("X-Consul-Token") })
	}
	if err != nil || r.URL.Path != logins.Path {
		return response, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, err
	}
	var token consulapi.ACLToken
	if json.Unmarshal(body, &token) == nil {
		g.locked(func() { g.heard[token.AccessorID] = true })
	}
	heard := *response
	heard.Body = io.NopCloser(bytes.NewReader(body))
	return &heard, nil
}

func (g *game) awaitAllWantedTokens() {
	testutil.Eventually(g.t, func() error {
		alive := g.descriptions()
		for _, p := range g.players {
			tokens := slices.DeleteFunc(g.keptBy(p), func(token consultoken.Token) bool { return alive[token.AccessorID] == "" })
			if want := len(shopTokens) + len(p.services); p.running && len(tokens) != want {
				return fmt.Errorf("a running allocation has %d of its %d tokens", len(tokens), want)
			}
			for _, token := range tokens {
				var secret string
				g.locked(func() { secret = g.registeredWith[token.Spec.ID] })
				if p.running && secret != "" && secret != token.Secret.Reveal() {
					return fmt.Errorf("%s is not registered with its current token", token.Spec.Key)
				}
			}
		}
		return nil
	})
}

func (g *game) mustHaveOnlyStrays() {
	for accessor, description := range g.descriptions() {
		must.False(g.t, g.heard[accessor], must.Sprintf("a token that the node knew is left: %s", description))
		stamp, _ := consultoken.ParseStamp(description)
		must.True(g.t, slices.ContainsFunc(g.players, func(p *player) bool { return p.alloc.ID == stamp.AllocID }))
	}
	for _, p := range g.players {
		must.Zero(g.t, g.instanceCount(p.alloc.ID))
	}
}
