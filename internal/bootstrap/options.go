package bootstrap

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// The parts that [Options.Only] takes.
const (
	// PartAuthMethods is the auth methods with their keys, binding rules and task roles.
	PartAuthMethods = "auth-methods"
	// PartKeys is the keys of auth methods that exist.
	PartKeys       = "keys"
	PartReapPolicy = "reap-policy"
)

// Options says what [Run] sets up.
type Options struct {
	// Consul's token is used only if there is no SecretFile yet.
	Consul *consulapi.Config
	// Nomad is nil if the operator gave no address for Nomad's API. It is only read.
	Nomad  *nomadapi.Config
	Logger hclog.Logger
	// Losing is called with a sentence for each workload that would lose access, before
	// any write that takes it away. The run then stops, unless AllowLoss is set.
	Losing    func(loss string)
	AllowLoss bool

	SecretFile string
	// Recipients are the age or SSH public keys to which SecretFile is encrypted.
	Recipients   []string
	IdentityFile string
	OutDir       string
	// Only limits the run to some parts. It then makes no token and writes nothing in OutDir.
	Only []string
	// Agents are the node names of the Consul agents that get a token.
	Agents []string
	// Rotate and Retire name tokens as their files do, or as "management".
	Rotate, Retire []string

	// ProxyListen, unless empty, is where each Nomad client's proxy listens.
	ProxyListen                 string
	ProxyCertFile, ProxyKeyFile string

	// AuthMethod distinguishes one Nomad from the others that share this
	// Consul. Empty is the default method.
	AuthMethod string
	JWKSURL    string
	JWKSCAFile string
	// CopyKeys stores Nomad's keys in the auth method, in place of a JWKSURL.
	CopyKeys bool
	// ReplaceTrust allows new keys that leave out some which the auth method trusts now.
	ReplaceTrust bool
	Namespaces   []string
	// KVPrefixes are added to those that each namespace's tasks may read, and DropKVPrefixes are removed.
	KVPrefixes, DropKVPrefixes map[string][]string
	// JobKeys, as "NAMESPACE/JOB", get keys of their own, and DropJobKeys lose them.
	JobKeys, DropJobKeys []string
	// ConfineServices limits each namespace to service names that begin with its
	// entry in ServicePrefixes, its earlier prefix, or else its own name and a dash.
	ConfineServices bool
	ServicePrefixes map[string]string
	// LiftConfinement undoes an earlier run's ConfineServices, which otherwise lasts.
	LiftConfinement bool
	// TokenTTL, unless nil, is the MaxTokenTTL of the auth method. With 0, its tokens do not expire.
	TokenTTL *time.Duration
	// ExecTokenTTL, unless 0, is the MaxTokenTTL of [workloadauth.Nomad.ExecMethod].
	ExecTokenTTL time.Duration

	// Wait limits for how long a server that is not ready is tried again.
	Wait   time.Duration
	DryRun bool
}

// Trusts reports whether the run has keys for an auth method.
func (o Options) Trusts() bool { return o.JWKSURL != "" || o.CopyKeys }

func (o Options) setsUpAll() bool { return len(o.Only) == 0 }

func (o Options) setsUp(part string) bool { return o.setsUpAll() || slices.Contains(o.Only, part) }

func (o Options) changesAccess() bool {
	return len(o.Namespaces)+len(o.KVPrefixes)+len(o.DropKVPrefixes)+len(o.JobKeys)+len(o.DropJobKeys) > 0 ||
		o.ConfineServices || o.LiftConfinement || o.TokenTTL != nil || o.ExecTokenTTL != 0
}

// setsUpAccess reports whether the run concerns roles and binding rules.
func (o Options) setsUpAccess() bool {
	return slices.Contains(o.Only, PartAuthMethods) || o.setsUpAll() && (o.Trusts() || o.changesAccess())
}

func (o Options) setsUpMethods() bool { return o.setsUpAccess() || o.Trusts() }

func (o Options) methodNames() []string {
	return []string{string(o.cluster()), o.cluster().ExecMethod()}
}

func (o Options) cluster() workloadauth.Nomad {
	return cmp.Or(workloadauth.Nomad(o.AuthMethod), workloadauth.DefaultNomad)
}

const (
	maxNodeNameBytes = 200
	maxKVPrefixBytes = 512
)

var (
	namespaceName = regexp.MustCompile(`^[a-zA-Z0-9-]{1,128}$`)
	servicePrefix = regexp.MustCompile(`^([a-z0-9][a-z0-9_-]{0,128})?$`)
	// A method's name is part of role names, in which Consul ignores case.
	methodName = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,63}$`)
)

// Validate finds what is wrong with the options themselves, with no I/O.
func (o Options) Validate() error {
	_, badRecipient := parseRecipients(o.Recipients)
	return errors.Join(badRecipient, o.checkOnly(), o.checkPaths(), checkAgents(o.agents()), o.checkRotation(), o.checkProxy(), o.checkKeys(), o.checkAccess())
}

func (o Options) checkOnly() error {
	switch unknown := without(o.Only, []string{PartAuthMethods, PartKeys, PartReapPolicy}); {
	case o.setsUpAll():
		return nil
	case len(unknown) > 0:
		return fmt.Errorf("--only takes %s, %s or %s, not %q", PartAuthMethods, PartKeys, PartReapPolicy, unknown[0])
	case len(o.Agents)+len(o.Rotate)+len(o.Retire) > 0 || o.ProxyListen != "":
		return errors.New("--only makes no token, so it cannot go with --agent, --rotate, --retire or --proxy-listen")
	case o.setsUp(PartKeys) && !o.Trusts():
		return errors.New("--only keys needs --jwks-url or --copy-keys")
	case !o.setsUpAccess() && o.changesAccess():
		return errors.New("the options for namespaces, jobs, services and TTLs need --only auth-methods, or no --only")
	case !o.setsUpAccess() && !o.setsUp(PartKeys) && o.Trusts():
		return errors.New("--only reap-policy sets up no auth method, so it cannot go with --jwks-url or --copy-keys")
	}
	return nil
}

func (o Options) checkPaths() error {
	if !o.setsUpAll() {
		return nil
	}
	if o.SecretFile == "" || o.OutDir == "" {
		return errors.New("give both --secret-file and --out-dir")
	}
	if _, name := filepath.Split(o.SecretFile); name == "" {
		return errors.New("--secret-file names a file, not a folder")
	}
	secret, err := filepath.Abs(o.SecretFile)
	if err != nil {
		return err
	}
	outDir, err := filepath.Abs(o.OutDir)
	if err != nil {
		return err
	}
	if strings.HasPrefix(outDir+string(filepath.Separator), secret+string(filepath.Separator)) {
		return errors.New("--secret-file names a file, so --out-dir cannot be it or lie in it")
	}
	for _, name := range append(mapped(o.tokenSpecs(), tokenSpec.file), nomadConfigFile, clientToken+".hcl", serverToken+".hcl", proxyEnvFile) {
		if strings.EqualFold(secret, filepath.Join(outDir, name)) {
			return fmt.Errorf("--secret-file cannot be %s, which is written in --out-dir", name)
		}
	}
	return nil
}

func (o Options) checkRotation() error {
	known := append(mapped(o.tokenSpecs(), func(token tokenSpec) string { return token.name }), managementToken)
	// The error leaves out the value, since a user may give a token's secret by
	// mistake.
	if len(without(slices.Concat(o.Rotate, o.Retire), known)) > 0 {
		return errors.New(`--rotate and --retire take "management", or the name of a token file without ".token": nomad-client, nomad-server or agent-NODE`)
	}
	if len(without(o.Rotate, o.Retire)) < len(o.Rotate) {
		return errors.New("--rotate and --retire of one token need two runs: between them, give the new token to all that use the old one")
	}
	return nil
}

// isOneLine reports whether text is valid UTF-8 with no control character, and no space at either end.
func isOneLine(text string) bool {
	return text == strings.TrimSpace(text) && utf8.ValidString(text) && !strings.ContainsFunc(text, unicode.IsControl)
}

func checkAgents(nodes []string) error {
	for _, node := range nodes {
		if node == "" || !isOneLine(node) {
			return fmt.Errorf("--agent %q is not a node name; give one as `consul members` shows it", node)
		}
		if len(url.QueryEscape(node)) > maxNodeNameBytes {
			return fmt.Errorf("--agent %.40q... is over the limit of %d bytes, escaped as a file name", node, maxNodeNameBytes)
		}
	}
	if a, b, found := differOnlyInCase(nodes); found {
		return fmt.Errorf("--agent %q and %q are the same node to Consul; give the spelling that `consul members` shows", a, b)
	}
	return nil
}

func (o Options) checkKeys() error {
	address, err := url.Parse(o.JWKSURL)
	switch {
	case !methodName.MatchString(string(o.cluster())):
		return fmt.Errorf(`--auth-method %.80q must be up to 64 lower-case letters, digits, "-" and "_", and begin with a letter or digit`, o.AuthMethod)
	case strings.HasSuffix(o.AuthMethod, workloadauth.ExecSuffix):
		return fmt.Errorf("--auth-method cannot end in %q: that names the method which --exec-token-ttl adds to another", workloadauth.ExecSuffix)
	case o.CopyKeys && o.JWKSURL != "":
		return errors.New("give --jwks-url or --copy-keys, not both")
	case o.CopyKeys && o.Nomad == nil:
		return errors.New("--copy-keys reads the keys from Nomad, so set NOMAD_ADDR")
	case o.JWKSCAFile != "" && o.JWKSURL == "":
		return errors.New("--jwks-ca-file needs --jwks-url; --copy-keys takes Nomad's CA from NOMAD_CACERT")
	case o.ReplaceTrust && !o.Trusts():
		return errors.New("--replace-trust needs --jwks-url or --copy-keys")
	case o.JWKSURL != "" && (err != nil || address.Host == "" || address.User != nil || address.Scheme != "http" && address.Scheme != "https"):
		// The URL is not quoted, as it may hold a password.
		return errors.New("--jwks-url must be like https://nomad.example.com:4646/.well-known/jwks.json, with no user or password")
	}
	return nil
}

func (o Options) checkAccess() error {
	for _, name := range slices.Concat(o.JobKeys, o.DropJobKeys) {
		j := jobOf(o.cluster(), name)
		if !namespaceName.MatchString(j.namespace) || j.kvPrefix() == "" || !isOneLine(j.id) || strings.Contains(j.id, " ") || len(name) > maxKVPrefixBytes {
			return fmt.Errorf(`%.80q must be NAMESPACE/JOB, such as default/shop, in up to %d bytes. The job's ID can have no "/" or space; for a dispatched or periodic job, name its parent`, name, maxKVPrefixBytes)
		}
		if slices.Contains(o.JobKeys, name) && slices.Contains(o.DropJobKeys, name) {
			return fmt.Errorf("the keys of job %q are both added and dropped", name)
		}
	}
	for namespace, prefixes := range o.KVPrefixes {
		for _, prefix := range prefixes {
			if !isOneLine(prefix) || strings.HasPrefix(prefix, "/") || len(prefix) > maxKVPrefixBytes {
				return fmt.Errorf(`the KV prefix %.80q must be up to %d bytes of text on one line, with no "/" at its start and no space at either end`, prefix, maxKVPrefixBytes)
			}
			if strings.Contains(prefix, "${") {
				return fmt.Errorf("Consul replaces no variable in a policy, so the KV prefix %q would grant just that text; to give a job keys of its own, use --job-keys NAMESPACE/JOB", prefix)
			}
			if slices.Contains(o.DropKVPrefixes[namespace], prefix) {
				return fmt.Errorf("the KV prefix %q of namespace %q is both added and dropped", prefix, namespace)
			}
		}
	}
	if o.TokenTTL != nil && *o.TokenTTL != 0 && *o.TokenTTL < time.Minute {
		return fmt.Errorf("--token-ttl %s is below Consul's minimum of 1m; 0 turns it off", o.TokenTTL)
	}
	if o.ExecTokenTTL != 0 && o.ExecTokenTTL < time.Minute {
		return fmt.Errorf("--exec-token-ttl %s is below Consul's minimum of 1m", o.ExecTokenTTL)
	}
	if o.LiftConfinement && o.ConfineServices {
		return errors.New("--service-prefix confines service names, so it cannot go with --confine-services=false")
	}
	for namespace, prefix := range o.ServicePrefixes {
		if !servicePrefix.MatchString(prefix) {
			return fmt.Errorf(`the service prefix %q of namespace %q must be up to 129 lower-case letters, digits, "-" and "_", and begin with a letter or digit`, prefix, namespace)
		}
	}
	return checkNamespaces(o.Namespaces)
}

func checkNamespaces(namespaces []string) error {
	for _, namespace := range namespaces {
		if !namespaceName.MatchString(namespace) {
			return fmt.Errorf(`%q is not the name of a Nomad namespace, which is 1 to 128 letters, digits and "-"`, namespace)
		}
	}
	if a, b, found := differOnlyInCase(namespaces); found {
		return fmt.Errorf("Nomad namespaces %q and %q would share one role and read each other's keys, as Consul ignores case in role names; rename one", a, b)
	}
	return nil
}

func differOnlyInCase(names []string) (a, b string, found bool) {
	seen := map[string]string{}
	for _, name := range distinct(names) {
		if other, found := seen[strings.ToLower(name)]; found {
			return other, name, true
		}
		seen[strings.ToLower(name)] = name
	}
	return "", "", false
}
