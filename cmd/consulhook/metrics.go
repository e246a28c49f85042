package main

import (
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"
)

const badMetricsAddr usageError = "--metrics-addr must be host:port, such as 127.0.0.1:9464"

// serveMetrics serves in the background until stop is called, and returns the address
// that it has bound. With no address it does nothing.
func serveMetrics(address string, handler http.Handler, log hclog.Logger) (bound string, stop func(), err error) {
	if address == "" {
		return "", func() {}, nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return "", nil, fmt.Errorf("serving --metrics-addr: %w", err)
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }()
	log.Info("serving /metrics and /health", "address", listener.Addr().String())
	return listener.Addr().String(), func() { _ = server.Close() }, nil
}
