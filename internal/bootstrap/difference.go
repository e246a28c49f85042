package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
)

// Action is what happened to an object.
type Action string

// The actions.
const (
	Create Action = "create"
	Update Action = "update"
	Delete Action = "delete"
)

// Change is one write, to Consul or to disk.
type Change struct {
	Action     Action
	Kind, Name string
	// Detail says what differed, if that is not plain from the rest.
	Detail      string
	Differences []Difference
}

// Difference is a field's value before and after a [Change]. A value may be empty
// or have several lines. It never holds a secret.
type Difference struct{ Field, Old, New string }

const (
	kindPolicy     = "policy"
	kindToken      = "token"
	kindSecretFile = "secret file"
	kindFile       = "file"
	kindRole       = "role"
	kindMethod     = "auth method"
	kindRule       = "binding rule"
)

var writeOrder = []string{kindPolicy, kindToken, kindSecretFile, kindFile, kindRole, kindMethod, kindRule}

// step is a change that is planned.
type step struct {
	Change
	write func() error
}

func differences(have, want fields) (found []Difference) {
	for _, field := range distinct(slices.Concat(sortedKeys(have), sortedKeys(want))) {
		if have[field] != want[field] {
			found = append(found, Difference{field, have[field], want[field]})
		}
	}
	return found
}

// steps turn what exists into what is wanted. They update in place, since deleting
// an auth method deletes its tokens, and they delete last, so that a login always
// finds a matching rule.
func (r *run) steps(ctx context.Context) []step {
	steps, existing, unwanted := r.fileSteps, r.have.objects(), map[string]object{}
	for _, have := range existing {
		unwanted[have.key] = have
	}
	for _, want := range r.want.objects() {
		have, exists := unwanted[want.key]
		delete(unwanted, want.key)
		change := Change{Create, want.kind, want.name, "", differences(have.fields, want.fields)}
		if exists {
			change.Action, change.Detail = Update, strings.Join(mapped(change.Differences, func(d Difference) string { return d.Field }), ", ")
		}
		if len(change.Differences) > 0 {
			steps = append(steps, step{change, func() error { return r.send(ctx, change.Action, want, have.id) }})
		}
	}
	slices.SortStableFunc(steps, func(a, b step) int { return slices.Index(writeOrder, a.Kind) - slices.Index(writeOrder, b.Kind) })
	for _, have := range slices.Backward(existing) {
		if _, gone := unwanted[have.key]; gone {
			steps = append(steps, step{Change{Delete, have.kind, have.name, "", differences(have.fields, nil)}, func() error { return r.send(ctx, Delete, have, have.id) }})
		}
	}
	return steps
}

// writeDifference takes the steps, after which what is wanted exists.
func (r *run) writeDifference(ctx context.Context) error {
	steps := r.steps(ctx)
	for i, s := range steps {
		if err := r.apply(s); err != nil {
			return fmt.Errorf("%w\nThen run the command again: it goes on from here", err)
		}
		if s.Kind == kindRole && (i+1 == len(steps) || steps[i+1].Kind != kindRole) {
			if err := r.awaitRoles(ctx); err != nil {
				return err
			}
		}
	}
	r.have, r.fileSteps = r.want.clone(), nil
	return nil
}

// apply takes a step and records it. A dry run only records it.
func (r *run) apply(s step) error {
	if !r.DryRun {
		if err := s.write(); err != nil {
			return fmt.Errorf("could not %s %s %q: %w", s.Action, s.Kind, s.Name, err)
		}
	}
	r.Changes = append(r.Changes, s.Change)
	return nil
}

// These match Consul's reasons why it could not fetch Nomad's keys.
var (
	tlsFault          = regexp.MustCompile(`tls: |x509: |HTTP response to HTTPS|HTTP request to an HTTPS`)
	certificateDemand = regexp.MustCompile(`tls: (certificate required|bad certificate)`)
)

// send makes one write. After a lost reply, only a new read can tell whether it is
// still needed, and the next run begins with that. An auth method is the exception:
// writing it twice does no harm, and Consul takes it only once Nomad serves its keys.
func (r *run) send(ctx context.Context, action Action, o object, id string) error {
	path, datacenter := strings.TrimSuffix("/v1/acl/"+strings.ReplaceAll(o.kind, " ", "-")+"/"+id, "/"), r.primary
	if o.kind == kindMethod || o.kind == kindRule {
		datacenter = here
	}
	var answer api.StatusError
	notYet := func(err error) bool {
		return o.kind == kindMethod && consultoken.Classify(err).Temporary() && !tlsFault.MatchString(answer.Body)
	}
	err := r.await(ctx, "Consul to fetch Nomad's keys", notYet, func() error {
		return r.admin.Write(ctx, func(client *api.Client, options *api.WriteOptions) (err error) {
			if options.Datacenter = datacenter; action == Delete {
				_, err = client.Raw().Delete(path, (&api.QueryOptions{Datacenter: datacenter, Token: options.Token}).WithContext(options.Context()))
			} else {
				err = o.put(client, path, options)
			}
			if answer, _ = errors.AsType[api.StatusError](err); answer.Code != 0 {
				// A proxy's error page may echo the request.
				return api.StatusError{Code: answer.Code, Body: redact.Text(answer.Body, o.secret)}
			}
			return err
		})
	})
	switch {
	case strings.Contains(answer.Body, "MaxTokenTTL"):
		return fmt.Errorf("%w; choose another --token-ttl or --exec-token-ttl", err)
	case certificateDemand.MatchString(answer.Body):
		return fmt.Errorf("%w\nNomad has verify_https_client, and Consul has no client certificate to show: use --copy-keys in place of --jwks-url", err)
	}
	return r.admin.Explain("", "", err)
}

// awaitRoles waits until a secondary datacenter has its copy of each role, so that
// a binding rule never names a role that is not there yet.
func (r *run) awaitRoles(ctx context.Context) error {
	if r.primary == "" || r.DryRun {
		return nil
	}
	return r.await(ctx, "Consul to replicate the roles", anyError, func() error {
		copies, err := find[[]api.ACLRole](ctx, r, here, "roles")
		missing := without(sortedKeys(r.want.roles), mapped(copies, func(role api.ACLRole) string { return strings.ToLower(role.Name) }))
		if err == nil && len(missing) > 0 {
			return fmt.Errorf("role %q has not reached this datacenter; check the replication token at /v1/acl/replication", missing[0])
		}
		return err
	})
}
