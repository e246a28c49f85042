package main

import (
	"testing"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/doctor"
	"github.com/consulhook/consulhook/testutil"
)

// doctorSecondNomadCase has bootstrap add a Nomad of two regions, with copied keys, to a Consul that another Nomad uses.
func doctorSecondNomadCase() doctorCase {
	const method, copyKeys = "second", "consulhook bootstrap --only keys --copy-keys --auth-method second"
	rotate := func(t *testing.T, nomad *testutil.Nomad, options nomadapi.KeyringRotateOptions) {
		_, _, err := nomad.Client.Keyring().Rotate(&options, nil)
		must.NoError(t, err)
		awaitPublishedKeys(t, nomad, 2)
	}
	return doctorCase{system: doctor.Consul, level: doctor.Warning, code: doctor.StaticKeys, says: []string{`in region "west"`, "is behind", copyKeys},
		cause: func(r *doctorRun) {
			t := r.t
			first := startLiveCluster(t).newRun(t)
			second := &doctorCluster{consul: first.consul, nomad: testutil.StartNomad(t, testutil.NomadOptions{
				ACLs: true, ConsulAddress: first.consul.Address, ConsulToken: first.consul.NodeToken(t),
				ConsulConfig: "service_auth_method = \"second\"\ntask_auth_method = \"second\"",
			})}
			second.west = testutil.StartNomad(t, testutil.NomadOptions{Primary: second.nomad})
			*r = *second.newRun(t)
			r.findings().at(doctor.Error).find(t, doctor.Code(consultoken.CauseAuthMethodMissing), "--auth-method "+method)
			r.shell("consulhook bootstrap --only auth-methods --copy-keys --auth-method " + method)
			r.mustTellTheNomadsApart(first)
			rotate(t, second.west, nomadapi.KeyringRotateOptions{PublishTime: time.Now().Add(time.Hour).UnixNano()})
		},
		then: func(r *doctorRun, _ doctor.Finding, _ doctorFindings) {
			r.shell(copyKeys)
			r.awaitClean()

			// This key signs at once, so logins fail until it is copied.
			rotate(r.t, r.nomad, nomadapi.KeyringRotateOptions{})
			all := r.findings()
			all.at(doctor.Warning).find(r.t, doctor.StaticKeys, copyKeys)
			all.at(doctor.Error).find(r.t, doctor.Code(consultoken.CauseJWTSignature), copyKeys)
			r.awaitEvent(r.nomad.Submit(r.t, doctorJob{id: "refused", task: "consul {}"}.hcl()), "Setup Failure")
			refused := r.newRun(r.t)
			refused.add("--job", "refused")
			refused.findings().find(r.t, doctor.LoginFailed, "(jwt-signature)")
			r.shell(copyKeys)
			r.awaitClean()
		}}
}

// mustTellTheNomadsApart runs a task of one name on both Nomads.
func (r *doctorRun) mustTellTheNomadsApart(first *doctorRun) {
	t, second := r.t, r.newRun(r.t)
	reads := doctorJob{task: "consul {}\n" + template(`{{ ls "second_default" }}`)}
	fromFile := r.newRun(t)
	fromFile.job(reads)
	fromFile.findings().at(doctor.Info).find(t, doctor.LoginAllowed, `role "second_default_tasks"`)
	fromFile.awaitClean()
	fromFile = first.newRun(t)
	fromFile.job(reads)
	fromFile.findings().at(doctor.Error).find(t, doctor.TemplateDenied, `"nomad-default-tasks"`)

	for _, run := range []*doctorRun{first, second} {
		run.runJob(doctorJob{taskName: "namesake", task: "consul {}"})
		run.add("--all")
	}
	first.awaitClean()
	first.deleteToken("namesake")
	first.findings().at(doctor.Error).find(t, doctor.TokenGone, first.alloc.ID)
	second.awaitClean()

	// A token that may not read the agent's settings needs the flag.
	second.set("NOMAD_TOKEN=" + r.nomad.NewToken(t, `namespace "default" { policy = "read" }`))
	second.add("--auth-method", "second")
	second.findings().at(doctor.Info).find(t, doctor.Allocations, "1 live allocation, and found 1 token")
	second.awaitClean()
}

func TestDoctorWithASecondNomad(t *testing.T) {
	t.Parallel()
	doctorSecondNomadCase().run(&doctorRun{t: t})
}
