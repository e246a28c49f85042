package bootstrap

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/consulhook/consulhook/internal/request"
)

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func sortedKeys[M ~map[string]V, V any](m M) []string { return slices.Sorted(maps.Keys(m)) }

func mapped[T, U any](items []T, convert func(T) U) (converted []U) {
	for _, item := range items {
		converted = append(converted, convert(item))
	}
	return converted
}

// gather reads many items at a time, and adds the results to a list. An item that
// cannot be read does not stop the others.
func gather[T, U any](ctx context.Context, into *[]U, items []T, read func(T) ([]U, error)) (unread error) {
	var mu sync.Mutex
	ended := request.ForEach(ctx, items, func(_ context.Context, item T) error {
		found, err := read(item)
		mu.Lock()
		defer mu.Unlock()
		*into, unread = append(*into, found...), cmp.Or(unread, err)
		return nil
	})
	return cmp.Or(ended, unread)
}

func lines(texts []string) string { return strings.Join(texts, "\n") }

func without(items, others []string) []string {
	return slices.DeleteFunc(slices.Clone(items), func(item string) bool { return slices.Contains(others, item) })
}
