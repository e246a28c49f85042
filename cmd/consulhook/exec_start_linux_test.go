package main

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/testutil"
)

func (task *execTask) environment(t *testing.T, flags ...string) map[string]string {
	t.Helper()
	run := task.start(t, append(flags, "env", "-0")...)
	run.mustEnd(t, 0)
	env := map[string]string{}
	for entry := range strings.SplitSeq(run.stdout.String(), "\x00") {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	return env
}

func TestExecStart(t *testing.T) {
	olderTokens := []string{"CONSUL_HTTP_TOKEN=older", "CONSUL_TOKEN=older", "CONSUL_HTTP_TOKEN_FILE=older", "CONSUL_TOKEN_FILE=older"}
	execCases(t, map[string]func(*testing.T, *execTask){
		"the login is stamped": func(t *testing.T, task *execTask) {
			run := task.start(t, "--", "exec-probe")
			must.True(t, task.valid(t, run.expect(t, "start").token))
			tokens := task.tokens(t)
			must.Len(t, 1, tokens)
			stamp, _ := consultoken.ParseStamp(tokens[0].Description)
			must.Eq(t, consultoken.Stamp{
				RequestedBy: "nomad_task_app", AllocID: task.alloc.ID, JobID: "shop", Namespace: "default",
				Region: "global", Identity: "consul_default", KeyID: task.signer.KeyID(),
			}, stamp)
			must.Eq(t, "nomad-workloads", tokens[0].AuthMethod)
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
		"a JWT that is not Nomad's is not stamped as stock Nomad's": func(t *testing.T, task *execTask) {
			key, err := rsa.GenerateKey(rand.Reader, 2048)
			must.NoError(t, err)
			public, err := x509.MarshalPKIXPublicKey(key.Public())
			must.NoError(t, err)
			task.consul.Trust(t, testutil.Trust{Method: "builds", PublicKey: string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}))})
			_, _, err = task.consul.Client.ACL().BindingRuleCreate(&api.ACLBindingRule{AuthMethod: "builds", BindType: api.BindingRuleBindTypeService, BindName: "build"}, nil)
			must.NoError(t, err)
			signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, nil)
			must.NoError(t, err)
			// Without nbf, Consul takes a JWT to be valid only shortly before it expires.
			signed, err := jwt.Signed(signer).Claims(jwt.Claims{
				Subject: "build", Audience: jwt.Audience{"consul.io"},
				NotBefore: jwt.NewNumericDate(time.Now()), Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour)),
			}).Serialize()
			must.NoError(t, err)
			must.NoError(t, os.WriteFile(filepath.Join(task.secrets, "build.jwt"), []byte(signed), 0o600))

			run := task.start(t, "--auth-method", "builds", "--jwt-file", "build.jwt", "exec-probe")
			token, _, err := task.consul.Client.ACL().TokenReadSelf(&api.QueryOptions{Token: run.expect(t, "start").token})
			must.NoError(t, err)
			stamp, _ := consultoken.ParseStamp(token.Description)
			must.Eq(t, consultoken.Stamp{RequestedBy: "nomad_task_build", Identity: "build.jwt"}, stamp)
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
			must.False(t, task.valid(t, token.SecretID))
		},
		"older tokens give way to the new one": func(t *testing.T, task *execTask) {
			task.env = append(task.env, olderTokens...)
			env := task.environment(t)
			secret := task.proxy.Requests(execLogouts)[0].Token
			must.Eq(t, secret, env["CONSUL_HTTP_TOKEN"])
			must.Eq(t, secret, env["CONSUL_TOKEN"])
			must.MapNotContainsValue(t, env, "older")
			must.MapNotContainsKey(t, env, "NOMAD_ADDR")
			must.Eq(t, "", task.proxy.Requests(execLogins)[0].Token)
		},
		"a token file keeps every token out of the environment": func(t *testing.T, task *execTask) {
			task.env = append(task.env, olderTokens...)
			env := task.environment(t, "--token-file", "token")
			must.Eq(t, filepath.Join(task.secrets, "token"), env["CONSUL_HTTP_TOKEN_FILE"])
			must.MapNotContainsValue(t, env, "older")
			must.MapNotContainsValue(t, env, task.proxy.Requests(execLogouts)[0].Token)
			must.FileNotExists(t, env["CONSUL_HTTP_TOKEN_FILE"])
		},
		"the API socket is a default for NOMAD_ADDR": func(t *testing.T, task *execTask) {
			socket, err := net.Listen("unix", filepath.Join(task.secrets, "api.sock"))
			must.NoError(t, err)
			defer socket.Close()
			must.Eq(t, "unix://"+socket.Addr().String(), task.environment(t)["NOMAD_ADDR"])
			task.env = append(task.env, "NOMAD_ADDR=chosen")
			must.Eq(t, "chosen", task.environment(t)["NOMAD_ADDR"])
		},
		"an identity in the environment": func(t *testing.T, task *execTask) {
			task.env = append(task.env, "NOMAD_TOKEN_other="+task.renewJWT(t))
			run := task.start(t, "--identity", "other", "true")
			run.mustEnd(t, 0)
			must.StrContains(t, run.stderr.String(), "cannot renew a JWT in the environment")
		},
		"a JWT file as an editor saves it": func(t *testing.T, task *execTask) {
			must.NoError(t, os.WriteFile(filepath.Join(task.secrets, "saved"), []byte("\ufeff"+task.renewJWT(t)+"\r\n"), 0o600))
			must.NoError(t, os.Remove(task.jwtFile))
			task.start(t, "--jwt-file", "saved", "true").mustEnd(t, 0)
		},
		"a JWT in a pipe is refused at once": func(t *testing.T, task *execTask) {
			must.NoError(t, syscall.Mkfifo(filepath.Join(task.secrets, "pipe"), 0o600))
			for _, path := range []string{"pipe", "/dev/stdin"} {
				run := task.start(t, "--jwt-file", path, "true")
				run.mustEnd(t, 1)
				must.StrContains(t, run.stderr.String(), "not a regular file")
			}
		},
		"a passing fault delays the start": func(t *testing.T, task *execTask) {
			task.proxy.Inject(execLogins, testutil.Answer(http.StatusInternalServerError, "No cluster leader"))
			run := task.start(t, "exec-probe")
			run.awaitOutput(t, "still logging in to Consul")
			must.SliceEmpty(t, run.events())
			task.proxy.Heal()
			run.expect(t, "start")
			run.tellToExit(t, 0)
			run.mustEnd(t, 0)
		},
		"a refused login starts nothing": func(t *testing.T, task *execTask) {
			run := task.start(t, "--auth-method", "absent", "exec-probe")
			run.mustEnd(t, 1)
			must.StrContains(t, run.stderr.String(), `the command was not started: no Consul token for task "app" from auth method "absent"`)
			must.StrContains(t, run.stderr.String(), "correct --auth-method")
			must.SliceEmpty(t, run.events())

			run = task.start(t, "--auth-method", "nomad-workloads-exec", "true")
			run.mustEnd(t, 1)
			must.StrContains(t, run.stderr.String(), "--exec-token-ttl")
		},
		"a signal ends the retries": func(t *testing.T, task *execTask) {
			task.proxy.Inject(execLogins, testutil.Reset())
			run := task.start(t, "exec-probe")
			task.awaitRequests(t, execLogins, 2)
			run.signal(t, syscall.SIGTERM)
			run.mustEnd(t, 143)
			must.SliceEmpty(t, run.events())
		},
		"a login that is answered after the signal is revoked": func(t *testing.T, task *execTask) {
			release := make(chan struct{})
			task.proxy.Inject(execLogins, testutil.Hold(release))
			run := task.start(t, "exec-probe")
			execAwait(t, func() bool { return len(task.proxy.Requests(execLogins)) == 1 })
			run.signal(t, syscall.SIGINT)
			run.awaitOutput(t, "stopping before the command has started")
			close(release)
			run.mustEnd(t, 130)
			must.Len(t, 1, task.proxy.Requests(execLogouts))
			must.SliceEmpty(t, run.events())
		},
		"a command that is missing or not executable costs no login": func(t *testing.T, task *execTask) {
			for command, code := range map[string]int{"no-such-command": 127, "./absent": 127, task.jwtFile: 126, task.secrets: 126} {
				run := task.start(t, command)
				run.mustEnd(t, code)
				must.StrContains(t, run.stderr.String(), `cannot start "`+command+`": `)
				must.StrNotContains(t, run.stderr.String(), "interpreter")
			}
			must.SliceEmpty(t, task.proxy.Requests(execLogins))
		},
		"a command that the kernel refuses loses its token": func(t *testing.T, task *execTask) {
			must.NoError(t, os.Chmod(task.jwtFile, 0o700))
			task.start(t, task.jwtFile).mustEnd(t, 126)
			must.Len(t, 1, task.proxy.Requests(execLogouts))
		},
		"a script saved with CRLF is not called missing": func(t *testing.T, task *execTask) {
			must.NoError(t, os.WriteFile(filepath.Join(task.secrets, "script"), []byte("#!/bin/sh\r\ntrue\r\n"), 0o700))
			run := task.start(t, "./script")
			run.mustEnd(t, 127)
			must.StrContains(t, run.stderr.String(), "it exists, but its interpreter does not")
		},
		"a token file that cannot be written starts nothing": func(t *testing.T, task *execTask) {
			must.NoError(t, os.WriteFile(filepath.Join(task.secrets, "target"), nil, 0o600))
			must.NoError(t, os.Symlink("target", filepath.Join(task.secrets, "link")))
			must.NoError(t, os.Symlink("absent", filepath.Join(task.secrets, "dangling")))
			for path, problem := range map[string]string{
				"absent/token": "no such file", task.jwtFile: "holds the task's JWT",
				".": "not a regular file", "absent/": "not a regular file", "link": "not a regular file", "dangling": "not a regular file",
			} {
				run := task.start(t, "--token-file", path, "exec-probe")
				run.mustEnd(t, 1)
				must.StrContains(t, run.stderr.String(), problem)
				must.SliceEmpty(t, run.events())
			}
			must.FileContains(t, task.jwtFile, task.signer.JWTs()[0])
		},
	})
}

func TestExecUsage(t *testing.T) {
	t.Parallel()
	for problem, args := range map[string][]string{
		"give the command":            {"--"},
		"use restart, signal:NAME or": {"--on-rotate", "reload", "true"},
		"no such signal":              {"--on-rotate", "signal:HOP", "true"},
		"must be more than 0":         {"--check-every", "0", "true"},
		"may be negative":             {"--overlap", "-1s", "true"},
		"--token-file is empty":       {"--token-file", "", "true"},
		"[identity jwt-file]":         {"--identity", "a", "--jwt-file", "b", "true"},
	} {
		must.StrContains(t, finish(t, 2, nil, append([]string{"exec"}, args...)...).stderr.String(), problem)
	}
}
