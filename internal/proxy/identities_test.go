package proxy

import (
	"errors"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

func TestALoginMustMatchItsTokenInEveryRespect(t *testing.T) {
	alloc, node := testutil.Alloc(t, testutil.Group(testutil.Services("web", "api"))), testutil.Node()
	plan, err := hooks.Wanted(alloc, node)
	must.NoError(t, err)
	claims, err := widmgr.ClaimsOf(alloc, []widmgr.Handle{plan.Logins[1].Handle}, time.Now())
	must.NoError(t, err)
	sound := login{claims: claims[0]}
	sound.AuthMethod = "services"
	v, cluster := identitiesOf(alloc, node), hooks.Cluster{ServiceAuthMethod: "services", TaskAuthMethod: "tasks"}
	own, err := v.loginFor(sound, cluster)
	must.NoError(t, err)
	must.Eq(t, "api", own.Name)

	for what, c := range map[string]struct {
		change func(*login)
		want   reason
	}{
		"audience":    {func(l *login) { l.claims.Audience = []string{"vault.io"} }, noSuchLogin},
		"identity":    {func(l *login) { l.claims.Subject += "2" }, noSuchLogin},
		"job":         {func(l *login) { l.claims.Subject = "other:" + l.claims.Subject }, noSuchLogin},
		"kind":        {func(l *login) { l.claims.Service, l.claims.Task = "", "api" }, noSuchLogin},
		"auth method": {func(l *login) { l.AuthMethod = "tasks" }, otherAuthMethod},
	} {
		changed := sound
		c.change(&changed)
		_, err := v.loginFor(changed, cluster)
		why, fellBack := errors.AsType[*fallback](err)
		must.True(t, fellBack, must.Sprintf("another %s earned the token", what))
		test.Eq(t, c.want, why.reason)
	}
}

func TestOnlyAJWTWithinItsTimesIsInDate(t *testing.T) {
	now := time.Now()
	past, future := jwt.NewNumericDate(now.Add(-2*time.Second)), jwt.NewNumericDate(now.Add(2*time.Second))
	for _, c := range []struct {
		times jwt.Claims
		want  bool
	}{
		{jwt.Claims{NotBefore: past, Expiry: future}, true},
		{jwt.Claims{NotBefore: past, Expiry: past}, false},
		{jwt.Claims{NotBefore: future, Expiry: future}, false},
		{jwt.Claims{NotBefore: past}, false},
	} {
		test.Eq(t, c.want, inDate(widmgr.Claims{Claims: c.times}, now), test.Sprint(c.times))
	}
}
