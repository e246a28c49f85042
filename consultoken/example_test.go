package consultoken_test

import (
	"context"
	"fmt"
	"log"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
)

// This needs a Consul to run against. fixedJWT is any [consultoken.JWTSource].
func ExampleManager_Keep() {
	manager, err := consultoken.Open(consultoken.Config{
		Clusters:   map[string]*api.Config{consultoken.DefaultCluster: api.DefaultConfig()},
		LedgerPath: "/var/lib/consulhook/ledger.db",
	})
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close()

	keeper, err := manager.Keep("5a8530db", fixedJWT("eyJ..."), func(tokens []consultoken.Token) error {
		fmt.Println("now using", tokens[0].AccessorID)
		return nil
	})
	if err != nil {
		log.Print(err)
		return
	}
	task := consultoken.Key{Cluster: consultoken.DefaultCluster, Task: "app", Identity: "consul_default", Workload: "app", Name: "app"}
	want := []consultoken.Spec{{Key: task, AuthMethod: "nomad-workloads", Stamp: consultoken.Stamp{AllocID: "5a8530db"}}}
	log.Print(keeper.Reconcile(context.Background(), want))
	log.Print(manager.Revoke(context.Background(), "5a8530db"))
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
