package doctor

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// quoted lists names, or says that there are none.
func quoted(names []string) string {
	if len(names) == 0 {
		return "none"
	}
	return strings.Join(mapped(names, strconv.Quote), ", ")
}

// firstFew lists at most ten names.
func firstFew(names []string) string {
	const most = 10
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// word makes text one argument of a command that a user will paste into a shell.
func word(text string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./:"
	if text != "" && strings.Trim(text, plain) == "" {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

// describe says what a token has been given.
func describe(accessor string, expires *time.Time, grants ...string) string {
	description := joinSet(append([]string{"accessor " + accessor}, grants...)...)
	if expires != nil && !expires.IsZero() {
		description += "; expires " + expires.UTC().Format(time.RFC3339)
	}
	return description
}

// joinSet joins the parts that are not empty.
func joinSet(parts ...string) string {
	return strings.Join(where(parts, func(part string) bool { return part != "" }), "; ")
}

// labelled is empty if there are no items.
func labelled[T any](label string, items []T, name func(T) string) string {
	if len(items) == 0 {
		return ""
	}
	return label + " " + quoted(mapped(items, name))
}

func distinct(texts []string) []string { return slices.Compact(slices.Sorted(slices.Values(texts))) }

// unique keeps the first of equal items, and their order.
func unique[T comparable](items []T) []T {
	seen := map[T]bool{}
	return slices.DeleteFunc(items, func(item T) (repeated bool) {
		repeated, seen[item] = seen[item], true
		return repeated
	})
}

func mapped[T, U any](items []T, convert func(T) U) []U {
	converted := make([]U, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

func where[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}

func isSet[T any](pointer *T) bool { return pointer != nil }

// find returns the first item that fits, or else zero.
func find[T any](items []T, fits func(T) bool) (found T) {
	if i := slices.IndexFunc(items, fits); i >= 0 {
		return items[i]
	}
	return found
}

func groupBy[T any, K comparable](items []T, key func(T) K) map[K][]T {
	groups := map[K][]T{}
	for _, item := range items {
		groups[key(item)] = append(groups[key(item)], item)
	}
	return groups
}

// keyBy is for items whose keys differ.
func keyBy[T any, K comparable](items []T, key func(T) K) map[K]T {
	byKey := make(map[K]T, len(items))
	for _, item := range items {
		byKey[key(item)] = item
	}
	return byKey
}
