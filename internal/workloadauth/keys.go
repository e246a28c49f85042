package workloadauth

import (
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/go-jose/go-jose/v4"
)

// The paths at which Nomad publishes its keys, and the address of its keys.
const (
	JWKSPath      = "/.well-known/jwks.json"
	DiscoveryPath = "/.well-known/openid-configuration"
)

const maxKeysBytes = 1 << 20

// TrustedKeys gets an auth method's keys from where Consul would get them. Its
// errors do not quote the URL, which may hold a password.
func (c JWTConfig) TrustedKeys(ctx context.Context) ([]jose.JSONWebKey, error) {
	if len(c.JWTValidationPubKeys) > 0 {
		var keys []jose.JSONWebKey
		for _, text := range c.JWTValidationPubKeys {
			if key, ok := ParseKey(text); ok {
				keys = append(keys, key)
			}
		}
		return keys, nil
	}
	address, authority := c.JWKSURL, c.JWKSCACert
	if address == "" {
		authority = c.OIDCDiscoveryCACert
		discovery, err := fetch[struct {
			KeysURL string `json:"jwks_uri"`
		}](ctx, strings.TrimSuffix(c.OIDCDiscoveryURL, "/")+DiscoveryPath, authority)
		if err != nil {
			return nil, err
		}
		address = discovery.KeysURL
	}
	set, err := fetch[jose.JSONWebKeySet](ctx, address, authority)
	return set.Keys, err
}

// ParseKey reads one of JWTValidationPubKeys: a public key or a certificate, in PEM.
func ParseKey(text string) (key jose.JSONWebKey, ok bool) {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return key, false
	}
	if public, err := x509.ParsePKIXPublicKey(block.Bytes); err == nil {
		key.Key = public
	} else if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
		key.Key = certificate.PublicKey
	}
	return key, key.Key != nil
}

// Thumbprint is the same for two copies of a key, whatever their IDs. It is
// empty for a key of an unknown type.
func Thumbprint(key jose.JSONWebKey) string {
	sum, _ := key.Thumbprint(crypto.SHA256)
	return base64.RawURLEncoding.EncodeToString(sum)
}

// KeyName names a key in a message.
func KeyName(key jose.JSONWebKey) string {
	return strings.TrimSpace(fmt.Sprintf("%s SHA256:%.8s", key.KeyID, Thumbprint(key)))
}

// fetch sends no token and no client certificate, as Consul has none to send.
func fetch[T any](ctx context.Context, address, authority string) (document T, err error) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
	if authority != "" {
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(authority))
	}
	var response *http.Response
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err == nil {
		response, err = (&http.Client{Transport: transport}).Do(request)
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	if err != nil {
		return document, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return document, fmt.Errorf("HTTP status %d", response.StatusCode)
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxKeysBytes)).Decode(&document)
	return document, err
}
