package run

import (
	"context"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/nomad"
)

var allocIDPrefix = regexp.MustCompile(`^[0-9a-f][0-9a-f-]{1,35}$`)

// fullID completes a short allocation ID, as Nomad's own commands do.
func fullID(ctx context.Context, local *nomad.Local, prefix string) (string, error) {
	const fullLength = 36
	if !allocIDPrefix.MatchString(prefix) {
		return "", fmt.Errorf("%q is not an allocation ID", prefix)
	}
	if len(prefix) == fullLength {
		return prefix, nil
	}
	node, err := local.Node(ctx)
	if err != nil {
		return "", err
	}
	allocs, err := nomad.Get[[]struct{ ID string }](ctx, local.Client, "/v1/node/"+url.PathEscape(node.ID)+"/allocations", api.QueryOptions{})
	if err != nil {
		return "", local.Explain("listing this node's allocations in Nomad, to complete a short ID", "node:read", err)
	}
	var matches []string
	for _, alloc := range allocs {
		if strings.HasPrefix(alloc.ID, prefix) {
			matches = append(matches, alloc.ID)
		}
	}
	if len(matches) != 1 {
		return "", fmt.Errorf("Nomad shows %d allocations on this node whose ID starts with %s; give the full ID", len(matches), prefix)
	}
	return matches[0], nil
}
