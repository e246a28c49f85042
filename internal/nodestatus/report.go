// Package nodestatus describes what one node holds. The proxy serves that on a
// Unix socket, and `consulhook status` reads it there, or else from the ledger.
package nodestatus

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/consulhook/consulhook/consultoken"
)

// Report holds no secret.
type Report struct {
	// Running is false for a report that was read from the ledger.
	Running     bool         `json:"running"`
	Version     string       `json:"version"`
	Problems    []string     `json:"problems"`
	Allocations []Allocation `json:"allocations"`
	// DrainReasons say why the node must be drained before the proxy is removed. Without any, it need not be.
	DrainReasons []string `json:"drain_reasons"`
	// DamagedFiles are files of the ledger that could not be read.
	DamagedFiles []string `json:"damaged_files,omitempty"`
}

// Allocation is one that has tokens or unfinished clean-up.
type Allocation struct {
	ID        string  `json:"id"`
	Namespace string  `json:"namespace"`
	Job       string  `json:"job"`
	Tokens    []Token `json:"tokens"`
	// NotAdopted names the workloads that ran before the proxy came, and that it could not take over.
	NotAdopted []string `json:"not_adopted,omitempty"`
	// Error is why its start, its clean-up or its write to the ledger failed last.
	Error string `json:"error,omitempty"`
}

// Token is one of an allocation's tokens.
type Token struct {
	Accessor string                 `json:"accessor"`
	Workload string                 `json:"workload"`
	State    consultoken.TokenState `json:"state"`
	// Expires is null for a token without a TTL.
	Expires  *time.Time `json:"expires"`
	Adopted  bool       `json:"adopted,omitempty"`
	Fallback bool       `json:"fallback,omitempty"`
	Error    string     `json:"error,omitempty"`
}

// New describes allocations. notAdopted holds [Allocation.NotAdopted], by allocation ID.
func New(statuses []consultoken.Status, notAdopted map[string][]string) Report {
	report := Report{Problems: []string{}, Allocations: []Allocation{}}
	reasons := map[string]bool{}
	for _, status := range statuses {
		allocation := Allocation{
			ID: status.ID, Namespace: status.Namespace, Job: status.JobID, Tokens: []Token{},
			NotAdopted: notAdopted[status.ID], Error: text(cmp.Or(status.LedgerErr, status.CleanUpErr, status.StartErr)),
		}
		if !status.CleanUpSince.IsZero() {
			reasons["clean-up has not finished"] = true
		}
		for _, t := range status.Tokens {
			token := Token{Accessor: t.AccessorID, Workload: t.Key.String(), State: t.State, Adopted: t.Adopted, Fallback: t.Fallback, Error: text(t.Err)}
			if !t.Expires.IsZero() {
				token.Expires, reasons["tokens expire"] = new(t.Expires.UTC().Truncate(time.Second)), true
			}
			if t.State == consultoken.StateReplaced || t.State == consultoken.StateManaged {
				reasons["some workloads use a token that Nomad does not have"] = true
			}
			allocation.Tokens = append(allocation.Tokens, token)
		}
		slices.SortStableFunc(allocation.Tokens, func(a, b Token) int { return cmp.Compare(a.Workload, b.Workload) })
		report.Allocations = append(report.Allocations, allocation)
	}
	report.DrainReasons = append([]string{}, slices.Sorted(maps.Keys(reasons))...)
	return report
}

func text(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// Problems says what is wrong with the ledger and the clean-up, in one sentence each.
func Problems(statuses []consultoken.Status, ledgerErr error, stuckAfter time.Duration) (problems []string) {
	var stuck []consultoken.Status
	for _, status := range statuses {
		ledgerErr = cmp.Or(ledgerErr, status.LedgerErr)
		if !status.CleanUpSince.IsZero() && time.Since(status.CleanUpSince) > stuckAfter {
			stuck = append(stuck, status)
		}
	}
	if ledgerErr != nil {
		problems = append(problems, fmt.Sprintf("the ledger cannot be written, so no new token is handed out: %v", ledgerErr))
	}
	if len(stuck) > 0 {
		problems = append(problems, strings.TrimSuffix(fmt.Sprintf("clean-up is stuck for %d of the allocations, such as %s: %s",
			len(stuck), stuck[0].ID, text(stuck[0].CleanUpErr)), ": "))
	}
	return problems
}

// Narrow keeps the allocations whose ID starts so, and of the others the tokens whose accessor ID does.
func (r *Report) Narrow(prefix string) {
	all := r.Allocations
	r.Allocations = []Allocation{}
	for _, allocation := range all {
		if !strings.HasPrefix(allocation.ID, prefix) {
			allocation.Tokens = slices.DeleteFunc(allocation.Tokens, func(t Token) bool { return !strings.HasPrefix(t.Accessor, prefix) })
			if len(allocation.Tokens) == 0 {
				continue
			}
		}
		r.Allocations = append(r.Allocations, allocation)
	}
}
