package consultoken

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/ledger"
	"github.com/consulhook/consulhook/internal/redact"
)

// record is an allocation in the ledger. It and the types in it are on users' disks:
// fields may be added, and any other change needs a new format with a migration.
type record struct {
	Started       bool                 `json:"started,omitempty"`
	Removals      []consulhttp.Tenancy `json:"remove_services_from,omitempty"`
	Tokens        []tokenRecord        `json:"tokens,omitempty"`
	Issued        map[string]issued    `json:"issued,omitempty"`
	Registrations []Registration       `json:"registrations,omitempty"`
}

type tokenRecord struct {
	Token
	SecretID      string    `json:"secret_id"`
	Fallback      bool      `json:"fallback,omitempty"`
	LogoutPending bool      `json:"logout_pending,omitempty"`
	LogoutAt      time.Time `json:"logout_at,omitzero"`
}

// record returns a copy of what the ledger must have, or nil if that is nothing.
func (s *state) record() *record {
	if s.isEmpty() {
		return nil
	}
	r := &record{Started: s.started, Removals: slices.Collect(maps.Keys(s.removals)), Issued: map[string]issued{}}
	for _, e := range s.tokens {
		r.Tokens = append(r.Tokens, tokenRecord{e.Token, e.Secret.Reveal(), e.stage == fallback, e.stage == logoutPending, e.logoutAt})
	}
	for digest, secret := range s.issued {
		if s.phase != ended {
			r.Issued[digest] = *secret
		}
	}
	for _, registration := range s.registrations {
		r.Registrations = append(r.Registrations, registration.Registration)
	}
	return r
}

func (r *record) save(l *ledger.Ledger, allocID string) (err error) {
	var encoded json.RawMessage
	if r != nil && l != nil {
		if encoded, err = json.Marshal(r); err != nil {
			return err
		}
	}
	return l.Save(allocID, encoded)
}

// restore returns the states of a ledger's allocations, sorted by ID.
func restore(contents ledger.Contents) ([]*state, error) {
	records := map[string]record{}
	for allocID, encoded := range contents.Records {
		var r record
		if json.Unmarshal(encoded, &r) != nil {
			// It has passed its checksum. The decoder's own error may quote a secret.
			return nil, fmt.Errorf("the record of allocation %s was not written by consulhook", allocID)
		}
		records[allocID] = r
	}
	for _, damage := range contents.Damaged {
		if damage.AllocID != "" {
			// Its tasks may be running, so its next start must not be all or nothing.
			records[damage.AllocID] = record{Started: true}
		}
	}
	var states []*state
	for _, allocID := range slices.Sorted(maps.Keys(records)) {
		s := records[allocID].state(allocID)
		if contents.Records[allocID] == nil {
			s.version++
		}
		states = append(states, s)
	}
	return states, nil
}

func (r record) state(allocID string) *state {
	s := newState(allocID)
	s.started = r.Started
	for _, tenancy := range r.Removals {
		s.removals[tenancy] = &task{}
		s.enter(ended)
	}
	for digest, secret := range r.Issued {
		s.issued[digest] = &secret
	}
	for _, saved := range r.Registrations {
		s.registrations[saved.key()] = &registration{Registration: saved}
	}
	for _, t := range r.Tokens {
		e := &entry{Token: t.Token, stage: held, logoutAt: t.LogoutAt, recorded: true, checkAt: time.Now().Add(restoreWait)}
		e.Secret = redact.NewSecret(t.SecretID)
		if t.Fallback {
			e.stage = fallback
		}
		if t.LogoutPending {
			e.stage, e.logoutAt = logoutPending, cmp.Or(t.LogoutAt, time.Now())
		}
		if secret := s.issued[digest(e.Secret)]; secret != nil {
			e.handedOut, secret.AccessorID = true, e.AccessorID
		}
		s.tokens = append(s.tokens, e)
	}
	return s
}
