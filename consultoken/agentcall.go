package consultoken

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/ledger"
)

// The agent's endpoints that the transport follows. Those that end in "/" are followed by an ID.
const (
	registerServicePath   = "/v1/agent/service/register"
	deregisterServicePath = "/v1/agent/service/deregister/"
	registerCheckPath     = "/v1/agent/check/register"
	deregisterCheckPath   = "/v1/agent/check/deregister/"
	updateCheckPath       = "/v1/agent/check/update/"

	checksField = "Checks"
)

// agentCall is a request that changes one service instance or one of its checks.
type agentCall struct {
	// path is one of the constants above.
	path              string
	instance, checkID string
	// name is the service's, if the request gives it.
	name   string
	place  ledger.Place
	fields map[string]json.RawMessage
	checks []ledger.Check
	// replaceChecks says that a registration drops the checks that it does not list.
	replaceChecks bool
}

// agentCallOf returns nil for any other request. The body is still to be read.
func agentCallOf(r *http.Request, cluster string) *agentCall {
	if r.Method != http.MethodPut {
		return nil
	}
	for _, path := range []string{registerServicePath, deregisterServicePath, registerCheckPath, deregisterCheckPath, updateCheckPath} {
		id, found := strings.CutPrefix(r.URL.Path, path)
		if !found || (id != "") != strings.HasSuffix(path, "/") {
			continue
		}
		query := r.URL.Query()
		call := &agentCall{
			path: path, place: ledger.Place{Cluster: cluster, Namespace: query.Get("ns"), Partition: query.Get("partition")},
			replaceChecks: query.Has("replace-existing-checks") && query.Get("replace-existing-checks") != "false",
		}
		if path == deregisterServicePath {
			call.instance = id
		} else {
			call.checkID = id
		}
		return call
	}
	return nil
}

func (c *agentCall) registers() bool {
	return c.path == registerServicePath || c.path == registerCheckPath
}

func (c *agentCall) withdraws() bool {
	return c.path == deregisterServicePath || c.path == deregisterCheckPath
}

// read takes in a registration's body. Fields that it does not know stay as they are.
func (c *agentCall) read(body []byte) error {
	var known struct {
		ID, Name, ServiceID, Namespace string
		Checks                         []json.RawMessage
	}
	if err := cmp.Or(json.Unmarshal(body, &known), json.Unmarshal(body, &c.fields)); err != nil || c.fields == nil {
		return err
	}
	c.place.Namespace = cmp.Or(known.Namespace, c.place.Namespace)
	if c.path == registerServicePath {
		c.instance, c.name = known.ID, known.Name
		delete(c.fields, checksField)
	} else {
		// In a service's list, a check has its ID under another name, and does
		// not name its service.
		c.instance, c.fields["CheckID"] = known.ServiceID, c.fields["ID"]
		for _, field := range []string{"ID", "ServiceID", "Namespace", "Partition"} {
			delete(c.fields, field)
		}
		check, err := json.Marshal(c.fields)
		if err != nil {
			return err
		}
		known.Checks = []json.RawMessage{check}
	}
	for _, check := range known.Checks {
		var id struct{ CheckID string }
		if err := json.Unmarshal(check, &id); err != nil {
			return err
		}
		c.checks = append(c.checks, ledger.Check{ID: id.CheckID, Body: check})
	}
	return nil
}

// record makes the state say what Nomad wants now, before Consul has answered.
func (c *agentCall) record(s *state) {
	key := instanceKey{c.place.Cluster, c.instance}
	var r ledger.Registration
	if old := s.registrations[key]; old != nil {
		r = old.Registration
	}
	r.Checks = append(slices.DeleteFunc(slices.Clone(r.Checks), c.drops), c.checks...)
	switch {
	case c.path == registerServicePath:
		s.saveRegistration(ledger.Registration{AllocID: s.allocID, Instance: c.instance, Name: c.name, Place: c.place, Service: c.fields, Checks: r.Checks})
	case c.path == deregisterServicePath:
		s.forgetRegistration(key)
	case c.path != updateCheckPath && r.Instance != "":
		s.saveRegistration(r)
	}
}

// drops reports whether the call removes or replaces a check.
func (c *agentCall) drops(old ledger.Check) bool {
	if c.path == deregisterCheckPath {
		return old.ID == c.checkID
	}
	return c.path == registerServicePath && (c.replaceChecks || old.ID == "") ||
		slices.ContainsFunc(c.checks, func(check ledger.Check) bool { return check.ID == old.ID })
}
