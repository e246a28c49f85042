package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

const (
	soakMaxJobs = 24
	// soakKey names the key that the jobs' templates read.
	soakKey = "soak"
)

// The kinds of step that can make an allocation fail, or lose the answer to a login.
const (
	proxyCrash  = "proxy killed"
	consulCrash = "Consul killed"
	clientCrash = "Nomad client killed"
)

type soakJob struct {
	proxyJob
	kind string
	// die makes the check of its service fail.
	die func()
}

func (s *soak) changeJobs(random *rand.Rand) {
	s.noteFailures()
	// The more jobs there are, the less likely another starts.
	i := random.IntN(soakMaxJobs)
	switch {
	case i >= len(s.jobs):
		job := &soakJob{kind: []string{api.JobTypeService, api.JobTypeBatch, api.JobTypeSystem}[random.IntN(3)]}
		job.proxyJob, job.die = newProxyJob(someServices(random)...).withCheckedService(s.t)
		if job.batch = job.kind == api.JobTypeBatch; job.batch {
			job.script = fmt.Sprint("exec sleep ", random.IntN(15))
		}
		if random.IntN(2) == 0 {
			job.task = s.template
		}
		s.jobs = append(s.jobs, job)
		s.record(job.kind+" job started", job.name, func() { s.submit(job) })
	case random.IntN(2) == 0:
		job := s.jobs[i]
		job.services = someServices(random)
		s.record("job changed in place", fmt.Sprint(job.name, job.services), func() { s.submit(job) })
	default:
		s.stopJob(i, random.IntN(4) == 0)
	}
}

func someServices(random *rand.Rand) []string {
	return slices.DeleteFunc([]string{"a", "b", "c", "d"}, func(string) bool { return random.IntN(2) == 0 })
}

func (s *soak) submit(job *soakJob) {
	testutil.Eventually(s.t, func() error {
		parsed, err := s.jobsAPI.Jobs().ParseHCL(job.String(), false)
		if err != nil {
			return err
		}
		if parsed.Type = &job.kind; job.kind == api.JobTypeSystem {
			parsed.TaskGroups[0].ReschedulePolicy = nil
		}
		_, _, err = s.jobsAPI.Jobs().Register(parsed, nil)
		return err
	})
}

func (s *soak) stopJob(i int, purge bool) {
	name := s.jobs[i].name
	s.jobs = slices.Delete(s.jobs, i, i+1)
	s.record(map[bool]string{false: "job stopped", true: "job purged"}[purge], name, func() {
		testutil.Eventually(s.t, func() error {
			_, _, err := s.jobsAPI.Jobs().Deregister(name, purge, nil)
			return err
		})
	})
}

func (s *soak) allocations() (allocs []*api.AllocationListStub) {
	testutil.Eventually(s.t, func() (err error) {
		allocs, _, err = s.jobsAPI.Allocations().List(nil)
		return err
	})
	return allocs
}

// noteFailures keeps the failed allocations, which a purge would make Nomad forget.
func (s *soak) noteFailures() {
	for _, alloc := range s.allocations() {
		if alloc.ClientStatus == api.AllocClientStatusFailed {
			s.failed[alloc.ID] = alloc
		}
	}
}

func (s *soak) disturbProxy(random *rand.Rand) {
	switch choice := random.IntN(10); {
	case choice < 6:
		s.record("proxy restarted", "", func() {
			s.process.signal(s.t, syscall.SIGTERM)
			s.process.mustExit(s.t, 0)
			s.startOnSocket()
		})
	case choice < 9:
		s.record("certificates renewed", "", s.renewCertificates)
	default:
		s.record(proxyCrash, "", s.startOnSocket)
	}
}

// startOnSocket starts the proxy as systemd does, on a socket that outlives it. It kills one that still runs.
func (s *soak) startOnSocket() {
	s.startProxyCommand(withoutLog{s.t}, s.commandOnSockets([]*os.File{s.socket}))
	s.processes = append(s.processes, s.process)
}

// withoutLog keeps the logs of dozens of proxies from burying the findings.
type withoutLog struct{ testing.TB }

func (withoutLog) Logf(string, ...any) {}

// issueCertificates writes the proxy's four certificates, and returns the settings that name them.
func (s *soak) issueCertificates(expires time.Time) (env, args []string) {
	certificate, key := s.consul.CA.IssueUntil(s.t, s.certificates, "proxy.consul", expires)
	env = append(env, "CONSUL_CLIENT_CERT="+certificate, "CONSUL_CLIENT_KEY="+key)
	certificate, key = s.server.CA.IssueUntil(s.t, s.certificates, "cli.global.nomad", expires)
	env = append(env, "NOMAD_CLIENT_CERT="+certificate, "NOMAD_CLIENT_KEY="+key)
	certificate, key = s.server.CA.IssueUntil(s.t, s.certificates, "client.global.nomad", expires)
	args = append(args, "--nomad-rpc-cert", certificate, "--nomad-rpc-key", key)
	certificate, key = s.consul.CA.IssueUntil(s.t, s.certificates, "localhost", expires)
	return env, append(args, "--tls-cert", certificate, "--tls-key", key)
}

// renewCertificates waits until the running proxy has taken up all four.
func (s *soak) renewCertificates() {
	expires := time.Now().Add(time.Hour)
	s.issueCertificates(expires)
	awaitCount(s.t, 4, "renewed certificates in use", func() int {
		_, page := s.page(s.t, "/metrics")
		return strings.Count(page, fmt.Sprintf("} %g\n", float64(expires.Unix())))
	})
}

func (s *soak) disturbConsul(random *rand.Rand) {
	if random.IntN(6) == 0 {
		s.crash(consulCrash, s.consul, random)
		return
	}
	choice, running := random.Int(), map[string]bool{}
	for _, alloc := range s.allocations() {
		running[alloc.ID] = alloc.ClientStatus == api.AllocClientStatusRunning && alloc.DesiredStatus == api.AllocDesiredStatusRun
	}
	tokens := s.consul.LoginTokens(s.t)
	for i := range tokens {
		token := tokens[(choice%len(tokens)+i)%len(tokens)]
		if workload := workloadOf(token.Description); running[workload.allocID] {
			s.deleted[workload] = true
			s.record("token deleted", fmt.Sprint(workload, token.AccessorID), func() {
				// The allocation may have ended meanwhile.
				if _, err := s.consul.Client.ACL().TokenDelete(token.AccessorID, nil); consultoken.Classify(err) != consultoken.CauseTokenNotFound {
					must.NoError(s.t, err)
				}
			})
			return
		}
	}
}

func workloadOf(description string) soakWorkload {
	stamp, _ := consultoken.ParseStamp(description)
	return soakWorkload{stamp.AllocID, strings.TrimPrefix(stamp.RequestedBy, "nomad_")}
}

func (s *soak) disturbNomad(random *rand.Rand) {
	if random.IntN(3) == 0 {
		s.crash("Nomad server killed", s.server, random)
	} else {
		s.crash(clientCrash, s.nomad, random)
	}
}

type killable interface {
	Kill()
	Resume(testing.TB)
}

func (s *soak) crash(kind string, agent killable, random *rand.Rand) {
	s.record(kind, "", func() {
		agent.Kill()
		time.Sleep(upTo(random, 5*time.Second))
		agent.Resume(s.t)
	})
}
