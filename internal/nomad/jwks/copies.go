package jwks

import (
	"crypto/rsa"
	"fmt"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// label is the line before each copy of a key. PEM readers skip it. It is stored
// in users' auth methods, so it may not change.
const label = "Nomad region %q, key %q\n"

// Copy encodes a region's RSA keys for JWTValidationPubKeys, each with a label.
func (keys Keys) Copy(region string) (copies []string, err error) {
	for _, key := range slices.DeleteFunc(slices.Clone(keys), notRSA) {
		encoded, err := Keys{key}.PEM()
		if err != nil {
			return nil, err
		}
		copies = append(copies, fmt.Sprintf(label, region, key.KeyID)+encoded[0])
	}
	return copies, nil
}

// notRSA reports a key that is left from before Nomad 1.7, and signs none of Consul's identities.
func notRSA(key jose.JSONWebKey) bool {
	_, isRSA := key.Key.(*rsa.PublicKey)
	return !isRSA
}

// RegionOf returns "" for a key that [Keys.Copy] did not encode.
func RegionOf(stored string) (region string) {
	var id string
	_, _ = fmt.Sscanf(stored, label, &region, &id)
	return region
}

// DescribeCopy names an entry of JWTValidationPubKeys in one line.
func DescribeCopy(stored string) string {
	name := strings.Join(FromPEM([]string{stored}).Names(), "")
	if first, _, _ := strings.Cut(stored, "\n"); RegionOf(stored) != "" {
		return first + ", " + name
	}
	return name
}

// Dropped returns those of an auth method's trusted keys that may still sign, and are not among the fresh ones.
func Dropped(config workloadauth.JWTConfig, trusted, fresh Keys) Keys {
	dropped := trusted.Without(fresh)
	// A method that takes only RS256, which is the default, has never trusted a key of another type.
	if !slices.ContainsFunc(config.JWTSupportedAlgs, func(algorithm string) bool { return algorithm != string(jose.RS256) }) {
		dropped = slices.DeleteFunc(dropped, notRSA)
	}
	// A region that still shows one of the keys copied from it is the same region
	// of the same Nomad. It has itself retired the keys that it no longer shows.
	byRegion := map[string]Keys{}
	for _, stored := range config.JWTValidationPubKeys {
		byRegion[RegionOf(stored)] = append(byRegion[RegionOf(stored)], FromPEM([]string{stored})...)
	}
	for region, keys := range byRegion {
		if region != "" && keys.Overlap(fresh) {
			dropped = dropped.Without(keys)
		}
	}
	return dropped
}
