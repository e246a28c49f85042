package hooks_test

import (
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

// inFakeTime runs a hook for shop against a fake Consul.
func inFakeTime(t *testing.T, ttl time.Duration, run func(*testing.T, *fakeConsul, *hooks.Hook, func() []consultoken.Token)) {
	t.Helper()
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		consul, alloc := newFakeConsul(ttl), testutil.Alloc(t, shop())
		node, err := hooks.Open(hooks.Config{
			Clusters:   map[string]hooks.Cluster{"default": {Config: consul.config()}},
			LedgerPath: filepath.Join(t.TempDir(), "ledger.db"),
		})
		must.NoError(t, err)
		hook, err := node.NewHook(hooks.HookConfig{Alloc: alloc, Node: testutil.Node(), Signer: paperSigner{}, Publish: func([]consultoken.Token) error { return nil }})
		must.NoError(t, err)
		defer func() {
			hook.Shutdown()
			test.NoError(t, node.Close())
		}()
		run(t, consul, hook, func() []consultoken.Token { return node.Tokens(alloc.ID) })
	})
}

func TestPreKillEndsPrerunAtOnce(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, consul *fakeConsul, hook *hooks.Hook, _ func() []consultoken.Token) {
		consul.inject(slow)
		result := inBackground(hook.Prerun)
		time.Sleep(time.Second)
		killed := time.Now()
		hook.PreKill()
		must.ErrorIs(t, <-result, hooks.ErrStopped)
		must.Less(t, time.Second, time.Since(killed))
	})
}

func TestAFaultThatMayPassIsRetriedForTheBudgetAndAPermanentOneIsNot(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, consul *fakeConsul, hook *hooks.Hook, _ func() []consultoken.Token) {
		began := time.Now()
		consul.inject(noLeader)
		must.ErrorContains(t, hook.Prerun(), "Consul has no leader")
		must.Between(t, consultoken.DefaultBudget, time.Since(began), consultoken.DefaultBudget+3*time.Second)

		began = time.Now()
		consul.inject(loginsRefused)
		must.Error(t, hook.Prerun())
		must.Less(t, time.Second, time.Since(began))
	})
}

func TestTokensNeverLapseThroughOutagesShorterThanTheirSpareLife(t *testing.T) {
	inFakeTime(t, 10*time.Minute, func(t *testing.T, consul *fakeConsul, hook *hooks.Hook, held func() []consultoken.Token) {
		must.NoError(t, hook.Prerun())
		for minute := range 6 * 60 {
			// Three minutes in every seven.
			consul.inject([]fault{down, down, down, healthy, healthy, healthy, healthy}[minute%7])
			time.Sleep(time.Minute)
			synctest.Wait()
			alive := map[consultoken.Key]bool{}
			for _, token := range held() {
				if _, ok := consul.descriptions()[token.AccessorID]; ok {
					alive[token.Spec.Key] = true
				}
			}
			must.MapLen(t, 3, alive, must.Sprintf("in minute %d", minute))
		}
		must.Less(t, 3*(6*60/5+2), int(consul.index), must.Sprint("a token is not replaced before half its life"))
	})
}
