package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

// runCluster is a stock Nomad and its Consul.
type runCluster struct {
	consul *testutil.Consul
	nomad  *testutil.Nomad
	token  string
}

func startRunCluster(t *testing.T) *runCluster {
	t.Helper()
	c := &runCluster{consul: testutil.StartConsul(t, testutil.ConsulOptions{})}
	c.token = c.consul.NodeToken(t)
	c.nomad = testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: c.consul.Address, ConsulToken: c.token, ACLs: true})
	c.consul.Trust(t, testutil.Trust{JWKSURL: c.nomad.JWKSURL()})
	return c
}

// runJob wants three tokens, and one more for each extra group service. Its
// task outlasts the stop signal for as long as the file hold exists.
func runJob(id, hold string, extra ...string) string {
	services := ""
	for _, name := range extra {
		services += fmt.Sprintf("service { name = %q }\n", name)
	}
	return fmt.Sprintf(`
job %q {
  group "web" {
    update { max_parallel = 0 }
    network {
      port "http" {}
    }
    service {
      name = "${NOMAD_GROUP_NAME}"
      port = "http"
    }
    %s
    task "app" {
      driver       = "raw_exec"
      kill_timeout = "30s"
      config {
        command = "/bin/sh"
        args    = ["-c", "trap 'while [ -e %s ]; do sleep 0.1; done; exit' INT TERM; while :; do sleep 0.2; done"]
      }
      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = "1h"
      }
      service { name = "${NOMAD_TASK_NAME}" }
    }
  }
}`, id, services, hold)
}

// followed is an allocation, and what `run` is given for it.
type followed struct {
	*runCluster
	alloc              *api.Allocation
	proxy              *testutil.Proxy
	hold               string
	stateDir, tokenDir string
}

func (c *runCluster) place(t *testing.T) *followed {
	t.Helper()
	dir := t.TempDir()
	f := &followed{
		runCluster: c, proxy: testutil.StartProxy(t, c.consul.Address),
		hold: filepath.Join(dir, "hold"), stateDir: filepath.Join(dir, "state"), tokenDir: filepath.Join(dir, "tokens"),
	}
	f.alloc = c.nomad.Run(t, runJob(uuid.NewString(), f.hold))
	f.awaitInstances(t, 2)
	return f
}

func (f *followed) start(t *testing.T, more ...string) *process {
	t.Helper()
	env := append(f.nomad.Env(), "CONSUL_HTTP_ADDR="+f.proxy.Address, "CONSUL_HTTP_TOKEN="+f.token)
	args := []string{"run", "--alloc", f.alloc.ID, "--nomad-data-dir", f.nomad.DataDir, "--token-dir", f.tokenDir, "--log-level", "trace"}
	return start(t, env, append(args, more...)...)
}

func (f *followed) startReady(t *testing.T, more ...string) *process {
	t.Helper()
	p := f.start(t, more...)
	p.awaitOutput(t, "ACCESSOR ID")
	return p
}

func (f *followed) files(t *testing.T) map[string]string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(f.tokenDir, "*.token"))
	must.NoError(t, err)
	secrets := map[string]string{}
	for _, path := range paths {
		if content, err := os.ReadFile(path); err == nil {
			secrets[filepath.Base(path)] = string(content)
		}
	}
	return secrets
}

func (f *followed) awaitTokens(t *testing.T, want ...string) {
	t.Helper()
	slices.Sort(want)
	testutil.Eventually(t, func() error {
		var got []string
		for _, token := range f.consul.TokensOf(t, f.alloc.ID) {
			stamp, _ := consultoken.ParseStamp(token.Description)
			got = append(got, strings.TrimPrefix(stamp.RequestedBy, "nomad_"))
		}
		if slices.Sort(got); !slices.Equal(want, got) || len(f.files(t)) != len(want) {
			return fmt.Errorf("Consul has %v, and there are %d files", got, len(f.files(t)))
		}
		return nil
	})
}

func (f *followed) awaitInstances(t *testing.T, want int) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if got := f.consul.InstancesOf(t, f.alloc.ID); len(got) != want {
			return fmt.Errorf("the catalog has %v", got)
		}
		return nil
	})
}

func (f *followed) mustBeRevoked(t *testing.T) {
	t.Helper()
	must.SliceEmpty(t, f.consul.TokensOf(t, f.alloc.ID))
	must.MapEmpty(t, f.files(t))
}

func (f *followed) mustNotHaveTouchedServices(t *testing.T) {
	t.Helper()
	must.SliceEmpty(t, f.proxy.Requests(testutil.Match{Contains: "deregister"}))
}

func TestRunOnStockNomad(t *testing.T) {
	t.Parallel()
	cluster := startRunCluster(t)
	for name, scenario := range map[string]func(*testing.T, *followed){
		"once":                             runOnce,
		"SIGTERM revokes":                  runRevokesOnSIGTERM,
		"update, deletion and end":         runFollowsTheAllocation,
		"state survives restarts":          runKeepsState,
		"a stored token is dead":           runWritesNoDeadToken,
		"stays until no logout is pending": runStaysUntilNoLogoutIsPending,
		"purge":                            runOutlastsAPurgedJob,
		"bad input":                        runRefusesBadInput,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario(t, cluster.place(t))
		})
	}
}

func runOnce(t *testing.T, f *followed) {
	p := f.start(t, "--once", "--json", "--state-dir", f.stateDir, "--alloc", f.alloc.ID[:8])
	p.mustExit(t, 0)
	var document runDocument
	must.NoError(t, json.Unmarshal([]byte(p.stdout.String()), &document))
	must.Eq(t, f.alloc.ID, document.AllocID)
	must.Len(t, 3, document.Tokens)
	must.Eq(t, []string{"web", "app", "app"}, []string{document.Tokens[0].Name, document.Tokens[1].Name, document.Tokens[2].Name})
	f.mustBeRevoked(t)
	f.mustNotHaveTouchedServices(t)
}

func runRevokesOnSIGTERM(t *testing.T, f *followed) {
	p := f.startReady(t, "--nomad-rpc", f.nomad.RPCAddress)
	files := f.files(t)
	must.Eq(t, []string{"service.web.http.token", "task.app.service.app.token", "task.app.token"}, slices.Sorted(maps.Keys(files)))
	must.FileMode(t, filepath.Join(f.tokenDir, "task.app.token"), 0o600)
	token, _, err := f.consul.ClientWith(t, files["service.web.http.token"]).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	must.Eq(t, "web", token.ServiceIdentities[0].ServiceName)
	stamp, _ := consultoken.ParseStamp(token.Description)
	must.Eq(t, f.nomad.NodeID, stamp.NodeID)
	must.NotEq(t, "", stamp.KeyID)

	p.signal(t, syscall.SIGTERM)
	p.mustExit(t, 0)
	f.mustBeRevoked(t)
	f.mustNotHaveTouchedServices(t)
	nodeSecret, err := os.ReadFile(filepath.Join(f.nomad.DataDir, "client", "secret-id"))
	must.NoError(t, err)
	for _, secret := range append(slices.Collect(maps.Values(files)), f.token, f.nomad.ManagementToken, string(nodeSecret), "eyJ") {
		must.StrNotContains(t, p.output(), secret)
	}
}

func runFollowsTheAllocation(t *testing.T, f *followed) {
	p := f.startReady(t, "--check-every", "200ms")
	before := f.files(t)
	f.nomad.Submit(t, runJob(f.alloc.JobID, f.hold, "added"))
	f.awaitTokens(t, "service_web", "service_app", "task_app", "service_added")
	f.nomad.Submit(t, runJob(f.alloc.JobID, f.hold, "renamed"))
	f.awaitTokens(t, "service_web", "service_app", "task_app", "service_renamed")
	must.Eq(t, before["task.app.token"], f.files(t)["task.app.token"])

	_, err := f.consul.ClientWith(t, before["task.app.token"]).ACL().Logout(nil)
	must.NoError(t, err)
	testutil.Eventually(t, func() error {
		_, _, err := f.consul.ClientWith(t, f.files(t)["task.app.token"]).ACL().TokenReadSelf(nil)
		return err
	})

	f.nomad.Stop(t, f.alloc)
	p.mustExit(t, 0)
	f.mustBeRevoked(t)
	must.SliceEmpty(t, f.consul.InstancesOf(t, f.alloc.ID))
}

func runKeepsState(t *testing.T, f *followed) {
	first := f.startReady(t, "--state-dir", f.stateDir)
	files := f.files(t)
	second := f.start(t, "--state-dir", f.stateDir)
	second.mustExit(t, 1)
	must.StrContains(t, second.stderr.String(), "another process has it open")
	second = f.start(t, "--once")
	second.mustExit(t, 1)
	must.StrContains(t, second.stderr.String(), "another process writes its tokens to")
	first.signal(t, syscall.SIGTERM)
	first.mustExit(t, 0)

	f.proxy.Down()
	third := f.startReady(t, "--state-dir", f.stateDir)
	third.signal(t, syscall.SIGTERM)
	third.mustExit(t, 0)
	f.proxy.Up()
	must.Eq(t, files, f.files(t))
	must.Len(t, 3, f.consul.TokensOf(t, f.alloc.ID))

	// The allocation ends, and is forgotten, while nothing follows it.
	_, _, err := f.nomad.Client.Jobs().Deregister(f.alloc.JobID, true, nil)
	must.NoError(t, err)
	f.start(t, "--state-dir", f.stateDir).mustExit(t, 0)
	f.mustBeRevoked(t)
	must.Len(t, 3, f.proxy.Requests(testutil.Match{Path: "/v1/acl/login"}))
}

func runWritesNoDeadToken(t *testing.T, f *followed) {
	p := f.startReady(t, "--state-dir", f.stateDir)
	const file = "task.app.token"
	for _, replaceable := range []bool{true, false} {
		dead := f.files(t)[file]
		p.signal(t, syscall.SIGTERM)
		p.mustExit(t, 0)
		_, err := f.consul.ClientWith(t, dead).ACL().Logout(nil)
		must.NoError(t, err)
		must.NoError(t, os.RemoveAll(f.tokenDir))

		// While the login is held, nothing can hide a dead secret by writing over it.
		logins, release := testutil.Match{Path: "/v1/acl/login"}, make(chan struct{})
		held := f.proxy.Inject(logins, testutil.Hold(release))
		if !replaceable {
			f.proxy.Inject(logins, testutil.Answer(403, "Permission denied"))
		}
		p = f.start(t, "--state-dir", f.stateDir)
		testutil.Eventually(t, func() error {
			if held.Hits() == 0 {
				return errors.New("no login has arrived")
			}
			return nil
		})
		must.MapNotContainsKey(t, f.files(t), file)
		close(release)
		p.awaitOutput(t, "ACCESSOR ID")
		must.NotEq(t, dead, f.files(t)[file])
		f.proxy.Heal()
		f.awaitTokens(t, "service_web", "service_app", "task_app")
	}
}

func runStaysUntilNoLogoutIsPending(t *testing.T, f *followed) {
	p := f.startReady(t)
	f.proxy.Down()
	f.nomad.Stop(t, f.alloc)
	p.awaitOutput(t, "clean-up goes on in the background")
	must.True(t, p.running())
	f.proxy.Up()
	p.mustExit(t, 0)
	f.mustBeRevoked(t)
}

func runOutlastsAPurgedJob(t *testing.T, f *followed) {
	p := f.startReady(t)
	must.NoError(t, os.WriteFile(f.hold, nil, 0o600))
	_, _, err := f.nomad.Client.Jobs().Deregister(f.alloc.JobID, true, nil)
	must.NoError(t, err)
	p.awaitOutput(t, "waiting for its tasks to end")
	must.Len(t, 3, f.consul.TokensOf(t, f.alloc.ID))
	must.NoError(t, os.Remove(f.hold))
	p.mustExit(t, 0)
	f.mustBeRevoked(t)
}

func runRefusesBadInput(t *testing.T, f *followed) {
	otherSecret := filepath.Join(t.TempDir(), "client")
	must.NoError(t, os.Mkdir(otherSecret, 0o700))
	must.NoError(t, os.WriteFile(filepath.Join(otherSecret, "client-id"), []byte(f.nomad.NodeID), 0o600))
	must.NoError(t, os.WriteFile(filepath.Join(otherSecret, "secret-id"), []byte(uuid.NewString()), 0o600))
	for message, args := range map[string][]string{
		"Nomad does not know the allocation": {"--alloc", uuid.NewString()},
		"is not an allocation ID":            {"--alloc", "../nodes"},
		"must be the data_dir":               {"--nomad-data-dir", t.TempDir()},
		"signing was refused by Nomad":       {"--nomad-data-dir", filepath.Dir(otherSecret)},
		"the auth method does not exist":     {"--task-auth-method", "missing"},
		"creating the token folder":          {"--token-dir", writeFile(t, "a-file", "")},
	} {
		p := f.start(t, args...)
		p.mustExit(t, 1)
		must.StrContains(t, p.stderr.String(), message)
		f.mustBeRevoked(t)
	}
}

func TestRunKeepsALostAllocationWhoseTasksStillRun(t *testing.T) {
	t.Parallel()
	f := startRunCluster(t).place(t)
	p := f.startReady(t)
	must.NoError(t, os.WriteFile(f.hold, nil, 0o600))
	_, _, err := f.nomad.Client.Nodes().Purge(f.nomad.NodeID, nil)
	must.NoError(t, err)
	p.awaitOutput(t, "client_status=lost")
	must.Len(t, 3, f.consul.TokensOf(t, f.alloc.ID))
	p.signal(t, syscall.SIGTERM)
	p.mustExit(t, 0)
	f.mustNotHaveTouchedServices(t)
}

func TestRunOnceWithMutualTLS(t *testing.T) {
	t.Parallel()
	c := &runCluster{consul: testutil.StartConsul(t, testutil.ConsulOptions{})}
	c.token = c.consul.NodeToken(t)
	c.nomad = testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: c.consul.Address, ConsulToken: c.token, MutualTLS: true, Region: "eu"})
	c.consul.Trust(t, testutil.Trust{PublicKey: c.nomad.PublicKey(t)})
	runOnce(t, c.place(t))
}
