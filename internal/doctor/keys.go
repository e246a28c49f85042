package doctor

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
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

const (
	discoveryPath = "/.well-known/openid-configuration"
	maxKeysBytes  = 1 << 20
)

type oidcDiscovery struct {
	Issuer  string `json:"issuer"`
	KeysURL string `json:"jwks_uri"`
}

func (t trust) checkKeys(ctx context.Context, m *method) []Finding {
	// The method's URL is likely down with Nomad, which is no fault of Consul's.
	if len(t.signs.keys) == 0 {
		return []Finding{Consul.found(Info, NotChecked,
			fmt.Sprintf("not checked, as Nomad's keys could not be read: whether %s trusts them", m), "follow the fixes for Nomad, and run doctor again")}
	}
	trusted, source, err := trustedKeys(ctx, m.config)
	if err != nil {
		// Consul's servers may reach what this machine cannot.
		return []Finding{Consul.explained(Warning, consultoken.CauseJWKSUnreachable,
			fmt.Sprintf("or so it seems from here, where the %s of %s gives: %v", source, m, err))}
	}
	prints := mapped(trusted, thumbprint)
	missing := slices.DeleteFunc(slices.Clone(t.signs.keys), func(key jose.JSONWebKey) bool { return slices.Contains(prints, thumbprint(key)) })
	switch {
	case len(missing) > 0:
		// Nomad lists past and future keys too, and does not say which one signs.
		level := Warning
		if len(missing) == len(t.signs.keys) {
			level = Error
		}
		return []Finding{Consul.explained(level, consultoken.CauseJWTSignature, fmt.Sprintf("Nomad has the keys %s, and %s has %s from its %s",
			quoted(mapped(t.signs.keys, keyName)), m, quoted(mapped(trusted, keyName)), source))}
	case len(m.config.JWTValidationPubKeys) > 0:
		return []Finding{Consul.found(Warning, StaticKeys,
			fmt.Sprintf("%s holds a copy of Nomad's keys, so logins will fail once Nomad rotates them, by default every 30 days", m),
			m.edit("replace JWTValidationPubKeys by a JWKSURL that ends in /.well-known/jwks.json"))}
	}
	return nil
}

func thumbprint(key jose.JSONWebKey) string {
	sum, _ := key.Thumbprint(crypto.SHA256) // A key of an unknown type then equals none of Nomad's.
	return base64.RawURLEncoding.EncodeToString(sum)
}

func keyName(key jose.JSONWebKey) string {
	return strings.TrimSpace(fmt.Sprintf("%s SHA256:%.8s", key.KeyID, thumbprint(key)))
}

// trustedKeys gets the keys from where Consul would, and says where that is.
func trustedKeys(ctx context.Context, config workloadauth.JWTConfig) (keys []jose.JSONWebKey, source string, err error) {
	if len(config.JWTValidationPubKeys) > 0 {
		return staticKeys(config.JWTValidationPubKeys), "JWTValidationPubKeys", nil
	}
	// The job's logins are judged after this, within the same time limit.
	if deadline, limited := ctx.Deadline(); limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)*3/4)
		defer cancel()
	}
	address, authority := config.JWKSURL, config.JWKSCACert
	source = "JWKSURL " + withoutPassword(address)
	if address == "" {
		source, authority = "OIDCDiscoveryURL "+withoutPassword(config.OIDCDiscoveryURL), config.OIDCDiscoveryCACert
		discovery, err := fetch[oidcDiscovery](ctx, strings.TrimSuffix(config.OIDCDiscoveryURL, "/")+discoveryPath, authority)
		if err != nil {
			return nil, source, err
		}
		address = discovery.KeysURL
	}
	set, err := fetch[jose.JSONWebKeySet](ctx, address, authority)
	return set.Keys, source, err
}

func withoutPassword(address string) string { return endpoint{url: address}.printable() }

func staticKeys(encoded []string) (keys []jose.JSONWebKey) {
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
