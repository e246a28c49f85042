package bootstrap

import (
	"cmp"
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
	"github.com/consulhook/consulhook/internal/secretfile"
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
	// Losing is called with a sentence for each workload or agent that would lose access, before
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
	// ConsulGRPC is the gRPC address of a Consul agent. If it is empty, the agent is asked.
	ConsulGRPC string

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

// refusal holds the first reason to refuse some input.
type refusal struct{ err error }

func (r *refusal) when(bad bool, format string, args ...any) {
	if bad && r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
}

// Validate finds what is wrong with the options themselves, with no I/O.
func (o Options) Validate() error {
	refuse := refusal{secretfile.CheckRecipients(o.Recipients)}
	for _, check := range []func(*refusal){o.checkOnly, o.checkTokens, o.checkPaths, o.checkProxy, o.checkKeys, o.checkAccess} {
		check(&refuse)
	}
	return cmp.Or(refuse.err, checkNamespaces(o.Namespaces))
}

func (o Options) checkOnly(refuse *refusal) {
	for _, part := range without(o.Only, []string{PartAuthMethods, PartKeys, PartReapPolicy}) {
		refuse.when(true, "--only takes %s, %s or %s, not %q", PartAuthMethods, PartKeys, PartReapPolicy, part)
	}
	refuse.when(!o.setsUpAll() && len(o.Agents)+len(o.Rotate)+len(o.Retire)+len(o.ProxyListen) > 0,
		"--only makes no token, so it cannot go with --agent, --rotate, --retire or --proxy-listen")
	refuse.when(slices.Contains(o.Only, PartKeys) && !o.Trusts(), "--only keys needs --jwks-url or --copy-keys")
	refuse.when(!o.setsUpAccess() && o.changesAccess(), "the options for namespaces, jobs, services and TTLs need --only auth-methods, or no --only")
	refuse.when(!o.setsUpAccess() && !o.setsUp(PartKeys) && o.Trusts(), "--only reap-policy sets up no auth method, so it cannot go with --jwks-url or --copy-keys")
}

func (o Options) checkPaths(refuse *refusal) {
	if !o.setsUpAll() {
		return
	}
	secret, noSecret := filepath.Abs(o.SecretFile)
	outDir, noOutDir := filepath.Abs(o.OutDir)
	_, secretName := filepath.Split(o.SecretFile)
	refuse.err = cmp.Or(refuse.err, noSecret, noOutDir)
	refuse.when(o.SecretFile == "" || o.OutDir == "", "give both --secret-file and --out-dir")
	refuse.when(secretName == "", "--secret-file names a file, not a folder")
	refuse.when(strings.HasPrefix(outDir+string(filepath.Separator), secret+string(filepath.Separator)), "--secret-file names a file, so --out-dir cannot be it or lie in it")
	for _, name := range append(mapped(o.tokenSpecs(), tokenSpec.file), nomadConfigFile, clientToken+".hcl", serverToken+".hcl", proxyEnvFile, proxyTokenFile) {
		refuse.when(strings.EqualFold(secret, filepath.Join(outDir, name)), "--secret-file cannot be %s, which is written in --out-dir", name)
	}
}

func (o Options) checkTokens(refuse *refusal) {
	for _, node := range o.agents() {
		refuse.when(node == "" || !isOneLine(node), "--agent %q is not a node name; give one as `consul members` shows it", node)
		refuse.when(len(url.QueryEscape(node)) > maxNodeNameBytes, "--agent %.40q... is over the limit of %d bytes, escaped as a file name", node, maxNodeNameBytes)
	}
	a, b := differOnlyInCase(o.agents())
	refuse.when(a != b, "--agent %q and %q are the same node to Consul; give the spelling that `consul members` shows", a, b)
	// The error leaves out the value, since a user may give a token's secret by mistake.
	known := append(mapped(o.tokenSpecs(), func(token tokenSpec) string { return token.name }), managementToken)
	refuse.when(len(without(slices.Concat(o.Rotate, o.Retire), known)) > 0,
		`--rotate and --retire take "management", or the name of a token file without ".token": nomad-client, nomad-server or agent-NODE`)
	refuse.when(len(without(o.Rotate, o.Retire)) < len(o.Rotate), "--rotate and --retire of one token need two runs: between them, give the new token to all that use the old one")
}

func (o Options) checkKeys(refuse *refusal) {
	refuse.when(!methodName.MatchString(string(o.cluster())), `--auth-method %.80q must be up to 64 lower-case letters, digits, "-" and "_", and begin with a letter or digit`, o.AuthMethod)
	refuse.when(strings.HasSuffix(o.AuthMethod, workloadauth.ExecSuffix), "--auth-method cannot end in %q: that names the method which --exec-token-ttl adds to another", workloadauth.ExecSuffix)
	refuse.when(o.CopyKeys && o.JWKSURL != "", "give --jwks-url or --copy-keys, not both")
	refuse.when(o.CopyKeys && o.Nomad == nil, "--copy-keys reads the keys from Nomad, so set NOMAD_ADDR")
	refuse.when(o.JWKSCAFile != "" && o.JWKSURL == "", "--jwks-ca-file needs --jwks-url; --copy-keys takes Nomad's CA from NOMAD_CACERT")
	refuse.when(o.ReplaceTrust && !o.Trusts(), "--replace-trust needs --jwks-url or --copy-keys")
	// The URL is not quoted, as it may hold a password.
	address, err := url.Parse(o.JWKSURL)
	refuse.when(o.JWKSURL != "" && (err != nil || address.Host == "" || address.User != nil || address.Scheme != "http" && address.Scheme != "https"),
		"--jwks-url must be like https://nomad.example.com:4646/.well-known/jwks.json, with no user or password")
}

func (o Options) checkAccess(refuse *refusal) {
	for _, name := range slices.Concat(o.JobKeys, o.DropJobKeys) {
		refuse.when(!jobOf(o.cluster(), name).valid(), `%.80q must be NAMESPACE/JOB, such as default/shop, in up to %d bytes. `+
			`The job's ID can have no "/" or space; for a dispatched or periodic job, name its parent`, name, maxKVPrefixBytes)
		refuse.when(slices.Contains(o.JobKeys, name) && slices.Contains(o.DropJobKeys, name), "the keys of job %q are both added and dropped", name)
	}
	for namespace, prefixes := range o.KVPrefixes {
		for _, prefix := range prefixes {
			refuse.when(!isOneLine(prefix) || strings.HasPrefix(prefix, "/") || len(prefix) > maxKVPrefixBytes,
				`the KV prefix %.80q must be up to %d bytes of text on one line, with no "/" at its start and no space at either end`, prefix, maxKVPrefixBytes)
			refuse.when(strings.Contains(prefix, "${"),
				"Consul replaces no variable in a policy, so the KV prefix %q would grant just that text; to give a job keys of its own, use --job-keys NAMESPACE/JOB", prefix)
			refuse.when(slices.Contains(o.DropKVPrefixes[namespace], prefix), "the KV prefix %q of namespace %q is both added and dropped", prefix, namespace)
		}
	}
	refuse.when(o.TokenTTL != nil && *o.TokenTTL != 0 && *o.TokenTTL < time.Minute, "--token-ttl %s is below Consul's minimum of 1m; 0 turns it off", o.TokenTTL)
	refuse.when(o.ExecTokenTTL != 0 && o.ExecTokenTTL < time.Minute, "--exec-token-ttl %s is below Consul's minimum of 1m", o.ExecTokenTTL)
	refuse.when(o.LiftConfinement && o.ConfineServices, "--service-prefix confines service names, so it cannot go with --confine-services=false")
	for namespace, prefix := range o.ServicePrefixes {
		refuse.when(!servicePrefix.MatchString(prefix),
			`the service prefix %q of namespace %q must be up to 129 lower-case letters, digits, "-" and "_", and begin with a letter or digit`, prefix, namespace)
	}
}

func checkNamespaces(namespaces []string) error {
	var refuse refusal
	for _, namespace := range namespaces {
		refuse.when(!namespaceName.MatchString(namespace), `%q is not the name of a Nomad namespace, which is 1 to 128 letters, digits and "-"`, namespace)
	}
	a, b := differOnlyInCase(namespaces)
	refuse.when(a != b, "Nomad namespaces %q and %q would share one role and read each other's keys, as Consul ignores case in role names; rename one", a, b)
	return refuse.err
}

// isOneLine reports whether text is valid UTF-8 with no control character, and no space at either end.
func isOneLine(text string) bool {
	return text == strings.TrimSpace(text) && utf8.ValidString(text) && !strings.ContainsFunc(text, unicode.IsControl)
}

// differOnlyInCase returns two such names, or else two empty ones.
func differOnlyInCase(names []string) (a, b string) {
	seen := map[string]string{}
	for _, name := range distinct(names) {
		if other, found := seen[strings.ToLower(name)]; found {
			return other, name
		}
		seen[strings.ToLower(name)] = name
	}
	return "", ""
}
