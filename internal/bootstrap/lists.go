package bootstrap

import (
	"maps"
	"slices"
	"strings"
)

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func sortedKeys[M ~map[string]V, V any](m M) []string { return slices.Sorted(maps.Keys(m)) }

func mapped[T any](items []T, text func(T) string) (texts []string) {
	for _, item := range items {
		texts = append(texts, text(item))
	}
	return texts
}

func lines(texts []string) string { return strings.Join(texts, "\n") }

func without(items, others []string) []string {
	return slices.DeleteFunc(slices.Clone(items), func(item string) bool { return slices.Contains(others, item) })
}
