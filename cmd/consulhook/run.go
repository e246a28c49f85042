package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/run"
	"github.com/consulhook/consulhook/widmgr"
)

type runFlags struct {
	run.Options
	node   nodeFlags
	asJSON bool
}

func newRunCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run --alloc ID --nomad-data-dir DIR",
		Short: "Get and keep the Consul tokens of one allocation on this node",
		Long: `Get the Consul tokens of an allocation on this node, with identities that Nomad's
servers sign, and keep them until the allocation ends. Then remove its services
and revoke the tokens.

On SIGTERM it revokes the tokens. With --state-dir, it keeps them for the next
start instead. The services of a running allocation are never touched.`,
		Example: `  consulhook run --alloc 5a8530db --nomad-data-dir /var/lib/nomad --once
  consulhook run --alloc 5a8530db --nomad-data-dir /var/lib/nomad \
      --state-dir /var/lib/consulhook --token-dir /run/consulhook`,
		Args: cobra.NoArgs,
		RunE: action(f.run),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.AllocID, "alloc", "", "the allocation's `ID`, or a prefix of it (required)")
	f.node.register(flags)
	flags.BoolVar(&f.Once, "once", false, "log in, print the result, revoke the tokens and exit")
	flags.StringVar(&f.StateDir, "state-dir", "", "record the tokens and unfinished logouts in this `folder`, so that they survive a restart")
	flags.StringVar(&f.TokenDir, "token-dir", "", "write each token to a file in this `folder`")
	flags.BoolVar(&f.asJSON, "json", false, "print one JSON document")
	return cmd
}

func (f *runFlags) run(cmd *cobra.Command, _ []string) (err error) {
	if f.AllocID == "" || f.node.DataDir == "" {
		return usageError("--alloc and --nomad-data-dir are required")
	}
	if f.Nomad, err = f.node.localNomad(cmd); err != nil {
		return err
	}
	ctx, stop := interruptible(cmd)
	defer stop()
	outliveReaders()
	f.AllocID, f.Consul, f.CheckEvery, f.Logger = strings.ToLower(f.AllocID), f.node.cluster(), f.node.checkEvery, newLogger(cmd)
	f.Ready = func(allocID string, tokens []run.Published) error { return f.report(cmd, allocID, tokens) }
	return run.Run(ctx, f.Options)
}

type runDocument struct {
	AllocID string     `json:"alloc_id"`
	Tokens  []runToken `json:"tokens"`
}

type runToken struct {
	plannedLogin
	AccessorID string `json:"accessor_id"`
	File       string `json:"file,omitempty"`
}

func (f *runFlags) report(cmd *cobra.Command, allocID string, tokens []run.Published) error {
	document := runDocument{AllocID: allocID, Tokens: []runToken{}}
	rows := [][]string{{"TASK", "KIND", "NAME", "ACCESSOR ID", "FILE"}}
	for _, token := range tokens {
		key := token.Spec.Key
		login := plannedLogin{Kind: widmgr.KindTask, Task: key.Task, Identity: key.Identity, Workload: key.Workload, Name: key.Name}
		if key.Service {
			login.Kind = widmgr.KindService
		}
		document.Tokens = append(document.Tokens, runToken{login, token.AccessorID, token.File})
		rows = append(rows, []string{key.Task, string(login.Kind), key.Name, token.AccessorID, token.File})
	}
	if f.asJSON {
		return jsonEncoder(cmd).Encode(document)
	}
	if len(tokens) == 0 {
		rows = noLoginsRow
	}
	return printTable(cmd.OutOrStdout(), rows)
}
