package reap

import "time"

// Kind says what an [Item] is.
type Kind string

// The kinds, in the order of their removal.
const (
	KindInstance Kind = "instance"
	KindToken    Kind = "token"
)

// Outcome is what became of an [Item]. Its values are stable.
type Outcome string

// The outcomes.
const (
	// Kept is alive, or not reap's to judge.
	Kept Outcome = "kept"
	// Suspected may be dead, but that is not proved.
	Suspected Outcome = "suspected"
	// Dead would be removed with [Config.Apply].
	Dead Outcome = "dead"
	// Deferred is dead, and left for a later pass.
	Deferred Outcome = "deferred"
	// Removed was deleted by this pass, and a later list lacked it.
	Removed Outcome = "removed"
	// Gone was dead, and vanished with no sign that this pass did it.
	Gone Outcome = "gone"
	// Failed is dead, and still there or not confirmed to be gone.
	Failed Outcome = "failed"
)

// Outcomes returns every outcome.
func Outcomes() []Outcome { return []Outcome{Kept, Suspected, Dead, Deferred, Removed, Gone, Failed} }

// Item is a token or an instance, and why it goes or stays.
type Item struct {
	Kind Kind `json:"kind"`
	// ID is a token's accessor, or an instance's service ID.
	ID string `json:"id"`
	// Name is a token's requested_by, or an instance's service.
	Name       string `json:"name"`
	AllocID    string `json:"alloc_id,omitempty"`
	AuthMethod string `json:"auth_method,omitempty"`
	Node       string `json:"node,omitempty"`
	// JobID and Namespace are Nomad's.
	JobID     string `json:"job_id,omitempty"`
	Namespace string `json:"namespace,omitempty"`
	// AgeSeconds is the age of a token, or of an instance's allocation. Consul keeps
	// no time for an instance, so it is nil if Nomad does not know the allocation.
	AgeSeconds *int64  `json:"age_seconds,omitempty"`
	Outcome    Outcome `json:"outcome"`
	Reason     string  `json:"reason"`
	// MaybeInUse marks a token from unmodified Nomad that a live allocation may
	// hold. Such tokens can only be counted; see [NameCount].
	MaybeInUse bool `json:"-"`
}

// NameCount counts the suspected tokens of one name that came from unmodified
// Nomad.
type NameCount struct {
	Name   string `json:"name"`
	Tokens int    `json:"tokens"`
	// LiveAllocations is how many live allocations ask for the name.
	LiveAllocations int `json:"live_allocations"`
	// Surplus is how many of the tokens, at least, no live allocation uses.
	Surplus int `json:"surplus"`
}

// Report is the result of one pass.
type Report struct {
	// Time is when the pass began.
	Time  time.Time `json:"time"`
	Apply bool      `json:"apply"`
	// Items is empty if a scan failed.
	Items     []Item          `json:"items"`
	Summary   map[Outcome]int `json:"summary"`
	Undecided []NameCount     `json:"undecided"`
	// Surplus is the sum over Undecided. It is 0 on a healthy cluster.
	Surplus  int      `json:"surplus"`
	Warnings []string `json:"warnings,omitempty"`
	// Error is set if the pass failed.
	Error string `json:"error,omitempty"`
}

func newReport(began time.Time, apply bool, found findings, err error) Report {
	report := Report{
		Time: began.UTC().Truncate(time.Second), Apply: apply, Items: make([]Item, len(found.things)), Summary: map[Outcome]int{},
		Undecided: append([]NameCount{}, found.undecided...), Warnings: found.warnings,
	}
	for _, outcome := range Outcomes() {
		report.Summary[outcome] = 0
	}
	for i, t := range found.things {
		report.Items[i] = t.Item
		if !t.created.IsZero() {
			report.Items[i].AgeSeconds = new(max(int64(began.Sub(t.created).Seconds()), 0))
		}
		report.Summary[t.Outcome]++
	}
	for _, count := range found.undecided {
		report.Surplus += count.Surplus
	}
	if err != nil {
		report.Error = err.Error()
	}
	return report
}
