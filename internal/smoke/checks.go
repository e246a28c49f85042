package smoke

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/hashicorp/consul/api"
	"golang.org/x/sync/errgroup"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/widmgr"
)

// exercise uses each token as its workload would, and also tries a use that
// Consul must deny.
func (s *stage) exercise(ctx context.Context, workloads []Workload) {
	var trials errgroup.Group
	trials.SetLimit(4)
	for i := range workloads {
		trials.Go(func() error {
			if err := s.try(ctx, &workloads[i]); err != nil {
				workloads[i].Error = err.Error()
			}
			return nil
		})
	}
	_ = trials.Wait() // Each workload holds its own error.
}

func (s *stage) try(ctx context.Context, w *Workload) error {
	if w.Kind == widmgr.KindService {
		if err := s.register(ctx, w.token, w.instance, w.Name); err != nil {
			return fmt.Errorf("Consul did not let its own token register it: %w", err)
		}
		if err := s.awaitInCatalog(ctx, w); err != nil {
			return fmt.Errorf("it did not reach Consul's catalog: %w", err)
		}
		w.Registered = true
	}
	other := "not-" + strings.ToLower(w.token.AccessorID)
	switch err := s.register(ctx, w.token, w.instance+"-other", other); {
	case err == nil:
		return errors.New("its token could register another name")
	case consultoken.Classify(err) != consultoken.CausePermissionDenied:
		return fmt.Errorf("trying another name in Consul: %w", err)
	}
	w.Confined = true
	return nil
}

func (s *stage) register(ctx context.Context, token consultoken.Token, id, name string) error {
	// The admin client would fall back to its own token.
	if token.Secret.Reveal() == "" {
		return errors.New("it has no token")
	}
	return s.admin.As(token.Secret).Write(ctx, func(client *api.Client, write *api.WriteOptions) error {
		options := api.ServiceRegisterOpts{Token: write.Token}.WithContext(write.Context())
		return client.Agent().ServiceRegisterOpts(&api.AgentServiceRegistration{ID: id, Name: name}, options)
	})
}

func (s *stage) awaitInCatalog(ctx context.Context, w *Workload) error {
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		instances, err := consul.Read(ctx, s.admin, func(client *api.Client, options *api.QueryOptions) ([]*api.CatalogService, *api.QueryMeta, error) {
			return client.Catalog().Service(w.Name, "", options)
		})
		for _, instance := range instances {
			if instance.ServiceID == w.instance {
				return struct{}{}, nil
			}
		}
		return struct{}{}, errors.Join(errors.New("it is not listed"), err)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)), backoff.WithMaxElapsedTime(settleTimeout))
	return err
}

// countLeftovers asks Consul, and not the hook, what the teardown left.
func (s *stage) countLeftovers(ctx context.Context, report *Report) error {
	wait, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	_ = s.node.Drain(wait) // Tokens that are not yet logged out are counted below.

	tokens, err := consul.Get[[]api.ACLTokenListEntry](ctx, s.admin, "/v1/acl/tokens")
	if err != nil {
		return fmt.Errorf("listing Consul's tokens: %w", err)
	}
	services, err := s.admin.ServicesOn(ctx, s.consul.NodeName)
	if err != nil {
		return err
	}
	left := map[string]bool{}
	for _, token := range tokens {
		if token.AuthMethod != "" {
			left[token.AccessorID] = true
			report.TokensLeft++
		}
	}
	for _, service := range services {
		if service.Service != "consul" || service.ID != "consul" {
			left[service.ID] = true
			report.InstancesLeft++
		}
	}
	for i := range report.Workloads {
		w := &report.Workloads[i]
		w.Removed = !left[w.token.AccessorID] && !left[w.instance]
	}
	return nil
}
