package main

import (
	"strings"
	"testing"

	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/doctor"
)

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
	all.at(doctor.Error).find(t, doctor.TokenGone, twin.ID, `service "web-blue"`, "--check-every")

	refused := cluster.newRun(t)
	refused.awaitEvent(r.nomad.Submit(t, doctorJob{id: "refused", group: "service {\n name = \"audience\"\n identity { aud = [\"vault.io\"] }\n}"}.hcl()), "Setup Failure")
	refused.add("--job", "refused")
	refused.findings().at(doctor.Error).find(t, doctor.LoginFailed, "(jwt-audience)")

	rig.killProxy()
	cluster.newRun(t).findings().at(doctor.Error).find(t, doctor.ProxyUnreachable, rig.address)
	rig.startProxy(t)
}
