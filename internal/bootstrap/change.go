package bootstrap

import (
	"slices"
	"strings"
)

// Action is what happened to an object.
type Action string

// The actions.
const (
	Create Action = "create"
	Update Action = "update"
	Delete Action = "delete"
)

// Change is one write, to Consul or to disk.
type Change struct {
	Action     Action
	Kind, Name string
	// Detail says what differed, if that is not plain from the rest.
	Detail      string
	Differences []Difference
}

// Difference is a field's value before and after a [Change]. A value may be empty
// or have several lines. It never holds a secret.
type Difference struct{ Field, Old, New string }

// fields are the parts of an object that bootstrap sets, as text. They are nil
// for an object that does not exist.
type fields map[string]string

func differences(have, want fields) (found []Difference) {
	for _, field := range distinct(slices.Concat(sortedKeys(have), sortedKeys(want))) {
		if have[field] != want[field] {
			found = append(found, Difference{field, have[field], want[field]})
		}
	}
	return found
}

// changeFor returns the write that turns one state of an object into another, if they differ.
func changeFor(kind, name string, have, want fields) (change Change, needed bool) {
	change = Change{Action: Update, Kind: kind, Name: name, Differences: differences(have, want)}
	switch {
	case have == nil:
		change.Action = Create
	case want == nil:
		change.Action = Delete
	default:
		change.Detail = strings.Join(mapped(change.Differences, func(d Difference) string { return d.Field }), ", ")
	}
	return change, len(change.Differences) > 0
}
