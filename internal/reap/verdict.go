package reap

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// cluster is what one look found in all regions of Nomad. Whatever it leaves
// out counts as doubt, so its zero value condemns nothing.
type cluster struct {
	regions []string
	// status is the client status of each allocation that Nomad knows.
	status map[string]string
	// notFound holds the allocations for which every region said "alloc not found".
	notFound map[string]bool

	keyIDs, nodeIDs map[string]bool
	consulNodes     map[consulNode]bool

	// names is nil unless every live allocation was read.
	names *nameIndex
}

// consulNode has its datacenter, since a name is unique only within one.
type consulNode struct{ datacenter, name string }

func newConsulNode(datacenter, name string) consulNode {
	return consulNode{strings.ToLower(datacenter), strings.ToLower(name)}
}

// verdict is [Kept], [Suspected] or [Dead], and why.
type verdict struct {
	outcome Outcome
	reason  string
}

// terminal lists the statuses that end an allocation, so that one which a later
// Nomad adds counts as alive.
func terminal(status string) bool {
	return status == api.AllocClientStatusComplete || status == api.AllocClientStatusFailed || status == api.AllocClientStatusLost
}

var allocIDPattern = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// allocID is empty unless the stamp names an allocation as Nomad spells them.
// Anyone who can log in can write a stamp, and this value goes into a URL.
func (t Token) allocID() string {
	if !allocIDPattern.MatchString(t.Stamp.AllocID) {
		return ""
	}
	return t.Stamp.AllocID
}

// stock reports whether the stamp is stock Nomad's: a name, and from 2.0.5 a node.
func (t Token) stock() bool {
	s := t.Stamp
	return s.AllocID+s.JobID+s.Namespace+s.Region+s.Identity+s.KeyID == "" &&
		(strings.HasPrefix(s.RequestedBy, servicePrefix) || strings.HasPrefix(s.RequestedBy, taskPrefix))
}

// judgeToken is pure, as is [cluster.judgeInstance].
func (c cluster) judgeToken(token Token, soleCluster bool) verdict {
	switch {
	case token.stock():
		return c.judgeStock(token.Stamp.RequestedBy, soleCluster)
	case token.allocID() == "":
		return verdict{Kept, "its description is neither consulhook's stamp nor stock Nomad's"}
	}
	return c.judgeAllocation(token.allocID(), c.ownerOfToken(token, soleCluster))
}

func (c cluster) judgeInstance(instance Instance, soleCluster bool) verdict {
	return c.judgeAllocation(instance.AllocID, c.ownerOfInstance(instance, soleCluster))
}

// owner says whether a thing is this cluster's, and on what evidence.
type owner struct {
	ours     bool
	evidence string
}

var ownerByFlag = owner{true, "--sole-cluster rules out another cluster"}

func (c cluster) ownerOfToken(token Token, soleCluster bool) owner {
	switch stamp := token.Stamp; {
	case stamp.KeyID != "" && c.keyIDs[stamp.KeyID]:
		return owner{true, "this cluster's key signed its login"}
	case stamp.NodeID != "" && c.nodeIDs[stamp.NodeID]:
		return owner{true, "its node is this cluster's"}
	case stamp.Region != "" && !slices.Contains(c.regions, stamp.Region):
		return owner{false, fmt.Sprintf("its stamp names region %.100q, which this cluster does not have", stamp.Region)}
	case soleCluster:
		return ownerByFlag
	}
	return owner{false, "neither its key nor its node is this cluster's; see --sole-cluster"}
}

func (c cluster) ownerOfInstance(instance Instance, soleCluster bool) owner {
	switch {
	case instance.Node != "" && c.consulNodes[newConsulNode(instance.Datacenter, instance.Node)]:
		return owner{true, "a node of this cluster uses its Consul node"}
	case soleCluster:
		return ownerByFlag
	}
	return owner{false, "no node of this cluster is known to use its Consul node; see --sole-cluster"}
}

func (c cluster) judgeAllocation(id string, owner owner) verdict {
	status, known := c.status[id]
	switch {
	case known && terminal(status):
		return verdict{Dead, "its allocation is " + status}
	case known:
		return verdict{Kept, "its allocation is " + status}
	case !owner.ours:
		return verdict{Suspected, "Nomad does not list its allocation, but " + owner.evidence}
	case !c.notFound[id]:
		return verdict{Suspected, "Nomad neither lists its allocation nor denies having it"}
	}
	return verdict{Dead, "Nomad does not know its allocation, and " + owner.evidence}
}

func (c cluster) judgeStock(requestedBy string, soleCluster bool) verdict {
	const stock = "stock Nomad's token names no allocation"
	if c.names == nil {
		return verdict{Suspected, stock + ", and the live ones were not read"}
	}
	switch asker, found := c.names.asker(requestedBy); {
	case found && asker.doubt != "":
		return verdict{Suspected, fmt.Sprintf("%s, and live allocation %s could have asked for it, since %s", stock, asker.allocID, asker.doubt)}
	case found:
		return verdict{Suspected, fmt.Sprintf("%s, and live allocation %s could have asked for it", stock, asker.allocID)}
	case !soleCluster:
		return verdict{Suspected, stock + "; no live one here could have asked for it, but another cluster's could; see --sole-cluster"}
	}
	return verdict{Dead, stock + ", and no live one could have asked for it"}
}

// atBothLooks condemns only what was dead before the grace and after it.
func atBothLooks(deadBefore bool, after verdict) verdict {
	if after.outcome == Dead && !deadBefore {
		return verdict{Suspected, after.reason + ", but only at the second look"}
	}
	return after
}
