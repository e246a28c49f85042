// Package services asks a Consul agent, and the catalog, about the service
// instances that Nomad registers for allocations.
package services

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
	"github.com/consulhook/consulhook/internal/redact"
)

const (
	nomadPrefix   = "_nomad-task-"
	sidecarSuffix = "-sidecar-proxy"
)

var instanceID = regexp.MustCompile(`^` + nomadPrefix + `([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-`)

// AllocationOf returns the allocation that a Consul service ID names, if Nomad
// made that ID for a service or its sidecar.
func AllocationOf(serviceID string) (allocID string, ok bool) {
	match := instanceID.FindStringSubmatch(serviceID)
	if match == nil {
		return "", false
	}
	return match[1], true
}

// Prefix is how the IDs of an allocation's instances start.
func Prefix(allocID string) string { return nomadPrefix + allocID + "-" }

// Agent implements [consultoken.Services]. Except to register, it uses the
// agent's token, since a service's own may be gone.
type Agent struct{}

// Health implements [consultoken.Services]. A sidecar's checks count as its service's.
func (Agent) Health(ctx context.Context, client *consulhttp.Client, tenancy consulhttp.Tenancy) (map[string]string, error) {
	r := &registry{client: client, tenancy: tenancy}
	var checks map[string]struct{ ServiceID, Status string }
	err := r.ask(ctx, func(ctx context.Context, client *consulapi.Client) error {
		_, err := client.Raw().Query("/v1/agent/checks", &checks, r.query(ctx))
		return err
	})
	health := map[string]string{}
	for _, id := range slices.Sorted(maps.Keys(checks)) {
		health[strings.TrimSuffix(checks[id].ServiceID, sidecarSuffix)] += checks[id].Status
	}
	return health, err
}

// Repeat implements [consultoken.Services]. The agent keeps the status of the checks.
func (Agent) Repeat(ctx context.Context, client *consulhttp.Client, r consultoken.Registration, token redact.Secret, resync bool) (bool, error) {
	if held, err := (&registry{client: client, tenancy: r.Tenancy}).holds(ctx, r.Instance); !held {
		return false, err
	}
	var checks []json.RawMessage
	for _, check := range r.Checks {
		checks = append(checks, check.Body)
	}
	service := maps.Clone(r.Service)
	service["Checks"] = encode(checks)
	bodies := []json.RawMessage{encode(service)}
	// Consul 1.21 takes a check that is registered unchanged for one that the catalog has, even if
	// the servers refused its last status. Nomad does not compare notes, so those change for a moment.
	if changed := withOtherNotes(bodies[0]); resync && !slices.Equal(changed, bodies[0]) {
		bodies = slices.Insert(bodies, 0, changed)
	}
	for _, body := range bodies {
		if err := client.Do(ctx, func(ctx context.Context, client *consulapi.Client) error {
			options := &consulapi.WriteOptions{Token: token.Reveal(), Namespace: r.Tenancy.Namespace, Partition: r.Tenancy.Partition}
			_, err := client.Raw().Write("/v1/agent/service/register", body, nil, options.WithContext(ctx))
			return err
		}, token); err != nil {
			return true, fmt.Errorf("registering %q again: %w", r.Instance, err)
		}
	}
	return true, nil
}

type object = map[string]json.RawMessage

// withOtherNotes changes the notes of each check of a service, and of its sidecar.
func withOtherNotes(service json.RawMessage) json.RawMessage {
	note := func(check object) { check["Notes"] = encode("consulhook is sending this check to the catalog again") }
	return edit(service, func(service object) {
		var checks []json.RawMessage
		if json.Unmarshal(service["Checks"], &checks) == nil {
			for i, check := range checks {
				checks[i] = edit(check, note)
			}
			service["Checks"] = encode(checks)
		}
		if check := service["Check"]; check != nil {
			service["Check"] = edit(check, note)
		}
		if connect := service["Connect"]; connect != nil {
			service["Connect"] = edit(connect, func(connect object) {
				if sidecar := connect["SidecarService"]; sidecar != nil {
					connect["SidecarService"] = withOtherNotes(sidecar)
				}
			})
		}
	})
}

// edit changes a JSON object, and leaves any other value as it is.
func edit(value json.RawMessage, change func(object)) json.RawMessage {
	var fields object
	if json.Unmarshal(value, &fields) != nil || len(fields) == 0 {
		return value
	}
	change(fields)
	return encode(fields)
}

func encode[T string | object | []json.RawMessage](value T) json.RawMessage {
	encoded, _ := json.Marshal(value) // Each part was decoded from JSON.
	return encoded
}
