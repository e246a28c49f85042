package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/testutil"
)

func TestStatusAll(t *testing.T) {
	t.Parallel()
	r := startProxyRig(t, proxyRigOptions{args: []string{"--register=false"}})
	env := append(r.consul.Env(r.consul.ManagementToken), r.nomad.Env()...)
	entries := func() []*consulapi.ServiceEntry {
		entries, _, err := r.consul.Client.Health().Service(fleet.Service, "metrics", true, nil)
		must.NoError(t, err)
		return entries
	}
	alloc := r.nomad.Run(t, newProxyJob("a").String())
	r.awaitInstances(t, alloc, 1)
	must.StrContains(t, finish(t, 0, env, "status", "--all").stdout.String(), "0 healthy, 0 unhealthy, 1 with no proxy")
	must.EqJSON(t, fmt.Sprintf(`{"nodes": [{"id": %q, "name": "nomad1", "state": "absent", "version": "", "problems": []}]}`, r.nomad.NodeID),
		finish(t, 1, env, "status", "--all", "--strict", "--json").stdout.String())

	tokenFile, grpcAddress := filepath.Join(t.TempDir(), "token"), freeAddress(t)
	must.NoError(t, os.WriteFile(tokenFile, []byte(r.nodeToken), 0o600))
	r.env = append(r.env, "CONSUL_HTTP_TOKEN=", "CONSUL_HTTP_TOKEN_FILE="+tokenFile, "CONSUL_GRPC_ADDR=unix://"+tokenFile+".no-grpc")
	r.startProxy(t, "--register", "--grpc-listen", grpcAddress)
	awaitCount(t, 1, "passing entries", func() int { return len(entries()) })
	service := entries()[0].Service
	must.Eq(t, r.metrics, net.JoinHostPort(service.Address, strconv.Itoa(service.Port)))
	// Nomad's sync removes what it takes for its own, and so does reap.
	r.stopAndLeaveNothing(t, alloc)
	finish(t, 0, env, "reap", "--apply", "--grace=0s", "--sole-cluster")
	must.Eq(t, service.CreateIndex, entries()[0].Service.CreateIndex)
	var report struct{ Nodes []fleet.Node }
	must.NoError(t, json.Unmarshal([]byte(finish(t, 0, env, "status", "--all", "--strict", "--json").stdout.String()), &report))
	must.Eq(t, []fleet.Node{{ID: r.nomad.NodeID, Name: "nomad1", State: fleet.Healthy, Version: programVersion(), Problems: []string{}, Address: r.address, GRPCAddress: grpcAddress}}, report.Nodes)

	token, _, err := r.consul.ClientWith(t, r.nodeToken).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	_, err = r.consul.Client.ACL().TokenDelete(token.AccessorID, nil)
	must.NoError(t, err)
	output := finish(t, 1, env, "status", "--all").output()
	must.StrContains(t, output, token.AccessorID+") is gone")
	must.StrNotContains(t, output, r.nodeToken)
	must.NoError(t, os.WriteFile(tokenFile, []byte(r.consul.NodeToken(t)+"\n"), 0o600))
	testutil.Eventually(t, func() error {
		status := exec.Command("consulhook", "status", "--all", "--strict")
		status.Env = append(baseEnv(t), env...)
		return status.Run()
	})

	refused := finish(t, 1, append(env, "CONSUL_HTTP_TOKEN="+r.consul.NodeToken(t)), "status", "--all", "--json")
	must.Eq(t, "", refused.stdout.String())
	must.StrContains(t, refused.stderr.String(), "lacks acl:read")
}

func TestStatusAllPrintsUnhealthyNodesLastAndEscaped(t *testing.T) {
	t.Parallel()
	var output testutil.Buffer
	must.NoError(t, printNodes(&output, []fleet.Node{
		{ID: "aaaaaaaa-1", Name: "a\x1b[2J", State: fleet.Unhealthy, Version: "v1\r", Problems: []string{"one\ttab", "two"}},
		{ID: "bbbbbbbb-1", Name: "b", State: fleet.Absent},
		{ID: "cccccccc-1", Name: "c", State: fleet.Healthy, Version: "v2"},
	}))
	must.Eq(t, strings.TrimPrefix(`
NODE      ID        STATE      VERSION  PROBLEM
c         cccccccc  healthy    v2       -
b         bbbbbbbb  absent     -        -
a\x1b[2J  aaaaaaaa  unhealthy  v1\r     one\ttab
a\x1b[2J  aaaaaaaa  unhealthy  v1\r     two

1 healthy, 1 unhealthy, 1 with no proxy
`, "\n"), output.String())
}
