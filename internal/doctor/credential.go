package doctor

import (
	"fmt"
	"os"
	"strings"
	"unicode"

	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
)

const (
	consulTokenVariable   = "CONSUL_HTTP_TOKEN"
	consulFileVariable    = "CONSUL_HTTP_TOKEN_FILE"
	consulIgnoredVariable = "CONSUL_TOKEN"
	nomadTokenVariable    = "NOMAD_TOKEN"
)

// credential is the token that a system's own client would send.
type credential struct {
	// source is the variable or file, as a finding names it.
	source string
	// secret has no stray characters, so that later checks can go on. It may be empty.
	secret redact.Secret
	// broken says that a client would not start with these settings.
	broken bool
	// faultyFile says that the token file holds nothing that a request can carry.
	faultyFile bool
	// others are the system's other tokens at hand.
	others   []redact.Secret
	findings []Finding
}

func (c *credential) empty() bool { return c.secret.Reveal() == "" }

func withoutStrays(value string) string {
	return strings.TrimFunc(value, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsGraphic(r) || r == '"' || r == '\'' })
}

func fromVariable(system System, variable string, hidden *secrets) credential {
	raw := os.Getenv(variable)
	clean := withoutStrays(raw)
	c := credential{source: variable, secret: hidden.add(clean)}
	if clean == raw {
		return c
	}
	before, after, _ := strings.Cut(raw, clean)
	level, effect := Error, "so clients cannot use it"
	if strings.Trim(raw, " \t") == clean {
		level, effect = Warning, "which HTTP drops but other uses of the value keep"
	}
	c.findings = []Finding{system.found(level, TokenWhitespace,
		fmt.Sprintf("%s has the stray characters %+q around the token, %s", variable, before+after, effect),
		fmt.Sprintf("set %s to the bare token, with no white space, line end or quotes in the value", variable))}
	return c
}

// readTokenFile returns the bare token, and whether a client, which only trims
// white space, would read the same.
func readTokenFile(path string, hidden *secrets) (secret redact.Secret, bare bool, err error) {
	hidden.addPath(path)
	text, err := textfile.Read(path)
	if err != nil {
		return redact.Secret{}, false, err
	}
	token := withoutStrays(text)
	// A pipe gives its text once, so a second read would prove nothing.
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return hidden.add(token), strings.TrimSpace(text) == token, err
	}
	raw, err := os.ReadFile(path)
	return hidden.add(token), strings.TrimSpace(string(raw)) == token, err
}

// consulCredential follows Consul's client: a file that is not empty wins over the variable.
func consulCredential(hidden *secrets) credential {
	c := fromVariable(Consul, consulTokenVariable, hidden)
	if path := os.Getenv(consulFileVariable); path != "" {
		c = withTokenFile(c, path, hidden)
	}
	ignored := hidden.add(withoutStrays(os.Getenv(consulIgnoredVariable)))
	if ignored.Reveal() == "" || ignored.Reveal() == c.secret.Reveal() || c.broken {
		return c
	}
	c.others = append(c.others, ignored)
	level, sent := Warning, "another token, from "+c.source
	fix := `unset CONSUL_TOKEN; or, if it holds the right token, run ` + "`" + `unset CONSUL_HTTP_TOKEN_FILE; export CONSUL_HTTP_TOKEN="$CONSUL_TOKEN"` + "`"
	if c.empty() {
		level, sent, fix = Error, "no token", "run `"+`export CONSUL_HTTP_TOKEN="$CONSUL_TOKEN"`+"`"
	}
	c.findings = append(c.findings, Consul.found(level, TokenVariableIgnored,
		"CONSUL_TOKEN is set, but Consul's clients do not read it: they read CONSUL_HTTP_TOKEN, and so send "+sent, fix))
	return c
}

func withTokenFile(variable credential, path string, hidden *secrets) credential {
	secret, bare, err := readTokenFile(path, hidden)
	c := credential{source: fmt.Sprintf("the file %q (%s)", path, consulFileVariable), secret: secret}
	c.faultyFile = err != nil || !bare || unsendable(secret)
	switch {
	case err != nil:
		c.broken = true
		c.findings = []Finding{Consul.found(Error, BadSetting,
			fmt.Sprintf("%s names a file that cannot be read, so Consul's clients do not start, even with %s set: %v", consulFileVariable, consulTokenVariable, err),
			"set "+consulFileVariable+" to the path of a readable file that holds the token, or unset it")}
		return c
	case c.empty() && bare && !variable.empty():
		return variable
	case !bare:
		c.findings = []Finding{Consul.found(Error, TokenWhitespace,
			c.source+" has quotes, a byte order mark or another encoding than UTF-8, which Consul's clients send as part of the token",
			"save the file as the bare token, in UTF-8 without a byte order mark")}
	}
	if !variable.empty() && variable.secret.Reveal() != secret.Reveal() {
		c.others = append(c.others, variable.secret)
		c.findings = append(c.findings, Consul.found(Warning, TokenFileOverrides,
			c.source+" overrides "+consulTokenVariable+", which holds another token",
			"unset "+consulFileVariable+" to use the variable, or unset "+consulTokenVariable+" to keep the file"))
	}
	return c
}

func (c *credential) addLookupFile(system System, path string, hidden *secrets) {
	if path == "" {
		return
	}
	secret, _, err := readTokenFile(path, hidden)
	if err != nil {
		flag := fmt.Sprintf("--%s-lookup-token-file", system)
		c.findings = append(c.findings, system.found(Error, BadSetting, fmt.Sprintf("%s cannot be read: %v", flag, err), "give "+flag+" the path of a readable file"))
		return
	}
	c.others = append(c.others, secret)
}

// unsendable reports a value that no header can carry, and so no system can know.
func unsendable(token redact.Secret) bool {
	return strings.ContainsFunc(token.Reveal(), unicode.IsControl)
}

// sendable stands in for such a value, so that the connection can still be checked.
func sendable(token redact.Secret) string {
	if unsendable(token) {
		return ""
	}
	return token.Reveal()
}
