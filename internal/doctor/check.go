package doctor

import (
	"cmp"
	"fmt"
	"slices"
)

// checks is a table of pure functions about one kind of subject.
type checks[Subject any] []func(*facts, Subject) []Finding

var (
	systemChecks  = checks[*side]{checkConnection, checkCredential, checkToken, checkVersion, checkReads, checkUses}
	methodChecks  = checks[*method]{checkKeys, checkIssuer, checkOtherRegions, checkAudiences, checkMappings, checkTTL, checkRules}
	clusterChecks = []func(*facts) []Finding{
		checkDefaultIdentities, checkConsulAddress, checkProxies, checkConsulFound, checkLeftovers, checkGaps,
		checkSelection, checkSharedAgents,
	}

	// These are for job files.
	jobChecks   = checks[*job]{checkPlan, checkRegion, checkPlacements, checkGroups, checkCoverage}
	groupChecks = checks[*allocation]{checkPlanWarnings, checkConnectToken, checkRoutes}
	loginChecks = checks[*workload]{checkServiceIdentity, checkLogin, checkGateway, checkUpstreams, checkJWTLife, checkInterpolation}

	// These are for allocations, and all but the first table only for live ones.
	allocationChecks = checks[*allocation]{checkSetup, checkNames}
	liveChecks       = checks[*allocation]{checkPlanned, checkRoutes}
	workloadChecks   = checks[*workload]{checkLostToken, checkFirstToken, checkRestart, checkServiceIdentity, checkInstances}

	// These are for both.
	taskChecks = checks[*task]{checkTaskIdentity, checkTokenUse, checkTemplates, checkStuck}
)

func (table checks[Subject]) run(f *facts, subject Subject) (findings []Finding) {
	for _, check := range table {
		findings = append(findings, check(f, subject)...)
	}
	return findings
}

// checkAll runs every table. It says each thing once, and hides the secrets that a server echoed.
func checkAll(f *facts) []Finding {
	findings := slices.Concat(systemChecks.run(f, &f.consul.side), systemChecks.run(f, &f.nomad.side))
	for _, m := range f.trust.distinctMethods() {
		findings = append(findings, checkMethod(f, m)...)
	}
	for _, check := range clusterChecks {
		findings = append(findings, check(f)...)
	}
	for _, j := range f.jobs {
		for _, finding := range jobChecks.run(f, j) {
			finding.System, finding.File = Job, j.file
			findings = append(findings, finding)
		}
	}
	for _, a := range f.allocations() {
		findings = append(findings, checkAllocation(f, a)...)
	}
	order := []System{Consul, Nomad, Job}
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return cmp.Compare(slices.Index(order, a.System), slices.Index(order, b.System))
	})
	for i, finding := range findings {
		findings[i].Message, findings[i].Fix = f.hidden.hide(finding.Message), f.hidden.hide(finding.Fix)
	}
	return unique(findings)
}

func checkGroups(f *facts, j *job) (findings []Finding) {
	for _, a := range j.groups {
		findings = append(findings, groupChecks.run(f, a)...)
		for _, w := range a.workloads {
			findings = append(findings, about(fmt.Sprintf("%s in group %q", w.Key(), a.TaskGroup), loginChecks.run(f, w))...)
		}
		for _, t := range a.tasks {
			findings = append(findings, about(fmt.Sprintf("task %q in group %q", t.spec.Name, a.TaskGroup), taskChecks.run(f, t))...)
		}
	}
	return findings
}

func checkAllocation(f *facts, a *allocation) []Finding {
	findings := allocationChecks.run(f, a)
	for _, t := range a.tasks {
		if a.live() || t.event != "" {
			findings = append(findings, about(fmt.Sprintf("task %q", t.spec.Name), taskChecks.run(f, t))...)
		}
	}
	if a.live() {
		findings = append(findings, liveChecks.run(f, a)...)
		for _, w := range a.workloads {
			findings = append(findings, workloadChecks.run(f, w)...)
		}
	}
	for i, finding := range findings {
		switch {
		case finding.Level != Info:
			findings[i] = finding.about(fmt.Sprintf("allocation %s (%s)", a.ID, a.Name))
			findings[i].Allocation = a.ID
		// It is the same for each allocation of the group, and so is said once.
		case finding.System == Job:
			findings[i] = finding.about(fmt.Sprintf("job %q, group %q", a.JobID, a.TaskGroup))
		}
	}
	return findings
}
