package main

import (
	"net"
	"os"
	"strings"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/hooks"
	"github.com/consulhook/consulhook/internal/nomad"
)

const rpcTLSFlag = "nomad-rpc-tls"

// nodeFlags are those of the commands that run the hook beside a Nomad client.
type nodeFlags struct {
	nomad.LocalOptions
	serviceAuthMethod, taskAuthMethod string
	checkEvery                        time.Duration
}

func (f *nodeFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.DataDir, "nomad-data-dir", "", "the Nomad client's data `folder`, which holds the node's secret (required)")
	flags.StringVar(&f.StateDir, "nomad-state-dir", "", "the `folder` in Nomad's client.state_dir, if that is set")
	flags.StringVar(&f.AllocDir, "nomad-alloc-dir", "", "the `folder` in Nomad's client.alloc_dir, if that is set")
	flags.StringVar(&f.RPC, "nomad-rpc", "", "a Nomad server's RPC `host:port` (default: the leader's)")
	flags.BoolVar(&f.RPCTLS, rpcTLSFlag, false, "use mTLS for the RPC (default: when --nomad-rpc-cert or NOMAD_CLIENT_CERT is set)")
	flags.StringVar(&f.RPCCert, "nomad-rpc-cert", "", "the Nomad client's own certificate `file`, for the RPC (default: NOMAD_CLIENT_CERT)")
	flags.StringVar(&f.RPCKey, "nomad-rpc-key", "", "the key `file` of --nomad-rpc-cert")
	flags.DurationVar(&f.checkEvery, "check-every", consultoken.DefaultCheckEvery, "how often to check that the tokens still exist")
	flags.StringVar(&f.serviceAuthMethod, "service-auth-method", hooks.DefaultAuthMethod, "the auth `method` for services")
	flags.StringVar(&f.taskAuthMethod, "task-auth-method", hooks.DefaultAuthMethod, "the auth `method` for tasks")
}

// localNomad checks the flags, and returns the Nomad client that they describe.
func (f *nodeFlags) localNomad(cmd *cobra.Command) (*nomad.Local, error) {
	switch {
	case f.checkEvery <= 0:
		return nil, usageError("--check-every must be more than 0")
	case !isAddress(f.RPC):
		return nil, usageError("--nomad-rpc takes host:port, such as 10.0.0.5:4647")
	case (f.RPCCert == "") != (f.RPCKey == ""):
		return nil, usageError("--nomad-rpc-cert and --nomad-rpc-key go together")
	}
	if !cmd.Flag(rpcTLSFlag).Changed {
		f.RPCTLS = f.RPCCert != "" || os.Getenv("NOMAD_CLIENT_CERT") != ""
	}
	return nomad.NewLocal(nomadapi.DefaultConfig(), f.LocalOptions)
}

func (f *nodeFlags) cluster() hooks.Cluster {
	config := consulapi.DefaultConfig()
	// A token that was read from a file often ends in a newline.
	config.Token = strings.TrimSpace(config.Token)
	return hooks.Cluster{Config: config, ServiceAuthMethod: f.serviceAuthMethod, TaskAuthMethod: f.taskAuthMethod}
}

// isAddress reports whether a flag's value is host:port, or not given.
func isAddress(value string) bool {
	_, _, err := net.SplitHostPort(value)
	return value == "" || err == nil
}
