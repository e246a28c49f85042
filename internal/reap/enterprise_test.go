package reap

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/google/uuid"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/testutil"
)

// inNamespaceTeam imitates a Consul Enterprise whose auth methods are in the default
// namespace, and whose login tokens and instances are all in the namespace "team".
func inNamespaceTeam(rw http.ResponseWriter, r *http.Request, next http.Handler) {
	query := r.URL.Query()
	inTeam, methodInDefault := query.Get("ns") == "team", query.Get("authmethod-ns") == "default"
	query.Del("ns")
	query.Del("authmethod-ns")
	r.URL.RawQuery = query.Encode()
	var body map[string]json.RawMessage
	if encoded, _ := io.ReadAll(r.Body); json.Unmarshal(encoded, &body) == nil {
		inTeam = string(body["Namespace"]) == `"team"`
		delete(body, "Namespace")
		encoded, _ = json.Marshal(body)
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(encoded)), int64(len(encoded))
	} else {
		encoded = bytes.ReplaceAll(encoded, []byte(`,"Namespace":"team"`), nil)
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(encoded)), int64(len(encoded))
	}
	fault := testutil.Rewrite(func(*http.Request, *testutil.Reply) {})
	switch path := r.URL.Path; {
	case path == "/v1/namespaces":
		fault = testutil.Answer(http.StatusOK, `[{"Name": "default"}, {"Name": "team"}]`)
	case strings.HasPrefix(path, "/v1/acl/auth-method/") && inTeam:
		fault = testutil.Answer(http.StatusNotFound, "")
	case strings.HasPrefix(path, "/v1/acl/auth-method/"):
		fault = replaceText(`"Type":"jwt"`, `"Type":"jwt","Namespace":"default","NamespaceRules":[{"BindNamespace":"${value.consul_namespace}"}]`)
	case path == "/v1/acl/tokens" && inTeam && methodInDefault:
		fault = replaceText(`"AccessorID":`, `"Namespace":"team","AccessorID":`)
	case path == "/v1/acl/tokens":
		fault = replaceBody("[]")
	case strings.HasPrefix(path, "/v1/catalog/node-services/") && inTeam:
		fault = replaceText(`"Service":`, `"Namespace":"team","Service":`)
	case strings.HasPrefix(path, "/v1/catalog/node-services/"), path == "/v1/agent/services":
		fault = replaceBody("{}")
	case !inTeam && (r.Method == http.MethodDelete || path == "/v1/catalog/deregister"):
		fault = testutil.Answer(http.StatusOK, "true")
	}
	fault(rw, r, next)
}

func testEnterprise(t *testing.T, w *world) {
	dead, sole := []string{w.orphan(t), w.ghost(t, uuid.NewString())}, Config{SoleCluster: true}
	namespaces := testutil.Match{Path: "/v1/namespaces"}
	for want, c := range map[string]struct {
		match testutil.Match
		fault testutil.Fault
	}{
		"lacks operator:read":                      {namespaces, testutil.Answer(http.StatusForbidden, "Permission denied")},
		"this Consul has no namespaces":            {namespaces, testutil.Answer(http.StatusNotFound, "")},
		`namespace "team": listing the tokens`:     {testutil.Match{Path: "/v1/acl/tokens", Contains: "ns=team"}, testutil.Answer(http.StatusForbidden, "Permission denied")},
		`namespace "team": the Consul token (CONS`: {testutil.Match{Path: "/v1/internal/acl/authorize", Contains: "team"}, replaceBody(`[{"Allow": false}]`)},
		"Consul left out what the token may not read": {namespaces, testutil.Rewrite(func(_ *http.Request, reply *testutil.Reply) {
			reply.Body = `[{"Name": "default"}]`
			reply.Header.Set("X-Consul-LastContact", "0")
			reply.Header.Set("X-Consul-Results-Filtered-By-ACLs", "true")
		})},
	} {
		w.toConsul.Inject(c.match, c.fault)
		w.toConsul.Inject(testutil.Match{}, inNamespaceTeam)
		report, err := w.reaper(t, sole).Pass(t.Context())
		must.ErrorContains(t, err, want)
		must.StrContains(t, report.Error, "cannot see the tokens and instances of every Consul namespace")
		w.toConsul.Heal()
	}
	must.SliceEmpty(t, w.writes())

	ownMethod := w.toConsul.Inject(testutil.Match{Path: "/v1/acl/auth-method/", Contains: "ns=team"}, testutil.Answer(http.StatusOK, `{"Namespace": "team"}`))
	w.toConsul.Inject(testutil.Match{}, inNamespaceTeam)
	must.StrContains(t, strings.Join(w.report(t, sole).Warnings, "\n"), "run reap with CONSUL_NAMESPACE=team too")
	ownMethod.Remove()

	limited, config := w.reaper(t, sole), w.toConsul.Config(w.consulToken)
	config.Namespace = "elsewhere"
	var err error
	limited.config.Consul, err = consul.New(config, w.retry)
	must.NoError(t, err)
	defer limited.config.Consul.Close()
	report, err := limited.Pass(t.Context())
	must.NoError(t, err)
	must.StrContains(t, strings.Join(report.Warnings, "\n"), "CONSUL_NAMESPACE limits this pass")

	w.expect(t, w.pass(t, sole), Removed, "", dead...)
}
