package main

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

func (r *doctorRun) useStrictNomad() {
	r.set(r.strict.Env()...)
	r.trust(func(m *doctorMethod) {
		m.config.JWKSURL, m.config.JWTValidationPubKeys = "", doctorKeys(r.t, r.strict)
	})
}

// refusingAddress is the near end of a connection: nothing listens there, and nothing else can take it.
func (r *doctorRun) refusingAddress() string {
	conn, err := net.Dial("tcp", testutil.StartProxy(r.t, r.consul.Address).Address)
	must.NoError(r.t, err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn.LocalAddr().String()
}

func (r *doctorRun) rewriteAgent(system doctor.System, old, replacement string) {
	r.proxy(system).Inject(testutil.Match{Path: "/v1/agent/self"}, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
		reply.Body = strings.ReplaceAll(reply.Body, old, replacement)
	}))
}

func doctorConnectionCases() (cases []doctorCase) {
	for system, variable := range map[doctor.System]string{doctor.Consul: "CONSUL_HTTP_ADDR", doctor.Nomad: "NOMAD_ADDR"} {
		cases = append(cases, doctorConnectionCasesOf(system, variable)...)
	}
	return append(cases, []doctorCase{
		{name: "without a client certificate", system: doctor.Nomad, level: doctor.Error, code: doctor.Code(consultoken.CauseTLS), says: []string{"NOMAD_CLIENT_CERT"},
			cause: func(r *doctorRun) { r.useStrictNomad(); r.set("NOMAD_CLIENT_CERT=", "NOMAD_CLIENT_KEY=") }},
		{name: "an address without a scheme", system: doctor.Nomad, level: doctor.Error, code: doctor.BadSetting, says: []string{"must begin with http://"},
			cause: func(r *doctorRun) { r.set("NOMAD_ADDR=" + strings.TrimPrefix(r.nomad.Address, "http://")) }},
		{name: "forced by CONSUL_HTTP_SSL", system: doctor.Consul, level: doctor.Error, code: doctor.WrongScheme, says: []string{"unset CONSUL_HTTP_SSL"},
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_ADDR=http://"+r.consul.Address, "CONSUL_HTTP_SSL=true") }},
		{name: "a slash after the address", system: doctor.Consul, level: doctor.Error, code: doctor.Code(consultoken.CauseRejected), says: []string{`remove the "/" at the end of CONSUL_HTTP_ADDR`},
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_ADDR=http://" + r.consul.Address + "/") }},
		{name: "a namespace on Community Edition", system: doctor.Consul, level: doctor.Error, code: doctor.Code(consultoken.CauseEnterpriseOnly),
			cause: func(r *doctorRun) { r.set("CONSUL_NAMESPACE=default") }},
		{name: "as newer Consul says it", system: doctor.Consul, level: doctor.Error, code: doctor.Code(consultoken.CauseNotBootstrapped),
			cause: func(r *doctorRun) {
				proxy := testutil.StartProxy(r.t, testutil.StartConsul(r.t, testutil.ConsulOptions{NotBootstrapped: true}).Address)
				proxy.Inject(testutil.Match{}, testutil.NewerBeforeBootstrap())
				proxy.Inject(testutil.Match{}, testutil.NewerConsul())
				r.set("CONSUL_HTTP_ADDR=" + proxy.Address)
			},
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				r.set("CONSUL_HTTP_TOKEN=")
				withoutToken := r.findings().at(doctor.Error)
				must.Len(r.t, 1, withoutToken)
				withoutToken.find(r.t, doctor.Code(consultoken.CauseNotBootstrapped))
			}},
		{system: doctor.Consul, level: doctor.Warning, code: doctor.Code(consultoken.CauseACLsDisabled), cause: func(r *doctorRun) {
			r.set("CONSUL_HTTP_ADDR=" + testutil.StartConsul(r.t, testutil.ConsulOptions{NoACLs: true}).Address)
		}},
		{system: doctor.Nomad, level: doctor.Warning, code: doctor.Code(consultoken.CauseACLsDisabled), cause: func(r *doctorRun) {
			open := testutil.StartNomad(r.t, testutil.NomadOptions{})
			r.set(open.Env()...)
			r.trust(func(m *doctorMethod) { m.config.JWKSURL = open.JWKSURL() })
		}},
		{name: "an agent whose server died", system: doctor.Consul, level: doctor.Error, code: doctor.Code(consultoken.CauseNoLeader), cause: func(r *doctorRun) {
			server := testutil.StartConsul(r.t, testutil.ConsulOptions{})
			agent := testutil.StartConsul(r.t, testutil.ConsulOptions{Join: server, NodeName: "client1"})
			server.Kill()
			r.set("CONSUL_HTTP_ADDR=" + agent.Address)
		}},
		{system: doctor.Consul, level: doctor.Error, code: doctor.VersionTooOld, says: []string{"upgrade to Consul 1.8"},
			cause: func(r *doctorRun) {
				r.rewriteAgent(doctor.Consul, `"Version":"`, `"Version":"1.7.3","Was":"`)
			}},
		{system: doctor.Nomad, level: doctor.Error, code: doctor.VersionTooOld, says: []string{"upgrade to Nomad 1.7"},
			cause: func(r *doctorRun) {
				r.rewriteAgent(doctor.Nomad, `"Version":"`, `"Version":"1.6.10","Was":"`)
			}},
	}...)
}

func doctorConnectionCasesOf(system doctor.System, variable string) []doctorCase {
	other := map[doctor.System]doctor.System{doctor.Consul: doctor.Nomad, doctor.Nomad: doctor.Consul}[system]
	otherIsChecked := func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
		all.of(other).find(r.t, doctor.TokenReads)
		must.Eq(r.t, all.of(other), all.of(other).at(doctor.Info))
		must.Len(r.t, 1, all.at(doctor.Error))
	}
	answer := func(status int, body string) func(*doctorRun) {
		return func(r *doctorRun) { r.proxy(system).Inject(testutil.Match{}, testutil.Answer(status, body)) }
	}
	prefix := strings.ToUpper(string(system))
	cases := []doctorCase{
		{level: doctor.Info, code: doctor.Connected, says: []string{"http://127.0.0.1:", "(from " + variable + ")"}},
		{level: doctor.Info, code: doctor.Version, says: []string{"the agent runs"}},
		{level: doctor.Error, code: doctor.Code(consultoken.CauseUnreachable), says: []string{"connection refused", variable}, then: otherIsChecked,
			cause: func(r *doctorRun) { r.set(variable + "=http://" + r.refusingAddress()) }},
		{name: "with a password in the address", level: doctor.Error, code: doctor.Code(consultoken.CauseUnreachable),
			cause: func(r *doctorRun) { r.set(variable + "=http://me:hunter22@" + r.refusingAddress()) },
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.StrNotContains(r.t, all.String(), "hunter22")
			}},
		{level: doctor.Error, code: doctor.Code(consultoken.CauseTimeout), then: otherIsChecked, cause: func(r *doctorRun) {
			r.proxy(system).Inject(testutil.Match{}, testutil.Hold(nil))
			r.add("--timeout", doctor.DefaultTimeout.String())
		}},
		{level: doctor.Error, code: doctor.Code(consultoken.CauseNoLeader), then: otherIsChecked, cause: answer(200, `""`)},
		{level: doctor.Error, code: doctor.Code(consultoken.CauseRateLimited), cause: answer(429, "")},
		{name: "another program's page", level: doctor.Error, code: doctor.Code(consultoken.CauseRejected), cause: answer(200, "<html>")},
		{name: "the other system's address", level: doctor.Error, code: doctor.Code(consultoken.CauseRejected), says: []string{"that answers at", "set " + variable}, then: otherIsChecked,
			cause: func(r *doctorRun) {
				r.set(variable + "=" + map[doctor.System]string{doctor.Consul: "http://" + r.consul.Address, doctor.Nomad: r.nomad.Address}[other])
			}},
		{name: "a line end after the address", level: doctor.Error, code: doctor.BadSetting, says: []string{"set " + variable + " to the bare address"}, then: otherIsChecked,
			cause: func(r *doctorRun) { r.set(variable + "=http://" + r.proxy(system).Address + "\r") }},
		{name: "a proxy that echoes the token", level: doctor.Error, code: doctor.Code(consultoken.CauseServerError), says: []string{"[redacted]"}, cause: func(r *doctorRun) {
			answer(502, strings.Repeat(".", 275)+r.nomad.ManagementToken+r.consul.ManagementToken)(r)
		}, then: func(r *doctorRun, found doctor.Finding, _ doctorFindings) {
			must.StrNotContains(r.t, found.Message, r.nomad.ManagementToken[:8])
			must.StrNotContains(r.t, found.Message, r.consul.ManagementToken[:8])
		}},
		{name: "an unknown CA", level: doctor.Error, code: doctor.Code(consultoken.CauseTLS), says: []string{"certificate", prefix + "_CACERT"},
			cause: func(r *doctorRun) { r.set(variable + "=" + r.strict.Address) }},
		{name: "HTTP to an HTTPS port", level: doctor.Error, code: doctor.WrongScheme, says: []string{fmt.Sprintf("export %s=https://127.0.0.1:", variable)},
			cause: func(r *doctorRun) { r.set(variable + "=" + strings.Replace(r.strict.Address, "https", "http", 1)) }},
		{name: "HTTPS to an HTTP port", level: doctor.Error, code: doctor.WrongScheme, says: []string{fmt.Sprintf("export %s=http://127.0.0.1:", variable)},
			cause: func(r *doctorRun) { r.set(variable + "=https://" + r.proxy(system).Address) }},
		{name: "a missing CA file", level: doctor.Error, code: doctor.BadSetting, says: []string{"absent.pem"}, then: otherIsChecked,
			cause: func(r *doctorRun) { r.set(prefix + "_CACERT=" + filepath.Join(r.t.TempDir(), "absent.pem")) }},
	}
	for i := range cases {
		cases[i].system = system
	}
	return cases
}
