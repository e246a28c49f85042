package consultoken

import (
	"encoding/json"
	"maps"
	"strings"

	"github.com/go-jose/go-jose/v4"

	"github.com/consulhook/consulhook/internal/redact"
)

const descriptionPrefix = "token created via login: "

// Stamp says which workload and allocation a token belongs to. It is sent as
// the login's Meta, which Consul keeps in the token's description. Unmodified
// Nomad sets only RequestedBy and, from 2.0.5, NodeID.
//
// Stamps are stored data: keys may be added, but never changed. Any caller can
// write one, so a stamp must never be a reason to remove anything but its own
// token.
type Stamp struct {
	// RequestedBy is nomad_service_<name> or nomad_task_<task>.
	RequestedBy string `json:"requested_by,omitempty"`
	AllocID     string `json:"alloc_id,omitempty"`
	NodeID      string `json:"node_id,omitempty"`
	JobID       string `json:"job_id,omitempty"`
	Namespace   string `json:"namespace,omitempty"`
	Region      string `json:"region,omitempty"`
	Identity    string `json:"identity,omitempty"`
	// KeyID is the JWT's "kid", which ties the token to one Nomad cluster.
	KeyID string `json:"key_id,omitempty"`
}

// RequestedBy returns the value of [Stamp.RequestedBy] for a workload.
func (k Key) RequestedBy() string {
	if k.Service {
		return "nomad_service_" + k.Name
	}
	return "nomad_task_" + k.Name
}

// ParseStamp reads the stamp in a token's description, if it has one.
func ParseStamp(description string) (Stamp, bool) {
	var stamp Stamp
	meta, found := strings.CutPrefix(description, descriptionPrefix)
	if !found || json.Unmarshal([]byte(meta), &stamp) != nil || stamp.RequestedBy == "" {
		return Stamp{}, false
	}
	return stamp, true
}

// stamped completes the spec's stamp with what its key and the JWT say.
func (s Spec) stamped(jwt redact.Secret) Spec {
	s.Stamp.RequestedBy = s.RequestedBy()
	s.Stamp.Identity = s.Identity
	// Judging the JWT is Consul's job. One that does not parse has no key ID.
	if signed, err := jose.ParseSignedCompact(jwt.Reveal(), []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.EdDSA}); err == nil {
		s.Stamp.KeyID = signed.Signatures[0].Header.KeyID
	}
	return s
}

func (s Stamp) meta() map[string]string {
	meta := map[string]string{
		"requested_by": s.RequestedBy,
		"alloc_id":     s.AllocID,
		"node_id":      s.NodeID,
		"job_id":       s.JobID,
		"namespace":    s.Namespace,
		"region":       s.Region,
		"identity":     s.Identity,
		"key_id":       s.KeyID,
	}
	maps.DeleteFunc(meta, func(_, value string) bool { return value == "" })
	return meta
}
