package consultoken

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"slices"
	"time"
)

// What this file describes is on users' disks: fields may be added, and any
// other change needs a new format with a migration.
const ledgerFormat = 1

// The sequence of each bucket of records is their number, so that a lost one is noticed.
const (
	metaBucket = "meta"
	formatKey  = "format"
	// tokenBucket maps <allocation ID>/<accessor ID> to a tokenRecord.
	tokenBucket = "tokens"
	// allocBucket maps an allocation ID to an allocRecord.
	allocBucket = "allocations"
)

type tokenRecord struct {
	AllocID     string    `json:"alloc_id"`
	Owed        bool      `json:"owed,omitempty"`
	AccessorID  string    `json:"accessor_id"`
	SecretID    string    `json:"secret_id"`
	Namespace   string    `json:"namespace,omitempty"`
	Partition   string    `json:"partition,omitempty"`
	CreateIndex uint64    `json:"create_index"`
	RenewAt     time.Time `json:"renew_at,omitzero"`
	Expires     time.Time `json:"expires,omitzero"`

	Service    bool        `json:"service,omitempty"`
	Task       string      `json:"task,omitempty"`
	Identity   string      `json:"identity"`
	Workload   string      `json:"workload"`
	Name       string      `json:"name"`
	AuthMethod string      `json:"auth_method"`
	Instance   string      `json:"instance,omitempty"`
	Port       string      `json:"port,omitempty"`
	Place      placeRecord `json:"place"`
	Stamp      Stamp       `json:"stamp"`
}

type allocRecord struct {
	// Started says that the allocation has had all its tokens, and so may be running.
	Started bool `json:"started,omitempty"`
	// Sweep lists the places from which an ended allocation's services must still go.
	Sweep []placeRecord `json:"sweep,omitempty"`
}

type placeRecord struct {
	Cluster   string `json:"cluster"`
	Partition string `json:"partition,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	Node      string `json:"node,omitempty"`
}

func tokenKey(allocID, accessorID string) string { return allocID + "/" + accessorID }

func recordOf(allocID string, t Token, owed bool) tokenRecord {
	s := t.Spec
	return tokenRecord{
		AllocID: allocID, Owed: owed,
		AccessorID: t.AccessorID, SecretID: t.Secret.Reveal(), Namespace: t.Namespace, Partition: t.Partition,
		CreateIndex: t.createIndex, RenewAt: t.renewAt, Expires: t.Expires,
		Service: s.Service, Task: s.Task, Identity: s.Identity, Workload: s.Workload, Name: s.Name,
		AuthMethod: s.AuthMethod, Instance: s.Instance, Port: s.Port, Stamp: s.Stamp,
		Place: placeRecord{Cluster: s.Cluster, Partition: s.Partition, Namespace: s.Namespace, Node: s.Node},
	}
}

func (r tokenRecord) token() Token {
	return Token{
		AccessorID: r.AccessorID, Secret: NewSecret(r.SecretID), Namespace: r.Namespace, Partition: r.Partition,
		createIndex: r.CreateIndex, renewAt: r.RenewAt, Expires: r.Expires,
		Spec: Spec{
			Key:        Key{Cluster: r.Place.Cluster, Service: r.Service, Task: r.Task, Identity: r.Identity, Workload: r.Workload, Name: r.Name},
			AuthMethod: r.AuthMethod, Instance: r.Instance, Port: r.Port, Stamp: r.Stamp,
			Partition: r.Place.Partition, Namespace: r.Place.Namespace, Node: r.Place.Node,
		},
	}
}

// A stored value is a CRC-32 of its key and JSON, then the JSON. bbolt does not
// check values, and a damaged secret would pass for a token that is gone.
func encodeRecord[R tokenRecord | allocRecord](key string, record R) ([]byte, error) {
	body, err := json.Marshal(record)
	if err != nil {
		return nil, err
	}
	return append(binary.BigEndian.AppendUint32(nil, checksum([]byte(key), body)), body...), nil
}

func decodeRecord[R tokenRecord | allocRecord](key, value []byte) (record R, err error) {
	if len(value) < crc32.Size || binary.BigEndian.Uint32(value) != checksum(key, value[crc32.Size:]) {
		return record, errors.New("a record does not match its checksum")
	}
	if json.Unmarshal(value[crc32.Size:], &record) != nil {
		// The decoder's own error may quote the secret.
		return record, errors.New("a record is not valid JSON")
	}
	return record, nil
}

func checksum(key, body []byte) uint32 { return crc32.ChecksumIEEE(slices.Concat(key, body)) }
