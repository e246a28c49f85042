package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/consul/bindingrule"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
	"github.com/consulhook/consulhook/internal/nomad/jwks"
	"github.com/consulhook/consulhook/widmgr"
)

// facts is all that a run has read. What could not be read is zero, and has a gap.
type facts struct {
	options Options
	env     environment
	hidden  secrets
	now     time.Time

	consul consulFacts
	nomad  nomadFacts
	trust  trust
	acls   acls
	// probe is nil if the address in the Nomad agent's consul block was not asked.
	probe *probe
	// proxies are what Consul knows of each ready client's proxy, by node ID.
	proxies   map[string]fleet.Node
	leftovers *leftovers

	jobs []*job
	// stubs are all allocations that the token may see.
	stubs []*api.AllocationListStub
	// selected are those that the user asked about, by ID. It is nil if they were not read.
	selected map[string]*allocation
	// sharers are the Nomad clients that use each Consul agent.
	sharers map[consulNode][]string

	gaps []gap
}

// allocations returns the selected ones, by job.
func (f *facts) allocations() []*allocation {
	return slices.SortedFunc(maps.Values(f.selected), func(a, b *allocation) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.JobID, b.JobID), cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID))
	})
}

// gap is a read that failed, and so a check that cannot be made.
type gap struct {
	system System
	// what was not checked, and the permission that the read needs.
	what, needs string
	err         error
	// remote is set if the failure may lie in another datacenter or region.
	remote bool
	// slow is set for a read that outlasts the time limit on a large cluster.
	slow bool
	// ifDenied is Error if nothing that the user asked about can be checked without it.
	ifDenied Level
}

// standing is a system's verdict on a token.
type standing int

const (
	unasked standing = iota
	valid
	anonymous
	unknown
	expired
	// shutOut means that no token is set, and that even an anonymous request is refused.
	shutOut
	aclsOff
)

// holder is what a system knows about the owner of a token.
type holder struct {
	standing
	accessor, description string
	// local is set for a Consul token that is valid in one datacenter only.
	local bool
}

// side is what both systems are asked about the connection and the token.
type side struct {
	system     System
	endpoint   endpoint
	credential credential

	// Each of these ends the reading. isOther says that the other system answers at the address.
	setupErr, leaderErr error
	isOther             bool
	tokenErr            error

	leader, version string
	holder          holder
	// An unknown token may be the other system's, an accessor ID, or local to another datacenter.
	swapped, isAccessor bool
	localTo             string
	// allowed and denied are common reads.
	allowed, denied []string
	// uses holds why the token is unfit for a use, or nil if it is fit.
	uses map[Use]error
}

// answers reports whether the system gave a verdict on the token.
func (s *side) answers() bool { return s.holder.standing != unasked }

// accepted reports whether requests are worth making with the credential.
func (s *side) accepted() bool { return s.hasACLs() || s.holder.standing == aclsOff }

func (s *side) hasACLs() bool { return s.holder.standing == valid || s.holder.standing == anonymous }

func (f *facts) side(system System) *side {
	if system == Nomad {
		return &f.nomad.side
	}
	return &f.consul.side
}

type consulFacts struct {
	side
	// node is the agent's name, and datacenters are those that it reaches, its own first.
	node        string
	datacenters []string
}

func (c *consulFacts) datacenter() string { return cmp.Or(c.datacenters...) }

type nomadFacts struct {
	side
	agent agentConfig
	// nodeID is empty unless the agent is a client.
	nodeID string
	// serverVersion is empty if the agent is a server itself.
	serverVersion string
	// regions are set if --all can see all of them, and keysIn if an auth method holds a copy of the keys.
	regions []string
	keysIn  map[string]jwks.Keys
	// withoutConsul are those of the region's ready clients that have not found a Consul agent.
	withoutConsul []api.NodeListStub
	readyClients  int
}

type agentConfig struct {
	Region  string
	Version struct{ Version string }
	Server  struct{ Enabled bool }
	Client  struct {
		Enabled        bool
		Options        map[string]string
		TemplateConfig struct{ UseClientConsulToken bool }
	}
	TLSConfig struct{ EnableHTTP, VerifyHTTPSClient bool }
	Consuls   []consulBlock
}

type consulBlock struct {
	Name, Addr, GRPCAddr, CAFile string
	EnableSSL                    bool
	VerifySSL                    *bool
	Timeout                      time.Duration
	// Token is empty, or a word that Nomad puts in its place.
	Token                                             string
	ServiceIdentity, TaskIdentity                     *api.WorkloadIdentity
	ServiceIdentityAuthMethod, TaskIdentityAuthMethod string
}

// consul returns the block for the default cluster. It has no name if there is none.
func (a agentConfig) consul() consulBlock {
	return find(a.Consuls, func(block consulBlock) bool { return block.Name == consultoken.DefaultCluster })
}

// looksForConsul is false for a client that is set to run without Consul.
func (a agentConfig) looksForConsul() bool {
	return a.consul().Name != "" && !slices.Contains(strings.Split(strings.ReplaceAll(a.Client.Options["fingerprint.denylist"], " ", ""), ","), "consul")
}

// probe is the answer from the address in the Nomad agent's consul block.
type probe struct {
	// ProxyInfo is zero if no proxy is there.
	consul.ProxyInfo
	// err is why nothing answered, and consulErr why Consul did not answer through the proxy.
	err, consulErr error
	// asNomad is set if the agent runs on this host, and so gets the same answer.
	// ownCA is set if the certificate was judged by the CA in that block.
	asNomad, ownCA bool
}

func (p *probe) isProxy() bool { return p != nil && p.BudgetSeconds > 0 }

// leftovers are the tokens and instances that reap would look at.
type leftovers struct {
	tokens, instances int
	// stale are the instances whose allocation had ended at two looks.
	stale []consul.Instance
}

var kinds = []widmgr.Kind{widmgr.KindService, widmgr.KindTask}

// trust is both sides of a login: what Nomad signs, and what Consul makes of it.
type trust struct {
	signs signing
	// methods is nil if Consul did not show them.
	methods map[widmgr.Kind]*method
}

func (t trust) distinctMethods() []*method {
	return slices.Compact(slices.SortedFunc(maps.Values(t.methods), func(a, b *method) int { return cmp.Compare(a.name, b.name) }))
}

func (f *facts) methodNames() map[widmgr.Kind]string {
	block := f.nomad.agent.consul()
	return map[widmgr.Kind]string{
		widmgr.KindService: cmp.Or(f.options.ServiceAuthMethod, block.ServiceIdentityAuthMethod, hooks.DefaultAuthMethod),
		widmgr.KindTask:    cmp.Or(f.options.TaskAuthMethod, block.TaskIdentityAuthMethod, hooks.DefaultAuthMethod),
	}
}

// signing is what is known of the JWTs that a region signs.
type signing struct {
	region string
	// guardedAt is the agent's address, if its HTTP API demands a client certificate.
	guardedAt string
	keys      jwks.Keys
	// activeKey is the ID of the key that signs. Nomad tells only a management token.
	activeKey string
	// issuer is nil if it is not known, and empty if Nomad sets none.
	issuer *string
	// defaults is nil if they are not known. A kind that has none is nil in it.
	defaults map[widmgr.Kind]*api.WorkloadIdentity
}

// lacksDefault reports whether the servers are known to have no default identity of that kind.
func (s signing) lacksDefault(kind widmgr.Kind) bool {
	return s.defaults != nil && s.defaults[kind] == nil
}

// method is an auth method, as it faces one region of Nomad.
type method struct {
	name string
	// stored is nil if it does not exist.
	stored *consulapi.ACLAuthMethod
	config workloadauth.JWTConfig
	rules  []bindingrule.Rule
	// trusted are the keys that it takes from source, unless fetchErr is set.
	trusted  jwks.Keys
	source   string
	fetchErr error
	signs    signing
}

func (m *method) String() string { return fmt.Sprintf("auth method %q", m.name) }

func (m *method) isJWT() bool { return m != nil && m.stored != nil && m.stored.Type == "jwt" }

// job is a job file.
type job struct {
	file string
	// err is why it could not be planned.
	err error
	// region is set if the job names one that is not the agent's. knownRegions is set if Nomad lacks it.
	region       string
	knownRegions []string
	trust        trust
	// groups holds a plan for each set of names that a group gets on the real nodes.
	groups     []*allocation
	placements []jobplan.Placement
	// uncheckedFrom is the first group past the limit on logins. tooCostly is set past the limit on steps.
	uncheckedFrom string
	tooCostly     bool
}
