package main

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/uuid"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// Both systems demand client certificates, and service names are confined.
func TestReapExampleJob(t *testing.T) {
	t.Parallel()
	const namespace, name = "consulhook", "consulhook-reap"
	consul := testutil.StartConsul(t, testutil.ConsulOptions{MutualTLS: true})
	nomad := testutil.StartNomad(t, testutil.NomadOptions{ConsulAddress: consul.Address, ConsulTLS: consul.TLS, ConsulToken: consul.NodeToken(t), ACLs: true, MutualTLS: true})

	// These are the steps of docs/reap.md.
	_, err := nomad.Client.Namespaces().Register(&api.Namespace{Name: namespace}, nil)
	must.NoError(t, err)
	dir := t.TempDir()
	secret := filepath.Join(dir, "secret")
	must.NoError(t, os.WriteFile(secret, []byte(consul.ManagementToken), 0o600))
	finish(t, 0, append(nomad.Env(), consul.Env("")...), "bootstrap", "--secret-file", secret, "--out-dir", filepath.Join(dir, "out"), "--copy-keys", "--confine-services")
	token, _, err := consul.Client.ACL().TokenCreate(&consulapi.ACLToken{Policies: []*consulapi.ACLLink{{Name: name}}}, nil)
	must.NoError(t, err)
	_, err = nomad.Client.ACLPolicies().Upsert(&api.ACLPolicy{
		Name: name, Rules: reapExample(t, "reap/nomad-policy.hcl"), JobACL: &api.JobACL{Namespace: namespace, JobID: name},
	}, nil)
	must.NoError(t, err)
	program, err := exec.LookPath("consulhook")
	must.NoError(t, err)
	// deploy runs the job with a Consul token, and returns the address of its metrics.
	deploy := func(token, deadline string) (url string, awaitDeployment func(status string)) {
		variable := &api.Variable{Namespace: namespace, Path: "nomad/jobs/" + name, Items: api.VariableItems{"consul_token": token}}
		_, _, err := nomad.Client.Variables().Update(variable, &api.WriteOptions{Namespace: namespace})
		must.NoError(t, err)
		variables := "apply = true\nsole_cluster = true\n"
		for key, value := range map[string]string{
			"consulhook": program, "grace": "1ms", "watch": "200ms", "healthy_deadline": deadline, "consul_addr": "https://" + consul.Address,
			"consul_cacert": consul.TLS.CAFile, "consul_client_cert": consul.TLS.CertFile, "consul_client_key": consul.TLS.KeyFile,
		} {
			variables += fmt.Sprintf("%s = %q\n", key, value)
		}
		job, err := nomad.Client.Jobs().ParseHCLOpts(&api.JobsParseRequest{JobHCL: reapExample(t, "reap.nomad.hcl"), Variables: variables})
		must.NoError(t, err)
		// A method that is named must exist, and exec's is optional.
		must.StrNotContains(t, fmt.Sprint(job.TaskGroups[0].Tasks[0].Config["args"]), "--auth-method")
		_, _, err = nomad.Client.Jobs().Register(job, nil)
		must.NoError(t, err)
		query := &api.QueryOptions{Namespace: namespace}
		job, _, err = nomad.Client.Jobs().Info(name, query)
		must.NoError(t, err)
		port := nomad.AwaitAlloc(t, job, api.AllocClientStatusRunning).AllocatedResources.Shared.Ports[0]
		return fmt.Sprintf("http://%s:%d", port.HostIP, port.Value), func(status string) {
			testutil.Eventually(t, func() error {
				deployment, _, err := nomad.Client.Jobs().LatestDeployment(name, query)
				if err == nil && (deployment == nil || deployment.JobVersion != *job.Version || deployment.Status != status) {
					err = fmt.Errorf("the deployment is %+v", deployment)
				}
				return err
			})
		}
	}
	logins, dead := consul.NewLogins(t, "nomad-workloads-exec"), uuid.NewString()
	logins.Stamped(t, dead, nomad.NodeID)
	readOnly := consul.NewToken(t, strings.ReplaceAll(reapExample(t, "reap/consul-policy.hcl"), `"write"`, `"read"`))

	url, awaitDeployment := deploy(readOnly, "8s")
	awaitDeployment(api.DeploymentStatusFailed)
	reapAwaitPage(t, url+"/health", http.StatusServiceUnavailable, "failed")
	reapAwaitPage(t, url+"/ready", http.StatusServiceUnavailable, "no pass has succeeded")
	_, _, err = nomad.Client.Jobs().Deregister(name, false, &api.WriteOptions{Namespace: namespace})
	must.NoError(t, err)

	url, awaitDeployment = deploy(token.SecretID, "2m")
	awaitDeployment(api.DeploymentStatusSuccessful)
	must.SliceEmpty(t, consul.TokensOf(t, dead))
	// Its own service's token and instance are among those that it judges.
	reapAwaitPage(t, url+"/metrics", http.StatusOK, `consulhook_reap_items{kind="instance",outcome="kept"} 1`)
	reapAwaitPage(t, url+"/metrics", http.StatusOK, `consulhook_reap_items{kind="token",outcome="suspected"} 1`)
	reapAwaitPage(t, url+"/metrics", http.StatusOK, "consulhook_reap_surplus_tokens 0")
}
