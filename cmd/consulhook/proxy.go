package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	consulapi "github.com/hashicorp/consul/api"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nodestatus"
	"github.com/consulhook/consulhook/internal/proxy"
	"github.com/consulhook/consulhook/internal/relay"
	"github.com/consulhook/consulhook/internal/reload"
)

type proxyFlags struct {
	proxy.Options
	relay       relay.Options
	node        nodeFlags
	metricsAddr string
	register    bool
}

func newProxyCommand() *cobra.Command {
	var f proxyFlags
	cmd := &cobra.Command{
		Use:   "proxy --listen HOST:PORT --nomad-data-dir DIR --state-dir DIR",
		Short: "Manage the Consul tokens of an unmodified Nomad client",
		Long: `Run a proxy between a Nomad client and its Consul agent. It retries Nomad's
logins, replaces tokens that expire, keeps each service registered with a live
token of its own, and removes an allocation's services and tokens when it ends. It
forwards every other request, and swaps an expired secret for its replacement.

Run it on each client node, and put these lines in Nomad's consul block:

  address = "127.0.0.1:8510"   # as in --listen
  timeout = "2m"

The CONSUL_* variables name the real Consul agent and hold the token from Nomad's
consul block. The NOMAD_* variables name the local Nomad agent. The proxy needs no
Nomad token.

It reads its certificates and CONSUL_HTTP_TOKEN_FILE again when they change, and on
SIGHUP. On SIGTERM it finishes the requests under way, and keeps the tokens. It
serves on a socket from systemd that has the address of a listen flag; a restart
then closes no port.`,
		Example: `  consulhook proxy --listen 127.0.0.1:8510 --nomad-data-dir /opt/nomad/data \
      --state-dir /var/lib/consulhook --metrics-addr 127.0.0.1:9465`,
		Args: cobra.NoArgs,
		RunE: action(f.run),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.relay.Listen, "listen", "", "the `host:port` that Nomad's consul block points at (required)")
	flags.StringVar(&f.relay.GRPC.Listen, "grpc-listen", "", "pass gRPC from this `host:port` on to CONSUL_GRPC_ADDR, for sidecars and gateways; Nomad's grpc_address points here")
	flags.BoolVar(&f.relay.GRPC.PlainText, "grpc-plaintext", false, "serve --grpc-listen without TLS, even with --tls-cert")
	flags.StringVar(&f.StateDir, "state-dir", "", "the `folder` for the ledger, which holds the tokens across restarts (required)")
	flags.BoolVar(&f.SwapDeleted, "swap-deleted", false, "let the secret of a deleted token go on working through the proxy, as an expired one does")
	flags.DurationVar(&f.Budget, "retry-for", consultoken.DefaultBudget, "how long to retry a login; Nomad's consul timeout must be longer")
	flags.StringVar(&f.metricsAddr, "metrics-addr", "", "serve /metrics and /health on this `host:port`")
	flags.BoolVar(&f.register, "register", true, "register the proxy in Consul as the service "+fleet.Service+", for status --all; turn off with --register=false")
	flags.StringVar(&f.relay.TLS.Cert, "tls-cert", "", "serve HTTPS with the certificate in this `file`")
	flags.StringVar(&f.relay.TLS.Key, "tls-key", "", "the key `file` of --tls-cert")
	flags.StringVar(&f.relay.TLS.CA, "tls-client-ca", "", "accept only callers with a certificate from the CA in this `file`")
	f.node.register(flags)
	return cmd
}

func (f *proxyFlags) check() error {
	switch {
	case f.relay.Listen == "" || f.node.DataDir == "" || f.StateDir == "":
		return usageError("--listen, --nomad-data-dir and --state-dir are required")
	case !isAddress(f.relay.Listen):
		return usageError("--listen takes host:port, such as 127.0.0.1:8510")
	case !isAddress(f.relay.GRPC.Listen):
		return usageError("--grpc-listen takes host:port, such as 127.0.0.1:8512")
	case !isAddress(f.metricsAddr):
		return badMetricsAddr
	case (f.relay.TLS.Cert == "") != (f.relay.TLS.Key == ""):
		return usageError("--tls-cert and --tls-key go together")
	case f.relay.TLS.CA != "" && f.relay.TLS.Cert == "":
		return usageError("--tls-client-ca needs --tls-cert and --tls-key")
	case f.Budget <= 0 || f.Budget > consultoken.MaxBudget:
		return usageError(fmt.Sprintf("--retry-for must be more than 0, and at most %s", consultoken.MaxBudget))
	}
	return nil
}

func (f *proxyFlags) run(cmd *cobra.Command, _ []string) (err error) {
	if err := f.check(); err != nil {
		return err
	}
	f.Logger, f.relay.Files = newLogger(cmd), new(reload.Watcher)
	defer f.relay.Files.Start(f.Logger)()
	f.node.Files = f.relay.Files
	if f.Nomad, err = f.node.localNomad(cmd); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	outliveReaders()
	useOneCore()
	f.Consul, f.CheckEvery = f.node.cluster(), f.node.checkEvery
	f.relay.Consul, f.relay.LoginBudget, f.relay.Logger = f.Consul.Config, f.Budget, f.Logger
	f.relay.GRPC.Consul = os.Getenv(consulapi.GRPCAddrEnvName)
	f.relay.GRPC.CA, f.relay.GRPC.CAFolder = os.Getenv(consulapi.GRPCCAFileEnvName), os.Getenv(consulapi.GRPCCAPathEnvName)
	r, err := relay.Open(f.relay)
	if err != nil {
		return err
	}
	defer r.Close()
	defer relay.TurnAwayUnused()()
	f.Upstream, f.Problems, f.Version = r, r.Problems, programVersion()
	f.Consul.Config, f.Collectors, f.GRPCAddress = r.ConsulConfig(), r.Collectors(), r.GRPCAddress()
	p, err := proxy.Open(f.Options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	if stopStatus, err := nodestatus.Serve(f.StateDir, p.Report); err != nil {
		f.Logger.Warn("`consulhook status` cannot ask this proxy, and will read its ledger", "error", err)
	} else {
		defer stopStatus()
	}
	metricsAddr, stopMetrics, err := serveMetrics(f.metricsAddr, p.Metrics(), f.Logger)
	if err != nil {
		return err
	}
	defer stopMetrics()
	if f.register {
		stopReporting, err := fleet.Register(ctx, fleet.Proxy{
			Consul: f.Consul.Config, Token: r.NodeToken, NodeID: f.Nomad.NodeID, Problems: p.Problems, Used: p.Used, Version: f.Version,
			Address: f.relay.Listen, GRPCAddress: f.GRPCAddress, MetricsAddress: metricsAddr, Logger: f.Logger,
		})
		if err != nil {
			return err
		}
		defer stopReporting()
	}
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		return fmt.Errorf("telling systemd that the proxy is ready: %w", err)
	}
	return r.Serve(ctx, p)
}
