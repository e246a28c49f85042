package testutil

import (
	"testing"

	"github.com/hashicorp/consul/api"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

// EditAuthMethod changes an auth method in place, which keeps its tokens and
// rules. The function that it returns undoes the change.
func (c *Consul) EditAuthMethod(t testing.TB, name string, edit func(*api.ACLAuthMethod)) (undo func()) {
	t.Helper()
	read := func() *api.ACLAuthMethod {
		method, _, err := c.Client.ACL().AuthMethodRead(name, nil)
		must.NoError(t, err)
		must.NotNil(t, method)
		return method
	}
	write := func(method *api.ACLAuthMethod) {
		_, _, err := c.Client.ACL().AuthMethodUpdate(method, nil)
		must.NoError(t, err)
	}
	before, edited := read(), read()
	edit(edited)
	write(edited)
	return func() { write(before) }
}

// AlsoTrust adds a key in PEM to an auth method that holds its keys itself.
func (c *Consul) AlsoTrust(t testing.TB, name, publicKey string) {
	t.Helper()
	c.EditAuthMethod(t, name, func(method *api.ACLAuthMethod) {
		config, err := workloadauth.ConfigOf(method)
		must.NoError(t, err)
		method.Config["JWTValidationPubKeys"] = append(config.JWTValidationPubKeys, publicKey)
	})
}
