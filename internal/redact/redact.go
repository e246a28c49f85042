// Package redact keeps secrets out of logs and errors.
package redact

import (
	"fmt"
	"io"
	"strings"
)

const redacted = "[redacted]"

// Secret is a token's secret or a JWT. It prints and encodes as "[redacted]".
type Secret struct {
	// The pointer hides the value where fmt skips methods: in unexported fields.
	value *string
}

// NewSecret wraps a value.
func NewSecret(value string) Secret { return Secret{&value} }

// Reveal returns the value.
func (s Secret) Reveal() string {
	if s.value == nil {
		return ""
	}
	return *s.value
}

// Format implements [fmt.Formatter].
func (Secret) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, redacted) }

// MarshalText implements [encoding.TextMarshaler].
func (Secret) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// Text returns a text without the secrets.
func Text(text string, secrets ...Secret) string {
	for _, secret := range secrets {
		if value := secret.Reveal(); value != "" {
			text = strings.ReplaceAll(text, value, redacted)
		}
	}
	return text
}
