package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/devconsul"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// The task stands in for Envoy, and listens nowhere. Nomad still writes Envoy's bootstrap file.
const gatewayBehindProxy = `
job "gateway" {
  group "g" {
    network {
      mode = "host"
      port "in" {}
    }
    service {
      name = "door"
      port = "in"
      connect {
        gateway {
          proxy {}
          ingress {
            listener {
              port     = 28080
              protocol = "tcp"
              service { name = "web" }
            }
          }
        }
        sidecar_task {
          driver = "raw_exec"
          config {
            command = "/bin/sleep"
            args    = ["900"]
          }
          env { CONSUL_GRPC_ADDR = %q }
        }
      }
    }
  }
}`

// meshConfig turns on the mesh, and gRPC on the given port: grpc or grpc_tls.
func meshConfig(port, address string) string {
	_, number, _ := net.SplitHostPort(address)
	return fmt.Sprintf("connect { enabled = true }\nports { %s = %s }\n", port, number)
}

// readEnvoyBootstrap returns the client that Envoy would be with that file.
func readEnvoyBootstrap(t *testing.T, path string) xdsClient {
	t.Helper()
	var bootstrap struct {
		Node    struct{ ID string }
		Static  struct{ Clusters []json.RawMessage } `json:"static_resources"`
		Dynamic struct {
			ADS struct {
				Type     string `json:"api_type"`
				Services struct {
					Metadata []struct{ Key, Value string } `json:"initial_metadata"`
				} `json:"grpc_services"`
			} `json:"ads_config"`
		} `json:"dynamic_resources"`
	}
	content, err := os.ReadFile(path)
	must.NoError(t, err)
	must.NoError(t, json.Unmarshal(content, &bootstrap))
	ads := bootstrap.Dynamic.ADS
	must.Eq(t, "x-consul-token", ads.Services.Metadata[0].Key)
	// Consul's versions nest the agent's address in different ways.
	agent := regexp.MustCompile(`"address": "(.*)",\s*"port_value": (\d+)`).FindSubmatch(bootstrap.Static.Clusters[0])
	return xdsClient{url: fmt.Sprintf("http://%s:%s", agent[1], agent[2]), token: ads.Services.Metadata[0].Value, nodeID: bootstrap.Node.ID, delta: ads.Type == "DELTA_GRPC"}
}

// moveWeb gives the mesh service "web" a new address, which nothing dials, and waits until each Envoy has heard of it.
func moveWeb(t testing.TB, server *testutil.Consul, step int, envoys ...*envoyStandIn) {
	t.Helper()
	address := fmt.Sprintf("127.1.%d.1", step)
	_, err := server.Client.Catalog().Register(&consulapi.CatalogRegistration{Node: "elsewhere", Address: "127.0.0.1", Service: &consulapi.AgentService{
		Kind: consulapi.ServiceKindConnectProxy, Service: "web-proxy", Address: address, Port: 20000,
		Proxy: &consulapi.AgentServiceConnectProxyConfig{DestinationServiceName: "web"},
	}}, nil)
	must.NoError(t, err)
	testutil.Eventually(t, func() error {
		for _, envoy := range envoys {
			if !strings.Contains(envoy.heard.String(), address) {
				return fmt.Errorf("change %d has not reached Envoy, whose streams ended so:\n%s", step, envoy.ends.String())
			}
		}
		return nil
	})
}

// startMeshRig starts a Consul that can serve gatewayBehindProxy, and leaves Nomad to the caller.
func startMeshRig(t *testing.T) (r *proxyRig, consulGRPC string) {
	t.Helper()
	consulGRPC = freeAddress(t)
	r = &proxyRig{consul: testutil.StartConsul(t, testutil.ConsulOptions{Config: meshConfig("grpc", consulGRPC)}), owner: t}
	// Nomad's server writes the gateway's configuration entry.
	r.nodeToken = r.consul.NewToken(t, devconsul.NodeRules+"\n"+`operator = "write"`)
	r.toConsul = testutil.StartProxy(t, r.consul.Address)
	if !r.consul.AtLeast("1.11") {
		// Nomad's entry has fields that an older Consul refuses.
		r.toConsul.Inject(testutil.Match{Method: http.MethodPut, Path: "/v1/config"}, testutil.Answer(http.StatusOK, "true"))
		entry := `{"Kind": "ingress-gateway", "Name": "door", "Listeners": [{"Port": 28080, "Protocol": "tcp", "Services": [{"Name": "web"}]}]}`
		_, err := r.consul.Client.Raw().Write("/v1/config", json.RawMessage(entry), nil, nil)
		must.NoError(t, err)
	}
	return r, consulGRPC
}

func (r *proxyRig) envoyOf(t *testing.T, alloc *nomadapi.Allocation) xdsClient {
	t.Helper()
	return readEnvoyBootstrap(t, filepath.Join(r.nomad.DataDir, "alloc", alloc.ID, "connect-ingress-door/secrets/envoy_bootstrap.json"))
}

func TestProxyCarriesAGatewayOverThreeTokenLifetimes(t *testing.T) {
	t.Parallel()
	// A minute is the least that Consul allows.
	const lifetime = time.Minute
	r, consulGRPC := startMeshRig(t)
	socket, proxyGRPC := holdSocket(t, "127.0.0.1:0")
	var restart func()
	r.nomad = testutil.StartNomad(t, testutil.NomadOptions{ACLs: true, ConsulAddress: r.consul.Address, ConsulToken: r.nodeToken, BeforeStart: func(n *testutil.Nomad) {
		r.env = append(r.consul.Env(r.nodeToken), "NOMAD_ADDR="+n.Address, "CONSUL_HTTP_ADDR="+r.toConsul.Address, "CONSUL_GRPC_ADDR="+consulGRPC)
		r.args = []string{"--nomad-data-dir", n.DataDir, "--state-dir", t.TempDir(), "--grpc-listen", proxyGRPC}
		r.address = freeAddress(t)
		restart = r.moveToSocket(t, socket)
		n.Reconfigure(t, r.pointAtProxy)
	}})
	r.consul.Trust(t, testutil.Trust{JWKSURL: r.nomad.JWKSURL(), MaxTokenTTL: lifetime})
	routed := fmt.Sprintf(gatewayBehindProxy, proxyGRPC)
	direct := strings.Replace(routed, "CONSUL_GRPC_ADDR", "UNUSED", 1)
	must.SliceEmpty(t, r.doctor(t, routed).findings().at(doctor.Error))
	r.doctor(t, direct).findings().at(doctor.Error).find(t, doctor.ProxyBypassed, "door", "CONSUL_GRPC_ADDR", proxyGRPC)

	began := time.Now()
	alloc := r.nomad.Run(t, routed)
	client := r.envoyOf(t, alloc)
	must.Eq(t, "http://"+proxyGRPC, client.url)

	envoy := client.keepWatching(t)
	moveWeb(t, r.consul, 0, envoy)
	restart()
	moveWeb(t, r.consul, 1, envoy)
	must.Eq(t, 1, strings.Count(envoy.ends.String(), "\n"), must.Sprint("a restart must cost one reconnect:\n", envoy.ends.String()))

	for step := 2; time.Since(began) < 3*lifetime; step++ {
		time.Sleep(3 * time.Second)
		moveWeb(t, r.consul, step, envoy)
	}
	must.Eq(t, 1, strings.Count(envoy.ends.String(), "status= "), must.Sprint("only the restart may break a stream off:\n", envoy.ends.String()))
	must.StrContains(t, envoy.ends.String(), "status="+grpcUnauthenticated, must.Sprint("Consul's end of a stream did not reach the caller"))

	// This is what Envoy gets without the proxy.
	client.url = "http://" + consulGRPC
	status, err := client.watchEndpoints(t.Context(), func([]byte) { t.Fatal("Consul served an expired token") })
	must.NoError(t, err)
	must.Eq(t, grpcUnauthenticated, status)
	must.SliceEmpty(t, r.doctor(t).findings().at(doctor.Error))
	r.nomad.Stop(t, alloc)
	r.awaitTokens(t, alloc, 0)

	bypassing := r.nomad.Run(t, strings.Replace(direct, `job "gateway"`, `job "direct"`, 1))
	r.awaitInstances(t, bypassing, 1)
	r.doctor(t).findings().at(doctor.Error).find(t, doctor.ProxyBypassed, bypassing.ID, "CONSUL_GRPC_ADDR")
}

// Envoy must not start with the dead secret, since it would run on with no configuration.
func TestAGatewayRestartsAfterItsTokenIsDeleted(t *testing.T) {
	t.Parallel()
	for name, proxied := range map[string]bool{"on stock Nomad": false, "behind the proxy": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, consulGRPC := startMeshRig(t)
			r.nomad = testutil.StartNomad(t, testutil.NomadOptions{ACLs: true, ConsulAddress: r.toConsul.Address, ConsulToken: r.nodeToken, BeforeStart: func(n *testutil.Nomad) {
				if proxied {
					r.env = append(r.consul.Env(r.nodeToken), "NOMAD_ADDR="+n.Address, "CONSUL_HTTP_ADDR="+r.toConsul.Address)
					r.startProxy(t, "--nomad-data-dir", n.DataDir, "--state-dir", t.TempDir(), "--check-every=500ms")
					n.Reconfigure(t, r.pointAtProxy)
				}
			}})
			r.consul.Trust(t, testutil.Trust{JWKSURL: r.nomad.JWKSURL()})
			job := r.nomad.Submit(t, strings.Replace(fmt.Sprintf(gatewayBehindProxy, consulGRPC), "network {", "restart { attempts = 0 }\nnetwork {", 1))
			alloc := r.nomad.AwaitAlloc(t, job, nomadapi.AllocClientStatusRunning)
			r.awaitInstances(t, alloc, 1)

			r.deleteTokens(t, "door")
			if proxied {
				// The service's new token is the one that the proxy must not swap in.
				r.awaitTokens(t, alloc, 1)
				r.doctor(t).findings().at(doctor.Error).find(t, doctor.TokenGone, alloc.ID, "connect-ingress-door", "nomad alloc stop")
			}
			must.NoError(t, r.nomad.Client.Allocations().Restart(alloc, "connect-ingress-door", nil))
			r.doctor(t).awaitEvent(job, "error creating bootstrap configuration")

			r.nomad.Stop(t, alloc)
			replacement := r.nomad.Run(t, fmt.Sprintf(gatewayBehindProxy, consulGRPC))
			moveWeb(t, r.consul, 0, r.envoyOf(t, replacement).keepWatching(t))
		})
	}
}

func TestProxyPassesGRPCOnWithAndWithoutTLS(t *testing.T) {
	t.Parallel()
	plainGRPC, tlsGRPC := freeAddress(t), freeAddress(t)
	plain := testutil.StartConsul(t, testutil.ConsulOptions{Config: meshConfig("grpc", plainGRPC)})
	config := meshConfig("grpc", tlsGRPC)
	if plain.AtLeast("1.14") {
		config = meshConfig("grpc_tls", tlsGRPC) + "tls { grpc { verify_incoming = true } }"
	}
	secure := testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true, Config: config})
	withCertificate, err := consulapi.SetupTLSConfig(secure.TLS)
	must.NoError(t, err)
	withoutCertificate := &tls.Config{RootCAs: withCertificate.RootCAs}
	serveTLS := []string{"--tls-cert", secure.ServerCertFile, "--tls-key", secure.ServerKeyFile, "--tls-client-ca", secure.TLS.CAFile}
	toPlain := append(plain.Env(plain.ManagementToken), "CONSUL_GRPC_ADDR="+plainGRPC)
	toSecure := append(secure.Env(secure.ManagementToken), "CONSUL_GRPC_ADDR=https://"+tlsGRPC)
	// A caller without a certificate gets what it would get from Consul, which checks them only in later versions.
	uncertified := grpcInvalidArgument
	if plain.AtLeast("1.14") {
		uncertified = grpcUnavailable
	}

	for name, c := range map[string]struct {
		env, args []string
		tls       *tls.Config
		to        *testutil.Consul
		want      string
	}{
		"plain to plain":             {env: toPlain, to: plain},
		"TLS to plain":               {env: toPlain, args: serveTLS, tls: withoutCertificate, to: plain},
		"TLS to TLS":                 {env: toSecure, args: serveTLS, tls: withCertificate, to: secure},
		"TLS to TLS, no certificate": {env: toSecure, args: serveTLS, tls: withoutCertificate, to: secure, want: uncertified},
		"plain to TLS":               {env: toSecure, args: append(serveTLS, "--grpc-plaintext"), to: secure, want: uncertified},
		"to a CA that is not Consul's": {
			env: append(toSecure, "CONSUL_GRPC_CACERT="+testutil.NewAuthority(t, t.TempDir(), "other").File), args: serveTLS, tls: withCertificate, to: secure, want: grpcUnavailable,
		},
	} {
		t.Run(name, func(t *testing.T) {
			address, dir := freeAddress(t), t.TempDir()
			r := &proxyRig{owner: t, nodeToken: c.to.ManagementToken, env: append([]string{"NOMAD_ADDR=unix://" + dir + "/no-nomad"}, c.env...)}
			r.startProxy(t, append([]string{"--nomad-data-dir", dir, "--state-dir", t.TempDir(), "--grpc-listen", address}, c.args...)...)
			client := xdsClient{url: "http://" + address, token: c.to.ManagementToken, delta: plain.AtLeast("1.10"), tls: c.tls}
			if c.tls != nil {
				client.url = "https://" + address
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			// Consul ends a stream whose request has no type.
			status, err := client.stream(ctx, "", nil)
			must.NoError(t, err)
			must.Eq(t, cmp.Or(c.want, grpcInvalidArgument), status)
			if c.args == nil {
				_, info := r.send(t, http.MethodGet, consul.ProxyInfoPath, nil)
				must.StrContains(t, string(info), fmt.Sprintf(`"grpc_address":%q`, address))
			}
		})
	}
}
