package bootstrap

import (
	"context"
	"crypto/rsa"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/internal/request"
)

// wantKeys gives each method the keys that the options name. Unless ReplaceTrust is
// set, it refuses keys that would make a method stop trusting any that it trusts now.
func (r *run) wantKeys(ctx context.Context, methods []string) (err error) {
	keys := workloadauth.JWTConfig{JWKSURL: r.JWKSURL, JWKSCACert: r.jwksCA}
	switch {
	case r.CopyKeys:
		err = r.await(ctx, "Nomad's keys", func(err error) bool { return errors.Is(err, errNoKey) }, func() (err error) {
			keys.JWTValidationPubKeys, err = r.copyKeys(ctx)
			return err
		})
		if err != nil {
			return err
		}
	case r.JWKSURL == "":
		keys = r.have.methods[string(r.cluster())].config
	case !strings.Contains(r.JWKSURL, jwks.Path):
		// Consul takes any JSON object for a set of keys.
		r.warn("Nomad serves its keys at %s, which --jwks-url does not name; unless it serves a copy of them, no workload can log in", jwks.Path)
	}
	for _, name := range methods {
		m, exists := r.have.methods[name]
		if exists && !r.Trusts() {
			continue
		}
		have, want := m.config, &m.config
		m.name, want.JWKSURL, want.JWKSCACert, want.JWTValidationPubKeys = name, keys.JWKSURL, keys.JWKSCACert, keys.JWTValidationPubKeys
		want.OIDCDiscoveryURL, want.OIDCDiscoveryCACert = keys.OIDCDiscoveryURL, keys.OIDCDiscoveryCACert
		if exists && !r.ReplaceTrust && (r.CopyKeys || r.JWKSURL != have.JWKSURL) {
			want.JWTValidationPubKeys = r.withAbsentRegions(name, have.JWTValidationPubKeys, keys.JWTValidationPubKeys)
			if err := r.checkKeysKept(ctx, have, *want); err != nil {
				return fmt.Errorf("auth method %q %w. It was not changed.\n"+
					"To trust a second Nomad as well, give that one its own --auth-method NAME and --out-dir. To replace the keys all the same, add --replace-trust", name, err)
			}
		}
		r.want.methods[name] = m
	}
	return nil
}

var errNoKey = errors.New("it shows no RSA key; unless it has just started, run `nomad operator root keyring rotate -now` there")

// copyKeys reads every region's keys, which include any that do not sign yet.
// Each copy is PEM, after a [keyLabel].
func (r *run) copyKeys(ctx context.Context) (copies []string, err error) {
	regions, err := r.nomad.Regions(ctx)
	if err != nil {
		return nil, err
	}
	for _, region := range regions {
		// Unlike Client.Keys, this asks the leader: a stale list might lack the key that signs.
		set, err := nomad.Get[jose.JSONWebKeySet](ctx, r.nomad.In(region), jwks.Path, api.QueryOptions{})
		if err != nil {
			return nil, r.nomad.In(region).Explain("reading Nomad's keys", "", err)
		}
		before := len(copies)
		for _, key := range slices.DeleteFunc(set.Keys, notRSA) {
			encoded, err := jwks.Keys{key}.PEM()
			if err != nil {
				return nil, err
			}
			copies = append(copies, fmt.Sprintf(keyLabel, region, key.KeyID)+encoded[0])
		}
		if len(copies) == before {
			return nil, fmt.Errorf("reading the keys of Nomad's region %q: %w", region, errNoKey)
		}
	}
	return distinct(copies), nil
}

// notRSA reports a key that is left from before Nomad 1.7, and signs none of Consul's identities.
func notRSA(key jose.JSONWebKey) bool {
	_, isRSA := key.Key.(*rsa.PublicKey)
	return !isRSA
}

// regionOf returns "" for a key that --copy-keys did not store.
func regionOf(stored string) (region string) {
	var id string
	_, _ = fmt.Sscanf(stored, keyLabel, &region, &id)
	return region
}

func describeKey(stored string) string {
	name := strings.Join(jwks.FromPEM([]string{stored}).Names(), "")
	if label, _, _ := strings.Cut(stored, "\n"); regionOf(stored) != "" {
		return label + ", " + name
	}
	return name
}

// withAbsentRegions adds the method's keys of regions that this Nomad no longer
// lists. A region that is cut off drops out of that list while its workloads run on.
func (r *run) withAbsentRegions(method string, stored, copies []string) []string {
	if !jwks.FromPEM(stored).Overlap(jwks.FromPEM(copies)) {
		return copies
	}
	listed := mapped(copies, regionOf)
	absent := slices.DeleteFunc(slices.Clone(stored), func(key string) bool { return regionOf(key) == "" || slices.Contains(listed, regionOf(key)) })
	for _, region := range distinct(mapped(absent, regionOf)) {
		r.warn("Nomad does not list region %q, so auth method %q keeps the keys that it has for it; if the region is gone for good, drop them with --replace-trust", region, method)
	}
	return distinct(slices.Concat(copies, absent))
}

// checkKeysKept returns an error whose text is meant to follow the method's name.
func (r *run) checkKeysKept(ctx context.Context, have, want workloadauth.JWTConfig) error {
	old, source, err := jwks.TrustedBy(ctx, have)
	if err != nil && r.nomad != nil && have.JWKSURL == strings.TrimSuffix(r.nomad.Address(), "/")+jwks.Path {
		// That Nomad may have begun to ask for a client certificate.
		old, err = r.nomad.Keys(ctx)
	}
	if err != nil {
		return fmt.Errorf("might stop trusting keys that it trusts now: its %s cannot be read from here to compare them (%w)", source, err)
	}
	var fresh jwks.Keys
	err = r.await(ctx, "Nomad's keys", request.NoConnection, func() (err error) {
		fresh, _, err = jwks.TrustedBy(ctx, want)
		return err
	})
	if err != nil {
		return fmt.Errorf("might stop trusting keys that it trusts now: the new JWKSURL cannot be read from here to compare them (%w)", err)
	}
	// A region that still shows one of the keys copied from it is the same region
	// of the same Nomad. It has itself retired the keys that it no longer shows.
	byRegion := map[string]jwks.Keys{}
	for _, stored := range have.JWTValidationPubKeys {
		byRegion[regionOf(stored)] = append(byRegion[regionOf(stored)], jwks.FromPEM([]string{stored})...)
	}
	dropped := old.Without(fresh)
	if len(without(have.JWTSupportedAlgs, []string{string(jose.RS256)})) == 0 {
		// A method that takes only RS256, which is the default, has never trusted a key of another type.
		dropped = slices.DeleteFunc(dropped, notRSA)
	}
	for region, keys := range byRegion {
		if region != "" && keys.Overlap(fresh) {
			dropped = dropped.Without(keys)
		}
	}
	if len(dropped) > 0 {
		return fmt.Errorf("would stop trusting these keys from its %s, and the workloads that they sign for could not log in: %s", source, strings.Join(dropped.Names(), ", "))
	}
	return nil
}
