package relay

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/internal/reload"
)

// GRPCOptions say how gRPC is passed on.
type GRPCOptions struct {
	// Listen is host:port, or empty for no gRPC. It serves TLS if the HTTP listener does, unless PlainText is set.
	Listen    string
	PlainText bool
	// Consul is host:port, or a URL with the scheme http, https or unix. The default is
	// the usual port on the HTTP API's host: 8503 with TLS if that API has TLS, or else 8502.
	Consul string
	// CA and CAFolder default to those of the HTTP API.
	CA, CAFolder string
}

// grpcRelay passes on streams without reading their messages. To the rules, a stream
// is an HTTP request, and its x-consul-token metadata is the usual header.
type grpcRelay struct {
	listener net.Listener
	agent    agent
	// certified shows Consul the proxy's client certificate, and anonymous does not.
	certified, anonymous http.RoundTripper
	log                  hclog.Logger
}

func openGRPC(options Options, serving *reload.TLS, api *upstream) (_ *grpcRelay, err error) {
	g := &grpcRelay{log: options.Logger}
	if g.agent, err = grpcAgent(options.GRPC.Consul, api.agent); err != nil {
		return nil, err
	}
	g.agent.variable = "CONSUL_GRPC_ADDR"
	authorities := api.consul.TLS
	if options.GRPC.CA != "" || options.GRPC.CAFolder != "" {
		if authorities, err = options.Files.TLS("consul-grpc", reload.TLSFiles{CA: options.GRPC.CA, CAFolder: options.GRPC.CAFolder}); err != nil {
			return nil, fmt.Errorf("loading CONSUL_GRPC_CACERT or CONSUL_GRPC_CAPATH: %w", err)
		}
	}
	settings := api.consul.Template().TLSClientConfig
	anonymous := func() *tls.Config {
		config := authorities.Client()
		config.Certificates, config.NextProtos = nil, []string{"h2"}
		config.ServerName, config.InsecureSkipVerify = settings.ServerName, settings.InsecureSkipVerify
		return config
	}
	g.anonymous = grpcTransport(g.agent, anonymous)
	g.certified = grpcTransport(g.agent, func() *tls.Config {
		config := anonymous()
		config.Certificates = api.consul.TLS.Client().Certificates
		return config
	})

	var config *tls.Config
	if options.TLS.Cert != "" && !options.GRPC.PlainText {
		// Envoy has no client certificate, so it is for Consul to demand one.
		config = serving.Server(tls.VerifyClientCertIfGiven, "h2")
	}
	if g.listener, _, err = listen("--grpc-listen", options.GRPC.Listen, config, g.agent); err != nil {
		return nil, err
	}
	g.listener = opaqueListener{g.listener}
	return g, nil
}

func grpcAgent(address string, api agent) (agent, error) {
	if address == "" {
		port := map[string]string{"http": "8502", "https": "8503"}[api.url.Scheme]
		return agent{url: &url.URL{Scheme: api.url.Scheme, Host: net.JoinHostPort(cmp.Or(api.url.Hostname(), "localhost"), port)}}, nil
	}
	scheme, rest, found := strings.Cut(address, "://")
	if !found {
		scheme, rest = "http", address
	}
	if scheme == "unix" && rest != "" {
		return agent{url: &url.URL{Scheme: "http", Host: "localhost"}, socket: rest}, nil
	}
	parsed, err := url.Parse(scheme + "://" + strings.TrimSuffix(rest, "/"))
	if err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Port() == "" || parsed.Path != "" || parsed.User != nil {
		return agent{}, errors.New("CONSUL_GRPC_ADDR must be host:port, https://host:port or unix://path, such as 127.0.0.1:8502")
	}
	return agent{url: parsed}, nil
}

// priorKnowledge is HTTP/2 without negotiation. gRPC's peers need not negotiate it in
// the TLS handshake, and Consul 1.8 does not. So on both sides, net/http is kept unaware of TLS.
func priorKnowledge() *http.Protocols {
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	return protocols
}

// opaqueConn hides from net/http that a connection has TLS.
type opaqueConn struct{ net.Conn }

type opaqueListener struct{ net.Listener }

func (l opaqueListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return opaqueConn{conn}, err
}

// grpcTransport takes requests with the scheme http. It calls settings for each new connection that needs TLS.
func grpcTransport(to agent, settings func() *tls.Config) http.RoundTripper {
	dialer := &net.Dialer{Timeout: stockTimeout}
	return &http.Transport{
		Protocols: priorKnowledge(), HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: streamWindow},
		IdleConnTimeout: quietLimit, DisableCompression: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			switch {
			case to.socket != "":
				return dialer.DialContext(ctx, "unix", to.socket)
			case to.url.Scheme == "https":
				return (&tls.Dialer{NetDialer: dialer, Config: settings()}).DialContext(ctx, network, address)
			}
			return dialer.DialContext(ctx, network, address)
		},
	}
}

func (g *grpcRelay) server(rules Rules) *http.Server {
	// Each stream holds its buffer for as long as its sidecar runs.
	const bufferSize = 4 << 10
	certified := reverseProxy(g.agent, "http", rules.Transport(g.certified), bufferSize, g.log, failStream)
	anonymous := reverseProxy(g.agent, "http", rules.Transport(g.anonymous), bufferSize, g.log, failStream)
	server := newServer(g.log)
	server.Protocols = priorKnowledge()
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn.(opaqueConn).Conn)
	}
	server.HTTP2 = &http.HTTP2Config{MaxReadFrameSize: 16 << 10, MaxReceiveBufferPerConnection: streamWindow, MaxReceiveBufferPerStream: streamWindow / 4}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		secure, _ := r.Context().Value(connKey{}).(*tls.Conn)
		switch {
		// The rules must never take a request on this port for a call of the HTTP API.
		case r.Method != http.MethodPost || !strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") || strings.HasPrefix(r.URL.Path, "/v1/"):
			http.Error(w, "consulhook: this port takes only gRPC", http.StatusUnsupportedMediaType)
		// The proxy's certificate stands only for a caller that has one of its own.
		case secure != nil && len(secure.ConnectionState().VerifiedChains) > 0:
			certified.ServeHTTP(w, r)
		default:
			anonymous.ServeHTTP(w, r)
		}
	})
	return server
}

// failStream answers with gRPC's status Unavailable, after which Envoy tries again.
func failStream(w http.ResponseWriter, message string, _ bool) {
	w.Header().Set("Content-Type", "application/grpc")
	w.Header().Set("Grpc-Status", "14")
	w.Header().Set("Grpc-Message", strings.ReplaceAll(url.PathEscape(message), "%20", " "))
}
