package bootstrap

import (
	"cmp"
	"context"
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
		found, err := jwks.Keys(set.Keys).Copy(region)
		if err != nil || len(found) == 0 {
			return nil, fmt.Errorf("reading the keys of Nomad's region %q: %w", region, cmp.Or(err, errNoKey))
		}
		copies = append(copies, found...)
	}
	return distinct(copies), nil
}

// withAbsentRegions adds the method's keys of regions that this Nomad no longer
// lists. A region that is cut off drops out of that list while its workloads run on.
func (r *run) withAbsentRegions(method string, stored, copies []string) []string {
	if !jwks.FromPEM(stored).Overlap(jwks.FromPEM(copies)) {
		return copies
	}
	listed := mapped(copies, jwks.RegionOf)
	absent := slices.DeleteFunc(slices.Clone(stored), func(key string) bool { return jwks.RegionOf(key) == "" || slices.Contains(listed, jwks.RegionOf(key)) })
	for _, region := range distinct(mapped(absent, jwks.RegionOf)) {
		r.warn("Nomad does not list region %q, so auth method %q keeps the keys that it has for it; if the region is gone for good, drop them with --replace-trust", region, method)
	}
	return distinct(slices.Concat(copies, absent))
}

func (r *run) trustedBy(ctx context.Context, config workloadauth.JWTConfig) (keys jwks.Keys, source string, err error) {
	keys, source, err = jwks.TrustedBy(ctx, config)
	if err != nil && r.nomad != nil && config.JWKSURL == strings.TrimSuffix(r.nomad.Address(), "/")+jwks.Path {
		// That Nomad may have begun to ask for a client certificate.
		keys, err = r.nomad.Keys(ctx)
	}
	return keys, source, err
}

// checkKeysKept returns an error whose text is meant to follow the method's name.
func (r *run) checkKeysKept(ctx context.Context, have, want workloadauth.JWTConfig) error {
	old, source, err := r.trustedBy(ctx, have)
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
	if dropped := jwks.Dropped(have, old, fresh); len(dropped) > 0 {
		return fmt.Errorf("would stop trusting these keys from its %s, and the workloads that they sign for could not log in: %s", source, strings.Join(dropped.Names(), ", "))
	}
	return nil
}
