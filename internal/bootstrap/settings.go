package bootstrap

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
)

const nomadConfig = `# ` + mark + `, which undoes edits while this line is here.
#
# It is for the Nomad agents of auth method %[1]q, and holds no secret.
# Load it with nomad-client.hcl or nomad-server.hcl, which hold their tokens.

consul {
  service_auth_method = %[1]q
  task_auth_method    = %[1]q

  service_identity {
    aud = [%[2]q]
    ttl = "1h"
  }

  task_identity {
    aud = [%[2]q]
    ttl = "1h"
  }
}
`

const agentConfig = `# ` + mark + `, which undoes edits while this line is here.
#
# It holds a Consul token, so only Nomad's user may read it. Load it with nomad.hcl.

consul {
  %s
}
`

var methodInComment = regexp.MustCompile(`(?m)^# It is for the Nomad agents of auth method "(.+?)"`)

// checkOutDirOwner keeps one Nomad's files from replacing another's.
func (r *run) checkOutDirOwner() error {
	// A file that cannot be read is reported when it is to be written.
	text, _ := textfile.Read(filepath.Join(r.OutDir, nomadConfigFile))
	owner := workloadauth.DefaultNomad
	if match := methodInComment.FindStringSubmatch(text); match != nil {
		owner = workloadauth.Nomad(match[1])
	}
	if r.setsUpAll() && isOurs(text) && owner != r.cluster() {
		return fmt.Errorf("%s holds the files for auth method %q, and this run is for %q. Nothing was changed.\n"+
			"Give each Nomad an --out-dir of its own, or add --auth-method %[2]s", r.OutDir, owner, r.cluster())
	}
	return nil
}

// wantSettingsOf puts a Nomad agent's token into its settings. From the
// environment, Nomad would leak it into templates, and not give it to Connect tasks.
func (r *run) wantSettingsOf(ctx context.Context, token tokenSpec, secret redact.Secret) error {
	if strings.HasPrefix(token.name, agentPrefix) {
		return nil
	}
	settings := []string{hclSetting("token", secret.Reveal())}
	if token.name == clientToken {
		proxy, err := r.wantProxy(ctx, secret)
		if err != nil {
			return err
		}
		settings = append(settings, proxy...)
	}
	return r.wantFile(token.name+".hcl", token.key+"_config_file", fmt.Sprintf(agentConfig, strings.Join(settings, "\n  ")))
}

func hclSetting(name, value string) string { return name + " = " + workloadauth.QuoteHCL(value) }
