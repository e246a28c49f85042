package bootstrap

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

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
	proxyTokenFile  = "node.token"

	taskPolicyPrefix = namePrefix + "tasks-"
	namespacePurpose = "tasks of Nomad namespace "
	jobPrefix        = namePrefix + "job-"
	jobPurpose       = "keys of Nomad job "
)

func marked(purpose string) string { return mark + ": " + purpose }

const howToManage = `To let bootstrap manage it, put "` + mark + `" in its description`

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

func successorOf(accessor string) string { return accessorOf(successorDescription(accessor)) }

// predecessorOf returns the accessor ID of the token that a rotation replaced with
// this one. Anyone may edit a description, so the token's own ID must confirm it.
func predecessorOf(token api.ACLTokenListEntry) (accessor string, replaces bool) {
	accessor, replaces = strings.CutPrefix(token.Description, successorDescription(""))
	return accessor, replaces && token.AccessorID == successorOf(accessor)
}

// ofMethod ends the descriptions of objects that belong to a Nomad with a
// non-default auth method.
func ofMethod(cluster workloadauth.Nomad) string {
	if cluster == workloadauth.DefaultNomad {
		return ""
	}
	return " of auth method " + string(cluster)
}

// slugIn is the [slug] of a name that is unique only within one Nomad.
func slugIn(cluster workloadauth.Nomad, name string) string {
	if cluster != workloadauth.DefaultNomad {
		name = string(cluster) + "/" + name
	}
	return slug(name)
}

func taskPolicyName(cluster workloadauth.Nomad, namespace string) string {
	return taskPolicyPrefix + slugIn(cluster, namespace)
}

var namespaceInDescription = regexp.MustCompile(namespacePurpose + `([a-zA-Z0-9-]+)`)

// namespaces returns, sorted, those of a Nomad that have a policy of ours.
func (s state) namespaces(cluster workloadauth.Nomad) (names []string) {
	for name, policy := range s.policies {
		if match := namespaceInDescription.FindStringSubmatch(policy.Description); match != nil && name == taskPolicyName(cluster, match[1]) {
			names = append(names, match[1])
		}
	}
	return distinct(names)
}

// The description of a task policy says whether the namespace's own KV prefix was
// dropped, and ends with its further prefixes, each one quoted.
const (
	ownPrefixDropped = ", without its own keys"
	kvPrefixesInfix  = ", which also read "
)

var quotedText = regexp.MustCompile(`"(\\.|[^"\\])*"`)

func describeKVPrefixes(prefixes []string, own string) (text string) {
	if !slices.Contains(prefixes, own) {
		text = ownPrefixDropped
	}
	if further := without(prefixes, []string{own}); len(further) > 0 {
		text += kvPrefixesInfix + strings.Join(mapped(further, strconv.Quote), " ")
	}
	return text
}

// kvPrefixesOf is the reverse of describeKVPrefixes.
func kvPrefixesOf(policy *api.ACLPolicy, own string) []string {
	if policy == nil {
		return []string{own}
	}
	start, list, _ := strings.Cut(policy.Description, kvPrefixesInfix)
	if strings.Contains(start, ownPrefixDropped) {
		return unquoted(list)
	}
	return append([]string{own}, unquoted(list)...)
}

func unquoted(text string) (texts []string) {
	for _, quoted := range quotedText.FindAllString(text, -1) {
		if text, err := strconv.Unquote(quoted); err == nil {
			texts = append(texts, text)
		}
	}
	return texts
}

// job is a Nomad job that has keys of its own.
type job struct {
	cluster       workloadauth.Nomad
	namespace, id string
}

// jobOf reads "NAMESPACE/JOB".
func jobOf(cluster workloadauth.Nomad, name string) job {
	namespace, id, _ := strings.Cut(name, "/")
	return job{cluster, namespace, id}
}

func (j job) String() string { return j.namespace + "/" + j.id }

// name is that of the job's role and of its policy. The "/" gives it a hash, so "a-b/c" and "a/b-c" differ.
func (j job) name() string { return jobPrefix + slugIn(j.cluster, j.String()) }

func (j job) purpose() string { return jobPurpose + strconv.Quote(j.String()) + ofMethod(j.cluster) }

func (j job) kvPrefix() string {
	prefix, _ := j.cluster.JobKVPrefix(j.namespace, j.id)
	return prefix
}

func (j job) valid() bool {
	prefix, ok := j.cluster.JobKVPrefix(j.namespace, j.id)
	return ok && namespaceName.MatchString(j.namespace) && isOneLine(prefix) && !strings.Contains(j.id, " ") && len(j.String()) <= maxKVPrefixBytes
}

// jobs returns, as "NAMESPACE/JOB", those of a Nomad that have a role or a policy of ours.
func (s state) jobs(cluster workloadauth.Nomad) (names []string) {
	add := func(objectName, description string) {
		for _, name := range unquoted(description) {
			if j := jobOf(cluster, name); isOurs(description) && objectName == j.name() && j.valid() {
				names = append(names, name)
			}
		}
	}
	for name, role := range s.roles {
		add(name, role.Description)
	}
	for name, policy := range s.policies {
		add(name, policy.Description)
	}
	return distinct(names)
}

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

// subjectOf is the same for two rules of ours that are for the same workloads.
func subjectOf(description string) string {
	if namespace, _, confines := confinementOf(description); confines {
		return confinedRuleDescription(namespace, "")
	}
	return description
}
