package bootstrap

import (
	"net/http"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// accessor returns "" for a secret that Consul does not know.
func (s *site) accessor(t *testing.T, secret string) string {
	t.Helper()
	token, _, err := s.consul.ClientWith(t, secret).ACL().TokenReadSelf(&api.QueryOptions{RequireConsistent: true})
	if unknownToken(err) {
		return ""
	}
	must.NoError(t, err)
	return token.AccessorID
}

func (s *site) tokenCount(t *testing.T) int { return len(ok(s.admin(t).TokenList(nil))(t)) }

func TestRotation(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Rotate = []string{clientToken}
	s.mustFail(t, "do not bootstrap Consul")
	s.Rotate, s.Agents, s.ProxyListen = nil, []string{"Büro 7"}, "127.0.0.1:8510"
	s.mustRun(t)
	s.Agents, s.ProxyListen = nil, ""
	count := s.tokenCount(t)

	for _, name := range []string{clientToken, serverToken, "agent-B%C3%BCro+7"} {
		file := name + ".token"
		secrets := []string{s.out(t, file)}
		s.Rotate, s.Retire = nil, []string{name}
		must.StrContains(t, warnings(s.mustRest(t)), "there is no old token")

		s.Rotate, s.Retire = []string{name}, nil
		for range 2 {
			must.StrContains(t, warnings(s.mustRun(t)), "--retire "+name)
			secrets = append(secrets, s.out(t, file))
		}
		accessors := mapped(secrets, func(secret string) string { return s.accessor(t, secret) })
		must.Len(t, 3, distinct(accessors))
		must.SliceNotContains(t, accessors, "")

		s.Rotate, s.Retire = nil, []string{name}
		must.StrContains(t, warnings(s.mustRun(t)), "must be registered again")
		must.Eq(t, []string{"", "", accessors[2]}, mapped(secrets, func(secret string) string { return s.accessor(t, secret) }))
		must.Eq(t, count, s.tokenCount(t))
	}
	// The first accessor IDs do not come back, and the proxy's settings last.
	s.Retire = nil
	must.SliceEmpty(t, s.mustRest(t).Warnings)
	secret := s.out(t, "nomad-client.token")
	must.StrContains(t, s.out(t, "nomad-client.hcl"), `token = "`+secret+`"`+"\n"+`  address = "127.0.0.1:8510"`)
	must.Eq(t, secret, s.out(t, "node.token"))
	must.StrContains(t, s.out(t, "nomad-server.hcl"), s.out(t, "nomad-server.token"))

	// A token that was handed over is left alone.
	extra := []*api.ACLLink{{Name: ok(s.admin(t).PolicyCreate(&api.ACLPolicy{Name: "extra"}, nil))(t).Name}}
	ok(s.admin(t).RoleCreate(&api.ACLRole{Name: "extra"}, nil))(t)
	edited := &api.ACLToken{AccessorID: s.accessor(t, secret), Policies: extra, Roles: extra, ServiceIdentities: []*api.ACLServiceIdentity{{ServiceName: "web"}}}
	describe := func(description string) {
		edited.Description = description
		ok(s.admin(t).TokenUpdate(edited, nil))(t)
	}
	describe("ours now")
	must.StrContains(t, warnings(s.mustRest(t)), `token "consulhook-nomad-client" was not made by bootstrap`)
	s.Rotate = []string{clientToken}
	s.mustFail(t, howToManage)
	s.Rotate = nil

	// Handed back, it gets its policy again, and keeps what it was given.
	describe(mark)
	must.Eq(t, []string{"update token consulhook-nomad-client description, policies"}, changes(s.mustRun(t)))
	s.mustRest(t)

	s.Rotate = []string{"agent-typo"}
	s.mustFail(t, `no token "agent-typo"`)

	// After a lost reply, the old token cannot be retired, and the same command finishes the rotation.
	s.Rotate = []string{clientToken}
	s.proxy.Inject(testutil.Match{Method: http.MethodPut, Times: 1}, testutil.DropReply())
	_, err := Run(t.Context(), s.Options)
	must.Error(t, err)
	s.Rotate, s.Retire = nil, []string{clientToken}
	s.mustFail(t, "still holds the old token")
	s.Rotate, s.Retire = []string{clientToken}, nil
	s.mustRun(t)
	must.NotEq(t, secret, s.out(t, "nomad-client.token"))
	must.Eq(t, count+1, s.tokenCount(t))
	rotated := ok(s.holder(t, "nomad-client.token").ACL().TokenReadSelf(nil))(t)
	must.SliceContainsAll(t, []string{"extra", "consulhook-nomad-client"}, linkNames(rotated.Policies))
	must.Eq(t, []string{"extra"}, linkNames(rotated.Roles))
	must.Eq(t, edited.ServiceIdentities, rotated.ServiceIdentities)

	// An old token that was handed over is not retired.
	describe("ours now")
	s.Rotate, s.Retire = nil, []string{clientToken}
	must.StrContains(t, warnings(s.mustRest(t)), edited.AccessorID)
}

func TestManagementRotation(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	recipients := []string{content(t, secretFixtures+"age.pub")}
	s.Recipients, s.IdentityFile = recipients, secretFixtures+"age.key"
	s.mustRun(t)
	secrets, count := []string{s.secret(t)}, s.tokenCount(t)
	s.Retire = []string{managementToken}
	must.StrContains(t, warnings(s.mustRest(t)), "there is no old token")

	s.Recipients, s.Rotate, s.Retire = nil, []string{managementToken}, nil
	s.mustFail(t, "needs each --recipient")
	adopter := siteOf(t, s.consul)
	adopter.Consul.Token, adopter.Rotate = secrets[0], s.Rotate
	adopter.mustFail(t, "put the present token's secret there first")

	// A lost reply leaves the old secret in place, and no stray token.
	s.Recipients = recipients
	s.proxy.Inject(testutil.Match{Method: http.MethodPut, Times: 1}, testutil.DropReply())
	_, err := Run(t.Context(), s.Options)
	must.Error(t, err)
	must.Eq(t, secrets[0], s.secret(t))
	for range 2 {
		result := s.mustRun(t)
		secrets = append(secrets, s.secret(t))
		must.Eq(t, s.accessor(t, s.secret(t)), result.Outputs["management_accessor_id"])
		must.StrNotContains(t, content(t, s.SecretFile), s.secret(t))
	}
	must.Eq(t, count+2, s.tokenCount(t))
	must.NotEq(t, "", s.accessor(t, secrets[0]))
	s.Rotate = nil
	must.Len(t, 2, s.mustRest(t).Warnings)

	s.Retire = []string{managementToken}
	s.mustRun(t)
	must.Eq(t, count, s.tokenCount(t))
	must.Eq(t, "", s.accessor(t, secrets[0])+s.accessor(t, secrets[1]))
	must.Eq(t, []string{"global-management"}, linkNames(ok(s.admin(t).TokenReadSelf(nil))(t).Policies))

	// An edited description cannot make --retire delete some other token.
	self := ok(s.admin(t).TokenReadSelf(nil))(t)
	self.Description = successorDescription(s.accessor(t, s.out(t, "nomad-client.token")))
	ok(s.admin(t).TokenUpdate(self, nil))(t)
	s.mustRest(t)
}

func TestSeveralNomadsStayApart(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	// With a dash between method and namespace, these two would share a role.
	first, second := adoptedSite(t, consul), adoptedSite(t, consul)
	first.trust(t, "default", "b-default")
	second.trust(t, "default")
	second.AuthMethod, second.ExecTokenTTL = "nomad-b", time.Minute
	first.mustRun(t)
	outputs := second.mustRun(t).Outputs
	first.mustRest(t)
	must.Eq(t, "nomad-b-exec", outputs["exec_auth_method"])
	must.Eq(t, "nomad-b_default_tasks", outputs["role_default"])
	must.StrContains(t, second.out(t, "nomad.hcl"), `service_auth_method = "nomad-b"`)

	for _, key := range []string{"default/key", "b-default/key", "nomad-b_default/key", "shared/key", `odd "$x}/key`} {
		_, err := consul.Client.KV().Put(&api.KVPair{Key: key}, nil)
		must.NoError(t, err)
	}
	visible := func(method string) []string {
		token, err := first.login(t, method, "default", "")
		must.NoError(t, err)
		return ok(consul.ClientWith(t, token.SecretID).KV().Keys("", "", nil))(t)
	}
	must.Eq(t, []string{"default/key"}, visible(workloads))
	must.Eq(t, []string{"nomad-b_default/key"}, visible("nomad-b"))
	must.Eq(t, []string{"nomad-b_default/key"}, visible("nomad-b-exec"))

	// Further KV prefixes add up, and last until they are dropped.
	for _, prefix := range []string{"shared/", `odd "$x}/`} {
		second.KVPrefixes = map[string][]string{"default": {prefix}}
		second.mustRun(t)
		must.SliceEmpty(t, second.losses)
	}
	second.KVPrefixes = nil
	second.mustRest(t)
	must.Eq(t, []string{"nomad-b_default/key", `odd "$x}/key`, "shared/key"}, visible("nomad-b"))
	must.Eq(t, []string{"default/key"}, visible(workloads))
	second.DropKVPrefixes = map[string][]string{"default": {"shared/"}}
	must.StrContains(t, second.mustStop(t), `narrows role "nomad-b_default_tasks", and could not check`)
	second.mustRunAtALoss(t)
	must.Eq(t, []string{"nomad-b_default/key", `odd "$x}/key`}, visible("nomad-b"))
	second.DropKVPrefixes = map[string][]string{"typo": {"shared/"}}
	second.mustFail(t, "not among the namespaces")
	second.DropKVPrefixes = nil

	// One's rotation leaves the other's tokens alone.
	second.Rotate = []string{clientToken}
	second.mustRun(t)
	second.Rotate, second.Retire = nil, []string{clientToken}
	second.mustRun(t)
	must.SliceEmpty(t, first.mustRest(t).Warnings)

	files := first.files(t)
	first.OutDir, second.OutDir = second.OutDir, first.OutDir
	first.mustFail(t, `holds the files for auth method "nomad-b"`)
	second.mustFail(t, `holds the files for auth method "nomad-workloads"`)
	must.Eq(t, files, first.files(t))
}
