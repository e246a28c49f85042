package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shoenig/test/must"
)

// upgrade runs the package's script on a system where only the proxy's service is enabled.
const upgrade = `
systemctl() { [ "$2" = enable ] && echo "enabled $3" || [ "$4" = consulhook-proxy.service ]; }
. ../../scripts/package/postinstall.sh`

func TestAnUpgradeGivesTheSocketTheProxysAddresses(t *testing.T) {
	t.Parallel()
	const override = "etc/systemd/system/consulhook-proxy.socket.d/override.conf"
	for name, c := range map[string]struct{ settings, ownOverride, want, says string }{
		"the defaults":       {settings: "# CONSULHOOK_LISTEN=127.0.0.1:8610"},
		"localhost":          {settings: "CONSULHOOK_LISTEN=localhost:8510"},
		"another port":       {settings: "CONSULHOOK_LISTEN=127.0.0.1:1\nCONSULHOOK_LISTEN=\"127.0.0.1:8610\"", want: "127.0.0.1:8610 127.0.0.1:8512"},
		"every interface":    {settings: "CONSULHOOK_LISTEN=0.0.0.0:8510\nCONSULHOOK_GRPC_LISTEN=:8512", want: "8510 8512"},
		"IPv6, and no gRPC":  {settings: "CONSULHOOK_LISTEN=[::1]:8510\nCONSULHOOK_GRPC_LISTEN=", want: "[::1]:8510"},
		"a host name":        {settings: "CONSULHOOK_LISTEN=node.example:8510", says: "takes no host name"},
		"the operator's own": {settings: "CONSULHOOK_LISTEN=127.0.0.1:8610", ownOverride: "ListenStream=\nListenStream=8610\n", want: "8610"},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			for path, text := range map[string]string{"etc/consulhook/proxy.env": c.settings, override: c.ownOverride} {
				if text != "" {
					must.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o700))
					must.NoError(t, os.WriteFile(filepath.Join(root, path), []byte(text), 0o600))
				}
			}
			cmd := exec.Command("sh", "-c", upgrade)
			cmd.Env = append(os.Environ(), "DPKG_ROOT="+root)
			output, err := cmd.CombinedOutput()
			must.NoError(t, err, must.Sprint(string(output)))
			must.StrContains(t, string(output), c.says)
			must.StrContains(t, string(output), "enabled consulhook-proxy.socket")

			written, _ := os.ReadFile(filepath.Join(root, override))
			_, addresses, _ := strings.Cut(string(written), "ListenStream=\n")
			must.Eq(t, c.want, strings.Join(strings.Fields(strings.ReplaceAll(addresses, "ListenStream=", "")), " "))
		})
	}
}
