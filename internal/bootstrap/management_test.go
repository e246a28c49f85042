package bootstrap

import (
	"context"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

var bootstrapCall = testutil.Match{Path: "/v1/acl/bootstrap"}

// Each request in turn is the last to reach Consul, and its reply is lost. So the
// run is also cut off before each request.
func TestCutOffAtEachRequest(t *testing.T) {
	t.Parallel()
	for name, newer := range map[string]bool{"Consul 1.8": false, "Consul 1.15": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			s.trust(t, "default")
			s.Agents, s.ExecTokenTTL, s.ConfineServices = []string{"node1"}, time.Hour, true
			version := map[bool]testutil.Fault{false: testutil.OlderBootstrap(), true: testutil.NewerBootstrap()}[newer]
			heal := func() {
				s.proxy.Heal()
				if s.proxy.Inject(bootstrapCall, version); newer {
					s.proxy.Inject(testutil.Match{}, testutil.NewerConsul())
				}
			}
			heal()
			clean := s.mustRun(t)
			requests, files := s.proxy.Requests(testutil.Match{}), slices.Sorted(maps.Keys(s.files(t)))
			want, wipe := s.objects(t)
			must.Len(t, len(clean.Changes)-len(files), s.writes())

			for i, request := range requests {
				if !newer && request.Path == bootstrapCall.Path {
					continue // See TestOlderConsulsLostReply.
				}
				wipe()
				old := s.admin(t)
				retired := ok(old.TokenReadSelf(nil))(t).AccessorID
				s.allowBootstrap(t)
				must.NoError(t, os.RemoveAll(s.dir))

				s.proxy.Heal()
				s.proxy.Inject(testutil.Match{Skip: i + 1}, testutil.Reset())
				s.proxy.Inject(testutil.Match{Skip: i, Times: 1}, testutil.DropReply())
				s.proxy.Inject(bootstrapCall, version)
				s.Wait = 0
				_, err := Run(t.Context(), s.Options)
				where := must.Sprintf("cut off at %s %s", request.Method, request.Path)
				must.Error(t, err, where)

				heal()
				s.Wait = time.Minute
				s.mustRun(t)
				_, err = s.admin(t).TokenDelete(retired, nil)
				must.NoError(t, err)
				var got []string
				got, wipe = s.objects(t)
				must.Eq(t, want, got, where)
				must.Eq(t, files, slices.Sorted(maps.Keys(s.files(t))), where)
				must.Eq(t, clean.Outputs["nomad_client_accessor_id"], ok(s.holder(t, "nomad-client.token").ACL().TokenReadSelf(nil))(t).AccessorID)
			}
		})
	}
}

func TestOfferIsOnDiskBeforeConsulSeesIt(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	release := make(chan struct{})
	held := s.proxy.Inject(bootstrapCall, testutil.Hold(release))
	// The run itself recovers from a reply that is lost once.
	s.proxy.Inject(bootstrapCall, testutil.DropReply())
	s.proxy.Inject(bootstrapCall, testutil.NewerBootstrap())
	done := make(chan error)
	go func() {
		_, err := Run(t.Context(), s.Options)
		done <- err
	}()
	awaitHit(t, held)
	during := s.files(t)
	close(release)
	must.NoError(t, <-done)

	must.MapLen(t, 1, during)
	for name, file := range during {
		must.StrHasPrefix(t, "secret.pending-", name)
		must.Eq(t, "-rw------- "+s.secret(t), file)
		must.Eq(t, file, s.files(t)["secret"])
		must.MapNotContainsKey(t, s.files(t), name)
	}
	must.StrContains(t, s.proxy.Requests(bootstrapCall)[0].Body, s.secret(t))
}

func awaitHit(t *testing.T, rule *testutil.Rule) {
	t.Helper()
	testutil.Eventually(t, func() error {
		if rule.Hits() == 0 {
			return os.ErrNotExist
		}
		return nil
	})
}

func TestInterruptKeepsOlderConsulsSecret(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	ctx, interrupt := context.WithCancel(t.Context())
	s.proxy.Inject(bootstrapCall, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		interrupt()
		next.ServeHTTP(w, r)
	})
	s.proxy.Inject(bootstrapCall, testutil.OlderBootstrap())
	_, err := Run(ctx, s.Options)
	must.ErrorContains(t, err, "interrupted")
	must.Eq(t, "global-management", ok(s.admin(t).TokenReadSelf(nil))(t).Policies[0].Name)
}

func TestOlderConsulsLostReply(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.proxy.Inject(testutil.Match{Path: bootstrapCall.Path, Times: 1}, testutil.DropReply())
	s.proxy.Inject(bootstrapCall, testutil.OlderBootstrap())
	_, err := Run(t.Context(), s.Options)
	must.ErrorContains(t, err, "Consul before 1.15")
	must.MapEmpty(t, s.files(t))

	// The procedure works as it is printed.
	step := regexp.MustCompile(`echo (\d+) > DATA_DIR/(\S+)`).FindStringSubmatch(err.Error())
	must.Len(t, 3, step, must.Sprint(err))
	must.NoError(t, os.WriteFile(filepath.Join(s.consul.DataDir, step[2]), []byte(step[1]+"\n"), 0o600))
	s.mustRun(t)
	s.mustRest(t)
}

func TestTwoFirstRunsAtOnce(t *testing.T) {
	t.Parallel()
	s, release := newSite(t), make(chan struct{})
	s.trust(t, "default")
	s.SecretFile = filepath.Join(s.dir, "new folder", "secret")
	inBackground := func(options Options) <-chan error {
		done := make(chan error, 1)
		go func() {
			_, err := Run(t.Context(), options)
			done <- err
		}()
		return done
	}
	held := s.proxy.Inject(bootstrapCall, testutil.Hold(release))
	first := inBackground(s.Options)
	awaitHit(t, held)

	impatient := s.Options
	impatient.Wait = 0
	must.ErrorContains(t, <-inBackground(impatient), "another run of bootstrap is using the folder")

	var log testutil.Buffer
	patient := s.Options
	patient.Logger = hclog.New(&hclog.LoggerOptions{Output: &log})
	second := inBackground(patient)
	testutil.Eventually(t, func() error {
		if !strings.Contains(log.String(), "waiting for another run to end") {
			return os.ErrNotExist
		}
		return nil
	})
	close(release)
	must.NoError(t, <-first)
	must.NoError(t, <-second)
	// They took turns, so neither made an object a second time.
	must.Len(t, 1, s.proxy.Requests(bootstrapCall))
	must.Len(t, 2, s.rules(t, workloads))
	must.Len(t, 2, s.proxy.Requests(testutil.Match{Method: http.MethodPut, Path: "/v1/acl/token"}))
	s.mustRest(t)
}

func TestAdoption(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{})
	stranger := uuid.NewString()

	t.Run("with no token", func(t *testing.T) {
		s := siteOf(t, consul)
		_, err := Run(t.Context(), s.Options)
		must.ErrorContains(t, err, "acl-bootstrap-reset")
		must.MapEmpty(t, s.files(t))
	})
	t.Run("with a token that cannot be used", func(t *testing.T) {
		for token, why := range map[string]string{stranger: "does not know the token", consul.NewToken(t, `acl = "read"`): `lacks acl = "write"`, consul.NodeToken(t): `lacks acl = "write"`} {
			s := siteOf(t, consul)
			s.Consul.Token = token
			_, err := Run(t.Context(), s.Options)
			must.ErrorContains(t, err, why)
			must.ErrorContains(t, err, "acl-bootstrap-reset")
			must.StrNotContains(t, err.Error(), token)
			must.MapEmpty(t, s.files(t))
		}
	})
	t.Run("with another cluster's secret file", func(t *testing.T) {
		s := siteOf(t, consul)
		s.Consul.Token, s.SecretFile = consul.ManagementToken, tempFile(t, stranger)
		s.mustFail(t, "another cluster's")
		must.Eq(t, stranger, content(t, s.SecretFile))
		must.DirNotExists(t, s.OutDir)
	})
	t.Run("through the environment", func(t *testing.T) {
		s := siteOf(t, consul)
		s.Consul.Token = consul.NewToken(t, `acl = "write"`)
		must.StrContains(t, warnings(s.mustRun(t)), "not saved")
		must.FileNotExists(t, s.SecretFile)
		s.Consul.Token = consul.ManagementToken + "\n" + stranger
		s.mustFail(t, "CONSUL_HTTP_TOKEN must hold a token's secret on one line")
		for _, stray := range []string{" ", "\r\n"} {
			s.Consul.Token = consul.ManagementToken + stray
			s.mustRest(t)
		}
		s.Consul.Token, s.Consul.TokenFile = "", tempFile(t, consul.ManagementToken+"\n")
		s.mustRest(t)
		must.SliceEmpty(t, s.proxy.Requests(bootstrapCall))
	})
	t.Run("through a secret file", func(t *testing.T) {
		s := siteOf(t, consul)
		s.Consul.Token = stranger
		must.NoError(t, os.WriteFile(s.SecretFile, []byte("\ufeff"+consul.ManagementToken+"\r\n"), 0o600))
		must.NoError(t, os.Chmod(s.SecretFile, 0o644))
		elsewhere := s.SecretFile + ".pending-0123456789abcdef-AAAAAAAA"
		must.NoError(t, os.WriteFile(elsewhere, []byte(stranger), 0o600))
		must.StrContains(t, warnings(s.mustRun(t)), "offered to a Consul at another address")
		must.FileMode(t, s.SecretFile, 0o600)
		must.FileExists(t, elsewhere)
		s.mustRest(t)
	})
	t.Run("a plain secret file is encrypted, then gains a recipient", func(t *testing.T) {
		s := siteOf(t, consul)
		s.SecretFile = tempFile(t, consul.ManagementToken)
		s.Recipients, s.IdentityFile = []string{content(t, secretFixtures+"age.pub")}, secretFixtures+"age.key"
		s.mustRun(t)
		must.StrNotContains(t, content(t, s.SecretFile), consul.ManagementToken)
		s.mustRest(t)
		s.Recipients = append(s.Recipients, content(t, secretFixtures+"ssh.pub"))
		must.Eq(t, []string{"update secret file file encrypted to the recipients"}, changes(s.mustRun(t)))
		s.Recipients, s.IdentityFile = nil, secretFixtures+"ssh.key"
		s.mustRest(t)
		must.Eq(t, consul.ManagementToken, s.secret(t))
	})
}

func TestEncryptedSecretIsNeverInTheClear(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Recipients, s.Wait = []string{content(t, secretFixtures+"ssh.pub")}, 0
	s.proxy.Inject(bootstrapCall, testutil.DropReply())
	s.proxy.Inject(bootstrapCall, testutil.NewerBootstrap())
	probe := s.proxy.Inject(testutil.Match{Path: "/v1/acl/token/self", Skip: 1}, testutil.Reset())
	_, err := Run(t.Context(), s.Options)
	must.ErrorContains(t, err, "may have accepted")
	offered := s.files(t)
	must.MapLen(t, 1, offered)
	probe.Remove()
	s.proxy.Heal()

	_, err = Run(t.Context(), s.Options)
	must.ErrorContains(t, err, "needs --identity")
	must.Eq(t, offered, s.files(t))

	s.IdentityFile = secretFixtures + "ssh.key"
	s.mustRun(t)
	s.mustRest(t)
	for _, file := range slices.AppendSeq(slices.Collect(maps.Values(offered)), maps.Values(s.files(t))) {
		must.StrNotContains(t, file, s.secret(t))
	}
	s.IdentityFile = ""
	s.mustFail(t, "needs --identity")
}

func TestFaultsAreFoundBeforeBootstrapping(t *testing.T) {
	t.Parallel()
	consul := testutil.StartConsul(t, testutil.ConsulOptions{NotBootstrapped: true})
	// No mode stops root, but nobody can make a folder in a file.
	blocked := filepath.Join(tempFile(t, ""), "folder")
	noLeader := testutil.Match{Path: "/v1/status/leader"}
	for want, spoil := range map[string]func(*site){
		"cannot write in the folder": func(s *site) { s.OutDir = blocked },
		"not a directory":            func(s *site) { s.SecretFile = filepath.Join(blocked, "secret") },
		"no such file":               func(s *site) { must.NoError(t, os.Symlink("nowhere", s.SecretFile)) },
		"on one line":                func(s *site) { s.SecretFile = tempFile(t, "") },
		"another cluster's":          func(s *site) { s.SecretFile = tempFile(t, uuid.NewString()) },
		"is not one public key":      func(s *site) { s.Recipients = []string{"age1nonsense"} },
		"does not match any --recipient": func(s *site) {
			s.Recipients, s.IdentityFile = []string{content(t, secretFixtures+"ssh.pub")}, secretFixtures+"age.key"
		},
		"holds no PEM certificate": func(s *site) { s.trust(t, "default"); s.JWKSCAFile = secretFixtures + "ssh.key" },
		"gave up after 100ms (--wait): Consul reports that it has no leader": func(s *site) {
			s.Wait = 100 * time.Millisecond
			s.proxy.Inject(noLeader, testutil.Answer(http.StatusOK, `""`))
		},
		"cannot be reached":                func(s *site) { s.Wait = 0; s.proxy.Down() },
		"check that the address is Consul": func(s *site) { s.proxy.Inject(testutil.Match{}, testutil.Answer(http.StatusNotFound, "")) },
	} {
		s := siteOf(t, consul)
		spoil(s)
		s.mustFail(t, want)
	}
	siteOf(t, testutil.StartConsul(t, testutil.ConsulOptions{NoACLs: true})).mustFail(t, "acl.enabled = true")

	s := siteOf(t, consul)
	s.Consul.TokenFile = s.SecretFile
	s.proxy.Inject(testutil.Match{Path: noLeader.Path, Times: 2}, testutil.Answer(http.StatusOK, `""`))
	s.proxy.Inject(testutil.Match{Path: "/v1/acl/token/self", Times: 1}, testutil.Answer(http.StatusInternalServerError, "The ACL system is currently in legacy mode."))
	s.proxy.Inject(testutil.Match{Path: "/v1/acl/token/self", Times: 2}, testutil.Answer(http.StatusForbidden,
		"ACL system must be bootstrapped before making any requests that require authorization: ACL not found"))
	s.proxy.Inject(testutil.Match{Path: bootstrapCall.Path, Times: 1}, testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
	s.mustRun(t)
}

func TestErrorsDoNotEchoASecret(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.proxy.Inject(bootstrapCall, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		http.Error(w, "blocked: "+s.proxy.Requests(bootstrapCall)[0].Body, http.StatusBadRequest)
	})
	_, err := Run(t.Context(), s.Options)
	must.ErrorContains(t, err, "[redacted]")
	must.MapLen(t, 1, s.files(t))
	for _, file := range s.files(t) {
		must.StrNotContains(t, err.Error(), strings.Fields(file)[1])
	}

	// The offer that Consul never saw is dropped once there is a secret.
	s.proxy.Heal()
	newToken := testutil.Match{Method: http.MethodPut, Path: "/v1/acl/token"}
	s.proxy.Inject(newToken, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		http.Error(w, "blocked: "+s.proxy.Requests(newToken)[0].Body, http.StatusBadRequest)
	})
	_, err = Run(t.Context(), s.Options)
	must.ErrorContains(t, err, `SecretID\":\"[redacted]`)
	s.proxy.Heal()
	s.mustRun(t)
	must.MapLen(t, 6, s.files(t))
	must.Eq(t, []*api.ACLLink{{ID: "00000000-0000-0000-0000-000000000001", Name: "global-management"}}, ok(s.admin(t).TokenReadSelf(nil))(t).Policies)
}
