package consultoken_test

import (
	"context"
	"fmt"
	"log"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil/fake"
)

// This needs a Consul to run against.
func ExampleManager_Want() {
	manager, err := consultoken.Open(consultoken.Config{LedgerPath: "/var/lib/consulhook/ledger.db"})
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close()
	log.Print(manager.AddCluster(consultoken.DefaultCluster, api.DefaultConfig()))

	const allocID = "5a8530db"
	task := consultoken.Key{Cluster: consultoken.DefaultCluster, Task: "app", Identity: "consul_default", Workload: "app", Name: "app"}
	manager.Want(allocID, consultoken.Claim{JWTs: fake.JWTs{}, Publish: func(tokens []consultoken.Token) error {
		fmt.Println("now using", tokens[0].AccessorID)
		return nil
	}})
	manager.Want(allocID, consultoken.Update{Specs: []consultoken.Spec{{Key: task, AuthMethod: "nomad-workloads", Stamp: consultoken.Stamp{AllocID: allocID}}}})
	log.Print(manager.Want(allocID, consultoken.Start{})(context.Background()))
	log.Print(manager.Want(allocID, consultoken.Revoke{})(context.Background()))
}

func ExampleClassify() {
	cause := consultoken.Classify(api.StatusError{Code: 500, Body: "rpc error making call: No cluster leader"})
	fmt.Println(cause, cause.Temporary(), cause.Explain().Why)
	// Output: no-leader true Consul has no leader
}

func ExampleParseStamp() {
	stamp, ok := consultoken.ParseStamp(`token created via login: {"alloc_id":"5a8530db","requested_by":"nomad_service_web"}`)
	fmt.Println(stamp.AllocID, stamp.RequestedBy, ok)
	_, ok = consultoken.ParseStamp("made by hand")
	fmt.Println(ok)
	// Output:
	// 5a8530db nomad_service_web true
	// false
}
