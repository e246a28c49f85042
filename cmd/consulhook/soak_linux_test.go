package main

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/testutil"
)

var (
	soakFor  = flag.Duration("soak.for", 10*time.Minute, "how long the soak causes faults")
	soakSeed = flag.Uint64("soak.seed", 1, "the seed of the soak's choices")
)

// BenchmarkSoak runs jobs under random faults, and then checks that Consul holds
// exactly what the live allocations need. The seed fixes each lane's choices, but
// not how the lanes interleave.
func BenchmarkSoak(b *testing.B) {
	s := startSoak(b)
	defer s.report()
	ctx, cancel := context.WithTimeout(b.Context(), *soakFor)
	defer cancel()
	var lanes sync.WaitGroup
	for i, lane := range []struct {
		// pause is the mean time between two steps.
		pause time.Duration
		step  func(*rand.Rand)
	}{
		{time.Second, s.changeJobs},
		{6 * time.Second, s.disturbProxy},
		{6 * time.Second, s.disturbConsul},
		{40 * time.Second, s.disturbNomad},
	} {
		lanes.Go(func() {
			// A step that fails ends its goroutine, and so the soak.
			defer cancel()
			random := rand.New(rand.NewPCG(*soakSeed, uint64(i)))
			for request.Sleep(ctx, upTo(random, 2*lane.pause)) == nil {
				lane.step(random)
			}
		})
	}
	if lanes.Wait(); !b.Failed() {
		s.check()
	}
}

func upTo(random *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(limit)))
}

// soak is a Nomad client behind the proxy, with a server of its own, and mTLS everywhere.
type soak struct {
	*proxyRig
	t testing.TB
	// jobsAPI outlasts the restarts of Nomad, which replace the rig's own clients.
	jobsAPI *api.Client

	// Each of these belongs to one lane.
	jobs         []*soakJob
	template     string
	failed       map[string]*api.AllocationListStub
	deleted      map[soakWorkload]bool
	socket       *os.File
	certificates string
	processes    []*process

	mu      sync.Mutex
	history []soakEvent
}

// soakWorkload is what one token is for. Its name is such as "service_web" or "task_app".
type soakWorkload struct{ allocID, name string }

type soakEvent struct {
	kind, detail string
	began, ended time.Time
}

func startSoak(t testing.TB) *soak {
	t.Helper()
	r := &proxyRig{consul: testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true}), owner: t}
	s := &soak{proxyRig: r, t: t, certificates: t.TempDir(), failed: map[string]*api.AllocationListStub{}, deleted: map[soakWorkload]bool{}}
	r.nodeToken = r.consul.NodeToken(t)
	r.server = testutil.StartNomad(t, testutil.NomadOptions{ACLs: true, MutualTLS: true, Config: `server { heartbeat_grace = "1h" }`})
	r.consul.Trust(t, testutil.Trust{PublicKey: r.server.PublicKey(t)})
	s.jobsAPI = r.server.ClientWith(t, r.server.ManagementToken)
	s.template = proxyJob{name: soakKey}.withTemplate(t, r).task
	s.socket, r.address = holdSocket(t, "127.0.0.1:0")

	testutil.StartNomad(t, testutil.NomadOptions{
		Join: r.server, ConsulToken: r.nodeToken, ConsulTLS: r.consul.TLS,
		BeforeStart: func(n *testutil.Nomad) {
			r.nomad = n
			env, args := s.issueCertificates(time.Now().Add(time.Hour))
			r.env = slices.Concat(r.consul.Env(r.nodeToken), env, []string{"NOMAD_ADDR=" + n.Address, "NOMAD_CACERT=" + n.CA.File})
			r.args = slices.Concat(args, []string{"--nomad-data-dir", n.DataDir, "--state-dir", t.TempDir(), "--tls-client-ca", r.consul.CA.File, "--check-every=5s", "--log-level=debug"})
			s.startOnSocket()
			n.Reconfigure(t, r.pointAtProxy)
		},
	})
	return s
}

// record runs a step, and adds it to the history.
func (s *soak) record(kind, detail string, step func()) {
	event := soakEvent{kind: kind, detail: detail, began: time.Now()}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		event.ended = time.Now()
		s.history = append(s.history, event)
	}()
	step()
}

// during reports whether an event of the kind was under way at some time between the two.
func (s *soak) during(kind string, from, to time.Time) bool {
	for _, event := range s.history {
		if event.kind == kind && event.began.Before(to) && event.ended.After(from) {
			return true
		}
	}
	return false
}

func (s *soak) proxyLog() string {
	var log strings.Builder
	for _, p := range s.processes {
		log.WriteString(p.output())
	}
	return log.String()
}

// report prints what was done. After a failure, it also saves the history and the proxy's log.
func (s *soak) report() {
	var kinds []string
	var timeline strings.Builder
	count, longest := map[string]int{}, map[string]time.Duration{}
	for _, event := range s.history {
		if count[event.kind]++; count[event.kind] == 1 {
			kinds = append(kinds, event.kind)
		}
		took := event.ended.Sub(event.began).Round(time.Millisecond)
		longest[event.kind] = max(longest[event.kind], took)
		fmt.Fprintf(&timeline, "%s %s %s (%s)\n", event.began.Format("2006-01-02T15:04:05.000Z0700"), event.kind, event.detail, took)
	}
	rows := [][]string{{"STEP", "COUNT", "LONGEST"}}
	for _, kind := range kinds {
		rows = append(rows, []string{kind, fmt.Sprint(count[kind]), longest[kind].String()})
	}
	fmt.Printf("\n%s with seed %d, on Consul %s:\n", *soakFor, *soakSeed, s.consul.Version())
	must.NoError(s.t, printTable(os.Stdout, rows))
	if s.t.Failed() {
		file, err := os.CreateTemp("", "consulhook-soak-*.log")
		must.NoError(s.t, err)
		defer file.Close()
		fmt.Fprint(file, timeline.String(), s.proxyLog())
		fmt.Println("The steps and the proxy's log are in", file.Name())
	}
}
