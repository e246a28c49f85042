package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/nomad/jobfile"
	"github.com/consulhook/consulhook/internal/nomad/jobplan"
)

// maxParsers limits how many job files are parsed at a time. Each takes a Nomad process.
const maxParsers = 4

// jobFlags are the flags of every command that takes job files.
type jobFlags struct {
	variables                 jobfile.Variables
	nodeFile                  string
	strictHCL, strict, asJSON bool
}

const jobsHelp = `JOBS is one or more files or folders, or "-" for standard input. A folder is
searched for job files. If one file fails, the others are still checked.`

// addTo adds the flags to the command, and sets run as its action.
func (f *jobFlags) addTo(cmd *cobra.Command, run func(*cobra.Command, []string) error) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.variables.Values, "var", nil, "set an HCL job's variable, as `name=value` (repeatable; -var works too)")
	flags.StringArrayVar(&f.variables.Files, "var-file", nil, "read an HCL job's variables from this `file` (repeatable; -var-file works too)")
	flags.BoolVar(&f.strictHCL, "hcl2-strict", true, "with -hcl2-strict=false, a job need not declare every variable that is given")
	flags.StringVar(&f.nodeFile, "node-file", "", "take the node's values from this `file`, as printed by \"nomad node status -json ID\"")
	flags.BoolVar(&f.strict, "strict", false, "exit 1 on a warning too")
	flags.BoolVar(&f.asJSON, "json", false, "print one JSON document, even for an error")
	cmd.RunE = action(func(cmd *cobra.Command, args []string) error {
		err := f.checkVariables()
		if err == nil {
			err = run(cmd, args)
		}
		return alsoAsJSON(cmd, f.asJSON, err)
	})
	// The flags after a wrong one are never parsed.
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return alsoAsJSON(cmd, f.asJSON || slices.Contains(os.Args, "--json"), err)
	})
}

type errorDocument struct {
	Error string `json:"error"`
}

// alsoAsJSON prints an error that ends the command before it has printed its document.
func alsoAsJSON(cmd *cobra.Command, asJSON bool, err error) error {
	if _, printed := errors.AsType[exitStatus](err); err != nil && asJSON && !printed {
		_ = jsonEncoder(cmd).Encode(errorDocument{err.Error()}) // The error goes to stderr in any case.
	}
	return err
}

func (f *jobFlags) checkVariables() error {
	for _, value := range f.variables.Values {
		if name, _, assigned := strings.Cut(value, "="); !assigned || name == "" {
			return usageError("-var takes name=value")
		}
	}
	return nil
}

// jobInput is a job file that is being read and planned.
type jobInput struct {
	path   string
	done   chan struct{}
	result jobplan.Result
	err    error
}

func (in *jobInput) wait(ctx context.Context) (jobplan.Result, error) {
	select {
	case <-in.done:
		return in.result, in.err
	case <-ctx.Done():
		return jobplan.Result{}, fmt.Errorf("%s: waiting for it to be read and parsed: %w", jobfile.Name(in.path), context.Cause(ctx))
	}
}

// start begins to plan the job files that the arguments name, in order. The
// caller must call stop, which ends the parsers and lets them remove their files.
func (f *jobFlags) start(ctx context.Context, cmd *cobra.Command, args []string) (inputs []*jobInput, several bool, stop func()) {
	list := jobfile.Find(args)
	for _, path := range list.Skipped {
		cmd.PrintErrf("Skipping %s, which holds no job.\n", printable(path))
	}
	variables := f.variables
	variables.Lenient, variables.Shared = !f.strictHCL, list.Several
	readNode := sync.OnceValues(func() (*api.Node, error) {
		if f.nodeFile == "" {
			return nil, nil
		}
		return jobfile.ReadNode(f.nodeFile)
	})
	queue := make(chan *jobInput, len(list.Files))
	for _, file := range list.Files {
		inputs = append(inputs, &jobInput{path: file.Path, done: make(chan struct{}), err: file.Err})
		queue <- inputs[len(inputs)-1]
	}
	close(queue)
	ctx, cancel := context.WithCancel(ctx)
	var parsers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), maxParsers) {
		parsers.Go(func() {
			for in := range queue {
				if in.err = cmp.Or(in.err, context.Cause(ctx)); in.err == nil {
					in.result, in.err = planFile(ctx, in.path, variables, readNode)
				}
				close(in.done)
			}
		})
	}
	return inputs, list.Several, func() {
		cancel()
		parsers.Wait()
	}
}

func planFile(ctx context.Context, path string, variables jobfile.Variables, readNode func() (*api.Node, error)) (jobplan.Result, error) {
	job, err := jobfile.ReadJob(ctx, path, variables)
	if err != nil {
		return jobplan.Result{}, err
	}
	node, err := readNode()
	if err != nil {
		return jobplan.Result{}, err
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
		return jobplan.Result{}, fmt.Errorf("%s: %w", jobfile.Name(path), err)
	}
	return result, nil
}
