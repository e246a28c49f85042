package jobplan

import (
	"encoding/json"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

func TestTokenMisuseOfATaskWithNoIdentity(t *testing.T) {
	t.Parallel()
	const variable, file = "it uses CONSUL_HTTP_TOKEN", "it reads secrets/consul_token"
	for config, want := range map[string]string{
		`{"command": "app", "args": ["--port", 80]}`:                                            "",
		`{"command": "sh", "args": ["-c", "app $CONSUL_HTTP_TOKEN"]}`:                           variable,
		`{"command": "busybox", "args": ["printenv", "CONSUL_HTTP_TOKEN"]}`:                     variable,
		`{"mount": [{"source": "secrets/consul_token"}]}`:                                       file,
		`{"command": "sh", "args": ["-c", "CONSUL_HTTP_TOKEN=$(get); app $CONSUL_HTTP_TOKEN"]}`: "",
		`{"command": "consulhook", "args": ["exec", "--", "sh", "-c", "$CONSUL_HTTP_TOKEN"]}`:   "",
		`{"command": "sh", "args": ["-c", "consulhook exec -- app $CONSUL_HTTP_TOKEN"]}`:        "",
		`{"command": "sh", "args": ["-c", "cd /; exec consulhook reap $CONSUL_HTTP_TOKEN"]}`:    variable,
	} {
		var task api.Task
		must.NoError(t, json.Unmarshal([]byte(config), &task.Config))
		problem, _ := TokenMisuse(&api.TaskGroup{}, &task, false)
		test.Eq(t, want == "", problem == "", test.Sprint(config))
		test.StrContains(t, problem, want, test.Sprint(config))
	}
}
