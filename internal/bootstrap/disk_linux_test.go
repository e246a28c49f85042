package bootstrap

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

func TestTheOfferHoldsTheSpaceForConsulsSecret(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.proxy.Inject(bootstrapCall, testutil.OlderBootstrap())
	var offered os.FileInfo
	s.proxy.Inject(bootstrapCall, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if paths, _ := filepath.Glob(s.SecretFile + ".pending-*"); len(paths) == 1 {
			offered, _ = os.Stat(paths[0])
		}
		next.ServeHTTP(w, r)
	})
	s.Recipients, s.IdentityFile = []string{content(t, secretFixtures+"age.pub"), content(t, secretFixtures+"ssh.pub")}, secretFixtures+"age.key"
	s.mustRun(t)
	saved, err := os.Stat(s.SecretFile)
	must.NoError(t, err)
	must.True(t, os.SameFile(offered, saved))
	must.Eq(t, offered.Size(), saved.Size())
}

func TestBootstrapOnADiskWithOneFreeBlock(t *testing.T) {
	t.Parallel()
	testutil.Program(t, "consul")
	const inNamespace = "CONSULHOOK_TEST_IN_NAMESPACE"
	if os.Getenv(inNamespace) == "" {
		// In namespaces of its own, the test can mount a disk without root, and cannot leave it behind.
		cmd := exec.Command(os.Args[0], "-test.v", "-test.timeout=5m", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), inNamespace+"=1")
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		}
		output, err := cmd.CombinedOutput()
		must.NoError(t, err, must.Sprintf("this test must be allowed to mount in a user namespace; it printed:\n%s", output))
		must.StrContains(t, string(output), "--- PASS: "+t.Name())
		return
	}
	disk := t.TempDir()
	must.NoError(t, syscall.Mount("tmpfs", disk, "tmpfs", 0, fmt.Sprint("size=", os.Getpagesize())))
	t.Cleanup(func() { must.NoError(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	s := newSite(t)
	s.proxy.Inject(bootstrapCall, testutil.OlderBootstrap())
	s.SecretFile = filepath.Join(disk, "secret")

	filler := filepath.Join(disk, "filler")
	must.NoError(t, os.WriteFile(filler, []byte("x"), 0o600))
	s.mustFail(t, "Consul was not bootstrapped, as its secret could not have been saved")
	must.NoError(t, os.Remove(filler))

	s.mustRun(t)
	must.Eq(t, []string{"global-management"}, linkNames(ok(s.admin(t).TokenReadSelf(nil))(t).Policies))
	must.ErrorIs(t, os.WriteFile(filler, []byte("x"), 0o600), syscall.ENOSPC)
}
