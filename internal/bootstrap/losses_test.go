package bootstrap

import (
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/testutil"
)

const shopJob = `
job "shop" {
  meta { color = "blue" }
  group "g" {
    service { name = "default-web" }
    service { name = "cart-${NOMAD_META_color}" }
    task "app" {
      driver = "raw_exec"
      consul {}
      config {
        command = "sleep"
        args    = ["600"]
      }
    }
  }
}`

// One cluster goes step by step from `nomad setup consul` to bootstrap's own rules.
func TestAdoptingAClusterThatNomadSetUp(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulToken: consul.NodeToken(t), ACLs: true})
	path := testutil.Program(t, "nomad")
	setup := exec.Command(path, "setup", "consul", "-y", "-jwks-url", nomad.JWKSURL())
	setup.Env = slices.Concat(agentproc.Environ(), nomad.Env(), consul.Env(consul.ManagementToken))
	output, err := setup.CombinedOutput()
	must.NoError(t, err, must.Sprint(string(output)))
	allocations := fmt.Sprintf(" (allocations: %.8s)", nomad.Run(t, shopJob).ID)
	acl := consul.Client.ACL()

	s := adoptedSite(t, consul)
	tokens := s.tokenCount(t)
	bare := siteOf(t, consul)
	bare.SecretFile, bare.OutDir, bare.Only = "", "", []string{PartReapPolicy}
	bare.mustFail(t, "do not bootstrap Consul")
	bare.Consul.Token = consul.ManagementToken
	must.Eq(t, []string{"create policy consulhook-reap"}, changes(bare.mustRun(t)))

	s.ask(nomad)
	s.Only, s.JWKSURL, s.ExecTokenTTL = []string{PartAuthMethods}, nomad.JWKSURL(), time.Hour
	must.Eq(t, []string{
		"create auth method nomad-workloads-exec", "create binding rule nomad-workloads-exec: services", "create binding rule nomad-workloads-exec: tasks",
	}, changes(s.mustRun(t)))
	must.Eq(t, tokens, s.tokenCount(t))
	must.DirNotExists(t, s.OutDir)

	// The method and its rules are handed over, and nothing is lost.
	s.editMethod(t, func(method *api.ACLAuthMethod) { method.Description = mark })
	for _, rule := range s.rules(t, workloads) {
		rule.Description = mark
		ok(acl.BindingRuleUpdate(rule, nil))(t)
	}
	s.mustRun(t)
	must.SliceEmpty(t, s.losses)
	must.Len(t, 2, s.rules(t, workloads))

	// The role read every key. With the empty prefix, it would lose nothing.
	role := ok(acl.RoleReadByName("nomad-default-tasks", nil))(t)
	role.Description = mark
	ok(acl.RoleUpdate(role, nil))(t)
	s.DryRun, s.KVPrefixes = true, map[string][]string{"default": {""}}
	s.mustRun(t)
	must.SliceEmpty(t, s.losses)

	s.KVPrefixes, s.ConfineServices = nil, true
	want := []string{
		`service "cart-blue" of job "shop" in namespace "default" loses service identity "cart-blue" at its next login` + allocations,
		`task "app" of job "shop" in namespace "default" loses read on key_prefix "" at once` + allocations,
	}
	must.StrContains(t, warnings(s.mustRun(t)), "a real run would stop")
	must.Eq(t, want, s.losses)

	// Not even the tokens of a whole run are made.
	s.DryRun, s.Only = false, nil
	must.Eq(t, lines(want), s.mustStop(t))

	// A token that cannot see everything gives no all-clear.
	s.Nomad.SecretID = nomad.NewToken(t, `namespace "default" { capabilities = ["list-jobs"] }`)
	must.StrContains(t, s.mustStop(t), "could not check which running workloads lose access")
	s.ask(nomad)

	// The list is out before the first write.
	s.AllowLoss = true
	refusal := s.proxy.Inject(testutil.Match{Method: http.MethodPut}, testutil.Reset())
	s.losses = nil
	_, err = Run(t.Context(), s.Options)
	must.Error(t, err)
	must.Eq(t, want, s.losses)
	refusal.Remove()
	s.mustRunAtALoss(t)
	s.mustRest(t)
	must.SliceEmpty(t, s.losses)

	// Lifting the confinement takes nothing away, so it needs no Nomad.
	s.ConfineServices, s.LiftConfinement, s.Nomad = false, true, nil
	s.mustRun(t)
	must.SliceEmpty(t, s.losses)
}

func TestRulesThatAreNotEvaluatedCountAsLost(t *testing.T) {
	t.Parallel()
	s := adoptedSite(t, testutil.StartConsul(t, testutil.ConsulOptions{}))
	s.trust(t, "default")
	s.mustRun(t)
	policy := ok(s.admin(t).PolicyReadByName("consulhook-tasks-default", nil))(t)
	policy.Rules += `session_prefix "" { policy = "write" }`
	ok(s.admin(t).PolicyUpdate(policy, nil))(t)
	must.StrContains(t, s.mustStop(t), `narrows role "nomad-default-tasks"`)
}
