package transport

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consulhttp"
)

// The agent's endpoints that the transport follows. Those that end in "/" are followed by an ID.
const (
	registerServicePath   = "/v1/agent/service/register"
	deregisterServicePath = "/v1/agent/service/deregister/"
	registerCheckPath     = "/v1/agent/check/register"
	deregisterCheckPath   = "/v1/agent/check/deregister/"
	updateCheckPath       = "/v1/agent/check/update/"
)

// agentCall is a request that changes one service instance or one of its checks.
type agentCall struct {
	// path is one of the constants above.
	path              string
	instance, checkID string
	// name is the service's, if the request gives it.
	name    string
	tenancy consulhttp.Tenancy
	fields  map[string]json.RawMessage
	checks  []consultoken.Check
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
			path: path, tenancy: consulhttp.Tenancy{Cluster: cluster, Namespace: query.Get("ns"), Partition: query.Get("partition")},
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
	c.tenancy.Namespace = cmp.Or(known.Namespace, c.tenancy.Namespace)
	if c.path == registerServicePath {
		c.instance, c.name = known.ID, known.Name
		delete(c.fields, "Checks")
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
		c.checks = append(c.checks, consultoken.Check{ID: id.CheckID, Body: check})
	}
	return nil
}

// edit returns what is registered once the agent has taken the call.
func (c *agentCall) edit(old *consultoken.Registration) *consultoken.Registration {
	var r consultoken.Registration
	if old != nil {
		r = *old
	}
	r.Checks = append(slices.DeleteFunc(slices.Clone(r.Checks), c.drops), c.checks...)
	switch {
	case c.path == registerServicePath:
		return &consultoken.Registration{Instance: c.instance, Name: c.name, Tenancy: c.tenancy, Service: c.fields, Checks: r.Checks}
	case c.path == deregisterServicePath:
		return nil
	case c.path == updateCheckPath || old == nil:
		return old
	}
	return &r
}

// outcome says whether the agent may have taken the call, and completes its event. Where
// that is not known, only Nomad's own call counts: another caller's secret may be dead.
func (c *agentCall) outcome(response *http.Response, used *consultoken.Token, fromNomad bool, event consultoken.Event) (bool, consultoken.Event) {
	// A status above 500 comes from a proxy on the way.
	unknown := response == nil || response.StatusCode > http.StatusInternalServerError
	accepted := !unknown && response.StatusCode == http.StatusOK
	event.Instance = c.instance
	switch {
	case c.path == deregisterServicePath:
		event.Kind = consultoken.EventDeregistration
	case c.registers() || event.Err != nil:
		event.Kind = consultoken.EventRegistration
	}
	if accepted && used != nil {
		event.Key, event.AccessorID = used.Spec.Key, used.AccessorID
	}
	return accepted || fromNomad && (unknown || c.withdraws()), event
}

// drops reports whether the call removes or replaces a check.
func (c *agentCall) drops(old consultoken.Check) bool {
	if c.path == deregisterCheckPath {
		return old.ID == c.checkID
	}
	return c.path == registerServicePath && (c.replaceChecks || old.ID == "") ||
		slices.ContainsFunc(c.checks, func(check consultoken.Check) bool { return check.ID == old.ID })
}
