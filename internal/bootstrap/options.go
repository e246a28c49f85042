package bootstrap

import (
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
)

// Options says what [Run] sets up.
type Options struct {
	// Consul's token is used only to adopt a cluster that has no SecretFile.
	Consul *consulapi.Config
	// Nomad is used only to list namespaces: with a JWKSURL and no Namespaces.
	// It is nil if the operator gave no address for Nomad's API.
	Nomad  *nomadapi.Config
	Logger hclog.Logger

	SecretFile string
	// Recipients are the age or SSH public keys to which SecretFile is encrypted.
	Recipients   []string
	IdentityFile string
	OutDir       string
	// Agents are the node names of the Consul agents that get a token.
	Agents []string

	JWKSURL    string
	JWKSCAFile string
	Namespaces []string
	// ConfineServices limits each namespace to service names that begin with its
	// entry in ServicePrefixes, its earlier prefix, or else its own name and a dash.
	ConfineServices bool
	ServicePrefixes map[string]string
	// LiftConfinement undoes an earlier run's ConfineServices, which otherwise lasts.
	LiftConfinement bool
	// ExecTokenTTL, unless 0, is the MaxTokenTTL of [workloadauth.ExecMethod].
	ExecTokenTTL time.Duration

	// Wait limits for how long a server that is not ready is tried again.
	Wait   time.Duration
	DryRun bool
}

const maxNodeNameBytes = 200

var (
	namespaceName = regexp.MustCompile(`^[a-zA-Z0-9-]{1,128}$`)
	servicePrefix = regexp.MustCompile(`^([a-z0-9][a-z0-9_-]{0,128})?$`)
)

// Validate finds what is wrong with the options themselves, with no I/O.
func (o Options) Validate() error {
	_, badRecipient := parseRecipients(o.Recipients)
	return errors.Join(badRecipient, o.checkPaths(), checkAgents(o.Agents), o.checkTrust())
}

func (o Options) checkPaths() error {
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
	written := []string{nomadConfigFile}
	for _, token := range wantedTokens(o.Agents) {
		written = append(written, token.file)
	}
	for _, name := range written {
		if strings.EqualFold(secret, filepath.Join(outDir, name)) {
			return fmt.Errorf("--secret-file cannot be %s, which is written in --out-dir", name)
		}
	}
	return nil
}

func checkAgents(nodes []string) error {
	for _, node := range nodes {
		if node == "" || node != strings.TrimSpace(node) || !utf8.ValidString(node) || strings.ContainsFunc(node, unicode.IsControl) {
			return fmt.Errorf("--agent %q is not a node name; give one as `consul members` shows it", node)
		}
		if len(url.QueryEscape(node)) > maxNodeNameBytes {
			return fmt.Errorf("--agent %.40q... is over the limit of %d bytes, escaped as a file name", node, maxNodeNameBytes)
		}
	}
	if a, b, found := differOnlyInCase(nodes); found {
		return fmt.Errorf("--agent %q and %q are one node to Consul; give the spelling that `consul members` shows", a, b)
	}
	return nil
}

func (o Options) checkTrust() error {
	if o.JWKSURL == "" {
		if o.JWKSCAFile != "" || len(o.Namespaces) > 0 || o.ConfineServices || o.LiftConfinement || o.ExecTokenTTL != 0 {
			return errors.New("--jwks-ca-file, --nomad-namespace, --confine-services, --service-prefix and --exec-token-ttl need --jwks-url")
		}
		return nil
	}
	// The URL is not quoted, as it may hold a password.
	address, err := url.Parse(o.JWKSURL)
	if err != nil || address.Host == "" || address.User != nil || address.Scheme != "http" && address.Scheme != "https" {
		return errors.New("--jwks-url must be like https://nomad.example.com:4646/.well-known/jwks.json, with no user or password")
	}
	if o.ExecTokenTTL != 0 && o.ExecTokenTTL < time.Minute {
		return fmt.Errorf("--exec-token-ttl %s is under Consul's least, 1m", o.ExecTokenTTL)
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

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }
