package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/consul/aclrules"
	"github.com/consulhook/consulhook/internal/nomad/jobtemplate"
	"github.com/consulhook/consulhook/taskenv"
)

// serviceOf returns the block that a service's login is for.
func serviceOf(group *api.TaskGroup, login hooks.Login) *api.Service {
	for _, task := range append([]*api.Task{{Services: group.Services}}, group.Tasks...) {
		for _, service := range task.Services {
			if task.Name == login.Task && service.Name == login.Workload && service.Identity != nil && service.Identity.Name == login.Identity {
				return service
			}
		}
	}
	return &api.Service{}
}

// checkConnect checks that the token serves the service's gateway and upstreams.
func (c *checker) checkConnect(ctx context.Context, connect *api.ConsulConnect, token workloadToken, rules aclrules.Rules) (findings []Finding) {
	if connect == nil {
		return nil
	}
	if connect.Gateway != nil && connect.Gateway.Terminating != nil {
		findings = c.checkGateway(ctx, connect.Gateway.Terminating.Services, token, rules)
	}
	if connect.SidecarService == nil || connect.SidecarService.Proxy == nil {
		return findings
	}
	for _, upstream := range connect.SidecarService.Proxy.Upstreams {
		switch {
		case upstream == nil || !token.leaves(upstream.Datacenter):
		case len(taskenv.References(upstream.Datacenter)) > 0:
			findings = append(findings, Job.notChecked("its datacenter is interpolated", fmt.Sprintf("upstream %q", upstream.DestinationName), "write the datacenter without variables"))
		default:
			findings = append(findings, c.checkRemote(ctx, token, upstream.Datacenter, fmt.Sprintf("upstream %q", upstream.DestinationName),
				[]jobtemplate.Need{{Resource: "service", Name: upstream.DestinationName, Access: "read"}, {Resource: "node", Access: "read", Prefix: true}}))
		}
	}
	return findings
}

func (c *checker) checkGateway(ctx context.Context, linked []*api.ConsulLinkedService, token workloadToken, rules aclrules.Rules) []Finding {
	var names []string
	var lacking []jobtemplate.Need
	for _, service := range linked {
		if service == nil {
			continue
		}
		need := jobtemplate.Need{Resource: "service", Name: service.Name, Access: "write"}
		if service.Name == "*" {
			need.Name, need.Prefix = everyName, true
		}
		if _, all := meets(rules, need); !all {
			names, lacking = append(names, service.Name), append(lacking, need)
		}
	}
	switch {
	case len(lacking) == 0:
		return nil
	case rules.Incomplete:
		return []Finding{Job.notChecked(opaquePolicy,
			"whether the gateway has service:write on "+quoted(names), "grant that with a plain policy")}
	}
	// A role of its own keeps the other tokens of a shared role from posing as these services.
	token.Roles = nil
	return []Finding{Job.found(Error, GatewayDenied,
		fmt.Sprintf("a terminating gateway needs service:write on each linked service to get its certificate, and its token lacks that on %s", quoted(names)),
		c.consul.grantCommands(ctx, token.grants, token.method, token.selector, lacking))}
}

// checkConnectToken looks for the agent's own token, without which Nomad hands no token to a Connect task.
func (c *checker) checkConnectToken(group *api.TaskGroup) []Finding {
	index := slices.IndexFunc(group.Services, func(s *api.Service) bool {
		return s.Connect != nil && (s.Connect.Native || s.Connect.SidecarService != nil || s.Connect.Gateway != nil)
	})
	if index < 0 || c.consul.holder.standing == aclsOff {
		return nil
	}
	block, subject := c.nomad.agent.consul(), fmt.Sprintf("service %q in group %q", group.Services[index].Name, *group.Name)
	switch {
	case block == nil || !c.nomad.agent.Client.Enabled:
		return []Finding{Job.notChecked("no Nomad client's settings could be read", "whether its Connect task gets a token",
			"set NOMAD_ADDR to a client's address, and use a token that has agent:read").about(subject)}
	case block.Token != "":
		return nil
	}
	return []Finding{Job.found(Error, ConnectNoToken,
		"the Nomad agent has no Consul token in its own settings, so it does not give this service's Connect task a token, even after a successful login",
		"set token in the consul block of every Nomad client, and restart them; CONSUL_HTTP_TOKEN_FILE and the Consul agent's default token do not count").about(subject)}
}
