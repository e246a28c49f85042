package main

import (
	"net/http"
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// doctor returns a run on the job files with these texts, or else on all that runs.
func (r *proxyRig) doctor(t *testing.T, jobs ...string) *doctorRun {
	run := (&doctorCluster{consul: r.consul, nomad: r.nomad}).newRun(t)
	run.set(r.consul.Env(r.consul.ManagementToken)...)
	for _, job := range jobs {
		run.add(run.file("job.nomad.hcl", job))
	}
	if jobs == nil {
		run.add("--all")
	}
	return run
}

func TestDoctorBehindTheProxy(t *testing.T) {
	t.Parallel()
	// The proxy must not replace a deleted token before doctor has looked.
	rig := startProxyRig(t, proxyRigOptions{defaultFlags: true})
	cluster := &doctorCluster{consul: rig.consul, nomad: rig.nomad}
	const web = `service { name = "web-${NOMAD_META_tier}" }`
	job := doctorJob{group: web, task: "consul {}\n" + `service { name = "admin-${NOMAD_META_tier}" }`}

	fromFile := cluster.newRun(t)
	fromFile.job(job)
	all := fromFile.findings()
	must.Eq(t, all, all.at(doctor.Info))
	all.find(t, doctor.Proxy, rig.address, "waits for 2m0s")
	fromFile.rewriteAgent(doctor.Nomad, `"Timeout":120000000000`, `"Timeout":5000000000`)
	fromFile.findings().at(doctor.Warning).find(t, doctor.ProxyTimeout, "waits for 5s")

	r := cluster.newRun(t)
	twin, alloc := r.runJob(job), r.runJob(job)
	r.awaitPassing("admin-blue", 2)
	r.add("--all")
	all = r.findings()
	must.Eq(t, all, all.at(doctor.Info))
	all.find(t, doctor.Allocations, "2 live allocations, and found 6 tokens and 4 services")

	r.nomad.Run(t, strings.Replace(r.hcl, web, web+"\n"+`service { name = "added" }`, 1))
	r.awaitPassing("added", 1)
	_, err := r.consul.Client.ACL().TokenDelete(rig.accessors(t, twin)["service_web-blue"][0], nil)
	must.NoError(t, err)
	all = r.findings()
	must.Eq(t, 2, len(all)-len(all.at(doctor.Info)), must.Sprint(all))
	all.at(doctor.Warning).find(t, doctor.RestartUnsafe, alloc.ID, `service "added"`)
	all.at(doctor.Error).find(t, doctor.TokenGone, twin.ID, `service "web-blue"`, "consulhook status")

	refused := cluster.newRun(t)
	refused.awaitEvent(r.nomad.Submit(t, doctorJob{id: "refused", group: "service {\n name = \"audience\"\n identity { aud = [\"vault.io\"] }\n}"}.hcl()), "Setup Failure")
	refused.add("--job", "refused")
	refused.findings().at(doctor.Error).find(t, doctor.LoginFailed, "(jwt-audience)")

	rig.killProxy()
	cluster.newRun(t).findings().at(doctor.Error).find(t, doctor.ProxyUnreachable, rig.address)
	rig.startProxy(t)

	deleteOwnToken(t, rig.consul, rig.nodeToken)
	rig.awaitProxyHealth(t, http.StatusServiceUnavailable, "refuses the node's token")
	cluster.newRun(t).findings().at(doctor.Error).find(t, doctor.ProxyUnhealthy, rig.address, "refuses the node's token")
}

// deleteOwnToken deletes the token that has this secret.
func deleteOwnToken(t testing.TB, consul *testutil.Consul, secret string) {
	t.Helper()
	self, _, err := consul.ClientWith(t, secret).ACL().TokenReadSelf(nil)
	must.NoError(t, err)
	_, err = consul.Client.ACL().TokenDelete(self.AccessorID, nil)
	must.NoError(t, err)
}
