package widmgr_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
	"github.com/consulhook/consulhook/widmgr"
)

func serviceHandle(name string) widmgr.Handle {
	return widmgr.Handle{Kind: widmgr.KindService, Identity: "consul-service_" + name + "-", Workload: name, Name: name}
}

var web, db = serviceHandle("web"), serviceHandle("db")

// inFakeTime runs a manager that tracks web and db, whose identities have the given TTL.
func inFakeTime(t *testing.T, ttl time.Duration, run func(*testing.T, *widmgr.Manager, *testutil.MockSigner)) {
	t.Helper()
	t.Parallel()
	alloc := testutil.Alloc(t, testutil.Group(testutil.Services("web", "db")))
	for _, service := range alloc.Job.TaskGroups[0].Services {
		service.Identity.TTL = ttl
	}
	signer := testutil.NewMockSigner(t, alloc)
	synctest.Test(t, func(t *testing.T) {
		manager := widmgr.NewManager(alloc, signer, nil)
		defer manager.Close()
		manager.Track([]widmgr.Handle{web, db, web})
		run(t, manager, signer)
	})
}

func get(t *testing.T, manager *widmgr.Manager, handle widmgr.Handle) string {
	t.Helper()
	identity, err := manager.Get(t.Context(), handle)
	test.NoError(t, err)
	return identity.JWT.Reveal()
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestOneBatchServesAllAndNothingIsSignedUntilItIsAskedFor(t *testing.T) {
	inFakeTime(t, time.Hour, func(t *testing.T, manager *widmgr.Manager, signer *testutil.MockSigner) {
		var callers sync.WaitGroup
		for _, handle := range []widmgr.Handle{web, db, web, db} {
			callers.Go(func() { get(t, manager, handle) })
		}
		callers.Wait()
		first := get(t, manager, web)
		pass(59 * time.Minute)
		must.Eq(t, first, get(t, manager, web))
		pass(24 * time.Hour)
		must.Len(t, 1, signer.Requests())
		must.Eq(t, []widmgr.Handle{web, db}, signer.Requests()[0].Handles)

		must.NotEq(t, first, get(t, manager, web))
		get(t, manager, db)
		must.Len(t, 2, signer.Requests())

		manager.Track([]widmgr.Handle{db})
		pass(2 * time.Hour)
		get(t, manager, db)
		must.Eq(t, []widmgr.Handle{db}, signer.Requests()[2].Handles)

		manager.Close()
		_, err := manager.Get(t.Context(), db)
		must.ErrorContains(t, err, "is closed")
	})
}

func TestAnIdentityServesUntilItExpiresThoughTheSignerFails(t *testing.T) {
	inFakeTime(t, time.Hour, func(t *testing.T, manager *widmgr.Manager, signer *testutil.MockSigner) {
		first := get(t, manager, web)
		signer.Fail(errors.New("no servers"))
		pass(59 * time.Minute)
		must.Eq(t, first, get(t, manager, web))

		pass(24 * time.Hour)
		_, err := manager.Get(t.Context(), web)
		must.ErrorContains(t, err, "no servers")
		signer.Fail(nil)
		must.NotEq(t, first, get(t, manager, web))
	})
}

// Consul takes such a JWT for 210 s only.
func TestAnIdentityWithoutATTLIsStillSignedAgain(t *testing.T) {
	inFakeTime(t, 0, func(t *testing.T, manager *widmgr.Manager, _ *testutil.MockSigner) {
		first := get(t, manager, web)
		pass(200 * time.Second)
		must.NotEq(t, first, get(t, manager, web))
	})
}

func TestDiscardDropsOnlyTheJWTThatItNames(t *testing.T) {
	inFakeTime(t, time.Hour, func(t *testing.T, manager *widmgr.Manager, _ *testutil.MockSigner) {
		first := get(t, manager, web)
		manager.Discard(web, first)
		second := get(t, manager, web)
		must.NotEq(t, first, second)
		manager.Discard(web, first)
		must.Eq(t, second, get(t, manager, web))
	})
}

func TestARejectionNamesItsIdentityAndSparesTheOthers(t *testing.T) {
	inFakeTime(t, time.Hour, func(t *testing.T, manager *widmgr.Manager, signer *testutil.MockSigner) {
		manager.Track([]widmgr.Handle{serviceHandle("ghost"), serviceHandle("phantom"), web})
		_, err := manager.Get(t.Context(), serviceHandle("phantom"))
		must.EqError(t, err, `the signer rejected identity "consul-service_phantom-" of service "phantom": identity not found`)
		must.ErrorIs(t, err, widmgr.ErrRefused)
		get(t, manager, web)
		must.Len(t, 1, signer.Requests())
	})
}

func TestNomadsSignerIsAskedAgainWithoutTheIdentityThatFailsItsBatch(t *testing.T) {
	t.Parallel()
	type request struct{ WorkloadIdentifier string }
	type answer struct{ WorkloadIdentifier, JWT string }
	calls := 0
	signer := widmgr.NomadSigner(func(minIndex uint64, requests []*request) (answers []*answer, _ error) {
		calls++
		test.Eq(t, 42, minIndex, test.Sprint("Nomad's signer subtracts 1 itself"))
		for _, r := range requests {
			if r.WorkloadIdentifier == "svc-20" {
				return nil, errors.New("1/1 signing request was rejected: identity not found")
			}
			answers = append(answers, &answer{WorkloadIdentifier: r.WorkloadIdentifier, JWT: "signed"})
		}
		return answers, nil
	})
	var handles []widmgr.Handle
	for i := range 64 {
		handles = append(handles, serviceHandle(fmt.Sprint("svc-", i)))
	}
	identities, err := signer.Sign(t.Context(), widmgr.Request{MinIndex: 41, Handles: handles})
	must.Len(t, 63, identities)
	must.ErrorIs(t, err, widmgr.ErrRefused)
	must.ErrorContains(t, err, `service "svc-20"`)
	must.Eq(t, 1+2*6, calls)
}

func TestNomadsSignerIsLeftWhenTheCallerGivesUp(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		answered := make(chan struct{})
		defer close(answered)
		manager := widmgr.NewManager(&api.Allocation{}, widmgr.NomadSigner(func(uint64, []*struct{}) ([]*struct{}, error) {
			<-answered
			return nil, nil
		}), nil)
		defer manager.Close()
		manager.Track([]widmgr.Handle{web})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := manager.Get(ctx, web)
		must.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestAJWTCannotBePrinted(t *testing.T) {
	t.Parallel()
	identity := widmgr.Identity{JWT: widmgr.NewJWT("eyJsecret")}
	hidden := struct{ identity widmgr.Identity }{identity}
	encoded, err := json.Marshal(identity)
	must.NoError(t, err)
	must.StrNotContains(t, fmt.Sprintf("%s %v %+[2]v %#[2]v %+v %#[3]v", encoded, identity, hidden), "eyJsecret")
}

type inPairs struct{ *testutil.MockSigner }

func (inPairs) BatchSize() int { return 2 }

func TestASmallBatchBeginsWithTheIdentityThatIsAskedFor(t *testing.T) {
	t.Parallel()
	cache, alloc := serviceHandle("cache"), testutil.Alloc(t, testutil.Group(testutil.Services("web", "db", "cache")))
	signer := inPairs{testutil.NewMockSigner(t, alloc)}
	manager := widmgr.NewManager(alloc, signer, nil)
	defer manager.Close()
	manager.Track([]widmgr.Handle{web, db, cache})
	for _, handle := range []widmgr.Handle{cache, web, db} {
		get(t, manager, handle)
	}
	must.Len(t, 2, signer.Requests())
	must.Eq(t, []widmgr.Handle{cache, web}, signer.Requests()[0].Handles)
	must.Eq(t, []widmgr.Handle{db}, signer.Requests()[1].Handles)
}
