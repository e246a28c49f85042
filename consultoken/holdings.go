package consultoken

import (
	"fmt"
	"slices"
	"time"
)

// holdings are the tokens that a keeper answers for. They make no request to Consul.
type holdings struct {
	// tokens go from the oldest to the newest. A key has several until its newest is published.
	tokens []Token
	// dead holds the accessor IDs that Consul says are gone.
	dead    map[string]bool
	checkAt time.Time

	publish func([]Token) error
	// published is nil until the first publish.
	published []string
}

func (h *holdings) newest() map[Key]Token {
	byKey := make(map[Key]Token, len(h.tokens))
	for _, token := range h.tokens {
		byKey[token.Spec.Key] = token
	}
	return byKey
}

// current returns the newest token of each wanted key that has one.
func (h *holdings) current(want []Spec) []Token {
	newest := h.newest()
	current := make([]Token, 0, len(want))
	for _, spec := range want {
		if token, held := newest[spec.Key]; held {
			current = append(current, token)
		}
	}
	return current
}

// needed returns the specs whose token is missing, dead or due for replacement.
func (h *holdings) needed(want []Spec, now time.Time) []Spec {
	newest := h.newest()
	return slices.DeleteFunc(slices.Clone(want), func(spec Spec) bool {
		token, held := newest[spec.Key]
		return held && !h.dead[token.AccessorID] && !token.due(now)
	})
}

func (t Token) due(now time.Time) bool { return !t.renewAt.IsZero() && !now.Before(t.renewAt) }

// surplus returns the tokens that a newer one has replaced, and those that are no longer wanted.
func (h *holdings) surplus(want []Spec) (replaced, dropped []Token) {
	newest := h.newest()
	wanted := make(map[Key]bool, len(want))
	for _, spec := range want {
		wanted[spec.Key] = true
	}
	for _, token := range h.tokens {
		switch {
		case !wanted[token.Spec.Key]:
			dropped = append(dropped, token)
		case newest[token.Spec.Key].AccessorID != token.AccessorID:
			replaced = append(replaced, token)
		}
	}
	return replaced, dropped
}

func (h *holdings) release(tokens []Token) {
	released := make(map[string]bool, len(tokens))
	for _, token := range tokens {
		released[token.AccessorID] = true
		delete(h.dead, token.AccessorID)
	}
	h.tokens = slices.DeleteFunc(h.tokens, func(token Token) bool { return released[token.AccessorID] })
}

// publishWanted publishes the current tokens, unless they are the ones already published.
func (h *holdings) publishWanted(want []Spec) error {
	current := h.current(want)
	accessors := make([]string, len(current))
	for i, token := range current {
		accessors[i] = token.AccessorID
	}
	if h.published != nil && slices.Equal(h.published, accessors) {
		return nil
	}
	// A failed publish may have done part of its work, so the next is never skipped.
	h.published = nil
	if err := h.publish(current); err != nil {
		return fmt.Errorf("publishing Consul tokens: %w", err)
	}
	h.published = accessors
	return nil
}
