package reap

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
	// Dead would be removed by a pass that applies.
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
	Name       string  `json:"name"`
	AllocID    string  `json:"alloc_id,omitempty"`
	AuthMethod string  `json:"auth_method,omitempty"`
	Node       string  `json:"node,omitempty"`
	Outcome    Outcome `json:"outcome"`
	Reason     string  `json:"reason"`
}

// Report is the result of one pass.
type Report struct {
	Apply bool `json:"apply"`
	// Items is empty if a look failed.
	Items   []Item          `json:"items"`
	Summary map[Outcome]int `json:"summary"`
	// Error is set if the pass failed.
	Error string `json:"error,omitempty"`
}

func newReport(apply bool, things []*thing, err error) Report {
	report := Report{Apply: apply, Items: make([]Item, len(things)), Summary: map[Outcome]int{}}
	for _, outcome := range Outcomes() {
		report.Summary[outcome] = 0
	}
	for i, t := range things {
		report.Items[i] = t.Item
		report.Summary[t.Outcome]++
	}
	if err != nil {
		report.Error = err.Error()
	}
	return report
}
