package transport_test

import (
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/transport"
	"github.com/consulhook/consulhook/testutil/fake"
)

var linked, proxy = hostOptions{}, hostOptions{guarded: true}

func TestARegistrationGoesWithTheTokenForItsName(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		for body, want := range map[string]string{
			webService: firstSecret,
			`{"ID":"` + shopID + `another","Name":"db"}`:          "secret-db-1",
			`{"ID":"` + shopID + `cache","Name":"cache"}`:         nodeToken,
			`{"ID":"_nomad-task-` + other + `-web","Name":"web"}`: nodeToken,
			`{"ID":"not-of-nomad","Name":"web"}`:                  nodeToken,
			`{"ID":"` + webID + `","Name":"web"`:                  nodeToken,
			`{"ID":"` + webID + `","Checks":"no list"}`:           nodeToken,
			`{"ID":"` + webID + `","Checks":["no map"]}`:          nodeToken,
			`null`: nodeToken,
			``:     nodeToken,
		} {
			must.Eq(t, []string{want}, h.put(registerURL, nodeToken, body), must.Sprint(body))
		}
		must.Eq(t, []string{firstSecret}, h.put(registerURL+"?token="+nodeToken, "", webService))
		must.Eq(t, []string{firstSecret}, h.put(checkURL, nodeToken, `{"ID":"c","ServiceID":"`+webID+`"}`))
		must.Eq(t, []string{firstSecret}, h.put(updateURL, nodeToken, `{"Status":"passing"}`))
		must.Eq(t, []string{nodeToken}, h.put(updateURL+"-unknown", nodeToken, `{"Status":"passing"}`))
		must.Eq(t, []string{nodeToken}, h.put(withdrawWeb, nodeToken, ""), must.Sprint("a service's own token may be dead"))
	})
}

func TestABodyPastTheLimitIsRefused(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		status, answer := h.send(http.MethodPut, registerURL, nodeToken, webService+strings.Repeat(" ", transport.MaxBodySize))
		must.Eq(t, http.StatusRequestEntityTooLarge, status)
		must.Eq(t, transport.ErrBodyTooLarge.Error(), answer)
		must.SliceEmpty(t, h.TakeCalls())
	})
}

func TestARepeatAfterARestartHasEveryFieldAndThePresentChecks(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		const web = `{"ID":"` + webID + `","Name":"web",`
		h.put(registerURL, nodeToken, web+`"Checks":[{"CheckID":"replaced"}]}`)
		h.put(registerURL+"?replace-existing-checks=true", nodeToken, web+`"Checks":[{"CheckID":"kept"},{"CheckID":"removed"}]}`)
		h.put(registerURL, nodeToken, web+`"Future":{"Big":9007199254740993},"Connect":{"SidecarService":{"Check":{"TTL":"1h"}}}}`)
		h.put(checkURL, nodeToken, `{"ID":"added","ServiceID":"`+webID+`","TTL":"1h"}`)
		h.put("/v1/agent/check/deregister/removed", nodeToken, "")
		h.restart()
		must.SliceEmpty(t, h.replace("secret-db-1"))

		// The first of the two makes the agent send each check to the catalog again.
		calls := h.replace(firstSecret)
		must.Len(t, 2, calls)
		must.Eq(t, 3, strings.Count(calls[0].Body, `"Notes":`))
		must.Eq(t, fake.Call{Path: registerURL, Token: secondSecret, Body: `{"Checks":[{"CheckID":"kept"},{"CheckID":"added","TTL":"1h"}],` +
			`"Connect":{"SidecarService":{"Check":{"TTL":"1h"}}},"Future":{"Big":9007199254740993},"ID":"` + webID + `","Name":"web"}` + "\n"}, calls[1])
	})
}

func TestAReplacementOnTimeRepeatsTheRegistrationOnceAndUnchanged(t *testing.T) {
	withHost(t, hostOptions{ttl: 10 * time.Minute}, func(t *testing.T, h *host) {
		h.put(registerURL, nodeToken, webChecked)
		time.Sleep(7 * time.Minute)
		must.Eq(t, []fake.Call{{Path: registerURL, Token: secondSecret, Body: `{"Checks":[{"CheckID":"c"}],"ID":"` + webID + `","Name":"web"}` + "\n"}}, h.TakeCalls())
	})
}

func TestAChangeOfHealthFindsADeletedTokenAndAnIdleNodeAsksTheServersNoMore(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		h.put(registerURL, nodeToken, webChecked)
		h.With(func(s *fake.State) { s.Instances[webID] = "passing" })
		time.Sleep(10 * time.Second)
		h.With(func(s *fake.State) { s.Reads = 0 })
		time.Sleep(4 * time.Minute)
		h.With(func(s *fake.State) { must.Zero(t, s.Reads) })

		h.Delete(firstSecret)
		h.With(func(s *fake.State) { s.Instances[webID] = "critical" })
		time.Sleep(4 * time.Second)
		calls := h.TakeCalls()
		must.Len(t, 2, calls)
		must.Eq(t, secondSecret, calls[1].Token)
	})
}

func TestATokenThatIsDeletedWhileAFailingServicePassesOnceIsFound(t *testing.T) {
	for failingFor := 10 * time.Second; failingFor < 14*time.Second; failingFor += 300 * time.Millisecond {
		t.Run(failingFor.String(), func(t *testing.T) {
			withHost(t, linked, func(t *testing.T, h *host) {
				h.put(registerURL, nodeToken, webChecked)
				h.With(func(s *fake.State) { s.Instances[webID] = "critical" })
				time.Sleep(failingFor)
				h.With(func(s *fake.State) { s.Instances[webID] = "passing" })
				h.Delete(firstSecret)
				// Consul runs a check once a second at most.
				time.Sleep(time.Second)
				h.With(func(s *fake.State) { s.Instances[webID] = "critical" })
				time.Sleep(4 * time.Second)
				must.SliceNotEmpty(t, h.TakeCalls())
			})
		})
	}
}

func TestAWithdrawnRegistrationIsNeverRepeated(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		h.put(registerURL, nodeToken, webService)
		h.put(withdrawWeb, nodeToken, "")
		// Even if the agent has yet to act on it.
		h.With(func(s *fake.State) { s.Instances[webID] = "" })
		must.SliceEmpty(t, h.replace(firstSecret))

		// Nor is one that went by another way.
		h.put(registerURL, nodeToken, webService)
		h.With(func(s *fake.State) { clear(s.Instances) })
		must.SliceEmpty(t, h.replace(secondSecret))
	})
}

func TestARefusedTokenIsCheckedSoonAndItsRegistrationGoesAsItCame(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		h.Delete(firstSecret)
		must.Eq(t, []string{firstSecret, nodeToken}, h.put(registerURL, nodeToken, webService))
		time.Sleep(2 * time.Second)
		calls := h.TakeCalls()
		must.Eq(t, secondSecret, calls[len(calls)-1].Token)
	})
}

func TestWhatTheAgentRefusedIsLeftOutOfARepeat(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		h.put(registerURL, nodeToken, webService)
		h.put(checkURL, nodeToken, `{"ID":"bad","ServiceID":"`+webID+`","TTL":"invalid"}`)
		h.put(registerURL, nodeToken, `{"ID":"`+webID+`","Name":"web","Kind":"invalid"}`)
		h.put(registerURL, nodeToken, `{"ID":"_nomad-task-`+other+`-web","Name":"web","Kind":"invalid"}`)
		must.Eq(t, []fake.Call{{Path: registerURL, Token: secondSecret, Body: `{"Checks":null,"ID":"` + webID + `","Name":"web"}` + "\n"}}, h.replace(firstSecret))
		must.Len(t, 1, h.manager.Statuses())
	})
}

func TestNeitherARepeatNorARegistrationArrivesAfterTheRemoval(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		noInstance := func(s *fake.State) { must.MapEmpty(t, s.Instances) }
		h.Delete(firstSecret)
		h.put(registerURL, nodeToken, webService)
		h.With(func(s *fake.State) { s.Latency[registerURL] = 10 * time.Second })
		time.Sleep(2 * time.Second)
		h.send(http.MethodPut, withdrawWeb, nodeToken, "")
		time.Sleep(time.Minute)
		must.Len(t, 2, h.TakeCalls())
		h.With(noInstance)

		var sending sync.WaitGroup
		sending.Go(func() { h.send(http.MethodPut, registerURL, nodeToken, webService) })
		time.Sleep(time.Second)
		h.end(shop)
		sending.Wait()
		h.With(noInstance)

		h.TakeCalls()
		status, _ := h.send(http.MethodPut, registerURL, nodeToken, webService)
		must.Eq(t, http.StatusOK, status)
		must.SliceEmpty(t, h.TakeCalls())
		must.SliceEmpty(t, h.manager.Statuses())
	})
}

func TestAWriteThatFailedIsRepeatedUntilItWorks(t *testing.T) {
	withHost(t, linked, func(t *testing.T, h *host) {
		h.put(registerURL, nodeToken, `{"ID":"`+webID+`","Name":"web","Tags":["old"]}`)
		synctest.Wait()
		must.NoError(t, os.Rename(h.ledger, h.ledger+".away"))
		must.NoError(t, os.Symlink(os.DevNull, h.ledger))
		must.Eq(t, []string{firstSecret}, h.put(registerURL, nodeToken, `{"ID":"`+webID+`","Name":"web","Tags":["new"]}`))
		time.Sleep(time.Minute)
		synctest.Wait()
		must.Error(t, h.manager.CheckLedger())
		must.Error(t, h.manager.Statuses()[0].LedgerErr)

		must.NoError(t, os.Remove(h.ledger))
		must.NoError(t, os.Rename(h.ledger+".away", h.ledger))
		time.Sleep(time.Minute)
		must.NoError(t, h.manager.CheckLedger())
		must.NoError(t, h.manager.Statuses()[0].LedgerErr)
		h.restart()
		must.StrContains(t, h.replace(firstSecret)[0].Body, `["new"]`)
	})
}

func TestAGuardedTransportGivesACallerNoMoreThanConsulWould(t *testing.T) {
	withHost(t, proxy, func(t *testing.T, h *host) {
		h.start(other, fake.JWTs{}, "web")
		web, db, othersWeb := h.handOut(shop, "web"), h.handOut(shop, "db"), h.handOut(other, "web")
		fallback, err := h.manager.Exchange(t.Context(), shop, specOf(shop, "web"), redact.NewSecret("a JWT"))
		must.NoError(t, err)
		must.Eq(t, []string{web}, h.put(registerURL, nodeToken, webChecked))

		for _, stranger := range []string{"", "made-up", db, h.handOut(shop, "app"), othersWeb, fallback.Secret.Reveal()} {
			for target, body := range map[string]string{
				registerURL:                    `{"ID":"` + webID + `","Name":"web","Tags":["changed"]}`,
				registerURL + "?as=its-own":    `{"ID":"` + webID + `","Name":"db"}`,
				checkURL:                       `{"ID":"planted","ServiceID":"` + webID + `"}`,
				updateURL:                      `{"Status":"critical"}`,
				"/v1/agent/check/deregister/c": "",
				withdrawWeb:                    "",
			} {
				must.Eq(t, []string{stranger}, h.put(target, stranger, body), must.Sprint(target))
			}
		}

		// None of that was recorded, or the repeat would give it the service's token.
		h.With(func(s *fake.State) { s.Instances[webID] = "" })
		calls := h.replace(web)
		must.Eq(t, `{"Checks":[{"CheckID":"c"}],"ID":"`+webID+`","Name":"web"}`+"\n", calls[len(calls)-1].Body)
	})
}

func TestADeadSecretCannotChangeARegistrationWhileConsulIsDown(t *testing.T) {
	withHost(t, proxy, func(t *testing.T, h *host) {
		web := h.handOut(shop, "web")
		h.put(registerURL, web, webService)
		h.Delete(web)
		h.With(func(s *fake.State) { s.Down = true })
		for target, body := range map[string]string{registerURL: `{"ID":"` + webID + `","Name":"web","Tags":["planted"]}`, withdrawWeb: ""} {
			request, err := http.NewRequest(http.MethodPut, "http://consul.invalid"+target+"?token="+web, strings.NewReader(body))
			must.NoError(t, err)
			_, err = h.transport.RoundTrip(request) //nolint:bodyclose // There is no answer.
			must.Error(t, err)
		}
		h.With(func(s *fake.State) { s.Down = false })
		time.Sleep(2 * consultoken.DefaultCheckEvery)
		must.Eq(t, []fake.Call{{Path: registerURL, Token: secondSecret, Body: `{"Checks":null,"ID":"` + webID + `","Name":"web"}` + "\n"}}, h.TakeCalls())
	})
}
