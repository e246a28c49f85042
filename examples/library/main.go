// Command library shows the library without a cluster. For each Consul login
// that an allocation wants, it signs the identity with a key of its own, and
// prints the workload and the name in the signed claims.
//
//	nomad alloc status -json ALLOC >alloc.json
//	nomad node status -json NODE >node.json
//	go run . alloc.json node.json
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"fmt"
	"log"
	"os"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/widmgr"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: library ALLOC.json NODE.json")
	}
	alloc, node := read[api.Allocation](os.Args[1]), read[api.Node](os.Args[2])
	plan, err := hooks.Wanted(alloc, node)
	check(err)

	key, err := rsa.GenerateKey(rand.Reader, 2048)
	check(err)
	signer, err := widmgr.NewLocalSigner(key)
	check(err)
	check(signer.Admit(alloc))

	for _, login := range plan.Logins {
		signed, err := signer.Sign(context.Background(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{login.Handle}})
		check(err)
		claims, _ := signed[0].JWT.UnverifiedClaims()
		fmt.Printf("%s %q logs in as %q\n", login.Kind, login.Workload, cmp.Or(claims.Service, claims.Task))
	}
}

func read[T api.Allocation | api.Node](path string) *T {
	content, err := os.ReadFile(path)
	check(err)
	decoded := new(T)
	check(json.Unmarshal(content, decoded))
	return decoded
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
