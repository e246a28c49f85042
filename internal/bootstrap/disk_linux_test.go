package bootstrap

import (
	"errors"
	"fmt"
	"net/http"
	"os"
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
		if paths, _ := filepath.Glob(s.SecretFile + offerInfix + "*"); len(paths) == 1 {
			offered, _ = os.Stat(paths[0])
		}
		next.ServeHTTP(w, r)
	})
	s.Recipients, s.IdentityFile = []string{content(t, "testdata/age.pub"), content(t, "testdata/ssh.pub")}, "testdata/age.key"
	s.mustRun(t)
	saved, err := os.Stat(s.SecretFile)
	must.NoError(t, err)
	must.True(t, os.SameFile(offered, saved))
	must.Eq(t, offered.Size(), saved.Size())

	t.Run("on a disk with one free block", func(t *testing.T) {
		disk := t.TempDir()
		err := syscall.Mount("tmpfs", disk, "tmpfs", 0, fmt.Sprint("size=", os.Getpagesize()))
		if errors.Is(err, os.ErrPermission) {
			t.Skip("mounting a small disk takes root")
		}
		must.NoError(t, err)
		t.Cleanup(func() { must.NoError(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
		s.allowBootstrap(t)
		s.SecretFile, s.Recipients = filepath.Join(disk, "secret"), nil

		filler := filepath.Join(disk, "filler")
		must.NoError(t, os.WriteFile(filler, []byte("x"), 0o600))
		s.mustFail(t, "Consul was not bootstrapped, as its secret could not have been saved")
		must.NoError(t, os.Remove(filler))

		s.mustRun(t)
		must.Eq(t, []string{"global-management"}, linkNames(ok(s.admin(t).TokenReadSelf(nil))(t).Policies))
		must.ErrorIs(t, os.WriteFile(filler, []byte("x"), 0o600), syscall.ENOSPC)
	})
}
