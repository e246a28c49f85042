package main

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/testutil"
)

// startOwnCluster gives the run a cluster whose Nomad has a Consul token with these rules, which it returns.
func (r *doctorRun) startOwnCluster(consulConfig, rules string, options testutil.NomadOptions) (token string) {
	consul := testutil.StartConsul(r.t, testutil.ConsulOptions{Config: `acl { token_ttl = "1ms" policy_ttl = "1ms" } ` + consulConfig})
	options.ACLs, options.ConsulAddress, options.ConsulToken = true, consul.Address, consul.NewToken(r.t, rules)
	nomad := testutil.StartNomad(r.t, options)
	consul.Trust(r.t, testutil.Trust{JWKSURL: nomad.JWKSURL()})
	*r = *(&doctorCluster{consul: consul, nomad: nomad}).newRun(r.t)
	return options.ConsulToken
}

// templatesNeedAToken reports whether this Nomad has use_client_consul_token, without
// which a template that has no identity can read nothing.
func (c *doctorCluster) templatesNeedAToken(t *testing.T) bool {
	node, _, err := c.nomad.Client.Nodes().Info(c.nomad.NodeID, nil)
	must.NoError(t, err)
	return !nomad.Before(node.Attributes["nomad.version"], "2.0.4")
}

// doctorAgentCases break an agent's settings, so each has a cluster of its own.
func doctorAgentCases() []doctorCase {
	return []doctorCase{
		{name: "Nomad's token lacks agent:read", system: doctor.Nomad, level: doctor.Error, code: doctor.ConsulNotFound, says: []string{"nomad1", "agent:read"},
			cause: func(r *doctorRun) {
				r.startOwnCluster("", strings.Replace(leastClientRules, `agent_prefix "" { policy = "read" }`, "", 1), testutil.NomadOptions{})
			}},

		{name: "Nomad's token is deleted", system: doctor.Consul, level: doctor.Warning, code: doctor.InstanceStale, says: []string{`"stopped"`, "the token in the Nomad client's consul block"},
			cause: func(r *doctorRun) {
				token := r.startOwnCluster("", leastClientRules, testutil.NomadOptions{})
				alloc := r.runJob(doctorJob{group: `service { name = "stopped" }`})
				r.awaitPassing("stopped", 1)
				deleteOwnToken(r.t, r.consul, token)
				r.nomad.Stop(r.t, alloc)
				r.add("--all")
			},
			then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
				alloc := r.runJob(doctorJob{group: `service { name = "new" }`})
				r.findings().at(doctor.Error).find(r.t, doctor.InstanceMissing, alloc.ID, "the token in the Nomad client's consul block")
			}},

		{name: "the servers get default identities later", system: doctor.Job, level: doctor.Warning, code: doctor.LoginNotMade, says: []string{`task "early"`, "submit the job again"},
			cause: func(r *doctorRun) {
				r.startOwnCluster("", leastClientRules+` key_prefix "" { policy = "read" }`, testutil.NomadOptions{
					NoDefaultIdentities: true, Config: `client { template { use_client_consul_token = true } }`,
				})
				_, err := r.consul.Client.KV().Put(&api.KVPair{Key: "app/colour", Value: []byte("red")}, nil)
				must.NoError(r.t, err)
				job := doctorJob{taskName: "early", group: `service { name = "early" }`, task: "consul {}\n"}
				if r.templatesNeedAToken(r.t) {
					job.task += template(`{{ key "app/colour" }}`)
				}
				r.runJob(job)
				r.awaitPassing("early", 1)
				r.nomad.Kill()
				r.nomad.Reconfigure(r.t, func(options *testutil.NomadOptions) { options.NoDefaultIdentities = false })
				r.nomad.Resume(r.t)
				r.add("--all")
			},
			then: func(r *doctorRun, _ doctor.Finding, all doctorFindings) {
				all.at(doctor.Warning).find(r.t, doctor.LoginNotMade, `service "early"`, "submit the job again")
				if r.templatesNeedAToken(r.t) {
					all.at(doctor.Info).find(r.t, doctor.TemplateNoToken, "use_client_consul_token")
				}
				must.StrNotContains(r.t, all.String(), "add ")
			}},
	}
}

func TestDoctorOnBrokenAgents(t *testing.T) {
	t.Parallel()
	for _, c := range doctorAgentCases() {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			c.run(&doctorRun{t: t})
		})
	}
}

// Consul's versions turn a caller away in different ways, so the finding's code varies.
func TestDoctorWhenTemplatesUseUpConsulsConnections(t *testing.T) {
	t.Parallel()
	r := &doctorRun{t: t}
	r.startOwnCluster(`limits { http_max_conns_per_client = 20 }`, leastClientRules, testutil.NomadOptions{})
	var reads strings.Builder
	for i := range 40 {
		fmt.Fprintf(&reads, `{{ keyOrDefault "default/%d" "" }}`, i)
	}
	r.nomad.Submit(t, doctorJob{task: "consul {}\n" + template(reads.String())}.hcl())
	r.add("--all")
	testutil.Eventually(t, func() error {
		if errs := r.findings().at(doctor.Error).String(); !strings.Contains(errs, "http_max_conns_per_client") {
			return errors.New("no error names the limit:" + errs)
		}
		return nil
	})
}
