package main

import (
	"errors"
	"net/http"
	"os"
	"time"

	"github.com/google/uuid"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

func (r *doctorRun) consulAccessor() string {
	token, _, err := r.consul.Client.ACL().TokenReadSelf(nil)
	must.NoError(r.t, err)
	return token.AccessorID
}

func (r *doctorRun) example(path string) string {
	text, err := os.ReadFile("../../examples/" + path)
	must.NoError(r.t, err)
	return string(text)
}

func doctorTokenCases() []doctorCase {
	const consul, nomad = doctor.Consul, doctor.Nomad
	const fault, warning, info = doctor.Error, doctor.Warning, doctor.Info
	set := func(variables ...string) func(*doctorRun) { return func(r *doctorRun) { r.set(variables...) } }
	stillValid := func(system doctor.System) func(*doctorRun, doctor.Finding, doctorFindings) {
		return func(r *doctorRun, _ doctor.Finding, all doctorFindings) { all.of(system).find(r.t, doctor.TokenValid) }
	}
	asNode := func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN=" + r.consul.NodeToken(r.t)) }
	asReader := func(r *doctorRun) {
		r.set("NOMAD_TOKEN=" + r.nomad.NewToken(r.t, `namespace "default" { policy = "read" }`))
	}
	asReaper := func(r *doctorRun) {
		r.set("CONSUL_HTTP_TOKEN="+r.consul.NewToken(r.t, r.example("reap/consul-policy.hcl")), "NOMAD_TOKEN="+r.nomad.NewToken(r.t, r.example("reap/nomad-policy.hcl")))
		r.add("--for", "reaper")
	}
	return []doctorCase{
		{system: consul, level: info, code: doctor.TokenValid, says: []string{"CONSUL_HTTP_TOKEN", "global-management"}},
		{system: nomad, level: info, code: doctor.TokenValid, says: []string{"NOMAD_TOKEN", "type management"}},
		{name: "an empty file does not count", system: consul, level: info, code: doctor.TokenValid, says: []string{"in CONSUL_HTTP_TOKEN is"},
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN_FILE=" + r.file("token", "\n")) }},
		{name: "a file with CRLF", system: consul, level: info, code: doctor.TokenValid, says: []string{"CONSUL_HTTP_TOKEN_FILE"}, cause: func(r *doctorRun) {
			r.set("CONSUL_HTTP_TOKEN=", "CONSUL_HTTP_TOKEN_FILE="+r.file("token", r.consul.ManagementToken+"\r\n"))
		}},
		{name: "the agent's default token, over a socket", system: consul, level: info, code: doctor.TokenValid, says: []string{"its default token"},
			cause: func(r *doctorRun) {
				dir, err := os.MkdirTemp("", "s")
				must.NoError(r.t, err)
				r.t.Cleanup(func() { _ = os.RemoveAll(dir) })
				socket := "unix://" + dir + "/consul.sock"
				own := testutil.StartConsul(r.t, testutil.ConsulOptions{Config: `addresses { http = "127.0.0.1 ` + socket + `" }`})
				_, err = own.Client.Agent().UpdateDefaultACLToken(own.NodeToken(r.t), nil)
				must.NoError(r.t, err)
				r.set("CONSUL_HTTP_ADDR="+socket, "CONSUL_HTTP_TOKEN=")
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				all.find(r.t, doctor.TokenReads, "allowed service:read")
			}},
		{name: "where anonymous reads work", system: nomad, level: warning, code: doctor.TokenMissing, cause: func(r *doctorRun) {
			r.useStrictNomad()
			_, err := r.strict.Client.ACLPolicies().Upsert(&nomadapi.ACLPolicy{Name: "anonymous", Rules: `node { policy = "read" }`}, nil)
			must.NoError(r.t, err)
			r.set("NOMAD_TOKEN=")
		}},
		{system: consul, level: fault, code: doctor.TokenMissing, says: []string{"CONSUL_HTTP_TOKEN"}, cause: set("CONSUL_HTTP_TOKEN=")},
		{system: nomad, level: fault, code: doctor.TokenMissing, says: []string{"NOMAD_TOKEN"}, cause: set("NOMAD_TOKEN=")},
		{name: "on newer Consul", system: consul, level: fault, code: doctor.TokenMissing, cause: func(r *doctorRun) {
			r.proxy(consul).Inject(testutil.Match{}, testutil.NewerConsul())
			r.set("CONSUL_HTTP_TOKEN=")
		}},

		{system: consul, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound), says: []string{"CONSUL_HTTP_TOKEN"}, cause: set("CONSUL_HTTP_TOKEN=" + uuid.NewString())},
		{system: nomad, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound), says: []string{"NOMAD_TOKEN", "accessor ID"}, cause: set("NOMAD_TOKEN=" + uuid.NewString())},
		{name: "no UUID", system: nomad, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound), cause: set("NOMAD_TOKEN=change-me-please")},
		{name: "two lines", system: nomad, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound), cause: set("NOMAD_TOKEN=" + uuid.NewString() + "\n" + uuid.NewString())},
		{name: "two lines", system: consul, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound), cause: set("CONSUL_HTTP_TOKEN=" + uuid.NewString() + "\n" + uuid.NewString())},
		{name: "on newer Consul", system: consul, level: fault, code: doctor.Code(consultoken.CauseTokenNotFound), cause: func(r *doctorRun) {
			r.proxy(consul).Inject(testutil.Match{}, testutil.NewerConsul())
			r.set("CONSUL_HTTP_TOKEN=" + uuid.NewString())
		}},
		{system: nomad, level: fault, code: doctor.TokenExpired, says: []string{"NOMAD_TOKEN"}, cause: func(r *doctorRun) {
			token, _, err := r.nomad.Client.ACLTokens().Create(&nomadapi.ACLToken{Type: "management", ExpirationTTL: 100 * time.Millisecond}, nil)
			must.NoError(r.t, err)
			client := r.nomad.ClientWith(r.t, token.SecretID)
			testutil.Eventually(r.t, func() error {
				if _, _, err := client.Jobs().List(nil); err == nil {
					return errors.New("the token still works")
				}
				return nil
			})
			r.set("NOMAD_TOKEN=" + token.SecretID)
		}},

		{system: consul, level: fault, code: doctor.TokenSwapped, says: []string{"CONSUL_HTTP_TOKEN holds a Nomad token"},
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN=" + r.nomad.ManagementToken) }},
		{system: nomad, level: fault, code: doctor.TokenSwapped, says: []string{"NOMAD_TOKEN holds a Consul token"},
			cause: func(r *doctorRun) { r.set("NOMAD_TOKEN=" + r.consul.ManagementToken) },
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				r.set("CONSUL_HTTP_TOKEN=" + r.nomad.ManagementToken)
				both := r.findings()
				both.of(consul).find(r.t, doctor.TokenSwapped, "exchange the values of CONSUL_HTTP_TOKEN and NOMAD_TOKEN")
				both.of(nomad).find(r.t, doctor.TokenSwapped, "exchange the values of NOMAD_TOKEN and CONSUL_HTTP_TOKEN")
			}},
		{name: "by another token at hand", system: consul, level: fault, code: doctor.TokenIsAccessor,
			cause: func(r *doctorRun) {
				r.set("CONSUL_HTTP_TOKEN="+r.consulAccessor(), "CONSUL_TOKEN="+r.consul.ManagementToken)
			}},
		{name: "by a lookup token", system: consul, level: fault, code: doctor.TokenIsAccessor, cause: func(r *doctorRun) {
			r.set("CONSUL_HTTP_TOKEN=" + r.consulAccessor())
			r.add("--consul-lookup-token-file", r.file("token", r.consul.NewToken(r.t, `acl = "read"`)))
		}},
		{name: "by a lookup token", system: nomad, level: fault, code: doctor.TokenIsAccessor, cause: func(r *doctorRun) {
			token, _, err := r.nomad.Client.ACLTokens().Create(&nomadapi.ACLToken{Type: "management"}, nil)
			must.NoError(r.t, err)
			r.set("NOMAD_TOKEN=" + token.AccessorID)
			r.add("--nomad-lookup-token-file", r.file("token", "\ufeff"+r.nomad.ManagementToken+"\r\n"))
		}},

		{name: "a line end", system: consul, level: fault, code: doctor.TokenWhitespace, says: []string{`"\n"`}, then: stillValid(consul),
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN=" + r.consul.ManagementToken + "\n") }},
		{name: "quotes and a carriage return", system: nomad, level: fault, code: doctor.TokenWhitespace, then: stillValid(nomad),
			cause: func(r *doctorRun) { r.set(`NOMAD_TOKEN="` + r.nomad.ManagementToken + "\"\r") }},
		{name: "a space, which works", system: nomad, level: warning, code: doctor.TokenWhitespace, then: stillValid(nomad),
			cause: func(r *doctorRun) { r.set("NOMAD_TOKEN= " + r.nomad.ManagementToken) }},
		{name: "nothing else", system: consul, level: fault, code: doctor.TokenWhitespace, cause: set("CONSUL_HTTP_TOKEN=\n"),
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) { all.find(r.t, doctor.TokenMissing) }},
		{name: "a byte order mark", system: consul, level: fault, code: doctor.TokenWhitespace, then: stillValid(consul),
			cause: func(r *doctorRun) {
				r.set("CONSUL_HTTP_TOKEN_FILE=" + r.file("token", "\ufeff"+r.consul.ManagementToken))
			}},
		{system: consul, level: fault, code: doctor.TokenVariableIgnored, says: []string{`export CONSUL_HTTP_TOKEN="$CONSUL_TOKEN"`},
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN=", "CONSUL_TOKEN="+r.consul.ManagementToken) }},
		{name: "beside another", system: consul, level: warning, code: doctor.TokenVariableIgnored, cause: set("CONSUL_TOKEN=" + uuid.NewString())},
		{system: consul, level: warning, code: doctor.TokenFileOverrides,
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN_FILE=" + r.file("token", r.consul.NodeToken(r.t))) },
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				all.find(r.t, doctor.TokenReads, "is denied key:read")
			}},
		{name: "a token in place of its file", system: consul, level: fault, code: doctor.BadSetting, says: []string{"CONSUL_HTTP_TOKEN_FILE"},
			cause: func(r *doctorRun) { r.set("CONSUL_HTTP_TOKEN=", "CONSUL_HTTP_TOKEN_FILE="+r.consul.ManagementToken) },
			then:  func(r *doctorRun, _ doctor.Finding, all doctorFindings) { all.of(consul).find(r.t, doctor.Connected) }},

		{system: consul, level: info, code: doctor.TokenReads, cause: asNode,
			says: []string{`allowed service:read on every service, node:read on every node, agent:read on "consul1"; it is denied key:read on every key, acl:read`}},
		{system: nomad, level: info, code: doctor.TokenReads, cause: asReader, says: []string{`allowed list-jobs in namespace "default"`, "denied node:read, agent:read"}},
		{system: consul, level: info, code: doctor.NotChecked, cause: asNode, says: []string{"lacks acl:read", "auth method"}},
		{system: nomad, level: info, code: doctor.NotChecked, cause: asReader, says: []string{"lacks agent:read", "default identities"}},

		{name: "a Nomad client", system: consul, level: info, code: doctor.UseAllowed, cause: func(r *doctorRun) { asNode(r); r.add("--for", "nomad-client") }},
		{name: "the reaper", system: consul, level: info, code: doctor.UseAllowed, cause: asReaper},
		{name: "the reaper", system: nomad, level: info, code: doctor.UseAllowed, cause: asReaper},
		{name: "a Nomad client", system: consul, level: fault, code: doctor.UseRefused, says: []string{`service_prefix "" { policy = "write" }`}, cause: func(r *doctorRun) {
			r.set("CONSUL_HTTP_TOKEN=" + r.consul.NewToken(r.t, `agent_prefix "" { policy = "read" } node_prefix "" { policy = "write" } service "web" { policy = "write" }`))
			r.add("--for", "nomad-client")
		}},
		{name: "the reaper", system: consul, level: fault, code: doctor.UseRefused, says: []string{"acl:write"}, cause: func(r *doctorRun) { asNode(r); r.add("--for", "reaper") }},
		{name: "a reaper that one service is hidden from", system: consul, level: fault, code: doctor.UseRefused, says: []string{`"vault"`}, cause: func(r *doctorRun) {
			r.set("CONSUL_HTTP_TOKEN=" + r.consul.NewToken(r.t, r.example("reap/consul-policy.hcl")+`service "vault" { policy = "deny" }`))
			r.add("--for", "reaper")
		}},
		{name: "the reaper", system: nomad, level: fault, code: doctor.UseRefused, says: []string{`read-job on namespace "*"`},
			cause: func(r *doctorRun) { asReader(r); r.add("--for", "reaper") }},
		{name: "a failed request is not blamed on the reaper's token", system: nomad, level: fault, code: doctor.NotChecked, says: []string{"used as reaper", "502"},
			cause: func(r *doctorRun) {
				r.proxy(nomad).Inject(testutil.Match{Path: "/v1/agent/members"}, testutil.Answer(http.StatusBadGateway, ""))
				// Without Consul's ACLs, no other check asks for that path.
				r.set("CONSUL_HTTP_ADDR=" + testutil.StartConsul(r.t, testutil.ConsulOptions{NoACLs: true}).Address)
				r.add("--for", "reaper")
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				must.SliceEmpty(r.t, all.where(func(f doctor.Finding) bool { return f.Code == doctor.UseRefused }))
			}},
	}
}
