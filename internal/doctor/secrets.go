package doctor

import (
	"net/url"
	"os"
	"strings"

	"github.com/google/uuid"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/redact"
)

// shortestHidden keeps a junk value, such as "x", from blotting out the report.
const shortestHidden = 6

// secrets are the values that no finding may hold, though a server, a proxy or
// an error echoes them. All are added before the first request.
type secrets struct{ values []string }

func secretsInEnvironment() *secrets {
	s := &secrets{}
	for _, variable := range []string{"CONSUL_HTTP_AUTH", "NOMAD_HTTP_AUTH"} {
		_, password, _ := strings.Cut(os.Getenv(variable), ":")
		s.add(password)
	}
	// Not url.Parse: it is the address which does not parse that an error quotes.
	for _, variable := range []string{consulAddressVariable, nomadAddressVariable} {
		if address := os.Getenv(variable); strings.Contains(address, "@") {
			user := address[:strings.LastIndex(address, "@")]
			password := user[strings.LastIndex(user, ":")+1:]
			s.add(password)
			if plain, err := url.PathUnescape(password); err == nil {
				s.add(plain)
			}
		}
	}
	return s
}

func (s *secrets) add(value string) redact.Secret {
	// A value may be two tokens, or a token with words around it.
	for _, part := range append([]string{value}, strings.Fields(value)...) {
		if len(part) >= shortestHidden && part != consul.AnonymousSecret {
			s.values = append(s.values, part)
		}
	}
	return redact.NewSecret(value)
}

// addPath covers a token that was put where the name of its file belongs.
func (s *secrets) addPath(path string) {
	if value := withoutStrays(path); uuid.Validate(value) == nil {
		s.add(value)
	}
}

func (s *secrets) hide(text string) string {
	for _, value := range s.values {
		text = strings.ReplaceAll(text, value, "[redacted]")
	}
	return text
}
