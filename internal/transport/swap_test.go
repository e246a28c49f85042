package transport_test

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil/fake"
)

// Tokens live for ttl, and are replaced between the 5th and the 6th minute.
const ttl = 10 * time.Minute

var shortLived = hostOptions{guarded: true, ttl: ttl}

func (h *host) works(secret string) bool {
	status, _ := h.send(http.MethodGet, "/v1/kv/key", secret, "")
	return status == http.StatusOK
}

// mustStayDead tries the secret in every kind of request: at once, as time passes, and after restarts.
func (h *host) mustStayDead(secret string) {
	h.t.Helper()
	for _, pause := range []time.Duration{0, 2 * time.Second, time.Minute, ttl, 3 * ttl} {
		time.Sleep(pause)
		for range 2 {
			must.False(h.t, h.works(secret), must.Sprintf("after %s", pause))
			for target, body := range map[string]string{registerURL: webService, updateURL: "{}", checkURL: `{"ID":"d","ServiceID":"` + webID + `"}`} {
				status, _ := h.send(http.MethodPut, target, secret, body)
				must.Eq(h.t, http.StatusForbidden, status, must.Sprintf("%s after %s", target, pause))
			}
			if pause >= time.Minute {
				h.restart()
			}
		}
	}
	must.Positive(h.t, h.revoked.Load())
}

// mustBeRegisteredLive holds that the agent has the service with a token that is alive.
func (h *host) mustBeRegisteredLive() {
	h.t.Helper()
	synctest.Wait()
	status, _ := h.manager.Status(shop)
	must.Eq(h.t, []string{webID}, status.Instances)
	sent := h.put(updateURL, nodeToken, "{}")
	must.Len(h.t, 1, sent)
	must.True(h.t, sent[0] != nodeToken && h.Alive(sent[0]))
}

func (h *host) newest(name string) (secret string) {
	for _, token := range h.manager.Tokens(shop) {
		if token.Spec.Name == name {
			secret = token.Secret.Reveal()
		}
	}
	return secret
}

func (h *host) runWeb() (secret string) {
	secret = h.handOut(shop, "web")
	must.Eq(h.t, []string{secret}, h.put(registerURL, secret, webChecked))
	return secret
}

func TestASecretThatWasReplacedOnTimeWorksUntilTheAllocationEnds(t *testing.T) {
	withHost(t, shortLived, func(t *testing.T, h *host) {
		web := h.runWeb()
		for second := range 3 * ttl / time.Second {
			time.Sleep(time.Second)
			must.True(t, h.works(web), must.Sprintf("in second %d", second))
			if second%700 == 0 {
				h.restart()
			}
		}
		must.SliceContains(t, h.states("web"), consultoken.StateReplaced)
		must.Eq(t, []string{h.newest("web")}, h.put(registerURL, web, webChecked))
		_, answer := h.send(http.MethodGet, "/v1/acl/token/self", web, "")
		must.StrContains(t, answer, web)
		must.StrNotContains(t, answer, h.newest("web"))
		must.Positive(t, h.swapped.Load())

		h.end(shop)
		must.False(t, h.works(web))
	})
}

func TestASecretWorksAgainAfterAnOutageThatOutlastedItsToken(t *testing.T) {
	withHost(t, shortLived, func(t *testing.T, h *host) {
		app := h.handOut(shop, "app")
		h.With(func(s *fake.State) { s.Down = true })
		time.Sleep(2 * ttl)
		h.With(func(s *fake.State) { s.Down = false })
		time.Sleep(time.Minute)
		must.True(t, h.works(app))
	})
}

func TestABlockingReadThatOutlastsItsTokenIsSentAgain(t *testing.T) {
	withHost(t, shortLived, func(t *testing.T, h *host) {
		app := h.handOut(shop, "app")
		time.Sleep(ttl - time.Minute)
		h.With(func(s *fake.State) { s.Latency["/v1/kv/key"] = 2 * time.Minute })
		must.True(t, h.works(app))
	})
}

func TestADeletedTokensSecretIsDeadForGoodAndOnlyItsServiceGetsANewOne(t *testing.T) {
	withHost(t, proxy, func(t *testing.T, h *host) {
		web, app, db := h.runWeb(), h.handOut(shop, "app"), h.handOut(shop, "db")
		h.Delete(web)
		h.Delete(app)
		h.mustStayDead(web)
		h.mustStayDead(app)
		h.mustBeRegisteredLive()
		must.True(t, h.works(db))
		must.Eq(t, []consultoken.TokenState{consultoken.StateManaged, consultoken.StateDeleted}, h.states("web"))
		must.Eq(t, []consultoken.TokenState{consultoken.StateDeleted}, h.states("app"))
		must.Eq(t, []consultoken.TokenState{consultoken.StateOriginal}, h.states("db"))
	})
}

// In each case the secret is not used between the deletion and the first try, so that no refusal gives the deletion away.
func TestDeletingAnyTokenOfAWorkloadKillsItsSecret(t *testing.T) {
	t.Parallel()
	for name, deleteOne := range map[string]func(h *host, first string){
		"the first, after its replacement came": func(h *host, first string) {
			time.Sleep(7 * time.Minute)
			h.Delete(first)
			time.Sleep(ttl)
		},
		"the replacement, while the first is alive": func(h *host, first string) {
			time.Sleep(7 * time.Minute)
			h.Delete(secondSecret)
			h.works(first)
			time.Sleep(2 * time.Second)
			must.False(h.t, h.Alive(first))
		},
		"a later one, while its own replacement is under way": func(h *host, _ string) {
			time.Sleep(ttl + 2*time.Minute + 30*time.Second)
			h.With(func(s *fake.State) { s.RefuseLogins = true })
			doomed := h.newest("web")
			for _, token := range h.manager.Tokens(shop) {
				if token.Secret.Reveal() == doomed {
					time.Sleep(time.Until(token.RenewAt) + time.Second)
				}
			}
			h.Delete(doomed)
			h.With(func(s *fake.State) { s.RefuseLogins = false })
			time.Sleep(5 * time.Second)
			must.NotEq(h.t, doomed, h.newest("web"))
		},
		"a later one, while the host is down": func(h *host, _ string) {
			time.Sleep(2 * ttl)
			doomed := h.newest("web")
			must.NoError(h.t, h.manager.Close())
			h.Delete(doomed)
			h.restart()
		},
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, shortLived, func(_ *testing.T, h *host) {
				web := h.runWeb()
				deleteOne(h, web)
				h.mustStayDead(web)
				h.mustBeRegisteredLive()
			})
		})
	}
}

func TestALogoutKillsTheSecretAndTheTokenThatItStandsFor(t *testing.T) {
	withHost(t, shortLived, func(t *testing.T, h *host) {
		web, app := h.runWeb(), h.handOut(shop, "app")
		time.Sleep(2 * ttl)
		webToken, appToken := h.newest("web"), h.newest("app")
		for _, secret := range []string{web, app} {
			allocID, ours := h.manager.Logout(t.Context(), redact.NewSecret(secret))
			must.True(t, ours)
			must.Eq(t, shop, allocID)
		}
		must.False(t, h.Alive(appToken))
		must.True(t, h.Alive(webToken), must.Sprint("a service's token waits a moment for the allocation's end"))
		h.mustStayDead(web)
		h.mustStayDead(app)
		h.mustBeRegisteredLive()
		must.Eq(t, []consultoken.TokenState{consultoken.StateLoggedOut}, h.states("app"))

		// Nor can the dead secret log the service's new token out.
		current := h.newest("web")
		h.manager.Logout(t.Context(), redact.NewSecret(web))
		time.Sleep(10 * time.Second)
		must.True(t, h.Alive(current))
	})
}

func TestALoggedOutSecretIsRefusedBeforeConsulHearsOfIt(t *testing.T) {
	withHost(t, proxy, func(t *testing.T, h *host) {
		web := h.runWeb()
		h.manager.Logout(t.Context(), redact.NewSecret(web))
		must.True(t, h.Alive(web))
		h.mustStayDead(web)
		must.False(t, h.Alive(web))
	})
}

func TestSwapDeletedLetsASecretOutliveADeletionButNotALogout(t *testing.T) {
	withHost(t, hostOptions{guarded: true, swapDeleted: true}, func(t *testing.T, h *host) {
		app := h.handOut(shop, "app")
		h.Delete(app)
		must.False(t, h.works(app))
		time.Sleep(2 * time.Second)
		must.True(t, h.works(app))
		h.manager.Logout(t.Context(), redact.NewSecret(app))
		h.mustStayDead(app)
	})
}

func TestALoginThatIsSentAgainNeverGetsADeadToken(t *testing.T) {
	withHost(t, proxy, func(t *testing.T, h *host) {
		first := h.handOut(shop, "app")
		h.Delete(first)
		h.With(func(s *fake.State) { s.RefuseLogins = true })
		_, err := h.manager.Token(t.Context(), shop, specOf(shop, "app").Key)
		must.Eq(t, consultoken.CauseNoBinding, consultoken.Classify(err))

		h.With(func(s *fake.State) { s.RefuseLogins = false })
		must.True(t, h.works(h.handOut(shop, "app")))
		h.mustStayDead(first)
	})
}

// refusingLater refuses the JWT of the service "bad", once refuse is closed.
type refusingLater struct {
	fake.JWTs
	refuse chan struct{}
}

func (r refusingLater) JWT(ctx context.Context, key consultoken.Key) (redact.Secret, error) {
	if key.Name == "bad" {
		<-r.refuse
		return redact.Secret{}, consultoken.Permanent(errors.New("refused"))
	}
	return r.JWTs.JWT(ctx, key)
}

func TestAStartThatFailsKeepsOnlyWhatItHasHandedOut(t *testing.T) {
	withHost(t, proxy, func(t *testing.T, h *host) {
		jwts := refusingLater{refuse: make(chan struct{})}
		started := h.start(other, jwts, "given", "idle", "bad")
		given := h.handOut(other, "given")
		synctest.Wait()
		must.True(t, h.Alive("secret-idle-1"))
		// The service would be left with a dead token.
		must.Eq(t, []string{nodeToken}, h.put(registerURL, nodeToken, `{"ID":"_nomad-task-`+other+`-idle","Name":"idle"}`))

		close(jwts.refuse)
		must.ErrorContains(t, started(t.Context()), "refused")
		must.NoError(t, h.manager.Drain(t.Context()))
		must.False(t, h.Alive("secret-idle-1"))
		h.restart()
		must.True(t, h.works(given))
		h.end(other)
		must.False(t, h.Alive(given))
	})
}
