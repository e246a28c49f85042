package reload

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/google/uuid"
	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
)

const tokenHeader = "X-Consul-Token"

// Consul is the way to a Consul agent, with the current token and certificates.
type Consul struct {
	// TLS holds the certificate and the CAs.
	TLS *TLS
	// Socket is true if the agent is on a Unix socket.
	Socket bool
	config api.Config
	// template has the dialer, the server name and whether to verify.
	template *http.Transport
	tokens   *atomic.Pointer[[]redact.Secret]
}

// Consul follows the token file and the certificate files that config names. Pass [api.DefaultConfig].
func (w *Watcher) Consul(config *api.Config) (_ *Consul, err error) {
	c := &Consul{config: *config, Socket: strings.HasPrefix(config.Address, "unix://"), tokens: new(atomic.Pointer[[]redact.Secret])}
	settings := config.TLSConfig
	if c.TLS, err = w.TLS("consul", TLSFiles{Cert: settings.CertFile, Key: settings.KeyFile, CA: settings.CAFile, CAFolder: settings.CAPath}); err != nil {
		return nil, fmt.Errorf("loading the certificates that the CONSUL_* variables name: %w", err)
	}
	// A token that was read from a file often ends in a newline.
	c.tokens.Store(&[]redact.Secret{redact.NewSecret(strings.TrimSpace(config.Token))})
	if config.TokenFile != "" {
		if c.tokens, err = watch(w, "consul-token", config.TokenFile, readFiles(config.TokenFile), tokenParser(c.Token())); err != nil {
			return nil, fmt.Errorf("loading CONSUL_HTTP_TOKEN_FILE: %w", err)
		}
	}

	// NewClient fills in its argument: the scheme, the path prefix, a dialer for a Unix socket.
	// It would also load the certificates, unless the transport has TLS settings.
	c.config.Transport, c.config.HttpClient = api.DefaultConfig().Transport, nil
	if c.config.Transport.TLSClientConfig, err = api.SetupTLSConfig(&api.TLSConfig{Address: settings.Address, InsecureSkipVerify: settings.InsecureSkipVerify}); err != nil {
		return nil, fmt.Errorf("CONSUL_TLS_SERVER_NAME: %w", err)
	}
	if _, err := api.NewClient(&c.config); err != nil {
		return nil, fmt.Errorf("configuring the Consul client: %w", err)
	}
	c.template = c.config.HttpClient.Transport.(*http.Transport)
	c.template.DisableKeepAlives = false
	c.config.Token, c.config.TokenFile = c.Token().Reveal(), ""
	return c, nil
}

// tokenParser keeps the earlier tokens behind the current one. Like Consul's own
// client, it takes an empty file at the start to mean the token in the environment.
func tokenParser(fallback redact.Secret) func([]string, *[]redact.Secret) (*[]redact.Secret, time.Time, error) {
	return func(texts []string, old *[]redact.Secret) (_ *[]redact.Secret, never time.Time, _ error) {
		token := strings.TrimSpace(texts[0])
		switch {
		case strings.ContainsFunc(token, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }):
			return nil, never, errors.New("the file must hold the token's secret and nothing else")
		case old == nil:
			return &[]redact.Secret{redact.NewSecret(cmp.Or(token, fallback.Reveal()))}, never, nil
		case token == "":
			return nil, never, errors.New("the file is empty")
		// Only a token from an agent's configuration can be anything but a UUID.
		case !isUUID(token) && isUUID((*old)[0].Reveal()):
			return nil, never, errors.New("the file does not hold a whole token, which is a UUID")
		}
		tokens := []redact.Secret{redact.NewSecret(token)}
		for _, earlier := range *old {
			if earlier.Reveal() != token && earlier.Reveal() != "" {
				tokens = append(tokens, earlier)
			}
		}
		return &tokens, never, nil
	}
}

// isUUID accepts only the form that Consul uses.
func isUUID(text string) bool { return len(text) == 36 && uuid.Validate(text) == nil }

// Token returns the current token.
func (c *Consul) Token() redact.Secret { return c.Tokens()[0] }

// Tokens returns the current token, and then those that the file held before. Do not change the slice.
func (c *Consul) Tokens() []redact.Secret { return *c.tokens.Load() }

// Template returns a transport that dials the agent. Adjust it, and pass it to [TLS.Transport].
func (c *Consul) Template() *http.Transport { return c.template.Clone() }

// Config returns settings for a client that keeps up to idle connections. Their Token
// is the first one, and their transport sends the current token in its place.
func (c *Consul) Config(idle int) *api.Config {
	template := c.Template()
	template.MaxIdleConns, template.MaxIdleConnsPerHost = idle, idle
	return c.ConfigThrough(c.TLS.Transport(template))
}

// ConfigThrough is [Consul.Config] with a transport of the caller's.
func (c *Consul) ConfigThrough(next http.RoundTripper) *api.Config {
	config := c.config
	config.HttpClient = &http.Client{Transport: currentToken{c, next}}
	return &config
}

type currentToken struct {
	consul *Consul
	next   http.RoundTripper
}

func (t currentToken) RoundTrip(r *http.Request) (*http.Response, error) {
	current, first := t.consul.Token(), t.consul.config.Token
	if current.Reveal() == first || r.Header.Get(tokenHeader) != first {
		return t.next.RoundTrip(r)
	}
	r = r.Clone(r.Context())
	r.Header.Set(tokenHeader, current.Reveal())
	response, err := t.next.RoundTrip(r)
	if err != nil || response.StatusCode < http.StatusBadRequest {
		return response, err
	}
	// An error page can echo the token, and the client knows only the first one to hide.
	page := response.Body
	defer page.Close()
	text, err := textfile.ReadFrom(page)
	if err != nil {
		return nil, err
	}
	response.Body, response.ContentLength = io.NopCloser(strings.NewReader(redact.Text(text, current))), -1
	return response, nil
}

func (t currentToken) CloseIdleConnections() {
	(&http.Client{Transport: t.next}).CloseIdleConnections()
}
