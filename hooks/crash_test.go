//go:build unix

package hooks_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/testutil"
)

const childVariable = "CONSULHOOK_TEST_CHILD"

// child is a client in a process of its own, which can be killed or run out of disk.
type child struct {
	Alloc              *api.Allocation
	Consul, Ledger     string
	KeyFile            string
	DiskFillsAfterOpen bool
}

const childMethod = "child"

// eventLine is how the child tells of an event. A success has no cause.
func eventLine(kind consultoken.EventKind, cause consultoken.Cause) string {
	return fmt.Sprintf("event %q %q", kind, cause)
}

// start runs the test that calls it again, as the child.
func (c child) start(t *testing.T, r *rig) (*exec.Cmd, *testutil.Buffer) {
	t.Helper()
	must.NoError(t, r.node.Close())
	c.Consul, c.Ledger, c.KeyFile = r.proxy.Address, r.config.LedgerPath, r.config.LedgerPath+".pem"
	encoded, err := json.Marshal(c)
	must.NoError(t, err)
	trusted := make(chan struct{})
	gate := r.proxy.Inject(logins, testutil.Hold(trusted))
	defer gate.Remove()

	output := &testutil.Buffer{}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), childVariable+"="+string(encoded)), output, output
	must.NoError(t, cmd.Start())
	r.awaitRequests(logins, 1)
	key, err := os.ReadFile(c.KeyFile)
	must.NoError(t, err)
	r.consul.Trust(t, testutil.Trust{Method: childMethod, PublicKey: string(key)})
	close(trusted)
	return cmd, output
}

// actAsChild does not return in the child.
func actAsChild(t *testing.T) {
	t.Helper()
	var c child
	if json.Unmarshal([]byte(os.Getenv(childVariable)), &c) != nil {
		return
	}
	signer := testutil.NewMockSigner(t, c.Alloc)
	must.NoError(t, os.WriteFile(c.KeyFile, []byte(signer.PublicKey()), 0o600))
	node, err := hooks.Open(hooks.Config{
		Clusters:   map[string]hooks.Cluster{"default": {Config: &consulapi.Config{Address: c.Consul}, ServiceAuthMethod: childMethod, TaskAuthMethod: childMethod}},
		LedgerPath: c.Ledger,
		OnEvent:    func(event consultoken.Event) { fmt.Println(eventLine(event.Kind, consultoken.Classify(event.Err))) },
	})
	must.NoError(t, err)
	if c.DiskFillsAfterOpen {
		must.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{}))
	}
	hook, err := node.NewHook(hooks.HookConfig{Alloc: c.Alloc, Node: testutil.Node(), Signer: signer, Publish: func([]consultoken.Token) error {
		_, err := fmt.Println("PUBLISHED")
		return err
	}})
	must.NoError(t, err)
	fmt.Println("Prerun:", hook.Prerun())
	must.NoError(t, node.Drain(context.Background()))
	syscall.Exit(0)
}

func TestKill9BetweenLoginsReusesTheRecordedTokens(t *testing.T) {
	actAsChild(t)
	t.Parallel()
	r := newRig(t, rigOptions{})
	alloc := testutil.Alloc(t, shop())
	// Consul makes the third token, and the client dies before it hears of it.
	made, killed := make(chan struct{}), make(chan struct{})
	r.proxy.Inject(once(loginOf("web")), testutil.Rewrite(func(*http.Request, *testutil.Reply) {
		close(made)
		<-killed
	}))
	defer close(killed)
	cmd, output := child{Alloc: alloc}.start(t, r)
	<-made
	testutil.Eventually(t, func() error {
		if strings.Count(output.String(), eventLine(consultoken.EventLogin, "")) < 2 {
			return errors.New(output.String())
		}
		return nil
	})
	must.NoError(t, cmd.Process.Kill())
	must.ErrorContains(t, cmd.Wait(), "killed")

	r.restart()
	recorded := r.node.Tokens(alloc.ID)
	must.Len(t, 2, recorded)
	w := r.attach(alloc)
	must.NoError(t, w.Prerun())
	for _, token := range recorded {
		must.Eq(t, token.AccessorID, w.accessors()[labelOf(token.Spec.Key)])
	}
	must.Len(t, 4, r.proxy.Requests(logins))
	must.NoError(t, w.Postrun())
	r.drain()
	must.Eq(t, []string{"service web"}, w.inConsul(), must.Sprint("only the stray is left, and its stamp names the allocation"))
}

func TestWithAFullDiskNoTokenIsHandedOutOrLeftBehind(t *testing.T) {
	actAsChild(t)
	t.Parallel()
	r := newRig(t, rigOptions{})
	r.proxy.Inject(once(logouts), testutil.Answer(500, "No cluster leader"))
	cmd, output := child{Alloc: testutil.Alloc(t, shop()), DiskFillsAfterOpen: true}.start(t, r)
	must.NoError(t, cmd.Wait(), must.Sprint(output))
	must.StrContains(t, output.String(), "Prerun: no Consul token for")
	must.StrContains(t, output.String(), eventLine(consultoken.EventRecord, consultoken.CauseLedger))
	must.StrNotContains(t, output.String(), "PUBLISHED")
	must.SliceEmpty(t, r.consul.LoginTokens(t))
	r.restart()
	must.SliceEmpty(t, r.node.Allocations())
}
