package widmgr

import (
	"context"
	"encoding/json"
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

func (sign nomadSigner[R, S]) Sign(ctx context.Context, req Request) ([]Identity, error) {
	requests, err := convert[[]*R](wireRequests(req))
	if err != nil {
		return nil, err
	}
	var replies []*S
	finished := make(chan error, 1)
	go func() {
		var err error
		replies, err = sign(req.MinIndex, requests)
		finished <- err
	}()
	select {
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for Nomad to sign: %w", context.Cause(ctx))
	case err = <-finished:
	}
	if err != nil {
		return nil, signingError(err)
	}
	signed, err := convert[[]wireAnswer](replies)
	if err != nil {
		return nil, err
	}
	return fromWire(signed, nil)
}

// signingError sorts Nomad's errors, which reach a client only as text.
func signingError(err error) error {
	if text := err.Error(); strings.Contains(text, "Permission denied") || strings.Contains(text, "rejected") {
		return fmt.Errorf("%w by Nomad: %w", ErrRefused, err)
	}
	return fmt.Errorf("asking Nomad to sign: %w", err)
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
