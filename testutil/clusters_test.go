package testutil

import (
	"errors"
	"io"
	"net/http"
	"os/exec"
	"testing"

	consul "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/agentproc"
)

const serviceJob = `
job "web" {
  group "g" {
    service { name = "web" }
    task "main" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
    }
  }
}`

func TestNomadIsMovedToAConsulThatDemandsCertificates(t *testing.T) {
	t.Parallel()
	c := StartConsul(t, ConsulOptions{MutualTLS: true})
	path := Program(t, "consul")
	members := func(env ...string) (string, error) {
		cmd := exec.Command(path, "members")
		cmd.Env = append(append(agentproc.Environ(), c.Env(c.ManagementToken)...), env...)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	output, err := members()
	must.NoError(t, err, must.Sprint(output))
	must.StrContains(t, output, c.Version())
	must.True(t, c.AtLeast("1.8") && !c.AtLeast("99"))
	_, err = members("CONSUL_CLIENT_CERT=", "CONSUL_CLIENT_KEY=")
	must.Error(t, err)

	n := StartNomad(t, NomadOptions{Join: StartNomad(t, NomadOptions{})})
	n.Kill()
	n.Reconfigure(t, func(options *NomadOptions) {
		options.ConsulAddress, options.ConsulToken, options.ConsulTLS = c.Address, c.NodeToken(t), c.TLS
		options.ConsulConfig = `service_auth_method = "other"`
	})
	n.Resume(t)
	c.Trust(t, Trust{Method: "other", JWKSURL: n.JWKSURL()})
	n.Run(t, serviceJob)
	must.Eq(t, "other", c.LoginTokens(t)[0].AuthMethod)
}

func TestOnlyASecondaryThatReplicatesTokensHasLocalOnes(t *testing.T) {
	t.Parallel()
	primary := StartConsul(t, ConsulOptions{WAN: true, TLS: true})
	for datacenter, replicates := range map[string]bool{"with": true, "without": false} {
		secondary := StartConsul(t, ConsulOptions{Primary: primary, Datacenter: datacenter, ReplicateTokens: replicates})
		datacenters, err := secondary.Client.Catalog().Datacenters()
		must.NoError(t, err)
		must.SliceContainsSubset(t, datacenters, []string{"dc1", datacenter})
		_, _, err = secondary.Client.ACL().TokenCreate(&consul.ACLToken{Local: true}, nil)
		must.Eq(t, replicates, err == nil, must.Sprint(err))
	}
}

func TestAClientAndASecondRegionJoinNomad(t *testing.T) {
	t.Parallel()
	server := StartNomad(t, NomadOptions{ACLs: true, MutualTLS: true})
	client := StartNomad(t, NomadOptions{Join: server, NodeName: "edge"})
	west := StartNomad(t, NomadOptions{Primary: server})

	operator, err := api.NewClient(&api.Config{Address: server.Address, SecretID: server.ManagementToken, TLSConfig: server.CLITLS})
	must.NoError(t, err)
	defer operator.Close()
	node, _, err := operator.Nodes().Info(client.NodeID, nil)
	must.NoError(t, err)
	must.Eq(t, "edge", node.Name)
	Eventually(t, func() error {
		_, _, err := operator.Nodes().Info(west.NodeID, &api.QueryOptions{Region: "west"})
		return err
	})
}

func TestProxyCountsTheBytesOfAnAnswer(t *testing.T) {
	t.Parallel()
	proxy := StartProxy(t, StartConsul(t, ConsulOptions{NoACLs: true}).Address)
	answer, err := http.Get("http://" + proxy.Address + "/v1/agent/self")
	must.NoError(t, err)
	body, err := io.ReadAll(answer.Body)
	must.NoError(t, errors.Join(err, answer.Body.Close()))
	must.Positive(t, len(body))
	must.Eq(t, len(body), proxy.Requests(Match{})[0].AnswerBytes)
}
