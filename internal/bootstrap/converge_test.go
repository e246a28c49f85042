package bootstrap

import (
	"crypto/rand"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/testutil"
)

const workloads = "nomad-workloads"

func TestDryRunForetellsTheRun(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t, "default")
	s.ExecTokenTTL = time.Hour
	foretell := func() {
		t.Helper()
		writes, files := len(s.writes()), s.files(t)
		s.DryRun = true
		plan := s.mustRun(t)
		s.DryRun = false
		must.Len(t, writes, s.writes())
		must.Eq(t, files, s.files(t))
		if writes == 0 {
			must.DirNotExists(t, s.OutDir)
		}
		must.SliceNotEmpty(t, plan.Changes)
		must.Eq(t, plan.Changes, s.mustRun(t).Changes)
	}
	foretell()
	s.Agents, s.ConfineServices, s.ExecTokenTTL, s.AllowLoss = []string{"node1"}, true, time.Minute, true
	_, err := s.admin(t).TokenDelete(accessorOf("consulhook-nomad-client"), nil)
	must.NoError(t, err)
	foretell()
}

func TestDriftIsRepaired(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t, "default")
	first := s.mustRun(t)
	must.Eq(t, first.Outputs, s.mustRest(t).Outputs)
	want, files, acl := s.described(t), s.files(t), s.admin(t)
	running, err := s.login(t, workloads, "default", "web")
	must.NoError(t, err)

	policy := ok(acl.PolicyReadByName("consulhook-nomad-client", nil))(t)
	policy.Rules, policy.Datacenters = `acl = "write"`, []string{"dc2"}
	ok(acl.PolicyUpdate(policy, nil))(t)
	token := ok(acl.TokenRead(first.Outputs["nomad_server_accessor_id"], nil))(t)
	token.Description, token.Policies = mark, nil
	ok(acl.TokenUpdate(token, nil))(t)
	_, err = acl.PolicyDelete(ok(acl.PolicyReadByName("consulhook-tasks-default", nil))(t).ID, nil)
	must.NoError(t, err)
	s.editMethod(t, func(method *api.ACLAuthMethod) { delete(method.Config, "BoundAudiences") })
	for _, rule := range s.rules(t, workloads) {
		if rule.BindType == api.BindingRuleBindTypeService {
			rule.Selector = ""
			ok(acl.BindingRuleUpdate(rule, nil))(t)
		} else {
			rule.ID = ""
			ok(acl.BindingRuleCreate(rule, nil))(t)
		}
	}
	must.NoError(t, os.Remove(filepath.Join(s.OutDir, "nomad-client.token")))
	must.NoError(t, os.Chmod(filepath.Join(s.OutDir, "nomad-server.token"), 0o644))
	must.NoError(t, os.Chmod(filepath.Join(s.OutDir, "nomad-server.hcl"), 0o644))
	must.NoError(t, os.WriteFile(filepath.Join(s.OutDir, "nomad.hcl"), []byte(strings.ReplaceAll(s.out(t, "nomad.hcl"), "1h", "2h")), 0o600))

	must.Eq(t, []string{
		"update policy consulhook-nomad-client datacenters, rules",
		"create policy consulhook-tasks-default",
		"update token consulhook-nomad-server description, policies",
		"create file nomad-client.token",
		"update file nomad-server.hcl mode",
		"update file nomad-server.token mode",
		"update file nomad.hcl content",
		"update role nomad-default-tasks policies",
		"update auth method nomad-workloads BoundAudiences",
		"update binding rule nomad-workloads: services selector",
		"delete binding rule nomad-workloads: tasks",
	}, changes(s.mustRunAtALoss(t)))
	must.Eq(t, want, s.described(t))
	must.Eq(t, files, s.files(t))
	ok(acl.TokenRead(running.AccessorID, nil))(t)
	s.mustRest(t)

	// A token that was revoked stays so.
	_, err = acl.TokenDelete(token.AccessorID, nil)
	must.NoError(t, err)
	s.mustRun(t)
	must.NotEq(t, token.SecretID, ok(s.holder(t, "nomad-server.token").ACL().TokenReadSelf(nil))(t).SecretID)

	// A rule that an operator has added is not taken out unasked, even by a run that sets up a new method.
	s.Agents = []string{"node1"}
	s.mustRun(t)
	plain := s.Options
	plain.JWKSURL, plain.JWKSCAFile, plain.Namespaces = "", "", nil
	for _, c := range []struct{ policy, rule, lost string }{
		{"consulhook-nomad-server", `operator = "write"`, "operator rules"},
		{"consulhook-nomad-client", `service "web" { policy = "write" intentions = "write" }`, "intentions rules"},
		{"consulhook-agent-node1", `key_prefix "" { policy = "read" }`, `read on key_prefix ""`},
		{reapPolicyName, `operator = "read"`, "operator rules"},
	} {
		policy := ok(acl.PolicyReadByName(c.policy, nil))(t)
		policy.Rules += c.rule
		ok(acl.PolicyUpdate(policy, nil))(t)
		east := s.Options
		east.AuthMethod, east.OutDir = "east", filepath.Join(s.dir, "east")
		for _, s.Options = range []Options{east, plain, s.Options} {
			must.StrContains(t, s.mustStop(t), `policy "`+c.policy+`" lose `+c.lost)
		}
		must.Eq(t, []string{"update policy " + c.policy + " rules"}, changes(s.mustRunAtALoss(t)))
	}

	// Fewer options take nothing away.
	s.JWKSURL, s.JWKSCAFile, s.Namespaces = "", "", nil
	s.mustRest(t)
}

func TestOthersObjectsAreLeftAlone(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	s := adoptedSite(t, consul)
	s.trust(t, "default")
	consul.Trust(t, testutil.Trust{JWKSURL: s.JWKSURL, JWKSCACert: content(t, s.JWKSCAFile)})
	acl := s.admin(t)
	ok(acl.PolicyCreate(&api.ACLPolicy{Name: "consulhook-reap", Rules: `acl = "read"`}, nil))(t)
	must.NoError(t, os.Mkdir(s.OutDir, 0o700))
	must.NoError(t, os.WriteFile(filepath.Join(s.OutDir, "nomad.hcl"), []byte(`name = "mine"`), 0o600))
	theirs, rules := s.described(t), s.rules(t, workloads)

	s.ConfineServices = true
	reported := warnings(s.mustRun(t))
	for _, name := range []string{`policy "consulhook-reap"`, `role "nomad-default-tasks"`, `auth method "nomad-workloads"`, `nomad.hcl"`} {
		must.StrContains(t, reported, name+" was not made by bootstrap")
	}
	must.StrContains(t, reported, "not even --confine-services")
	must.SliceContainsSubset(t, s.described(t), theirs)
	must.Eq(t, rules, s.rules(t, workloads))
	must.Eq(t, `name = "mine"`, content(t, filepath.Join(s.OutDir, "nomad.hcl")))
	s.mustRest(t)

	s.JobKeys = []string{"default/shop"}
	s.mustFail(t, "was not made by bootstrap")
	s.JobKeys = nil

	// Once the method is handed over, its owner's rules are not made twice.
	s.editMethod(t, func(method *api.ACLAuthMethod) { method.Description = mark })
	s.ConfineServices = false
	result := s.mustRun(t)
	must.Eq(t, []string{"update auth method nomad-workloads description"}, changes(result))
	must.StrContains(t, warnings(result), rules[0].ID)
	must.Eq(t, rules, s.rules(t, workloads))
}

func TestGrants(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t, "a", "a-b", "Prod", strings.Repeat("n", 128))
	s.Agents = []string{"node1", "node1", "web1.example.com", "web1-example-com", "Büro 7", `x" { policy = "write" } acl = "write" #`, `${a"}\`, "../up"}
	s.ExecTokenTTL = 5 * time.Minute
	result := s.mustRun(t)
	s.mustRest(t)
	admin := s.consul.ClientWith(t, s.secret(t))
	mayRegister := func(client *api.Client, node string) bool {
		// Consul lets anyone repeat a registration that changes nothing.
		_, err := client.Catalog().Register(&api.CatalogRegistration{Node: node, Address: "127.0.0.1", NodeMeta: map[string]string{"new": rand.Text()}}, nil)
		return err == nil
	}

	t.Run("no token reads ACLs", func(t *testing.T) {
		for name := range s.files(t) {
			if strings.HasSuffix(name, ".token") {
				_, _, err := s.holder(t, filepath.Base(name)).ACL().PolicyList(nil)
				must.ErrorContains(t, err, "Permission denied")
			}
		}
		must.SliceEmpty(t, ok(admin.ACL().TokenListFiltered(api.ACLTokenFilterOptions{Policy: ok(admin.ACL().PolicyReadByName(reapPolicyName, nil))(t).ID}, nil))(t))
	})
	t.Run("an agent writes only its node", func(t *testing.T) {
		for _, node := range s.Agents {
			file := result.Outputs["agent_"+node+"_token_file"]
			must.Eq(t, s.OutDir, filepath.Dir(file))
			agent := s.holder(t, filepath.Base(file))
			for _, other := range append(slices.Clone(s.Agents), "node10", "x") {
				test.Eq(t, node == other, mayRegister(agent, other), test.Sprintf("%q writing %q", node, other))
			}
		}
		_, err := admin.Catalog().Register(&api.CatalogRegistration{Node: "node1", Address: "127.0.0.1", Service: &api.AgentService{Service: "ghost"}}, nil)
		must.NoError(t, err)
		_, err = s.holder(t, "agent-node1.token").Catalog().Deregister(&api.CatalogDeregistration{Node: "node1", ServiceID: "ghost"}, nil)
		must.NoError(t, err)
		must.SliceEmpty(t, ok(admin.Catalog().Service("ghost", "", nil))(t))
	})
	t.Run("a task reads only its namespace's keys", func(t *testing.T) {
		for _, namespace := range s.Namespaces {
			_, err := admin.KV().Put(&api.KVPair{Key: namespace + "/key"}, nil)
			must.NoError(t, err)
		}
		for _, namespace := range s.Namespaces {
			token, err := s.login(t, workloads, namespace, "")
			must.NoError(t, err)
			must.Nil(t, token.ExpirationTime)
			kv := s.consul.ClientWith(t, token.SecretID).KV()
			must.Eq(t, []string{namespace + "/key"}, ok(kv.Keys("", "", nil))(t))
			_, err = kv.Put(&api.KVPair{Key: namespace + "/key"}, nil)
			must.ErrorContains(t, err, "Permission denied")
		}
	})
	t.Run("exec's tokens expire", func(t *testing.T) {
		token, err := s.login(t, workloadauth.ExecMethod, "a", "")
		must.NoError(t, err)
		must.Eq(t, 5*time.Minute, token.ExpirationTime.Sub(token.CreateTime))
		must.Eq(t, "nomad-a-tasks", token.Roles[0].Name)
	})
}

func TestReapPolicyIsTheExample(t *testing.T) {
	t.Parallel()
	var words []string
	for line := range strings.Lines(content(t, "../../examples/reap/consul-policy.hcl")) {
		rule, _, _ := strings.Cut(line, "#")
		words = append(words, strings.Fields(rule)...)
	}
	must.Eq(t, words, strings.Fields(workloadauth.ReapRules))
}

func TestConfinement(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t, "a", "a-b", "a-i", "team", "default")
	s.ExecTokenTTL = time.Hour
	s.mustRun(t)
	owners := map[string]string{
		"a-web": "a", "a-bb": "a", "a-b-web": "a-b", "a-i-web": "a-i", "t_web": "team", "web": "default", "team-web": "default",
		// Each would get an identity that writes one of another namespace's names.
		"a-B-web": "", "A-web": "", "a-İ-web": "", "a-b": "", "a": "",
	}
	namespaces := append(slices.Clone(s.Namespaces), "unlisted")
	check := func() {
		t.Helper()
		for _, method := range []string{workloads, workloadauth.ExecMethod} {
			for service, owner := range owners {
				for _, namespace := range namespaces {
					_, err := s.login(t, method, namespace, service)
					if where := test.Sprintf("%s: %q in namespace %q", method, service, namespace); namespace == owner {
						test.NoError(t, err, where)
					} else {
						test.ErrorContains(t, err, "Permission denied", where)
					}
				}
			}
		}
	}

	// The exec method follows, though this run does not name it.
	s.ConfineServices, s.ServicePrefixes, s.ExecTokenTTL = true, map[string]string{"team": "t_", "default": ""}, 0
	must.StrContains(t, warnings(s.mustRunAtALoss(t)), `begin with "a-b-" belong to namespace "a-b", so namespace "a" cannot`)
	check()
	must.Eq(t, time.Hour, ok(s.admin(t).AuthMethodRead(workloadauth.ExecMethod, nil))(t).MaxTokenTTL)
	_, err := s.login(t, workloads, "a", "")
	must.NoError(t, err)

	// Options that are left out change nothing, and a new namespace is confined too.
	s.ServicePrefixes = nil
	s.mustRest(t)
	s.ConfineServices = false
	s.mustRest(t)
	s.Namespaces = append(s.Namespaces, "new")
	must.SliceContains(t, changes(s.mustRunAtALoss(t)), `create binding rule nomad-workloads: services of namespace "new" with prefix "new-"`)

	// A namespace that a run does not see keeps its names.
	s.Namespaces, s.ConfineServices = []string{"a"}, true
	must.StrContains(t, warnings(s.mustRest(t)), `namespace "a-b" is not in this run`)

	s.ServicePrefixes = map[string]string{"a": "t_"}
	s.mustFail(t, `"a" and "team" would both own`)
	s.ServicePrefixes = map[string]string{"b": "b-"}
	s.mustFail(t, "not among the namespaces")
	s.ServicePrefixes = map[string]string{"a": "z-"}
	must.SliceContains(t, changes(s.mustRunAtALoss(t)), `update binding rule nomad-workloads: services of namespace "a" with prefix "z-" description, selector`)

	s.ConfineServices, s.ServicePrefixes, s.LiftConfinement = false, nil, true
	s.mustRun(t)
	must.Len(t, 2, s.rules(t, workloads))
	_, err = s.login(t, workloads, "unlisted", "a-web")
	must.NoError(t, err)
	s.LiftConfinement = false
	s.mustRest(t)
}

func TestUntrustedKeysLeaveTheTokens(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t, "default")
	s.JWKSCAFile = ""
	_, err := Run(t.Context(), s.Options)
	must.ErrorContains(t, err, "Consul cannot fetch Nomad's public keys")
	// Waiting does not cure a TLS error, and this one is not about a client certificate.
	must.Len(t, 1, s.proxy.Requests(testutil.Match{Method: http.MethodPut, Path: "/v1/acl/auth-method"}))
	must.StrNotContains(t, err.Error(), "--copy-keys")
	must.FileExists(t, filepath.Join(s.OutDir, "nomad-server.token"))
}

func TestNamespacesFromNomad(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t)
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ACLs: true})
	register := func(name string) {
		_, err := nomad.Client.Namespaces().Register(&nomadapi.Namespace{Name: name}, nil)
		must.NoError(t, err)
	}
	register("prod")
	proxy := testutil.StartProxy(t, nomad.Address)
	for _, scheme := range []string{"", "https://", "http://"} {
		s.Nomad = &nomadapi.Config{Address: scheme + proxy.Address}
		_, err := Run(t.Context(), s.Options)
		must.ErrorContains(t, err, "--nomad-namespace")
		must.StrNotContains(t, err.Error(), "gave up")
	}

	s.Nomad.SecretID = nomad.NewToken(t, `namespace "prod" { policy = "read" }`) + "\r\n"
	result := s.mustRun(t)
	must.StrContains(t, warnings(result), "may use (prod)")
	must.MapNotContainsKey(t, result.Outputs, "role_default")

	s.Nomad.SecretID = nomad.ManagementToken
	proxy.Inject(testutil.Match{Times: 1}, testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
	result = s.mustRun(t)
	must.SliceEmpty(t, result.Warnings)
	must.Eq(t, []string{"create policy consulhook-tasks-default", "create role nomad-default-tasks"}, changes(result))

	register("Prod")
	s.mustFail(t, `"Prod" and "prod" would share one role`)
	s.Namespaces = []string{"Prod"}
	s.mustFail(t, `differs from "Prod" only in case`)
}

func TestKeysWithNoNomadBehindThem(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.trust(t)
	must.StrContains(t, warnings(s.mustRun(t)), "more namespaces than this run sets up (default)")
	token, err := s.login(t, workloads, "default", "")
	must.NoError(t, err)
	must.Eq(t, "nomad-default-tasks", token.Roles[0].Name)
	must.StrNotContains(t, warnings(s.mustRest(t)), jwks.Path)

	s.JWKSURL = strings.TrimSuffix(s.JWKSURL, jwks.Path)
	must.StrContains(t, warnings(s.mustRun(t)), "Nomad serves its keys at "+jwks.Path)
}
