package bootstrap

import (
	"regexp"
	"slices"
	"strings"
)

// envFile is the lines of a file in the syntax of systemd's EnvironmentFile.
type envFile []string

var (
	plainValue = regexp.MustCompile(`^[\w@%+=:,./\[\]-]*$`)
	// These characters take a backslash between double quotes.
	special        = regexp.MustCompile("[\"\\\\$`]")
	escapedSpecial = regexp.MustCompile(`\\(` + special.String() + `)`)
)

func assigns(name string) func(line string) bool {
	return func(line string) bool {
		assigned, _, _ := strings.Cut(line, "=")
		return strings.TrimSpace(assigned) == name
	}
}

// get returns a variable's last value, as systemd does.
func (e envFile) get(name string) (value string) {
	for _, line := range e {
		if assigns(name)(line) {
			_, value, _ = strings.Cut(line, "=")
		}
	}
	switch value = strings.TrimSpace(value); {
	case len(value) > 1 && value[0] == '"':
		return escapedSpecial.ReplaceAllString(value[1:len(value)-1], "$1")
	case len(value) > 1 && value[0] == '\'':
		return value[1 : len(value)-1]
	}
	return value
}

// set leaves one line for the variable, or none for an empty value.
func (e *envFile) set(name, value string) {
	if value != "" && value == e.get(name) {
		return
	}
	at := slices.IndexFunc(*e, assigns(name))
	if *e = slices.DeleteFunc(*e, assigns(name)); value == "" {
		return
	}
	if at < 0 {
		at = len(*e)
	}
	if !plainValue.MatchString(value) {
		value = `"` + special.ReplaceAllString(value, `\$0`) + `"`
	}
	*e = slices.Insert(*e, at, name+"="+value)
}
