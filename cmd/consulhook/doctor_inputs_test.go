package main

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

func (r *doctorRun) input(name string) { r.add("testdata/inputs/" + name + ".nomad.hcl") }

// doctorInputCases are jobs and set-ups that look sound, and fail on real servers.
func doctorInputCases() []doctorCase {
	const consul, job, fault, info = doctor.Consul, doctor.Job, doctor.Error, doctor.Info
	input := func(name string, more ...func(*doctorRun)) func(*doctorRun) {
		return func(r *doctorRun) {
			r.input(name)
			for _, cause := range more {
				cause(r)
			}
		}
	}
	ownMethod := doctorTrusting(func(*doctorMethod) {})
	plainJob := func(edit func(*doctorMethod)) func(*doctorRun) {
		return func(r *doctorRun) {
			r.job(doctorJob{group: `service { name = "web" }`})
			r.trust(edit)
		}
	}
	clientToken := func(rules func(*doctorRun) string) func(*doctorRun) {
		return func(r *doctorRun) {
			r.set("CONSUL_HTTP_TOKEN=" + r.consul.NewToken(r.t, rules(r)))
			r.add("--for", "nomad-client")
		}
	}
	localToken := func(to func(*doctorCluster) *testutil.Consul) func(*doctorRun) {
		return func(r *doctorRun) {
			token, _, err := r.consul.Client.ACL().TokenCreate(&api.ACLToken{Local: true, Policies: []*api.ACLLink{{Name: "global-management"}}}, nil)
			must.NoError(r.t, err)
			r.set(to(r.doctorCluster).Env(token.SecretID)...)
		}
	}
	return []doctorCase{
		{name: "rules for the empty name", system: consul, level: fault, code: doctor.UseRefused, says: []string{"service:write on every service", "agent:read"},
			cause: clientToken(func(r *doctorRun) string {
				return r.example("../cmd/consulhook/testdata/inputs/client-policy-exact-empty.hcl")
			})},
		{name: "a client that may only read its node", system: consul, level: info, code: doctor.UseAllowed, cause: clientToken(func(*doctorRun) string { return leastClientRules })},

		{system: job, level: fault, code: doctor.ConnectNoToken, says: []string{`service "native"`, "set token in the consul block"}, cause: input("connect-native", (*doctorRun).useStrictNomad)},
		{name: "a Connect task whose agent has a token", system: job, level: info, code: doctor.LoginAllowed, cause: input("connect-native")},
		{name: "on a node without a class", system: job, level: fault, code: doctor.NameRefused, says: []string{"nomad1", `resolves to "agent-"`}, cause: input("name-node-class")},
		{name: "by the name of a real node", system: job, level: info, code: doctor.LoginAllowed, says: []string{`service identity "agent-nomad1"`},
			cause: func(r *doctorRun) { r.job(doctorJob{group: `service { name = "agent-${node.unique.name}" }`}) }},
		{name: "as Nomad's server refuses it", system: job, level: fault, code: doctor.NameRefused, says: []string{"order_db"}, cause: input("name-underscore")},
		{name: "of the job's region", system: job, level: fault, code: doctor.Code(consultoken.CauseJWTSignature), says: []string{`in region "west"`, "--auth-method NAME"},
			cause: input("region-west", (*doctorRun).useStrictNomad),
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.SliceEmpty(r.t, all.of(consul).at(fault))
				r.trust(func(m *doctorMethod) { m.config.JWKSURL, m.config.JWTValidationPubKeys = "", doctorKeys(r.t, r.west) })
				after := r.findings().of(job)
				must.Eq(r.t, after, after.at(info))
				after.find(r.t, doctor.LoginAllowed, `service identity "plain"`)
			}},
		{name: "a region that does not exist", system: job, level: fault, code: doctor.JobInvalid, says: []string{`region "west"`}, cause: input("region-west")},
		{system: job, level: fault, code: doctor.TemplateNoToken, says: []string{"`ls \"app\"`", "no Consul identity"}, cause: input("template-no-consul-block")},
		{name: "no default identity", system: job, level: fault, code: doctor.TemplateNoToken, says: []string{"add a task_identity"},
			cause: input("template-key-outside-role", (*doctorRun).useStrictNomad)},
		{system: job, level: fault, code: doctor.TemplateDenied, says: []string{"app/colour", "does not start"}, then: doctorFixWorks(),
			cause: input("template-key-outside-role", func(r *doctorRun) {
				role, _, err := r.consul.Client.ACL().RoleCreate(&api.ACLRole{Name: doctorName(), Policies: []*api.ACLLink{{Name: "nomad-default-tasks"}}}, nil)
				must.NoError(r.t, err)
				r.trust(func(m *doctorMethod) { m.rules[1].BindName = role.Name })
			})},
		{name: "its policy is deleted while doctor reads", system: job, level: fault, code: doctor.TemplateDenied, says: []string{"default/colour"},
			cause: func(r *doctorRun) {
				policy, _, err := r.consul.Client.ACL().PolicyCreate(&api.ACLPolicy{Name: doctorName(), Rules: `key_prefix "" { policy = "read" }`}, nil)
				must.NoError(r.t, err)
				_, _, err = r.consul.Client.ACL().RoleCreate(&api.ACLRole{Name: policy.Name, Policies: []*api.ACLLink{{ID: policy.ID}}}, nil)
				must.NoError(r.t, err)
				r.trust(func(m *doctorMethod) { m.rules[1].BindName = policy.Name })
				r.job(doctorJob{task: "consul {}\n" + template(`{{ key "default/colour" }}`)})
				r.proxy(consul).Inject(testutil.Match{Path: "/v1/acl/policy/" + policy.ID}, func(w http.ResponseWriter, request *http.Request, next http.Handler) {
					_, err := r.consul.Client.ACL().PolicyDelete(policy.ID, nil)
					test.NoError(r.t, err)
					next.ServeHTTP(w, request)
				})
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.Eq(r.t, all.of(consul), all.of(consul).at(info))
			}},
		{system: job, level: fault, code: doctor.GatewayDenied, says: []string{"service:write", `"legacy-db"`}, cause: input("terminating-gateway", ownMethod), then: doctorFixWorks()},
		{name: "an upstream", system: job, level: fault, code: doctor.TokenLocal, says: []string{`upstream "back"`, `"dc2"`}, cause: input("upstream-other-dc", ownMethod),
			then: func(r *doctorRun, found doctor.Finding, all doctorFindings) {
				doctorFixWorks()(r, found, all)
				r.mustKeepForeignFields()
			}},

		{name: "a token's variable, and no token", system: job, level: doctor.Warning, code: doctor.PlanWarning, says: []string{"CONSUL_TOKEN", "`consul {}`"}, cause: input("token-variable")},
		{name: "a token's file, and another user", system: job, level: doctor.Warning, code: doctor.PlanWarning, says: []string{`"nobody"`, "CONSUL_HTTP_TOKEN"}, cause: input("token-file-other-user")},
		{name: "a rule on an extra claim", system: job, level: info, code: doctor.NotChecked, says: []string{"extra_claims"},
			cause: plainJob(func(m *doctorMethod) {
				m.config.ClaimMappings["/extra_claims/team"] = "team"
				m.rules[0].Selector = `value.team == "shop"`
			})},
		{name: "tokens expire, and no client has the proxy", system: job, level: fault, code: doctor.ProxyBypassed, says: []string{"no proxy is known", "nomad1"},
			cause: plainJob(func(m *doctorMethod) { m.ttl = time.Hour })},

		{name: "a template", system: job, level: fault, code: doctor.TokenLocal, says: []string{`service "back@dc3"`, `local to "dc1"`},
			cause: func(r *doctorRun) { r.job(doctorJob{task: "consul {}\n" + template(`{{ service "back@dc3" }}`)}) }},

		{name: "with token replication", system: consul, level: fault, code: doctor.TokenLocal, says: []string{`local to datacenter "dc1"`, `in "dc3"`},
			cause: localToken(func(c *doctorCluster) *testutil.Consul { return c.replicating })},
		{name: "without token replication", system: consul, level: fault, code: doctor.TokenLocal, says: []string{`local to datacenter "dc1"`, `in "dc2"`},
			cause: localToken(func(c *doctorCluster) *testutil.Consul { return c.secondary })},
		{name: "in a datacenter that replicates tokens", system: consul, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound),
			cause: func(r *doctorRun) { r.set(r.replicating.Env(uuid.NewString())...) }},
		{system: consul, level: fault, code: doctor.Code(consultoken.CauseNoReplication), cause: func(r *doctorRun) { r.set(r.secondary.Env(r.consul.ManagementToken)...) }},

		{name: "the keys are behind mutual TLS", system: consul, level: fault, code: doctor.Code(consultoken.CauseJWKSUnreachable), says: []string{"verify_https_client", "bootstrap --copy-keys --auth-method n"},
			cause: (*doctorRun).guardKeys},
		{name: "and Nomad demands certificates", system: consul, level: fault, code: doctor.Code(consultoken.CauseAuthMethodMissing), says: []string{"verify_https_client", "--copy-keys"},
			cause: func(r *doctorRun) { r.set(r.strict.Env()...); r.add("--task-auth-method", "absent") }},
	}
}

// leastClientRules are enough for a Nomad client. The tests of live allocations run on them.
const leastClientRules = `agent_prefix "" { policy = "read" } node_prefix "" { policy = "read" } service_prefix "" { policy = "write" }`

// guardKeys demands a client certificate only once the method exists, since Consul would refuse to write it.
func (r *doctorRun) guardKeys() {
	target, err := url.Parse(r.nomad.Address)
	must.NoError(r.t, err)
	var guarded atomic.Bool
	server := httptest.NewUnstartedServer(httputil.NewSingleHostReverseProxy(target))
	server.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		if !guarded.Load() {
			return nil, nil
		}
		return &tls.Config{Certificates: server.TLS.Certificates, ClientAuth: tls.RequireAnyClientCert, MaxVersion: tls.VersionTLS12}, nil
	}}
	server.StartTLS()
	r.t.Cleanup(server.Close)
	r.trust(func(m *doctorMethod) {
		m.config.JWKSURL = server.URL + jwks.Path
		m.config.JWKSCACert = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	})
	guarded.Store(true)
}

// doctorProxyCases point the Nomad agent's consul block at a stand-in for the proxy.
func doctorProxyCases() []doctorCase {
	const nomad = doctor.Nomad
	pointAt := func(r *doctorRun, address string) {
		r.rewriteAgent(nomad, `"Addr":"`+r.consul.Address, `"Addr":"`+address)
	}
	// More keys of the answer may follow the budget.
	proxyWith := func(budget string, more func(*testutil.Proxy)) func(*doctorRun) {
		return func(r *doctorRun) {
			proxy := testutil.StartProxy(r.t, r.consul.Address)
			proxy.Inject(testutil.Match{Path: "/consulhook/proxy"}, testutil.Answer(http.StatusOK, `{"budget_seconds": `+budget+`}`))
			more(proxy)
			pointAt(r, proxy.Address)
			r.t.Cleanup(func() {
				for _, request := range proxy.Requests(testutil.Match{}) {
					must.Eq(r.t, "", request.Token)
				}
			})
		}
	}
	sound := func(*testutil.Proxy) {}
	// Doctor's own variables fit the certificate, while the block may name another host or CA.
	overTLS := func(host string, otherCA bool) func(*doctorRun) {
		return func(r *doctorRun) {
			dir := r.t.TempDir()
			authority := testutil.NewAuthority(r.t, dir, "ours")
			certificate, err := tls.LoadX509KeyPair(authority.Issue(r.t, dir, "proxy.invalid"))
			must.NoError(r.t, err)
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
				fmt.Fprint(w, map[string]string{"/consulhook/proxy": `{"budget_seconds": 4}`, "/v1/status/leader": `"a"`}[request.URL.Path])
			}))
			server.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
			server.StartTLS()
			r.t.Cleanup(server.Close)
			r.set("CONSUL_CACERT="+authority.File, "CONSUL_TLS_SERVER_NAME=proxy.invalid")
			if otherCA {
				authority = testutil.NewAuthority(r.t, r.t.TempDir(), "other")
			}
			address := strings.Replace(server.Listener.Addr().String(), "127.0.0.1", host, 1)
			r.proxy(nomad).Inject(testutil.Match{Path: "/v1/agent/self"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
				reply.Body = strings.NewReplacer(`"Addr":"`+r.consul.Address, `"Addr":"`+address,
					`"EnableSSL":false`, `"EnableSSL":true`, `"CAFile":""`, fmt.Sprintf(`"CAFile":%q`, authority.File)).Replace(reply.Body)
			}))
		}
	}
	return []doctorCase{
		{system: nomad, level: doctor.Info, code: doctor.Proxy, says: []string{"up to 4s", "waits for 5s"}, cause: proxyWith("4", sound)},
		{system: nomad, level: doctor.Warning, code: doctor.ProxyTimeout, says: []string{`timeout = "2m"`}, cause: proxyWith("60", sound)},
		{system: nomad, level: doctor.Error, code: doctor.ProxyUnhealthy, says: []string{"the disk is full"}, cause: proxyWith(`4, "problems": ["the disk is full"]`, sound)},
		{name: "just as long", system: nomad, level: doctor.Warning, code: doctor.ProxyTimeout, cause: proxyWith("5", sound)},
		{system: nomad, level: doctor.Error, code: doctor.ProxyUnreachable, says: []string{"connection refused"}, cause: func(r *doctorRun) { pointAt(r, r.refusingAddress()) }},
		{name: "HTTP in the consul block", system: nomad, level: doctor.Error, code: doctor.WrongScheme, says: []string{"speaks HTTPS", "`ssl = true`"},
			cause: func(r *doctorRun) { pointAt(r, testutil.StartConsul(r.t, testutil.ConsulOptions{TLS: true}).Address) }},
		{name: "HTTPS in the consul block", system: nomad, level: doctor.Error, code: doctor.WrongScheme, says: []string{"speaks HTTP,", "`ssl = false`"},
			cause: func(r *doctorRun) { pointAt(r, "https://"+r.consul.Address) }},
		{name: "over TLS", system: nomad, level: doctor.Info, code: doctor.Proxy, cause: overTLS("127.0.0.1", false)},
		{name: "its certificate is for another name", system: nomad, level: doctor.Error, code: doctor.ProxyUnreachable, says: []string{"not localhost"}, cause: overTLS("localhost", false)},
		{name: "its certificate is from another CA", system: nomad, level: doctor.Error, code: doctor.ProxyUnreachable, says: []string{"unknown authority"}, cause: overTLS("127.0.0.1", true)},
		{name: "its Consul is down", system: nomad, level: doctor.Error, code: doctor.ProxyUnreachable, says: []string{"Consul does not answer through it"},
			cause: proxyWith("4", func(p *testutil.Proxy) {
				p.Inject(testutil.Match{Path: "/v1/"}, testutil.Answer(http.StatusBadGateway, ""))
			})},
	}
}
