package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/bootstrap"
	"github.com/consulhook/consulhook/internal/consul/workloadauth"
)

type bootstrapFlags struct {
	bootstrap.Options
	tokenTTL      time.Duration
	metricsFile   string
	check, asJSON bool
}

func newBootstrapCommand() *cobra.Command {
	var f bootstrapFlags
	cmd := &cobra.Command{
		Use:   "bootstrap --secret-file FILE --out-dir DIR [--jwks-url URL | --copy-keys]",
		Short: "Bootstrap Consul's ACLs and set up workload identity",
		Long: `Bootstrap Consul's ACLs, keep the management secret in a file, and write the
tokens and the settings that Nomad needs to start. Once Nomad runs, add
--jwks-url or --copy-keys to set up the auth method, its binding rules and a role
for each Nomad namespace.

It is safe to run again at any time: it finishes an interrupted run, repairs what
it made, and leaves the rest alone. On a cluster that is already bootstrapped, it
uses the token in --secret-file or CONSUL_HTTP_TOKEN. No secret is ever printed.
If a running workload would lose access, it lists them and changes nothing.`,
		Example: `  consulhook bootstrap --secret-file consul.secret --out-dir out --agent node1 --agent node2
  consulhook bootstrap --secret-file consul.secret --out-dir out \
    --jwks-url https://nomad.example.com:4646/.well-known/jwks.json --jwks-ca-file nomad-ca.pem
  consulhook bootstrap --secret-file consul.secret --out-dir out --copy-keys --check
  consulhook bootstrap --secret-file consul.secret --out-dir out --rotate nomad-client
  consulhook bootstrap --only auth-methods --job-keys default/shop --token-ttl 1h
  consulhook bootstrap --only reap-policy
  consulhook bootstrap --secret-file consul.age --out-dir out \
    --recipient "$(cat ~/.ssh/id_ed25519.pub)" --identity ~/.ssh/id_ed25519`,
		Args: cobra.NoArgs,
		RunE: action(f.run),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.SecretFile, "secret-file", "", "keep the management secret in this `file` (required, except with --only)")
	flags.StringArrayVar(&f.Recipients, "recipient", nil, "encrypt the secret file to this age or SSH public `key` (repeatable)")
	flags.StringVar(&f.IdentityFile, "identity", "", "open an encrypted secret file with the private key in this `file`")
	flags.StringVar(&f.OutDir, "out-dir", "", "write the token files and Nomad's settings in this `folder` (required, except with --only)")
	flags.StringSliceVar(&f.Agents, "agent", nil, "make a token for the Consul agent with this `node` name (repeatable, or with commas)")
	flags.StringSliceVar(&f.Only, "only", nil, "set up only this `part`, and make no token: auth-methods, keys or reap-policy (repeatable, or with commas)")
	flags.StringSliceVar(&f.Rotate, "rotate", nil, "replace this `token`, and keep the old one valid until --retire: management, nomad-client, nomad-server or agent-NODE (repeatable)")
	flags.StringSliceVar(&f.Retire, "retire", nil, "delete the old `token` that --rotate has replaced (repeatable)")
	flags.StringVar(&f.ProxyListen, "proxy-listen", "", "write proxy.env and node.token, and send Nomad's clients through a proxy at this `host:port`, with gRPC two ports above")
	flags.StringVar(&f.ProxyCertFile, "proxy-tls-cert", "", "the `file` on each node with the certificate that the proxy serves (default: CONSUL_CLIENT_CERT)")
	flags.StringVar(&f.ProxyKeyFile, "proxy-tls-key", "", "the `file` on each node with that certificate's key (default: CONSUL_CLIENT_KEY)")
	flags.StringVar(&f.AuthMethod, "auth-method", string(workloadauth.DefaultNomad), "the `name` of the auth method; each Nomad that shares this Consul needs its own")
	flags.StringVar(&f.JWKSURL, "jwks-url", "", "trust the Nomad whose keys Consul's servers find at this `URL`")
	flags.StringVar(&f.JWKSCAFile, "jwks-ca-file", "", "PEM `file` with the CA of --jwks-url")
	flags.BoolVar(&f.CopyKeys, "copy-keys", false, "trust the Nomad at NOMAD_ADDR by storing every region's keys in Consul; repeat it at least daily")
	flags.StringVar(&f.metricsFile, "metrics-file", "", "keep the time when --copy-keys last succeeded, or else 0, in this `file`, for node_exporter's textfile collector")
	flags.BoolVar(&f.ReplaceTrust, "replace-trust", false, "allow a change that drops keys which the auth method trusts now")
	flags.StringSliceVar(&f.Namespaces, "nomad-namespace", nil, "make a role for this `namespace` (repeatable, or with commas; default: all that Nomad lists)")
	flags.Func("kv-prefix", "let a namespace's tasks also read the keys under a prefix, as `namespace=prefix` (repeatable); it lasts until --drop-kv-prefix", addKVPrefix(&f.KVPrefixes))
	flags.Func("drop-kv-prefix", "take a prefix from a namespace's tasks, even their own \"NAMESPACE/\", as `namespace=prefix` (repeatable)", addKVPrefix(&f.DropKVPrefixes))
	flags.StringArrayVar(&f.JobKeys, "job-keys", nil, "let the tasks of this `namespace/job` and of its children read jobs/NAMESPACE/JOB/ (repeatable); it lasts until --drop-job-keys")
	flags.StringArrayVar(&f.DropJobKeys, "drop-job-keys", nil, "undo --job-keys for this `namespace/job` (repeatable)")
	flags.BoolVar(&f.ConfineServices, "confine-services", false, "let each namespace register only service names that begin with \"NAMESPACE-\"; it lasts until --confine-services=false")
	flags.StringToStringVar(&f.ServicePrefixes, "service-prefix", nil, "give a namespace another prefix, as `namespace=prefix` (repeatable; implies --confine-services)")
	flags.DurationVar(&f.tokenTTL, "token-ttl", 0, "let workloads' tokens expire after this `duration`, which needs the proxy on every client; it lasts until --token-ttl 0")
	flags.DurationVar(&f.ExecTokenTTL, "exec-token-ttl", 0, "also set up the auth method NAME-exec, such as "+workloadauth.ExecMethod+", whose tokens expire after this `duration`")
	flags.BoolVar(&f.AllowLoss, "allow-loss", false, "go on even if running workloads or agents would lose access, or that cannot be checked")
	flags.DurationVar(&f.Wait, "wait", time.Minute, "wait this `duration` for a Consul or Nomad that is not ready")
	flags.BoolVar(&f.DryRun, "dry-run", false, "show what would change, with old and new values, and write nothing")
	flags.BoolVar(&f.check, "check", false, "like --dry-run, but exit with 1 if anything would change")
	flags.BoolVar(&f.asJSON, "json", false, "print accessor IDs, names and paths as one flat JSON object, and the changes to stderr")
	return cmd
}

func addKVPrefix(to *map[string][]string) func(string) error {
	*to = map[string][]string{}
	return func(value string) error {
		namespace, prefix, found := strings.Cut(value, "=")
		if !found || namespace == "" {
			return errors.New("give it as namespace=prefix, such as prod=shared/")
		}
		(*to)[namespace] = append((*to)[namespace], prefix)
		return nil
	}
}

func (f *bootstrapFlags) run(cmd *cobra.Command, _ []string) error {
	f.Consul, f.ConsulGRPC, f.Logger = api.DefaultConfig(), os.Getenv(api.GRPCAddrEnvName), newLogger(cmd)
	if os.Getenv("NOMAD_ADDR") != "" {
		f.Nomad = nomadapi.DefaultConfig()
	}
	f.LiftConfinement = cmd.Flags().Changed("confine-services") && !f.ConfineServices
	f.ConfineServices = f.ConfineServices || len(f.ServicePrefixes) > 0
	if cmd.Flags().Changed("token-ttl") {
		f.TokenTTL = &f.tokenTTL
	}
	f.DryRun = f.DryRun || f.check
	f.Losing = func(loss string) { printWarnings(cmd, []string{loss}) }
	if err := f.Validate(); err != nil {
		return usageError(err.Error())
	}
	if f.metricsFile != "" && !f.CopyKeys {
		return usageError("--metrics-file needs --copy-keys")
	}
	ctx, stop := interruptible(cmd)
	defer stop()
	result, failed := bootstrap.Run(ctx, f.Options)

	out := cmd.OutOrStdout()
	if f.asJSON {
		out = cmd.ErrOrStderr()
	}
	err := f.printChanges(out, result.Changes)
	printWarnings(cmd, result.Warnings)
	if failed != nil {
		// Without a series, no alert could fire for a copy that has never succeeded.
		if _, err := os.Stat(f.metricsFile); f.metricsFile != "" && !f.DryRun && errors.Is(err, os.ErrNotExist) {
			return errors.Join(failed, f.writeMetrics(0))
		}
		return failed
	}
	f.printSummary(out, result)
	if f.DryRun {
		result.Outputs["pending_changes"] = strconv.Itoa(len(result.Changes))
	} else if err == nil && f.metricsFile != "" {
		err = f.writeMetrics(time.Now().Unix())
	}
	if err == nil && f.asJSON {
		err = jsonEncoder(cmd).Encode(result.Outputs)
	}
	if err == nil && f.check && len(result.Changes) > 0 {
		return exitStatus(exitFailed)
	}
	return err
}

func (f *bootstrapFlags) writeMetrics(copiedAt int64) error {
	registry := prometheus.NewRegistry()
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{
		Name: "consulhook_keys_copied_timestamp_seconds", Help: "When Consul's copy of Nomad's keys was last made current, or 0 if never.",
		ConstLabels: prometheus.Labels{"auth_method": f.AuthMethod},
	}).Set(float64(copiedAt))
	if err := prometheus.WriteToTextfile(f.metricsFile, registry); err != nil {
		return fmt.Errorf("--metrics-file could not be written: %w", err)
	}
	return nil
}

// printChanges also shows old and new values: all of them in a dry run, and
// otherwise those that an operator would need to undo a change.
func (f *bootstrapFlags) printChanges(w io.Writer, changes []bootstrap.Change) error {
	var text strings.Builder
	kindWidth := 0
	for _, change := range changes {
		kindWidth = max(kindWidth, len(change.Kind))
	}
	for _, change := range changes {
		name := change.Name
		if change.Detail != "" {
			name += " (" + change.Detail + ")"
		}
		fmt.Fprintf(&text, "%s  %-*s  %s\n", change.Action, kindWidth, change.Kind, printable(name))
		if !f.DryRun && change.Action == bootstrap.Create {
			continue
		}
		for _, d := range change.Differences {
			for _, side := range [][2]string{{"-", d.Old}, {"+", d.New}} {
				for line := range strings.Lines(side[1]) {
					fmt.Fprintf(&text, "        %s %s: %s\n", side[0], d.Field, printable(strings.TrimSpace(line)))
				}
			}
		}
	}
	_, err := io.WriteString(w, text.String())
	return err
}

const bootstrapAgentStep = `
Each Consul agent needs the content of its agent-NODE.token in acl.tokens.agent,
or it cannot remove instances from the catalog.
`

const bootstrapProxyStep = `
Before a Nomad client loads nomad-client.hcl, copy proxy.env and node.token to
/etc/consulhook/ on its node, and start the proxy. Any TLS files that they name must be
there too. If you use the mesh, check that CONSUL_GRPC_ADDR in proxy.env fits the clients.
Where that Nomad agent is also a server, copy nomad-server.token as node.token.
`

const bootstrapNextSteps = `
Workloads can log in once Consul trusts Nomad's keys. If it does not yet:
  1. Start Nomad's agents with %s, and with
     nomad-server.hcl or nomad-client.hcl from that folder, which hold their tokens.
  2. Run this command again with --jwks-url https://NOMAD:4646/.well-known/jwks.json
     If Nomad asks for client certificates or has several regions, use --copy-keys.
`

const bootstrapCopyStep = `
Nomad changes its keys, by default every 30 days, and Consul holds only a copy.
Run this at least daily, as consulhook-copy-keys.timer does:
  consulhook bootstrap --only keys --copy-keys --auth-method %s
`

func (f *bootstrapFlags) printSummary(w io.Writer, result bootstrap.Result) {
	changed := len(result.Changes) > 0
	switch {
	case !changed:
		fmt.Fprintln(w, "Nothing to change.")
	case f.DryRun:
		fmt.Fprintln(w, "This was a dry run: nothing was written.")
	}
	if f.DryRun || len(f.Rotate)+len(f.Retire) > 0 {
		return
	}
	if f.ProxyListen != "" && changed {
		fmt.Fprint(w, bootstrapProxyStep)
	}
	if f.CopyKeys && changed && !slices.Contains(f.Only, bootstrap.PartKeys) {
		fmt.Fprintf(w, bootstrapCopyStep, f.AuthMethod)
	}
	if result.Outputs["auth_method"] == "" && len(f.Only) == 0 {
		if len(f.Agents) > 0 {
			fmt.Fprint(w, bootstrapAgentStep)
		}
		fmt.Fprintf(w, bootstrapNextSteps, printable(result.Outputs["nomad_config_file"]))
	}
}
