// Package jwks compares the keys that Nomad signs with and the keys that a
// Consul auth method trusts.
package jwks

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
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/request"
)

// The paths at which Nomad serves its keys and its OIDC discovery document.
const (
	Path          = "/.well-known/jwks.json"
	DiscoveryPath = "/.well-known/openid-configuration"
)

const (
	maxDocumentBytes = 1 << 20
	fetchTimeout     = 10 * time.Second
)

// ErrClientCertificate marks a server that asked for a client certificate, and gave no answer without one.
var ErrClientCertificate = errors.New("it demands a client certificate")

// Discovery is an OIDC discovery document.
type Discovery struct {
	Issuer  string `json:"issuer"`
	KeysURL string `json:"jwks_uri"`
}

// Keys is a list of public keys. They are compared by value, since a copy in PEM has no key ID.
type Keys []jose.JSONWebKey

// FromPEM reads public keys and certificates, and skips whatever else there is.
func FromPEM(encoded []string) (keys Keys) {
	for _, text := range encoded {
		block, _ := pem.Decode([]byte(text))
		if block == nil {
			continue
		}
		if key, err := x509.ParsePKIXPublicKey(block.Bytes); err == nil {
			keys = append(keys, jose.JSONWebKey{Key: key})
		} else if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
			keys = append(keys, jose.JSONWebKey{Key: certificate.PublicKey})
		}
	}
	return keys
}

// PEM encodes the keys for JWTValidationPubKeys, sorted and without repeats.
func (keys Keys) PEM() (encoded []string, err error) {
	for _, key := range keys {
		der, err := x509.MarshalPKIXPublicKey(key.Key)
		if err != nil {
			return nil, fmt.Errorf("encoding key %q: %w", key.KeyID, err)
		}
		encoded = append(encoded, string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})))
	}
	slices.Sort(encoded)
	return slices.Compact(encoded), nil
}

// Without returns the keys that are not among the others.
func (keys Keys) Without(others Keys) Keys {
	return slices.DeleteFunc(slices.Clone(keys), func(key jose.JSONWebKey) bool {
		return slices.ContainsFunc(others, func(other jose.JSONWebKey) bool { return thumbprint(key) != "" && thumbprint(key) == thumbprint(other) })
	})
}

// Overlap reports whether the two lists have a key in common.
func (keys Keys) Overlap(others Keys) bool { return len(keys.Without(others)) < len(keys) }

// Names returns each key's ID, if it has one, and the start of its thumbprint.
func (keys Keys) Names() (names []string) {
	for _, key := range keys {
		names = append(names, strings.TrimSpace(fmt.Sprintf("%s SHA256:%.8s", key.KeyID, thumbprint(key))))
	}
	return names
}

// thumbprint is empty for a key of an unknown type.
func thumbprint(key jose.JSONWebKey) string {
	sum, _ := key.Thumbprint(crypto.SHA256)
	return base64.RawURLEncoding.EncodeToString(sum)
}

// TrustedBy gets an auth method's keys from where Consul would, and names that
// source for a message. An error may only mean that this machine cannot reach
// what Consul's servers can.
func TrustedBy(ctx context.Context, config workloadauth.JWTConfig) (keys Keys, source string, err error) {
	if len(config.JWTValidationPubKeys) > 0 {
		return FromPEM(config.JWTValidationPubKeys), "JWTValidationPubKeys", nil
	}
	if config.JWKSURL != "" {
		keys, err = Fetch(ctx, config.JWKSURL, config.JWKSCACert)
		return keys, "JWKSURL " + request.WithoutPassword(config.JWKSURL), err
	}
	discovery, err := fetch[Discovery](ctx, strings.TrimSuffix(config.OIDCDiscoveryURL, "/")+DiscoveryPath, config.OIDCDiscoveryCACert)
	if err == nil {
		keys, err = Fetch(ctx, discovery.KeysURL, config.OIDCDiscoveryCACert)
	}
	return keys, "OIDCDiscoveryURL " + request.WithoutPassword(config.OIDCDiscoveryURL), err
}

// Fetch gets the keys at a URL. Like Consul, it sends no token and no client
// certificate. authority is a CA in PEM, or empty for the system's.
func Fetch(ctx context.Context, address, authority string) (Keys, error) {
	set, err := fetch[jose.JSONWebKeySet](ctx, address, authority)
	return set.Keys, err
}

func fetch[T any](ctx context.Context, address, authority string) (document T, err error) {
	// A server's refusal can arrive as one of several alerts, or as a reset connection.
	var askedForCertificate atomic.Bool
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			askedForCertificate.Store(true)
			return &tls.Certificate{}, nil
		},
	}}
	if authority != "" {
		transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(authority))
	}
	var response *http.Response
	get, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err == nil {
		response, err = (&http.Client{Transport: transport, Timeout: fetchTimeout}).Do(get)
	}
	// The URL in such an error may hold a password.
	if failure, ok := errors.AsType[*url.Error](err); ok {
		if err = failure.Err; askedForCertificate.Load() && !failure.Timeout() && ctx.Err() == nil {
			err = fmt.Errorf("%w: %w", ErrClientCertificate, err)
		}
	}
	if err != nil {
		return document, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return document, fmt.Errorf("HTTP status %d", response.StatusCode)
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxDocumentBytes)).Decode(&document)
	return document, err
}
