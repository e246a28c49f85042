package reap

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
)

// evidence is all that one scan has learned. Its methods make no request.
// Anything missing from it counts as doubt, so its zero value finds nothing
// dead.
type evidence struct {
	soleCluster bool
	margin      time.Duration

	regions []string
	allocs  map[string]allocation
	// notFound holds the allocations for which every region said "alloc not found".
	notFound map[string]bool
	// keys holds the public keys of each region.
	keys map[string]jwks.Keys
	// names is nil unless every live allocation was read.
	names *nameIndex

	pairing
	machines
	rivals rivals
}

func (e *evidence) hasKey(id string) bool {
	for _, keys := range e.keys {
		for _, key := range keys {
			if id != "" && key.KeyID == id {
				return true
			}
		}
	}
	return false
}

// verdict is [Kept], [Suspected] or [Dead], and why.
type verdict struct {
	outcome   Outcome
	reason    string
	undecided undecided
}

var allocIDPattern = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// allocIDOf is empty unless the stamp names an allocation as Nomad spells them.
// Anyone who can log in can write a stamp, and this value goes into a URL.
func allocIDOf(token consul.Token) string {
	if !allocIDPattern.MatchString(token.Stamp.AllocID) {
		return ""
	}
	return token.Stamp.AllocID
}

// judge gives a verdict on all that Consul holds. Instances come first.
func (e *evidence) judge(inventory consul.Inventory) (things []*thing, counts []NameCount) {
	things = make([]*thing, 0, len(inventory.Instances)+len(inventory.Tokens))
	for _, instance := range inventory.Instances {
		things = append(things, e.instanceThing(instance))
	}
	byName := map[string]map[undecided]int{}
	for _, token := range inventory.Tokens {
		v := e.judgeToken(token)
		things = append(things, e.tokenThing(token, v))
		if name := token.Stamp.RequestedBy; v.undecided != notCounted {
			if byName[name] == nil {
				byName[name] = map[undecided]int{}
			}
			byName[name][v.undecided]++
		}
	}
	return things, e.countUndecided(byName)
}

func (e *evidence) instanceThing(instance consul.Instance) *thing {
	v, alloc := e.judgeAllocation(instance.AllocID, "", e.ownerOfInstance(instance)), e.allocs[instance.AllocID]
	t := &thing{place: instance.Tenancy, onAgent: instance.OnAgent, Item: Item{
		Kind: KindInstance, ID: instance.ID, Name: instance.Service, AllocID: instance.AllocID, Node: instance.Node,
		JobID: alloc.JobID, Namespace: alloc.Namespace, Outcome: v.outcome, Reason: v.reason,
	}}
	if alloc.CreateTime != 0 {
		t.created = alloc.created()
	}
	return t
}

func (e *evidence) tokenThing(token consul.Token, v verdict) *thing {
	alloc := e.allocs[token.Stamp.AllocID]
	t := &thing{created: token.Created, Item: Item{
		Kind: KindToken, ID: token.AccessorID, Name: token.Stamp.RequestedBy, AllocID: allocIDOf(token), AuthMethod: token.AuthMethod,
		JobID: cmp.Or(alloc.JobID, token.Stamp.JobID), Namespace: cmp.Or(alloc.Namespace, token.Stamp.Namespace),
		Outcome: v.outcome, Reason: v.reason, MaybeInUse: v.undecided == maybeInUse,
	}}
	t.place.Namespace, t.place.Partition = token.Namespace, token.Partition
	if method := e.methods[token.AuthMethod]; method != nil && t.Namespace == "" {
		if scope := method.scopeOf(token); len(scope.namespaces) == 1 {
			t.Namespace = scope.namespaces[0]
		}
	}
	return t
}

func (e *evidence) judgeToken(token consul.Token) verdict {
	switch {
	case isStock(token):
		return e.judgeStock(token)
	case allocIDOf(token) == "":
		return verdict{outcome: Kept, reason: "its description was not written by consulhook or by Nomad"}
	}
	return e.judgeAllocation(token.Stamp.AllocID, token.Stamp.NodeID, e.ownerOfToken(token))
}

// owner says whether a token or an instance belongs to this cluster, and on
// what evidence.
type owner struct {
	ours     bool
	evidence string
}

var ownerByFlag = owner{true, "--sole-cluster rules out another cluster"}

func (e *evidence) ownerOfToken(token consul.Token) owner {
	switch stamp, method := token.Stamp, e.methods[token.AuthMethod]; {
	case e.hasKey(stamp.KeyID):
		return owner{true, "this cluster's key signed its login"}
	case e.hasNode(stamp.NodeID):
		return owner{true, "its node belongs to this cluster"}
	case stamp.Region != "" && !slices.Contains(e.regions, stamp.Region):
		return owner{false, fmt.Sprintf("its description names region %.100q, which this cluster does not have", stamp.Region)}
	case method == nil:
		return owner{false, "its auth method was not read"}
	case method.doubt != "":
		return owner{false, method.doubt}
	case e.soleCluster:
		return ownerByFlag
	}
	return owner{false, "it does not name a key or node of this cluster; see --sole-cluster"}
}

func (e *evidence) ownerOfInstance(instance consul.Instance) owner {
	switch onOurNode := e.clientsOn[newConsulNode(instance.Datacenter, instance.Node)] != nil; {
	case e.flagCoversInstances():
		return ownerByFlag
	case onOurNode && e.rivals.mayHold(instance):
		return owner{false, "a token for it may belong to another cluster"}
	case onOurNode:
		return owner{true, "this cluster uses this Consul, and one of its nodes uses the instance's Consul node"}
	case e.shared != "":
		return owner{false, "no node of this cluster is known to use its Consul node, and " + e.shared}
	}
	return owner{false, "no node of this cluster is known to use its Consul node; see --sole-cluster"}
}

func (e *evidence) flagCoversInstances() bool {
	return e.soleCluster && len(e.proven) > 0 && e.shared == ""
}

// judgeListed is for an allocation that Nomad knows.
func (e *evidence) judgeListed(alloc allocation) verdict {
	switch {
	case alloc.ended:
		return verdict{outcome: Dead, reason: "its allocation is " + alloc.ClientStatus}
	case alloc.terminalSince.IsZero():
		return verdict{outcome: Kept, reason: "its allocation is " + alloc.ClientStatus}
	}
	return e.judgeUnfinished(alloc)
}

// judgeAllocation takes the node that a token names, if any.
func (e *evidence) judgeAllocation(id, nodeID string, owner owner) verdict {
	switch alloc, known := e.allocs[id]; {
	case known:
		return e.judgeListed(alloc)
	case !owner.ours:
		return verdict{outcome: Suspected, reason: "Nomad does not list its allocation, but " + owner.evidence}
	case !e.notFound[id]:
		return verdict{outcome: Suspected, reason: "Nomad neither lists its allocation nor denies having it"}
	}
	if host := e.cutOffHost(id, nodeID); host != "" {
		return verdict{outcome: Suspected, reason: "Nomad has forgotten its allocation, but its tasks may still run: " + host}
	}
	return verdict{outcome: Dead, reason: "Nomad does not know its allocation, and " + owner.evidence}
}

// atBothLooks keeps the outcome Dead only for what was dead in both scans. It
// returns the items of the second scan, and the dead items that have
// disappeared since the first.
func atBothLooks(first, second []*thing) []*thing {
	deadBefore := map[key]bool{}
	for _, t := range first {
		deadBefore[t.key()] = t.dead()
	}
	for _, t := range second {
		if t.dead() && !deadBefore[t.key()] {
			t.Outcome, t.Reason = Suspected, t.Reason+", but only in the second scan"
		}
		delete(deadBefore, t.key())
	}
	for _, t := range first {
		if deadBefore[t.key()] {
			t.settle(Gone, "it disappeared between the two scans")
			second = append(second, t)
		}
	}
	return second
}
