package widmgr

import (
	"cmp"
	"crypto/rand"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/taskenv"
)

// Claims are the claims of a Nomad workload identity.
type Claims struct {
	jwt.Claims
	Namespace string `json:"nomad_namespace"`
	// JobID is the parent's ID for a dispatched or periodic job.
	JobID           string `json:"nomad_job_id"`
	AllocID         string `json:"nomad_allocation_id"`
	Task            string `json:"nomad_task,omitempty"`
	Service         string `json:"nomad_service,omitempty"`
	ConsulNamespace string `json:"consul_namespace,omitempty"`
}

// ClaimsOf returns the claims that a Nomad server would sign for each of an
// allocation's identities at the given time, without the issuer.
func ClaimsOf(alloc *api.Allocation, handles []Handle, issued time.Time) ([]Claims, error) {
	declared, err := declarations(alloc)
	if err != nil {
		return nil, err
	}
	claims := make([]Claims, len(handles))
	for i, handle := range handles {
		d, found := declared[writtenHandle{handle.Kind, handle.Identity, handle.Workload}]
		if !found {
			return nil, &RejectionError{handle: handle, reason: "identity not found"}
		}
		claims[i] = d.claimsFor(handle, issued)
	}
	return claims, nil
}

// UnverifiedClaims reads the JWT's claims without judging its signature. It gives
// no reason for a JWT that does not parse, since that could quote it.
func (j JWT) UnverifiedClaims() (claims Claims, ok bool) {
	parsed, err := jwt.ParseSigned(j.Reveal(), []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.EdDSA})
	ok = err == nil && parsed.UnsafeClaimsWithoutVerification(&claims) == nil
	return claims, ok
}

// writtenHandle is the part of a [Handle] that the job itself holds.
type writtenHandle struct {
	kind               Kind
	identity, workload string
}

// declaration is an identity that an allocation may have signed.
type declaration struct {
	claims Claims
	ttl    time.Duration
}

func (d declaration) claimsFor(handle Handle, issued time.Time) Claims {
	claims := d.claims
	claims.ID = rand.Text()
	claims.IssuedAt = jwt.NewNumericDate(issued)
	claims.NotBefore = claims.IssuedAt
	if d.ttl > 0 {
		claims.Expiry = jwt.NewNumericDate(issued.Add(d.ttl))
	}
	if handle.Kind == KindService {
		claims.Service = handle.Name
	} else {
		claims.Task = handle.Workload
	}
	return claims
}

func declarations(alloc *api.Allocation) (map[writtenHandle]declaration, error) {
	group, err := taskenv.Group(alloc)
	if err != nil {
		return nil, err
	}
	jobID := cmp.Or(valueOf(alloc.Job.ParentID), alloc.JobID)
	declared := map[writtenHandle]declaration{}
	declare := func(kind Kind, workload string, identity *api.WorkloadIdentity, consul *api.Consul) {
		if identity == nil {
			return
		}
		claims := Claims{Namespace: alloc.Namespace, JobID: jobID, AllocID: alloc.ID}
		claims.Audience = slices.Clone(identity.Audience)
		claims.Subject = strings.Join([]string{valueOf(alloc.Job.Region), alloc.Namespace, jobID, alloc.TaskGroup, workload, identity.Name}, ":")
		if consul != nil {
			claims.ConsulNamespace = consul.Namespace
		}
		declared[writtenHandle{kind, identity.Name, workload}] = declaration{claims, identity.TTL}
	}
	declareServices := func(services []*api.Service, consul *api.Consul) {
		for _, service := range services {
			if service != nil {
				declare(KindService, service.Name, service.Identity, consul)
			}
		}
	}
	declareServices(group.Services, group.Consul)
	for _, task := range group.Tasks {
		if task == nil {
			continue
		}
		consul := cmp.Or(task.Consul, group.Consul)
		declareServices(task.Services, consul)
		for _, identity := range task.Identities {
			declare(KindTask, task.Name, identity, consul)
		}
	}
	return declared, nil
}

func valueOf(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
