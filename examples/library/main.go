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

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/widmgr"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: library ALLOC.json NODE.json")
	}
	var alloc api.Allocation
	var node api.Node
	check(json.Unmarshal(must(os.ReadFile(os.Args[1])), &alloc))
	check(json.Unmarshal(must(os.ReadFile(os.Args[2])), &node))

	key := must(rsa.GenerateKey(rand.Reader, 2048))
	signer := must(widmgr.NewLocalSigner(key))
	check(signer.Admit(&alloc))

	for _, login := range must(hooks.Wanted(&alloc, &node)).Logins {
		signed := must(signer.Sign(context.Background(), widmgr.Request{AllocID: alloc.ID, Handles: []widmgr.Handle{login.Handle}}))
		var claims widmgr.Claims
		check(must(jwt.ParseSigned(signed[0].JWT.Reveal(), []jose.SignatureAlgorithm{jose.RS256})).Claims(&key.PublicKey, &claims))
		fmt.Printf("%s %q logs in as %q\n", login.Kind, login.Workload, cmp.Or(claims.Service, claims.Task))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
