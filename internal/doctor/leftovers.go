package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/widmgr"
)

// countLeftovers does not ask Nomad which tokens and instances are dead: reap
// needs two scans and a grace period for that.
func (c *consulSide) countLeftovers(ctx context.Context, methods map[widmgr.Kind]string) []Finding {
	if !c.accepted() || c.holder.standing == aclsOff {
		return nil
	}
	const what = "the tokens and instances that reap would look at"
	_, denied, err := c.client.Authorize(ctx, aclRead, needs("node", everyName, "read"), needs("service", everyName, "read"))
	if err == nil && len(denied) > 0 {
		return []Finding{c.lacks(what, denied.String())}
	}
	var inventory consul.Inventory
	if err == nil {
		err = c.client.CheckFullView(ctx)
	}
	if err == nil {
		inventory, err = c.client.Inventory(ctx, slices.AppendSeq(consul.DefaultAuthMethods(), maps.Values(methods)))
	}
	// A catalog too large for the time limit, or partly hidden, is no fault of the cluster's.
	if err != nil {
		fix := "run `consulhook reap`, which only reports unless it is given --apply"
		if consultoken.Classify(err) == consultoken.CauseTimeout {
			fix += ", or raise --timeout"
		}
		return []Finding{Consul.found(Info, NotChecked, fmt.Sprintf("not checked: %s: %s", what, c.quote(err)), fix)}
	}
	fix := NoFix
	if len(inventory.Tokens)+len(inventory.Instances) > 0 {
		fix = "run `consulhook reap` to see which of them outlived their allocation"
	}
	return []Finding{Consul.found(Info, Leftovers, fmt.Sprintf("reap would look at %s and %s, those of live allocations included",
		count(len(inventory.Tokens), "login token"), count(len(inventory.Instances), "service instance")), fix)}
}
