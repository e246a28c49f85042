package bootstrap

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/google/uuid"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// Everything in this file is stored in users' clusters and folders. Later runs
// find their objects by it, so none of it may change.

const (
	// reapPolicyName is the policy for a token of `consulhook reap`.
	reapPolicyName = namePrefix + "reap"

	// mark is in the description of each object of ours, and in each settings file.
	mark            = "Managed by consulhook bootstrap"
	namePrefix      = "consulhook-"
	nomadConfigFile = "nomad.hcl"
	proxyEnvFile    = "proxy.env"
)

func marked(purpose string) string { return mark + ": " + purpose }

func isOurs(description string) bool { return strings.Contains(description, mark) }

var accessorSpace = uuid.MustParse("6f1d0c52-8b0e-4c5f-9a37-2d41e7b6c9a8")

// accessorOf derives a token's accessor ID from its policy's name. Consul
// refuses a second token with that ID, so a retry or a race cannot create a
// duplicate.
func accessorOf(policy string) string { return uuid.NewSHA1(accessorSpace, []byte(policy)).String() }

// A rotation changes the first group of an accessor ID. The rest, its lineage,
// says which token it is, even after its description and policies were edited.
func lineageOf(accessor string) string {
	_, lineage, _ := strings.Cut(accessor, "-")
	return lineage
}

func nextAccessor(accessor string) string {
	return fingerprint(accessor)[:8] + "-" + lineageOf(accessor)
}

// successorDescription is that of a management token that a rotation made.
func successorDescription(replaced string) string {
	return marked("management, in place of " + replaced)
}

// ofMethod ends the descriptions of objects that belong to a Nomad with a
// non-default auth method.
func ofMethod(cluster workloadauth.Nomad) string {
	if cluster == workloadauth.DefaultNomad {
		return ""
	}
	return " of auth method " + string(cluster)
}

func taskPolicyName(cluster workloadauth.Nomad, namespace string) string {
	if cluster != workloadauth.DefaultNomad {
		namespace = string(cluster) + "/" + namespace
	}
	return namePrefix + "tasks-" + slug(namespace)
}

// The description of a task policy ends with its further KV prefixes, each one quoted.
const kvPrefixesInfix = ", which also read "

var quotedText = regexp.MustCompile(`"(\\.|[^"\\])*"`)

func describeKVPrefixes(prefixes []string) string {
	if len(prefixes) == 0 {
		return ""
	}
	return kvPrefixesInfix + strings.Join(mapped(prefixes, strconv.Quote), " ")
}

// kvPrefixesOf is the reverse of describeKVPrefixes.
func kvPrefixesOf(description string) (prefixes []string) {
	_, list, _ := strings.Cut(description, kvPrefixesInfix)
	for _, quoted := range quotedText.FindAllString(list, -1) {
		if prefix, err := strconv.Unquote(quoted); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

// keyLabel is the line before each key that --copy-keys stores. PEM readers skip it.
const keyLabel = "Nomad region %q, key %q\n"

const maxSlugBytes = 64

var notInSlug = regexp.MustCompile(`[^a-z0-9-]`)

// slug fits any text into a policy's name, which has few characters, ignores
// case and is short. Different texts get different slugs.
func slug(text string) string {
	plain := notInSlug.ReplaceAllString(strings.ToLower(text), "-")
	if plain == text && len(plain) <= maxSlugBytes {
		return plain
	}
	return fmt.Sprintf("%.*s_%s", maxSlugBytes, plain, fingerprint(text))
}

func fingerprint(text string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(text))) }

// A binding rule has no name, so its description says which one it is.
var (
	taskRuleDescription    = marked("tasks")
	serviceRuleDescription = marked("services")
	confinedDescription    = regexp.MustCompile(`^` + mark + `: services of namespace "([a-zA-Z0-9-]+)" with prefix "([a-z0-9_-]*)"$`)
)

func confinedRuleDescription(namespace, prefix string) string {
	return marked(fmt.Sprintf("services of namespace %q with prefix %q", namespace, prefix))
}

// confinementOf is the reverse of confinedRuleDescription.
func confinementOf(description string) (namespace, prefix string, ok bool) {
	match := confinedDescription.FindStringSubmatch(description)
	if match == nil {
		return "", "", false
	}
	return match[1], match[2], true
}
