package hooks_test

import (
	"os"
	"testing"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

func TestARestartReusesTokensEvenWithConsulDown(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	before := w.accessors()
	// A restart waits for Consul no longer than the budget.
	r.config.Budget = 300 * time.Millisecond
	for _, fault := range []func(){
		func() {},
		r.proxy.Down,
		func() { r.proxy.Inject(testutil.Match{}, testutil.Answer(403, "Forbidden")) },
		func() { r.proxy.Inject(testutil.Match{}, testutil.Hold(nil)) },
	} {
		fault()
		w = w.restarted()
		must.NoError(t, w.Prerun())
		must.Eq(t, before, w.accessors())
		r.proxy.Heal()
	}
	must.Len(t, 3, r.proxy.Requests(logins))
	must.Len(t, 1, r.signer.Requests())
	w.end()
}

func TestAStopDuringARestartKeepsTheTokens(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop()).restarted()
	w.PreKill()
	must.NoError(t, w.Prerun())
	w.awaitTokens(shopTokens...)
}

func TestATokenDeletedBeforeARestartIsReplacedAndPublished(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	w.register()
	before := w.accessors()
	w.deleteToken("service web")

	w = w.restarted()
	must.NoError(t, w.Prerun())
	w.awaitTokens(shopTokens...)
	must.NotEq(t, before["service web"], w.accessors()["service web"])
	must.Eq(t, before["service app"], w.accessors()["service app"])
	w.end()
}

func TestAWipedNodeLeavesStampedStrays(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	w.Shutdown()
	must.NoError(t, r.node.Close())
	must.NoError(t, os.RemoveAll(r.config.LedgerPath))
	r.restart()
	must.SliceEmpty(t, r.node.Allocations())

	strays := r.consul.LoginTokens(t)
	must.Len(t, 3, strays)
	for _, stray := range strays {
		stamp, _ := consultoken.ParseStamp(stray.Description)
		must.Eq(t, []string{w.alloc.ID, r.host.ID, r.signer.KeyID()}, []string{stamp.AllocID, stamp.NodeID, stamp.KeyID})
	}
}

func TestAnInPlaceUpdateAndThenARestartRunsOn(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	w := r.start(shop())
	must.NoError(t, w.update(shop("added")))
	before := w.accessors()
	w = w.restarted()
	must.NoError(t, w.Prerun())
	must.Eq(t, before, w.accessors())

	// So does one whose new service has no token yet.
	r.proxy.Inject(logins, testutil.Answer(403, "Permission denied"))
	must.ErrorContains(t, w.update(shop("added", "refused")), `service "refused"`)
	w = w.restarted()
	must.NoError(t, w.Prerun())
	must.Eq(t, before, w.accessors())
	r.proxy.Heal()
	all := append([]string{"service added", "service refused"}, shopTokens...)
	w.awaitTokens(all...)

	// And one whose new name cannot work at all.
	must.ErrorContains(t, w.update(shop("added", "refused", "${TYPO}")), "${TYPO}")
	w = w.restarted()
	must.NoError(t, w.Prerun())
	w.awaitTokens(all...)
	w.end()
}

func TestAnAllocationThatEndedDuringTheRestartIsCleanedUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{})
	restored, forgotten := r.start(shop()), r.start(shop())
	restored.register()
	forgotten.register()
	forgotten.Shutdown()
	restored.restarted().end()

	must.Eq(t, []string{forgotten.alloc.ID}, r.node.Allocations())
	must.NoError(t, r.node.End(t.Context(), forgotten.alloc.ID))
	forgotten.mustBeGone()
}

func TestARestartBetweenRecordingAndPublishingRetiresTheOldToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, rigOptions{checkEvery: 100 * time.Millisecond})
	w := r.start(shop())
	old := w.tokens()["task app"]
	w.intercept(func([]consultoken.Token) error { return os.ErrPermission })
	// Consul calls the token dead, so that a live one is replaced.
	lie := r.proxy.Inject(testutil.Match{Path: reads.Path, Contains: old.Secret.Reveal()}, testutil.Answer(403, "ACL not found"))
	r.awaitEvent(failed(consultoken.EventPublish))
	must.NoError(t, r.usable(old))
	must.Len(t, 4, w.inConsul())
	lie.Remove()

	w = w.restarted()
	must.NoError(t, w.Prerun())
	w.awaitTokens(shopTokens...)
	must.NotEq(t, old.AccessorID, w.accessors()["task app"])
	must.Len(t, 4, r.proxy.Requests(logins))
}
