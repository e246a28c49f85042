package testutil

import (
	"testing"

	"github.com/shoenig/test/must"
)

const stagedJob = `
job "staged" {
  group "g" {
    task "before" {
      driver = "raw_exec"
      lifecycle { hook = "prestart" }
      config {
        command = "/bin/sleep"
        args    = ["2"]
      }
    }
    task "main" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
    }
    task "after" {
      driver = "raw_exec"
      lifecycle { hook = "poststop" }
      config { command = "/bin/true" }
    }
  }
}`

func TestRunWaitsForEveryTaskButPoststop(t *testing.T) {
	t.Parallel()
	alloc := StartNomad(t, NomadOptions{}).Run(t, stagedJob)
	must.Eq(t, "running", alloc.TaskStates["main"].State)
	must.Eq(t, "pending", alloc.TaskStates["after"].State)
}
