package widmgr_test

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"log"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
	"github.com/consulhook/consulhook/widmgr"
)

func Example() {
	service := &api.Service{Name: "${NOMAD_GROUP_NAME}", Identity: &api.WorkloadIdentity{Name: "consul-service_${NOMAD_GROUP_NAME}-"}}
	alloc := &api.Allocation{ID: "5a8530db", TaskGroup: "web", Job: &api.Job{
		TaskGroups: []*api.TaskGroup{{Name: new("web"), Services: []*api.Service{service}}},
	}}
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}

	key, err := rsa.GenerateKey(rand.Reader, 2048)
	check(err)
	signer, err := widmgr.NewLocalSigner(key)
	check(err)
	check(signer.Admit(alloc))

	env, err := taskenv.New(alloc, nil)
	check(err)
	handle, err := widmgr.ServiceHandle(service, env)
	check(err)

	manager := widmgr.NewManager(alloc, signer, nil)
	defer manager.Close()
	manager.Track([]widmgr.Handle{handle})
	identity, err := manager.Get(context.Background(), handle)
	check(err)
	fmt.Println(identity.Workload, identity.Name, identity.JWT)
	// Output: ${NOMAD_GROUP_NAME} web [redacted]
}
