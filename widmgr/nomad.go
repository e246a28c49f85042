package widmgr

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

// NomadSigner adapts the SignIdentities method of a Nomad client's own signer.
// R and S are Nomad's request and reply types; both are inferred.
//
// That method takes no context. A cancelled Sign returns at once, and the call
// ends when Nomad's RPC does.
func NomadSigner[R, S any](sign func(minIndex uint64, requests []*R) ([]*S, error)) Signer {
	return nomadSigner[R, S](sign)
}

type nomadSigner[R, S any] func(uint64, []*R) ([]*S, error)

// Sign halves a batch that was rejected, since one rejection fails all of Nomad's batch.
func (sign nomadSigner[R, S]) Sign(ctx context.Context, req Request) ([]Identity, error) {
	var identities []Identity
	var failures []error
	for batches := [][]Handle{req.Handles}; len(batches) > 0; {
		req.Handles, batches = batches[0], batches[1:]
		signed, err := sign.once(ctx, req)
		switch half := len(req.Handles) / 2; {
		case err == nil:
			identities = append(identities, signed...)
		case len(req.Handles) == 0 || !strings.Contains(err.Error(), "rejected"):
			return identities, errors.Join(append(failures, err)...)
		case half == 0:
			failures = append(failures, &RejectionError{handle: req.Handles[0], reason: err.Error()})
		default:
			batches = append(batches, req.Handles[:half], req.Handles[half:])
		}
	}
	return identities, errors.Join(failures...)
}

func (sign nomadSigner[R, S]) once(ctx context.Context, req Request) ([]Identity, error) {
	requests, err := convert[[]*R](wireRequests(req))
	if err != nil {
		return nil, err
	}
	var replies []*S
	finished := make(chan error, 1)
	go func() {
		var err error
		// Nomad's signer subtracts 1 itself.
		replies, err = sign(req.MinIndex+1, requests)
		finished <- err
	}()
	select {
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for Nomad to sign: %w", context.Cause(ctx))
	case err = <-finished:
	}
	if err != nil {
		// Even "Permission denied" may be temporary: a client gets it just
		// after a restart.
		return nil, fmt.Errorf("asking Nomad to sign: %w", err)
	}
	signed, err := convert[[]wireAnswer](replies)
	if err != nil {
		return nil, err
	}
	return fromWire(signed, nil)
}

func convert[T any](from any) (to T, err error) {
	encoded, err := json.Marshal(from)
	if err == nil {
		err = json.Unmarshal(encoded, &to)
	}
	if err != nil {
		err = fmt.Errorf("%w: %T does not convert to %T: %w", ErrRefused, from, to, err)
	}
	return to, err
}
