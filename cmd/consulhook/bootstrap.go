package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/bootstrap"
	"github.com/consulhook/consulhook/internal/workloadauth"
)

type bootstrapFlags struct {
	bootstrap.Options
	asJSON bool
}

func newBootstrapCommand() *cobra.Command {
	var f bootstrapFlags
	cmd := &cobra.Command{
		Use:   "bootstrap --secret-file FILE --out-dir DIR [--jwks-url URL]",
		Short: "Bootstrap Consul's ACLs and set up workload identity, repeatably",
		Long: `Bootstrap Consul's ACLs, keep the management secret in a file, and write the
tokens and the configuration that Nomad needs to start. Once Nomad runs, add
--jwks-url to set up the auth method, its binding rules and a role for each
Nomad namespace.

It is safe to run again at any time: it finishes an interrupted run, repairs what
it made, and leaves the rest alone. A cluster that is already bootstrapped is
adopted through --secret-file or CONSUL_HTTP_TOKEN. No secret is ever printed.`,
		Example: `  consulhook bootstrap --secret-file consul.secret --out-dir out --agent node1 --agent node2
  consulhook bootstrap --secret-file consul.secret --out-dir out \
    --jwks-url https://nomad.example.com:4646/.well-known/jwks.json --jwks-ca-file nomad-ca.pem
  consulhook bootstrap --secret-file consul.age --out-dir out \
    --recipient "$(cat ~/.ssh/id_ed25519.pub)" --identity ~/.ssh/id_ed25519`,
		Args: cobra.NoArgs,
		RunE: action(f.run),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.SecretFile, "secret-file", "", "keep the management secret in this `file` (required)")
	flags.StringArrayVar(&f.Recipients, "recipient", nil, "encrypt the secret file to this age or SSH public `key` (repeatable)")
	flags.StringVar(&f.IdentityFile, "identity", "", "open an encrypted secret file with the private key in this `file`")
	flags.StringVar(&f.OutDir, "out-dir", "", "write the token files and nomad.hcl in this `folder` (required)")
	flags.StringSliceVar(&f.Agents, "agent", nil, "make a token for the Consul agent with this `node` name (repeatable, or with commas)")
	flags.StringVar(&f.JWKSURL, "jwks-url", "", "trust the Nomad whose keys Consul's servers find at this `URL`")
	flags.StringVar(&f.JWKSCAFile, "jwks-ca-file", "", "PEM `file` with the CA of --jwks-url")
	flags.StringSliceVar(&f.Namespaces, "nomad-namespace", nil, "make a role for this `namespace` (repeatable, or with commas; default: all that Nomad lists)")
	flags.BoolVar(&f.ConfineServices, "confine-services", false, "let each namespace register only service names that begin with \"NAMESPACE-\"; it lasts until --confine-services=false")
	flags.StringToStringVar(&f.ServicePrefixes, "service-prefix", nil, "give a namespace another prefix, as `namespace=prefix` (repeatable; implies --confine-services)")
	flags.DurationVar(&f.ExecTokenTTL, "exec-token-ttl", 0, "also set up the auth method "+workloadauth.ExecMethod+", whose tokens expire after this `duration`")
	flags.DurationVar(&f.Wait, "wait", time.Minute, "wait this `duration` for a Consul or Nomad that is not ready")
	flags.BoolVar(&f.DryRun, "dry-run", false, "show what would change, and write nothing")
	flags.BoolVar(&f.asJSON, "json", false, "print accessor IDs, names and paths as one flat JSON object, and the changes to stderr")
	return cmd
}

func (f *bootstrapFlags) run(cmd *cobra.Command, _ []string) error {
	f.Consul, f.Logger = api.DefaultConfig(), newLogger(cmd)
	if os.Getenv("NOMAD_ADDR") != "" {
		f.Nomad = nomadapi.DefaultConfig()
	}
	f.LiftConfinement = cmd.Flags().Changed("confine-services") && !f.ConfineServices
	f.ConfineServices = f.ConfineServices || len(f.ServicePrefixes) > 0
	if err := f.Validate(); err != nil {
		return usageError(err.Error())
	}
	ctx, stop := interruptible(cmd)
	defer stop()
	result, failed := bootstrap.Run(ctx, f.Options)

	out := cmd.OutOrStdout()
	if f.asJSON {
		out = cmd.ErrOrStderr()
	}
	err := printBootstrapChanges(out, result.Changes)
	printWarnings(cmd, result.Warnings)
	if failed != nil {
		return failed
	}
	f.printSummary(out, result)
	if err != nil || !f.asJSON {
		return err
	}
	if f.DryRun {
		result.Outputs["pending_changes"] = strconv.Itoa(len(result.Changes))
	}
	return jsonEncoder(cmd).Encode(result.Outputs)
}

func printBootstrapChanges(w io.Writer, changes []bootstrap.Change) error {
	var rows [][]string
	for _, change := range changes {
		name := change.Name
		if change.Detail != "" {
			name += " (" + change.Detail + ")"
		}
		rows = append(rows, []string{string(change.Action), change.Kind, name})
	}
	return printTable(w, rows)
}

const bootstrapAgentStep = `
Each Consul agent needs the content of its agent-NODE.token in acl.tokens.agent,
or it cannot remove instances from the catalog.
`

const bootstrapNextSteps = `
Workloads can log in once Consul trusts Nomad's keys. If it does not yet:
  1. Start Nomad's agents with %s, and with
     nomad-server.token or nomad-client.token from that folder in CONSUL_HTTP_TOKEN.
  2. Run this command again with --jwks-url https://NOMAD:4646/.well-known/jwks.json
`

func (f *bootstrapFlags) printSummary(w io.Writer, result bootstrap.Result) {
	switch {
	case len(result.Changes) == 0:
		fmt.Fprintln(w, "Nothing to change.")
	case f.DryRun:
		fmt.Fprintln(w, "This was a dry run: nothing was written.")
	}
	if f.JWKSURL == "" && !f.DryRun {
		if len(f.Agents) > 0 {
			fmt.Fprint(w, bootstrapAgentStep)
		}
		fmt.Fprintf(w, bootstrapNextSteps, printable(result.Outputs["nomad_config_file"]))
	}
}
