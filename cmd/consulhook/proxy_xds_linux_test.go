package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/consulhook/consulhook/testutil"
)

// xdsClient asks Consul for a proxy's endpoints, as Envoy does. Consul 1.8 speaks
// xDS v2, and later versions speak v3's delta protocol.
type xdsClient struct {
	url, token, nodeID string
	delta              bool
	tls                *tls.Config
}

const (
	grpcInvalidArgument = "3"
	grpcUnavailable     = "14"
	grpcUnauthenticated = "16"
)

func appendField(message []byte, number protowire.Number, value string) []byte {
	return protowire.AppendString(protowire.AppendTag(message, number, protowire.BytesType), value)
}

// request returns one framed DiscoveryRequest or DeltaDiscoveryRequest. With a nonce, it acknowledges that answer.
func (c xdsClient) request(typeURL, nonce string) []byte {
	node := string(appendField(nil, 1, c.nodeID))
	message := appendField(appendField(appendField(nil, 2, node), 4, typeURL), 5, nonce)
	if c.delta {
		message = appendField(appendField(appendField(nil, 1, node), 2, typeURL), 6, nonce)
	}
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
}

// nonceOf reads the field that both kinds of answer have at number 5.
func nonceOf(message []byte) string {
	for len(message) > 0 {
		number, _, length := protowire.ConsumeField(message)
		if length < 0 {
			break
		}
		if number == 5 {
			nonce, _ := protowire.ConsumeString(message[protowire.SizeTag(number):])
			return nonce
		}
		message = message[length:]
	}
	return ""
}

func (c xdsClient) watchEndpoints(ctx context.Context, received func(message []byte)) (status string, err error) {
	if c.delta {
		return c.stream(ctx, "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment", received)
	}
	return c.stream(ctx, "type.googleapis.com/envoy.api.v2.ClusterLoadAssignment", received)
}

// stream runs one stream on a connection of its own, and returns gRPC's status. Like Envoy, it never ends its side.
func (c xdsClient) stream(ctx context.Context, typeURL string, received func(message []byte)) (status string, err error) {
	path := "/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources"
	if c.delta {
		path = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"
	}
	acks, ack := io.Pipe()
	defer ack.Close()
	defer context.AfterFunc(ctx, func() { _ = ack.Close() })()
	body := struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(c.request(typeURL, "")), acks), acks}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+path, body)
	if err != nil {
		return "", err
	}
	request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}, "X-Consul-Token": {c.token}}
	transport := &http.Transport{Protocols: new(http.Protocols), TLSClientConfig: c.tls.Clone(), DisableKeepAlives: true}
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(true)
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	// gRPC accepts a status among the headers only if they end the stream.
	if status := response.Header.Get("Grpc-Status"); status != "" && response.ContentLength == 0 {
		return status, nil
	}
	for prefix := make([]byte, 5); ; {
		if _, err := io.ReadFull(response.Body, prefix); err != nil {
			if status := response.Trailer.Get("Grpc-Status"); status != "" {
				return status, nil
			}
			return "", fmt.Errorf("the stream ended with no status: %w", err)
		}
		message := make([]byte, binary.BigEndian.Uint32(prefix[1:]))
		if _, err := io.ReadFull(response.Body, message); err != nil {
			return "", err
		}
		received(message)
		_, _ = ack.Write(c.request(typeURL, nonceOf(message))) // The next read says why it failed.
	}
}

// envoyStandIn keeps a stream open, and opens another whenever one ends.
type envoyStandIn struct {
	// heard holds every answer, and ends one line for each stream that has ended.
	heard, ends testutil.Buffer
}

func (c xdsClient) keepWatching(t testing.TB) *envoyStandIn {
	envoy, ctx := new(envoyStandIn), t.Context()
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		for ctx.Err() == nil {
			status, err := c.watchEndpoints(ctx, func(message []byte) { _, _ = envoy.heard.Write(message) })
			fmt.Fprintf(&envoy.ends, "status=%s %v\n", status, err)
			time.Sleep(200 * time.Millisecond)
		}
	})
	return envoy
}
