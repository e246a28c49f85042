package ledger

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"time"
)

// What this file describes is on users' disks: fields may be added, and any
// other change needs a new format with a migration.
const format = 2

// The sequence of each bucket of records is their number, so that a lost one is noticed.
const (
	metaBucket         = "meta"
	formatKey          = "format"
	allocBucket        = "allocations"
	tokenBucket        = "tokens"
	registrationBucket = "registrations"
)

// bucketsOf lists the buckets of each format, sorted.
var bucketsOf = map[int][]string{
	1: {allocBucket, metaBucket, tokenBucket},
	2: {allocBucket, metaBucket, registrationBucket, tokenBucket},
}

type record interface {
	Allocation | Token | Registration
}

// Allocation is what is known of an allocation besides its tokens and registrations.
type Allocation struct {
	// Started says that the allocation has had all its tokens, and so may be running.
	Started bool `json:"started,omitempty"`
	// Sweep lists the places from which an ended allocation's services must
	// still be removed.
	Sweep []Place `json:"sweep,omitempty"`
	// Loans has the SHA-256, in hex, of each secret that was handed to Nomad.
	Loans map[string]Loan `json:"loans,omitempty"`
}

// Loan says which workload a secret was handed out for.
type Loan struct {
	Cluster string `json:"cluster"`
	Workload
	Namespace string `json:"namespace,omitempty"`
	Adopted   bool   `json:"adopted,omitempty"`
}

// Workload is the task or service that a token is for.
type Workload struct {
	Service  bool   `json:"service,omitempty"`
	Task     string `json:"task,omitempty"`
	Identity string `json:"identity"`
	// Written is the name as the job has it, and Name is that interpolated.
	Written string `json:"workload"`
	Name    string `json:"name"`
}

// Token is a Consul ACL token, with its secret in the clear.
type Token struct {
	AllocID string `json:"alloc_id"`
	// Owed says that the token is to be logged out.
	Owed      bool      `json:"owed,omitempty"`
	OwedSince time.Time `json:"owed_since,omitzero"`
	// Adopted says that the token came from a JWT that a caller presented.
	Adopted    bool   `json:"adopted,omitempty"`
	AccessorID string `json:"accessor_id"`
	SecretID   string `json:"secret_id"`
	Namespace  string `json:"namespace,omitempty"`
	Partition  string `json:"partition,omitempty"`
	// Order is higher for each later token of the allocation.
	Order   uint64    `json:"create_index"`
	RenewAt time.Time `json:"renew_at,omitzero"`
	Expires time.Time `json:"expires,omitzero"`

	Workload
	AuthMethod string `json:"auth_method"`
	Instance   string `json:"instance,omitempty"`
	Port       string `json:"port,omitempty"`
	Place      Place  `json:"place"`
	Stamp      Stamp  `json:"stamp"`
}

func (t Token) key() string { return t.AllocID + "/" + t.AccessorID }

// Stamp is the Meta that the token's login sent.
type Stamp struct {
	RequestedBy string `json:"requested_by,omitempty"`
	AllocID     string `json:"alloc_id,omitempty"`
	NodeID      string `json:"node_id,omitempty"`
	JobID       string `json:"job_id,omitempty"`
	Namespace   string `json:"namespace,omitempty"`
	Region      string `json:"region,omitempty"`
	Identity    string `json:"identity,omitempty"`
	KeyID       string `json:"key_id,omitempty"`
}

// Place is where service instances are registered.
type Place struct {
	Cluster   string `json:"cluster"`
	Partition string `json:"partition,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	Node      string `json:"node,omitempty"`
}

// Registration is what Nomad last registered for one service instance.
type Registration struct {
	AllocID  string `json:"alloc_id"`
	Instance string `json:"instance"`
	Name     string `json:"name"`
	Place    Place  `json:"place"`
	// Service is the body of the request, less its list of checks.
	Service map[string]json.RawMessage `json:"service"`
	Checks  []Check                    `json:"checks,omitempty"`
	// AccessorID names the token with which the agent took it, if that was one of ours.
	AccessorID string `json:"accessor_id,omitempty"`
}

// An instance's ID is hashed, since it can be longer than a key may be.
func (r Registration) key() string {
	return fmt.Sprintf("%s/%x", r.AllocID, sha256.Sum256([]byte(r.Place.Cluster+"/"+r.Instance)))
}

// Check is one element of a registration's list of checks.
type Check struct {
	ID   string          `json:"id,omitempty"`
	Body json.RawMessage `json:"body"`
}

// A stored value is a CRC-32 of its key and JSON, then the JSON. bbolt does not
// check values, and a damaged secret would look like a token that is gone.
func encodeRecord[R record](key string, r R) ([]byte, error) {
	body, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	return append(binary.BigEndian.AppendUint32(nil, checksum([]byte(key), body)), body...), nil
}

func decodeRecord[R record](key, value []byte) (r R, err error) {
	if len(value) < crc32.Size || binary.BigEndian.Uint32(value) != checksum(key, value[crc32.Size:]) {
		return r, errors.New("a record does not match its checksum")
	}
	if json.Unmarshal(value[crc32.Size:], &r) != nil {
		// The decoder's own error may quote the secret.
		return r, errors.New("a record is not valid JSON")
	}
	return r, nil
}

func checksum(key, body []byte) uint32 { return crc32.ChecksumIEEE(slices.Concat(key, body)) }
