package doctor

import (
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"

	"github.com/consulhook/consulhook/testutil"
)

func TestRestartRisks(t *testing.T) {
	version := func(number uint64, services ...string) *api.Job {
		job := testutil.Alloc(t, testutil.Group(testutil.Services(services...))).Job
		job.Version, job.JobModifyIndex = &number, new(10*number)
		return job
	}
	history := []*api.Job{version(1, "web"), version(2, "web", "api"), version(3, "web", "api", "admin")}
	for name, c := range map[string]struct {
		created uint64
		kept    []*api.Job
		risky   []string
		lost    bool
	}{
		"started with the first version":  {15, history, []string{"api", "admin"}, false},
		"started with the second version": {25, history, []string{"admin"}, false},
		"started with the last version":   {35, history, nil, false},
		"the first version is gone":       {15, history[1:], []string{"admin"}, true},
	} {
		a := running(t, 0, 100, "web", "api", "admin")
		a.CreateIndex, a.Job.Version, a.Job.JobModifyIndex = c.created, new(uint64(3)), new(uint64(30))
		a.markAdded(c.kept)
		risks := a.restartRisks()
		test.Eq(t, c.lost, a.historyLost, test.Sprint(name))
		test.Len(t, len(c.risky), risks, test.Sprint(name))
		for i := range min(len(risks), len(c.risky)) {
			test.StrHasPrefix(t, `service "`+c.risky[i]+`"`, risks[i].Message)
		}
	}
}
