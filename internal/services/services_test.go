package services_test

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/services"
)

func TestAllocationOf(t *testing.T) {
	t.Parallel()
	const id = "080eb8b4-d0fc-ca9c-9bd1-8fa73993fef3"
	for serviceID, want := range map[string]string{
		"_nomad-task-" + id + "-group-web-web-http":               id,
		"_nomad-task-" + id + "-group-web-web-http-sidecar-proxy": id,
		"copy-of_nomad-task-" + id + "-app-app-":                  "",
		"_nomad-task-" + id[:35] + "-app-app-":                    "",
		"_nomad-client-" + id:                                     "",
	} {
		got, ok := services.AllocationOf(serviceID)
		must.Eq(t, want, got)
		must.Eq(t, want != "", ok)
	}
}
