package hooks_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/widmgr"
)

func ExampleWanted() {
	alloc := &api.Allocation{TaskGroup: "web", Job: &api.Job{TaskGroups: []*api.TaskGroup{{
		Name: new("web"),
		Services: []*api.Service{{
			Name:     "${NOMAD_GROUP_NAME}-${meta.rack}",
			Identity: &api.WorkloadIdentity{Name: "consul-service_${NOMAD_GROUP_NAME}-${meta.rack}-"},
		}},
	}}}}
	plan, err := hooks.Wanted(alloc, &api.Node{Meta: map[string]string{"rack": "r1"}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plan.Logins[0].Key())
	// Output: service "web-r1"
}

// TaskEnv, RunnerUpdateRequest and the variables at the top stand in for a Nomad client's own.
func ExampleNewNomadHook() {
	stateDir, _ := os.MkdirTemp("", "client")
	defer os.RemoveAll(stateDir)
	logger, apiConfig := hclog.NewNullLogger(), consulapi.DefaultConfig()
	_, _ = consulapi.NewClient(apiConfig)
	cluster, serviceAuthMethod, taskAuthMethod := "default", "nomad-workloads", "nomad-workloads"
	alloc, clientNode, signer, resources := &Allocation{ID: "5a8530db"}, &ClientNode{}, &clientSigner{}, &hookResources{}

	// 1. Once, in an agent that is a client.
	node, err := hooks.Open(hooks.Config{LedgerPath: filepath.Join(stateDir, "consulhook"), Logger: logger})
	if err != nil {
		log.Panic(err)
	}

	// 2. Once for each Consul cluster.
	if err := node.Attach(cluster, apiConfig, serviceAuthMethod, taskAuthMethod); err != nil {
		log.Panic(err)
	}

	// 3. For each allocation, in the place of Nomad's own Consul hook.
	hook, err := hooks.NewNomadHook[*TaskEnv, *RunnerUpdateRequest](node, hooks.NomadConfig{
		Alloc: alloc, Node: clientNode, Signer: widmgr.NomadSigner(signer.SignIdentities), Resources: resources,
	})
	if err != nil {
		log.Panic(err)
	}

	fmt.Println(hook.Name(), node.Close())
	// Output: consul <nil>
}

func TestTheDocsShowTheExamplesLines(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/linking.md")
	must.NoError(t, err)
	source, err := os.ReadFile("example_test.go")
	must.NoError(t, err)
	_, code, found := strings.Cut(string(page), "```go\n")
	must.True(t, found)
	code, _, _ = strings.Cut(code, "```")
	must.StrContains(t, strings.ReplaceAll(string(source), "\n\t", "\n"), code)
}
