package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul"
)

// here is the agent's own datacenter, which holds its own auth methods and
// binding rules. Tokens, policies and roles are read and written in the primary,
// as a secondary's copy of them lags.
const here = ""

// find reads an object, and returns the zero value if there is none.
func find[T any](ctx context.Context, r *run, datacenter, what string, read func(*api.Client, *api.QueryOptions) (T, *api.QueryMeta, error)) (found T, err error) {
	if r.admin == nil {
		return found, nil
	}
	found, err = consul.Read(ctx, r.admin, func(client *api.Client, options *api.QueryOptions) (T, *api.QueryMeta, error) {
		options.Datacenter = datacenter
		return read(client, options)
	})
	// Consul says "ACL not found" for every kind of missing object, or else answers 404.
	answer, _ := errors.AsType[api.StatusError](err)
	if consultoken.Classify(err) == consultoken.CauseTokenNotFound || answer.Code == http.StatusNotFound {
		return found, nil
	}
	return found, r.admin.Explain("reading "+what, "", err)
}

// step is a write to Consul that is planned.
type step struct {
	Change
	datacenter string
	send       func(*api.Client, *api.WriteOptions) error
}

// stepsFor plans the write that an object needs: one step, or none.
func stepsFor(datacenter, kind, name string, have, want fields, send func(*api.Client, *api.WriteOptions) error) []step {
	if change, needed := changeFor(kind, name, have, want); needed {
		return []step{{change, datacenter, send}}
	}
	return nil
}

// take sends each step once. After a lost reply, only a new read can tell whether
// a step is still needed, and the next run begins with that.
func (r *run) take(ctx context.Context, steps []step) error {
	for _, s := range steps {
		err := r.apply(s.Change, func() error {
			return r.explainWrite(r.admin.Write(ctx, func(client *api.Client, options *api.WriteOptions) error {
				options.Datacenter = s.datacenter
				return s.send(client, options)
			}))
		})
		if err != nil {
			return fmt.Errorf("%w\nThen run the command again: it goes on from here", err)
		}
	}
	return nil
}

func (r *run) explainWrite(err error) error {
	answer, _ := errors.AsType[api.StatusError](err)
	switch {
	case strings.Contains(answer.Body, "MaxTokenTTL"):
		return fmt.Errorf("%w; choose another --exec-token-ttl", err)
	case consultoken.Classify(err) == consultoken.CauseJWKSUnreachable:
		return fmt.Errorf("%w\nConsul has no client certificate to show. If Nomad has verify_https_client, use --copy-keys in place of --jwks-url", r.admin.Explain("", "", err))
	}
	return r.admin.Explain("", "", err)
}

// unknownToken reports whether Consul itself said that it does not know the token.
func unknownToken(err error) bool {
	cause := consultoken.Classify(err)
	return cause == consultoken.CauseTokenNotFound || cause == consultoken.CauseNotBootstrapped
}

// awaitACLs waits until Consul has a leader and its ACL system answers.
func (r *run) awaitACLs(ctx context.Context) error {
	_, err := r.anonymous.Leader(ctx)
	if err == nil {
		_, err = r.anonymous.Self(ctx)
	}
	if unknownToken(err) || consultoken.Classify(err) == consultoken.CausePermissionDenied {
		return nil
	}
	return r.anonymous.Explain("checking that Consul is ready", "", err)
}

// findPrimary learns whether the agent is in a secondary datacenter, and refuses
// one where no workload could log in.
func (r *run) findPrimary(ctx context.Context) error {
	replication, err := consul.Get[api.ACLReplicationStatus](ctx, r.anonymous, "/v1/acl/replication")
	if err != nil || !replication.Enabled {
		return r.anonymous.Explain("asking whether this datacenter is the primary", "", err)
	}
	r.primary = replication.SourceDatacenter
	if replication.ReplicationType != "policies" {
		return nil
	}
	fault := fmt.Sprintf("no workload can log in to this secondary datacenter, as token replication is off; %s", consultoken.CauseNoReplication.Explain())
	if r.Trusts() {
		return errors.New(fault + "\nNothing was changed")
	}
	r.warn("%s", fault)
	return nil
}
