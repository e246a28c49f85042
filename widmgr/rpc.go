package widmgr

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"strings"

	"github.com/hashicorp/go-msgpack/v2/codec"
	msgpackrpc "github.com/hashicorp/net-rpc-msgpackrpc/v2"
)

// The first byte on a connection selects the protocol.
const (
	protocolRPC = 0x01
	protocolTLS = 0x04
)

// RPCSigner asks a Nomad server to sign, over the RPC that Nomad's clients use.
// That RPC is internal to Nomad and may change between releases.
type RPCSigner struct {
	// Address is the server's RPC address, as host:port.
	Address string
	// Region is the allocation's region.
	Region string
	// Credential returns the node's secret. It is called for each batch.
	Credential func() (string, error)
	// TLS holds the CA and the node's client certificate; nil means no TLS. The
	// server name defaults to server.<region>.nomad.
	TLS *tls.Config
}

type signArgs struct {
	Identities    []wireRequest
	Region        string
	AuthToken     string
	AllowStale    bool
	MinQueryIndex uint64
}

type signReply struct {
	SignedIdentities []wireAnswer
	Rejections       []wireAnswer
}

// Sign implements [Signer], with one connection for each call.
func (s *RPCSigner) Sign(ctx context.Context, req Request) ([]Identity, error) {
	credential, err := s.Credential()
	if err != nil {
		return nil, fmt.Errorf("%w: reading the node's secret: %w", ErrRefused, err)
	}
	var reply signReply
	err = s.call(ctx, &signArgs{
		Identities:    wireRequests(req),
		Region:        s.Region,
		AuthToken:     credential,
		AllowStale:    true,
		MinQueryIndex: req.MinIndex,
	}, &reply)

	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, answered := errors.AsType[rpc.ServerError](err)
	switch {
	case err == nil:
		return fromWire(reply.SignedIdentities, reply.Rejections)
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case untrusted:
		return nil, fmt.Errorf("%w: Nomad's RPC port %s: %w", ErrRefused, s.Address, err)
	case !answered:
		err = fmt.Errorf("%w; check that this is a server's RPC port, and that both sides agree on TLS", err)
	}
	return nil, signingError(fmt.Errorf("%s: %w", s.Address, err))
}

// signingError sorts Nomad's errors, which reach a client only as text.
func signingError(err error) error {
	if text := err.Error(); strings.Contains(text, "Permission denied") || strings.Contains(text, "rejected") {
		return fmt.Errorf("%w by Nomad: %w", ErrRefused, err)
	}
	return fmt.Errorf("asking Nomad to sign: %w", err)
}

func (s *RPCSigner) call(ctx context.Context, args *signArgs, reply *signReply) error {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", s.Address)
	if err != nil {
		return err
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()

	conn := socket
	if s.TLS != nil {
		if _, err := socket.Write([]byte{protocolTLS}); err != nil {
			return err
		}
		config := s.TLS.Clone()
		config.ServerName = cmp.Or(config.ServerName, "server."+s.Region+".nomad")
		conn = tls.Client(socket, config)
	}
	if _, err := conn.Write([]byte{protocolRPC}); err != nil {
		return err
	}
	handle := &codec.MsgpackHandle{}
	handle.RawToString = true
	handle.TimeNotBuiltin = true
	return msgpackrpc.CallWithCodec(msgpackrpc.NewCodecFromHandle(true, true, conn, handle), "Alloc.SignIdentities", args, reply)
}
