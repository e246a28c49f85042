package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/widmgr"
)

// regionalTrust is the trust in the region that a job names, and what is wrong with it.
type regionalTrust struct {
	trust
	findings []Finding
}

// trustIn checks the auth methods against the keys of a region. Each region signs with its own.
func (c *checker) trustIn(ctx context.Context, region string) regionalTrust {
	in, _ := c.regions.get(region, func() (regionalTrust, error) {
		if region == "" || !c.nomad.answers {
			return regionalTrust{trust: c.trust}, nil
		}
		return c.readRegion(ctx, region), nil
	})
	return in
}

func (c *checker) readRegion(ctx context.Context, region string) regionalTrust {
	regions, err := c.nomad.client.Regions(ctx)
	switch known := slices.Contains(regions, region); {
	case err != nil:
	// A server takes the default name for its own region.
	case !known && region == "global":
		return regionalTrust{trust: c.trust}
	case !known:
		return regionalTrust{findings: []Finding{Job.found(Error, JobInvalid,
			fmt.Sprintf("the job names region %q, and Nomad has only %s", region, quoted(regions)), "correct the job's region, or set NOMAD_ADDR to the cluster that has it")}}
	}
	client := c.nomad.client.In(region)
	keys, err := client.Keys(ctx)
	if err != nil {
		return regionalTrust{findings: []Finding{c.nomad.failure(fmt.Sprintf("reading the keys of region %q", region), err)}}
	}
	if keys.Overlap(c.trust.signs.keys) {
		return regionalTrust{trust: c.trust}
	}
	in := regionalTrust{trust: trust{signs: signing{client: client, region: region, keys: keys, issuer: issuerOf(ctx, client)}, unseen: c.trust.unseen}}
	in.findings = []Finding{Job.notChecked("the Nomad agent is in another region",
		fmt.Sprintf("the default identities and auth method names of region %q", region), "set NOMAD_ADDR to a server of that region")}
	if c.trust.methods == nil {
		return in
	}
	in.methods = map[widmgr.Kind]*method{}
	for _, kind := range kinds {
		m := new(*c.trust.methods[kind])
		if in.methods[kind] = m; m.isJWT() {
			for _, finding := range in.checkSigner(ctx, m) {
				if finding = finding.about(fmt.Sprintf("in region %q", region)); !slices.Contains(in.findings, finding) {
					in.findings = append(in.findings, finding)
				}
			}
		}
	}
	return in
}

// checkOtherRegions looks at the regions that a copy of the keys serves too.
func (t trust) checkOtherRegions(ctx context.Context, m *method) []Finding {
	copied := jwks.FromPEM(m.config.JWTValidationPubKeys)
	if len(copied) == 0 || len(t.signs.keys) == 0 {
		return nil
	}
	regions, _ := t.signs.client.Regions(ctx) // It needs no token, and any fault of Nomad's is reported.
	return together(ctx, mapped(regions, func(region string) func(context.Context) []Finding {
		return func(ctx context.Context) []Finding {
			switch keys, err := t.signs.client.In(region).Keys(ctx); {
			case err != nil:
				return []Finding{Consul.notChecked("that region did not answer", fmt.Sprintf("whether %s has the keys of region %q", m, region), "run doctor against an agent of that region")}
			case keys.Overlap(t.signs.keys) || len(keys.Without(copied)) == 0:
				return nil
			case keys.Overlap(copied):
				return []Finding{m.behind(keys.Without(copied)).about(fmt.Sprintf("in region %q", region))}
			}
			return []Finding{Consul.notChecked(fmt.Sprintf("%s has none of its keys", m), fmt.Sprintf("whether region %q logs in elsewhere", region), "run doctor against an agent of that region")}
		}
	})...)
}
