package exec

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/internal/textfile"
	"github.com/consulhook/consulhook/widmgr"
)

const secretsDirVariable = "NOMAD_SECRETS_DIR"

// subjectParts counts region, namespace, job, group, workload and identity.
const subjectParts = 6

// identity is a [consultoken.JWTSource] that reads the task's JWT anew each time.
type identity struct {
	// One of path and variable says where the JWT is.
	path, variable string
	// claims are those of the first reading. A renewal changes only their times.
	claims widmgr.Claims
}

func openIdentity(options Options) (*identity, error) {
	source, err := locateIdentity(options)
	if err != nil {
		return nil, err
	}
	if _, source.claims, err = source.read(); err != nil {
		return nil, fmt.Errorf("reading the task's identity: %w", err)
	}
	if source.variable != "" {
		options.Logger.Warn("Nomad cannot renew a JWT in the environment, so no token can be replaced once it expires; set file = true in the identity block",
			"variable", source.variable)
	}
	if source.claims.AllocID == "" {
		options.Logger.Warn("the JWT names no Nomad allocation, so `consulhook reap` cannot remove a token that is left behind")
	}
	return source, nil
}

func locateIdentity(options Options) (*identity, error) {
	if options.JWTFile != "" {
		return &identity{path: options.JWTFile}, nil
	}
	secrets, variable := os.Getenv(secretsDirVariable), "NOMAD_TOKEN_"+options.Identity
	path := filepath.Join(secrets, "nomad_"+options.Identity+".jwt")
	switch _, err := os.Stat(path); {
	case secrets != "" && !errors.Is(err, fs.ErrNotExist):
		return &identity{path: path}, nil
	case os.Getenv(variable) != "":
		return &identity{variable: variable}, nil
	case secrets == "":
		return nil, fmt.Errorf("no JWT for identity %q: %s is not set, so this is not a Nomad task; run it as one, or give --jwt-file",
			options.Identity, secretsDirVariable)
	}
	return nil, fmt.Errorf("no JWT for identity %q: there is neither %s nor %s; give the task an identity block with name = %[1]q, aud = [%[4]q], ttl = \"1h\" and file = true",
		options.Identity, path, variable, workloadauth.Audience)
}

func (i *identity) read() (redact.Secret, widmgr.Claims, error) {
	var claims widmgr.Claims
	text, err := os.Getenv(i.variable), error(nil)
	if i.path != "" {
		// A pipe is empty the second time, or blocks where no signal can end the wait.
		if info, err := os.Stat(i.path); err == nil && !info.Mode().IsRegular() {
			return redact.Secret{}, claims, fmt.Errorf("%s is not a regular file; save the JWT in one, since it is read again for each login", i.path)
		}
		if text, err = textfile.Read(i.path); err != nil {
			return redact.Secret{}, claims, err
		}
	}
	text = strings.TrimSpace(text)
	claims, ok := widmgr.NewJWT(text).UnverifiedClaims()
	if !ok {
		return redact.Secret{}, claims, fmt.Errorf("%s does not hold a JWT as Nomad signs them, and nothing else", cmp.Or(i.path, i.variable))
	}
	return redact.NewSecret(text), claims, nil
}

// JWT implements [consultoken.JWTSource].
func (i *identity) JWT(context.Context, consultoken.Key) (redact.Secret, error) {
	secret, claims, err := i.read()
	// The token's description would name the wrong allocation, and reap would
	// delete a live token.
	if err == nil && claims.AllocID != i.claims.AllocID {
		return redact.Secret{}, fmt.Errorf("%s is now for allocation %q, not %q; start consulhook again to use it", i.path, claims.AllocID, i.claims.AllocID)
	}
	return secret, err
}

// Expired implements [consultoken.JWTSource]. Only Nomad can renew the JWT.
func (*identity) Expired(consultoken.Key, redact.Secret) {}

func (i *identity) spec(authMethod string) consultoken.Spec {
	name := cmp.Or(i.claims.Service, i.claims.Task, i.claims.Subject)
	spec := consultoken.Spec{
		Key:        consultoken.Key{Cluster: consultoken.DefaultCluster, Service: i.claims.Service != "", Task: i.claims.Task, Workload: name, Name: name},
		AuthMethod: authMethod,
		Stamp:      consultoken.Stamp{AllocID: i.claims.AllocID, JobID: i.claims.JobID, Namespace: i.claims.Namespace},
	}
	// The names in between may hold colons of their own.
	if parts := strings.Split(i.claims.Subject, ":"); len(parts) >= subjectParts {
		spec.Stamp.Region, spec.Identity = parts[0], parts[len(parts)-1]
	}
	// A description with nothing but a name looks like unmodified Nomad's, so
	// reap might delete the token while we run.
	spec.Identity = cmp.Or(spec.Identity, i.variable, filepath.Base(i.path))
	return spec
}
