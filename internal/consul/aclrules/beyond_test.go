package aclrules

import (
	"testing"

	"github.com/shoenig/test/must"
)

func TestBeyond(t *testing.T) {
	var wide, narrow Rules
	must.NoError(t, wide.AddPolicy(`key_prefix "" { policy = "read" } key "a/x" { policy = "write" } node_prefix "" { policy = "read" }`))
	must.NoError(t, narrow.AddPolicy(`key_prefix "a/" { policy = "read" } node_prefix "" { policy = "read" } node "db" { policy = "deny" }`))
	must.Eq(t, []string{`read on key_prefix ""`, `read on node "db"`, `write on key "a/x"`}, wide.Beyond(narrow))
	must.SliceEmpty(t, narrow.Beyond(wide))
}
