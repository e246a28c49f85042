package widmgr

import (
	"errors"
	"time"
)

// The field names in this file are Nomad's. They travel as msgpack in the RPC,
// and as JSON to and from a linked client's own types.

const (
	wireTask    = 0
	wireService = 1
)

type wireRequest struct {
	AllocID                        string
	IdentityName                   string
	WorkloadIdentifier             string
	InterpolatedWorkloadIdentifier string
	WorkloadType                   int
}

// wireAnswer is a signed identity or a rejection.
type wireAnswer struct {
	IdentityName                   string
	WorkloadIdentifier             string
	InterpolatedWorkloadIdentifier string
	WorkloadType                   int

	JWT        string
	Expiration time.Time
	Reason     string
}

func wireRequests(req Request) []wireRequest {
	requests := make([]wireRequest, len(req.Handles))
	for i, h := range req.Handles {
		requests[i] = wireRequest{AllocID: req.AllocID, IdentityName: h.Identity, WorkloadIdentifier: h.Workload, WorkloadType: wireTask}
		if h.Kind == KindService {
			requests[i].WorkloadType = wireService
			requests[i].InterpolatedWorkloadIdentifier = h.Name
		}
	}
	return requests
}

func (a wireAnswer) handle() Handle {
	if a.WorkloadType == wireService {
		return Handle{Kind: KindService, Identity: a.IdentityName, Workload: a.WorkloadIdentifier, Name: a.InterpolatedWorkloadIdentifier}
	}
	return Handle{Kind: KindTask, Identity: a.IdentityName, Workload: a.WorkloadIdentifier, Name: a.WorkloadIdentifier}
}

func fromWire(signed, rejected []wireAnswer) ([]Identity, error) {
	identities := make([]Identity, len(signed))
	for i, a := range signed {
		identities[i] = Identity{Handle: a.handle(), JWT: NewJWT(a.JWT), Expiration: a.Expiration}
	}
	rejections := make([]error, len(rejected))
	for i, a := range rejected {
		rejections[i] = &RejectionError{handle: a.handle(), reason: a.Reason}
	}
	return identities, errors.Join(rejections...)
}
