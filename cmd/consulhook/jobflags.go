package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/jobfile"
	"github.com/consulhook/consulhook/internal/jobplan"
)

// jobFlags are the flags of every command that takes a job file.
type jobFlags struct {
	variables jobfile.Variables
	nodeFile  string
}

func (f *jobFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.variables.Values, "var", nil, "set an HCL job's variable, as `name=value` (repeatable; -var works too)")
	flags.StringArrayVar(&f.variables.Files, "var-file", nil, "read an HCL job's variables from this `file` (repeatable; -var-file works too)")
	flags.StringVar(&f.nodeFile, "node-file", "", "take the node's values from this `file`, as printed by \"nomad node status -json ID\"")
}

func (f *jobFlags) checkVariables() error {
	for _, value := range f.variables.Values {
		if name, _, assigned := strings.Cut(value, "="); !assigned || name == "" {
			return usageError("-var takes name=value")
		}
	}
	return nil
}

// plan reads a job file and plans every group of it.
func (f *jobFlags) plan(ctx context.Context, path string) (jobplan.Result, error) {
	if err := f.checkVariables(); err != nil {
		return jobplan.Result{}, err
	}
	job, err := jobfile.ReadJob(ctx, path, f.variables)
	if err != nil {
		return jobplan.Result{}, err
	}
	var node *api.Node
	if f.nodeFile != "" {
		if node, err = jobfile.ReadNode(f.nodeFile); err != nil {
			return jobplan.Result{}, err
		}
	}
	// As with `nomad job run`, these fill in what the job leaves open.
	if namespace := os.Getenv("NOMAD_NAMESPACE"); job.Namespace == nil && namespace != "" && namespace != api.AllNamespacesNamespace {
		job.Namespace = &namespace
	}
	if region := os.Getenv("NOMAD_REGION"); job.Region == nil && region != "" {
		job.Region = &region
	}
	result, err := jobplan.ForJob(job, node)
	if err != nil {
		return jobplan.Result{}, fmt.Errorf("%s: %w", path, err)
	}
	return result, nil
}
