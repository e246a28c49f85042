package testutil_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

const sleepingJob = `
job "shop" {
  group "web" {
    service { name = "web" }
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
    }
  }
}`

func TestAKilledNomadLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "nomad")
	var dataDir, allocID string
	t.Run("with a running task", func(t *testing.T) {
		consul := testutil.StartConsul(t, testutil.ConsulOptions{})
		nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(t), ACLs: true})
		consul.Trust(t, testutil.Trust{JWKSURL: nomad.JWKSURL()})
		dataDir, allocID = nomad.DataDir, nomad.Run(t, sleepingJob).ID
		testutil.Eventually(t, func() error {
			if n := len(consul.InstancesOf(t, allocID)); n != 1 {
				return fmt.Errorf("%d instances", n)
			}
			return nil
		})
		must.Positive(t, processesOf(t, allocID))
		nomad.Kill()
	})
	must.DirNotExists(t, dataDir)
	must.Zero(t, processesOf(t, allocID))
}

func processesOf(t *testing.T, allocID string) (count int) {
	t.Helper()
	environments, err := filepath.Glob("/proc/[0-9]*/environ")
	must.NoError(t, err)
	for _, path := range environments {
		if environment, _ := os.ReadFile(path); strings.Contains(string(environment), allocID) {
			count++
		}
	}
	return count
}
