package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"
)

// retireIfAsked deletes the tokens that rotations have replaced, oldest first.
// Without --retire, it only says that they are still valid.
func (r *run) retireIfAsked(ctx context.Context, name, nameInConsul string, old generations) error {
	switch asked := slices.Contains(r.Retire, name); {
	case asked && len(old) == 0:
		r.warn("there is no old token %s to retire; --retire deletes only a token that --rotate has replaced", name)
		return nil
	case !asked:
		for _, token := range old {
			r.warn("the old token %s (accessor ID %s) is still valid; once all its users have the new one, delete it with --retire %[1]s", name, token.AccessorID)
		}
		return nil
	}
	r.warn("services that were registered with the old token %s must be registered again, or their health in the catalog stops changing; "+
		"for a service that Nomad registered, run `consul services deregister -id ID` on its node, and Nomad registers it again", name)
	var steps []step
	for _, token := range old {
		steps = append(steps, stepsFor(r.primary, kindToken, nameInConsul, tokenFields(token), nil, func(client *api.Client, options *api.WriteOptions) error {
			_, err := client.ACL().TokenDelete(token.AccessorID, options)
			return err
		})...)
	}
	return r.take(ctx, steps)
}

// checkManagementRotation refuses a rotation whose new secret could not be saved as the old one is.
func (r *run) checkManagementRotation(saved savedSecret, missing bool) error {
	switch {
	case !slices.Contains(r.Rotate, managementToken):
		return nil
	case missing:
		return fmt.Errorf("--rotate management replaces the token in the secret file, and there is no %s; put the present token's secret there first", r.store.path)
	case saved.encrypted && len(r.Recipients) == 0:
		return errors.New("the secret file is encrypted, so --rotate management needs each --recipient of the new secret")
	}
	return nil
}

// turnOverManagement rotates or retires the management token, if asked.
func (r *run) turnOverManagement(ctx context.Context) error {
	if r.management == nil || !r.setsUpAll() {
		return nil
	}
	var old generations
	for token := r.management; ; {
		accessor, replaces := predecessorOf(token)
		if !replaces {
			break
		}
		var err error
		if token, err = r.findToken(ctx, accessor); err != nil {
			return err
		} else if token == nil {
			break
		}
		old = slices.Insert(old, 0, token)
	}
	if slices.Contains(r.Rotate, managementToken) {
		if err := r.rotateManagement(ctx); err != nil {
			return err
		}
		old = append(old, r.management)
	}
	return r.retireIfAsked(ctx, managementToken, managementToken, old)
}

// rotateManagement makes a token with the rights of the present one. Its accessor
// ID derives from the present one's, so a run that was cut off before it saved the
// secret does not lose track of the new token: the next run finds it.
func (r *run) rotateManagement(ctx context.Context) error {
	present := r.management
	want := api.ACLToken{
		AccessorID: accessorOf(successorDescription(present.AccessorID)), Description: successorDescription(present.AccessorID),
		Policies: present.Policies, Roles: present.Roles, Local: present.Local,
	}
	if present.Local && r.primary != "" {
		return errors.New("the management token is local to this secondary datacenter, so it cannot be rotated; use a global one")
	}
	have, err := r.findToken(ctx, want.AccessorID)
	if err != nil {
		return err
	}
	secret, err := r.ensureToken(ctx, managementToken, have, want)
	if err != nil {
		return err
	}
	r.Outputs["management_accessor_id"] = want.AccessorID
	change := Change{Action: Update, Kind: kindSecretFile, Name: r.store.path, Detail: "it holds the new token: back it up"}
	return r.apply(change, func() error {
		// The old secret is overwritten only by one that is seen to work here.
		err := r.await(ctx, "Consul to replicate the token", unknownToken, func() error {
			_, err := r.asManagement(ctx, secret)
			return err
		})
		if err != nil {
			return err
		}
		return r.store.write(r.store.path, secret)
	})
}

// predecessorOf returns the accessor ID of the token that a rotation replaced with
// this one. Anyone may edit a description, so the token's own ID must confirm it.
func predecessorOf(token *api.ACLToken) (accessor string, replaces bool) {
	accessor, replaces = strings.CutPrefix(token.Description, successorDescription(""))
	return accessor, replaces && token.AccessorID == accessorOf(token.Description)
}
