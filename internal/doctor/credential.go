package doctor

import (
	"fmt"
	"io"
	"net/url"
	"os"
	"strings"
	"unicode"

	"github.com/google/uuid"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/internal/textfile"
)

const (
	consulAddressVariable = "CONSUL_HTTP_ADDR"
	consulTokenVariable   = "CONSUL_HTTP_TOKEN"
	consulFileVariable    = "CONSUL_HTTP_TOKEN_FILE"
	nomadAddressVariable  = "NOMAD_ADDR"
)

// environment holds the variables that doctor runs with.
type environment map[string]string

func (e environment) inTask() bool { return e["NOMAD_ALLOC_ID"] != "" }

// endpoint is the address that a client uses, and the variable that sets it, with its value.
type endpoint struct{ url, variable, value string }

func (e endpoint) hasStrays() bool { return e.value != withoutStrays(e.value) }

func (e endpoint) String() string {
	if e.value == "" {
		return fmt.Sprintf("%s (the default, as %s is not set)", request.WithoutPassword(e.url), e.variable)
	}
	return fmt.Sprintf("%s (from %s)", request.WithoutPassword(e.url), e.variable)
}

// credential is the token that a system's own client would send.
type credential struct {
	// source is the variable or file, as a finding names it.
	source string
	// secret has no stray characters, so that later checks can go on. It may be empty.
	secret redact.Secret
	// strays are the characters around the token in its variable. fileHasStrays says that its file has some.
	strays        string
	fileHasStrays bool
	// fileErr is why the token's file cannot be read, and lookupErr the same for the lookup file.
	fileErr, lookupErr error
	// overrides is set if the file wins over another token in the variable, and ignored if CONSUL_TOKEN holds another.
	overrides, ignored bool
	// others are the system's other tokens at hand.
	others []redact.Secret
}

func (c credential) empty() bool { return c.secret.Reveal() == "" }

func withoutStrays(value string) string {
	return strings.TrimFunc(value, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsGraphic(r) || r == '"' || r == '\'' })
}

func (f *facts) credentialIn(variable string) credential {
	clean := withoutStrays(f.env[variable])
	return credential{source: variable, secret: f.hidden.add(clean), strays: strings.Replace(f.env[variable], clean, "", 1)}
}

// consulCredential follows Consul's client: a file that is not empty wins over the variable.
func (f *facts) consulCredential() credential {
	c := f.credentialIn(consulTokenVariable)
	if path := f.env[consulFileVariable]; path != "" {
		file := credential{source: fmt.Sprintf("the file %q (%s)", path, consulFileVariable)}
		file.secret, file.fileHasStrays, file.fileErr = readTokenFile(path, &f.hidden)
		if file.overrides = file.fileErr == nil && !c.empty() && c.secret.Reveal() != file.secret.Reveal(); file.overrides {
			file.others = append(file.others, c.secret)
		}
		if !file.empty() || file.fileHasStrays || file.fileErr != nil || c.empty() {
			c = file
		}
	}
	if other := f.credentialIn("CONSUL_TOKEN"); !other.empty() && other.secret.Reveal() != c.secret.Reveal() && c.fileErr == nil {
		c.ignored, c.others = true, append(c.others, other.secret)
	}
	return c
}

func (c credential) withLookupFile(path string, hidden *secrets) credential {
	if path == "" {
		return c
	}
	secret, _, err := readTokenFile(path, hidden)
	if c.lookupErr = err; err == nil {
		c.others = append(c.others, secret)
	}
	return c
}

// readTokenFile returns the bare token, and whether a client, which only trims
// white space, would read something else.
func readTokenFile(path string, hidden *secrets) (secret redact.Secret, hasStrays bool, err error) {
	// A token may have been put where the name of its file belongs.
	if value := withoutStrays(path); uuid.Validate(value) == nil {
		hidden.add(value)
	}
	file, err := os.Open(path)
	if err != nil {
		return redact.Secret{}, false, err
	}
	defer file.Close()
	var raw strings.Builder
	text, err := textfile.ReadFrom(io.TeeReader(file, &raw))
	token := withoutStrays(text)
	return hidden.add(token), strings.TrimSpace(raw.String()) != token, err
}

// secrets are the values that no finding may hold, though a server, a proxy or
// an error echoes them. All are added before the first request.
type secrets []redact.Secret

func passwordsIn(env environment) (s secrets) {
	for _, variable := range []string{"CONSUL_HTTP_AUTH", "NOMAD_HTTP_AUTH"} {
		_, password, _ := strings.Cut(env[variable], ":")
		s.add(password)
	}
	// Not url.Parse: it is the address which does not parse that an error quotes.
	for _, address := range []string{env[consulAddressVariable], env[nomadAddressVariable]} {
		user := address[:max(strings.LastIndex(address, "@"), 0)]
		password := user[strings.LastIndex(user, ":")+1:]
		plain, _ := url.PathUnescape(password) // It is empty if that fails.
		s.add(password)
		s.add(plain)
	}
	return s
}

// add returns the value as a token to send.
func (s *secrets) add(value string) redact.Secret {
	// This keeps a junk value, such as "x", from blotting out the report.
	const shortest = 6
	// A value may be two tokens, or a token with words around it.
	for _, part := range append([]string{value}, strings.Fields(value)...) {
		if len(part) >= shortest && part != consul.AnonymousSecret {
			*s = append(*s, redact.NewSecret(part))
		}
	}
	// No header can carry such a value, so one that no system knows takes its place.
	if strings.ContainsFunc(value, unicode.IsControl) {
		value = uuid.Nil.String()
	}
	return redact.NewSecret(value)
}

func (s *secrets) hide(text string) string { return redact.Text(text, *s...) }
