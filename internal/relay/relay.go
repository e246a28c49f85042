// Package relay is the network side of `consulhook proxy`. It listens, passes
// HTTP and gRPC on to Consul, bounds what callers can hold, and stops without
// losing a request. What happens to tokens is up to the [Rules] that it serves.
package relay

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/consul/api"
	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/internal/reload"
)

const (
	// warnEvery keeps a fault that lasts from filling the log.
	warnEvery = time.Minute
	// quietLimit ends a connection on which no request comes. It outlasts the 90 s
	// for which Nomad keeps an idle one, so Nomad never writes to one that is closing.
	quietLimit     = 100 * time.Second
	maxHeaderBytes = 32 << 10
)

// Options configure a [Relay]. All but TLS and GRPC are required.
type Options struct {
	// Listen is host:port.
	Listen string
	// TLS makes the relay serve HTTPS. With a CA, it also demands a client certificate.
	TLS    reload.TLSFiles
	GRPC   GRPCOptions
	Consul *api.Config
	// Files keeps the certificates and the node's token current.
	Files *reload.Watcher
	// LoginBudget is how long the rules may take over a login.
	LoginBudget time.Duration
	Logger      hclog.Logger
}

// Rules decide what happens to tokens.
type Rules interface {
	// Handler answers HTTP requests.
	http.Handler
	// Transport applies the rules to a request, and sends it on through next.
	Transport(next http.RoundTripper) http.RoundTripper
}

// Relay stands between callers and one Consul agent.
type Relay struct {
	*upstream
	*health
	options  Options
	listener net.Listener
	// grpc is nil without an address to listen on.
	grpc *grpcRelay
}

// Open takes the sockets from systemd, or else binds them. It does not need Consul to be up.
func Open(options Options) (_ *Relay, err error) {
	r := &Relay{options: options}
	consul, err := options.Files.Consul(options.Consul)
	if err != nil {
		return nil, err
	}
	r.upstream = newUpstream(consul, options.Logger)
	if r.health, err = newHealth(r.upstream, options.Files); err != nil {
		return nil, err
	}
	if err := r.refuseUnsafe(options.TLS); err != nil {
		return nil, err
	}
	serving, err := options.Files.TLS("listen", options.TLS)
	if err != nil {
		return nil, fmt.Errorf("loading --tls-cert, --tls-key and --tls-client-ca: %w", err)
	}
	var config *tls.Config
	if options.TLS.Cert != "" {
		config = serving.Server(tls.RequireAndVerifyClientCert, "http/1.1")
	}
	if r.listener, r.traffic.portStaysOpen, err = listen("--listen", options.Listen, config, r.agent); err != nil {
		return nil, err
	}
	if options.GRPC.Listen != "" {
		if r.grpc, err = openGRPC(options, serving, r.upstream); err != nil {
			r.Close()
			return nil, err
		}
	}
	if len(systemdSockets()) > 0 && !r.traffic.portStaysOpen {
		options.Logger.Warn("no socket from systemd has the address of --listen, so a restart will close the port; change ListenStream in the socket unit", "listen", options.Listen)
	}
	return r, nil
}

// GRPCAddress returns where the relay takes gRPC, or "" if it does not.
func (r *Relay) GRPCAddress() string {
	if r.grpc == nil {
		return ""
	}
	return r.grpc.listener.Addr().String()
}

// Serve answers requests until ctx ends, and then finishes those that are under way.
func (r *Relay) Serve(ctx context.Context, rules Rules) error {
	var running sync.WaitGroup
	defer running.Wait()
	checking, stopChecking := context.WithCancel(context.WithoutCancel(ctx))
	defer stopChecking()
	running.Go(func() { r.health.run(checking) })

	log, failed := r.options.Logger, make(chan error, 2)
	if r.grpc != nil {
		// Streams never finish, so they are cut. That comes last, when the next proxy is about to start.
		server := r.grpc.server(rules)
		defer server.Close()
		running.Go(func() { failed <- server.Serve(r.grpc.listener) })
		log.Info("listening for gRPC", "address", r.GRPCAddress(), "consul", r.grpc.agent.String())
	}
	server := newServer(log)
	r.traffic.attach(server, func(next http.Handler) http.Handler {
		return limitBodies(r.fromNode, next)
	}, limitWait(r.fromNode, rules))
	defer server.Close()
	running.Go(func() { failed <- server.Serve(r.listener) })
	log.Info("listening for Nomad", "address", r.listener.Addr().String(), "consul", r.agent.String(), "socket_from_systemd", r.traffic.portStaysOpen)
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	log.Info("stopping; the tokens are kept for the next start")
	r.traffic.drain(server, r.listener, r.options.LoginBudget)
	return nil
}

// Close releases the addresses, if Serve has not.
func (r *Relay) Close() {
	_ = r.listener.Close()
	if r.grpc != nil {
		_ = r.grpc.listener.Close()
	}
}

func newServer(log hclog.Logger) *http.Server {
	return &http.Server{
		ReadHeaderTimeout: quietLimit, IdleTimeout: quietLimit, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
}
