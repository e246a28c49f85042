package consultoken_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
)

// refusingLater refuses the JWT of the service "bad", once refuse is closed.
type refusingLater struct {
	*fakeAgent
	refuse chan struct{}
}

func (r refusingLater) JWT(ctx context.Context, key consultoken.Key) (redact.Secret, error) {
	if key.Name == "bad" {
		<-r.refuse
		return redact.Secret{}, consultoken.Permanent(errors.New("refused"))
	}
	return r.fakeAgent.JWT(ctx, key)
}

func TestAStartThatFailsKeepsOnlyWhatItHasLent(t *testing.T) {
	withHost(t, false, func(t *testing.T, h *host) {
		before := h.manager.Totals().Held
		jwts := refusingLater{h.fakeAgent, make(chan struct{})}
		keeper, err := h.manager.Keep("cart", jwts, func([]consultoken.Token) error { return nil })
		must.NoError(t, err)
		started := make(chan error)
		go func() {
			started <- keeper.Reconcile(t.Context(), []consultoken.Spec{specOf("cart", "lent"), specOf("cart", "idle"), specOf("cart", "bad")})
		}()
		h.lend("cart", "lent")
		synctest.Wait()
		must.Eq(t, before+2, h.manager.Totals().Held)
		// The service would be left with a dead token.
		must.Eq(t, []string{"nomads"}, h.put("/v1/agent/service/register", "nomads", `{"ID":"cart.idle","Name":"idle"}`))

		close(jwts.refuse)
		must.ErrorContains(t, <-started, "refused")
		must.Eq(t, consultoken.Totals{Held: before + 1}, h.manager.Totals())
		h.restart()
		must.Eq(t, consultoken.Totals{Held: before + 1}, h.manager.Totals())
		must.NoError(t, h.manager.End(t.Context(), "cart"))
		must.Eq(t, consultoken.Totals{Held: before}, h.manager.Totals())
	})
}
