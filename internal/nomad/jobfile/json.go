// Package jobfile reads Nomad's jobs, allocations and nodes from files.
package jobfile

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/textfile"
	"github.com/consulhook/consulhook/taskenv"
)

// ReadJob reads a job in HCL, or in JSON that is bare or wrapped in {"Job": ...}.
// The job is as written, with no defaults. The path may be [Stdin].
func ReadJob(ctx context.Context, path string, variables Variables) (*api.Job, error) {
	return read(Name(path), func() (string, error) { return readText(ctx, path) }, func(text string) (*api.Job, error) {
		if !strings.EqualFold(filepath.Ext(path), ".json") && !strings.HasPrefix(strings.TrimSpace(text), "{") {
			return parseHCL(ctx, path, text, variables)
		}
		job, err := decodeJob(text)
		switch {
		// HCL has a JSON syntax too, with the names of its blocks as keys.
		case err != nil && strings.Contains(text, `"job"`) && strings.Contains(text, `"group"`):
			return parseHCL(ctx, path, text, variables)
		case err == nil && !variables.Lenient && !variables.Shared && len(variables.Values)+len(variables.Files) > 0:
			return nil, errors.New("a JSON job has no variables, so -var and -var-file do not apply")
		}
		return job, err
	})
}

// ReadAllocation reads what `nomad alloc status -json ID` prints.
func ReadAllocation(path string) (*api.Allocation, error) {
	return read(path, file(path), func(text string) (*api.Allocation, error) {
		alloc, err := decode[taskenv.Allocation](text, "an allocation")
		if err != nil {
			return nil, err
		}
		if alloc.ID == "" || alloc.Job == nil {
			err = errors.New("this JSON is not an allocation: it needs an ID and a Job, as `nomad alloc status -json ID` prints them")
		}
		return &alloc.Allocation, err
	})
}

// ReadNode reads what `nomad node status -json ID` prints.
func ReadNode(path string) (*api.Node, error) {
	return read(path, file(path), func(text string) (*api.Node, error) {
		node, err := decode[api.Node](text, "a node")
		if err == nil && (node.ID == "" || node.Datacenter == "") {
			err = errors.New("this JSON is not a node: it needs an ID and a Datacenter, as `nomad node status -json ID` prints them")
		}
		return node, err
	})
}

func file(path string) func() (string, error) {
	return func() (string, error) { return textfile.Read(path) }
}

// readText gives up when ctx ends, since standard input or a named pipe may never be closed.
func readText(ctx context.Context, path string) (string, error) {
	var text string
	done := make(chan error, 1)
	go func() {
		var err error
		if path != Stdin {
			text, err = textfile.Read(path)
		} else if text, err = textfile.ReadFrom(os.Stdin); err != nil {
			err = fmt.Errorf("%s: %w", Name(path), err)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return text, err
	case <-ctx.Done():
		return "", fmt.Errorf("%s: %w", Name(path), context.Cause(ctx))
	}
}

func read[T api.Job | api.Allocation | api.Node](path string, load func() (string, error), parse func(text string) (*T, error)) (*T, error) {
	text, err := load()
	if err != nil {
		return nil, err
	}
	if strings.TrimSpace(text) == "" {
		return nil, fmt.Errorf("%s: the file is empty", path)
	}
	parsed, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return parsed, nil
}

// jobDocument takes both shapes of a job in one pass.
type jobDocument struct {
	api.Job
	Wrapped *api.Job `json:"Job"`
}

func decodeJob(text string) (*api.Job, error) {
	document, err := decode[jobDocument](text, "a job")
	if err != nil {
		return nil, err
	}
	job := &document.Job
	if document.Wrapped != nil {
		job = document.Wrapped
	}
	if job.ID == nil && job.Name == nil || len(job.TaskGroups) == 0 {
		return nil, errors.New("this is not a job: it needs an ID and at least one task group")
	}
	return job, nil
}

func decode[T jobDocument | taskenv.Allocation | api.Node](text, what string) (*T, error) {
	if err := checkCounts(text); err != nil {
		return nil, err
	}
	decoded := new(T)
	err := json.Unmarshal([]byte(text), decoded)
	line := func(offset int64) int { return 1 + strings.Count(text[:min(int(offset), len(text))], "\n") }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		if strings.Contains(syntax.Error(), "unexpected end") {
			return nil, errors.New("the JSON ends unexpectedly; the file is cut off")
		}
		return nil, fmt.Errorf("line %d is not valid JSON: %w", line(syntax.Offset), err)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if mismatch.Field == "" {
			return nil, fmt.Errorf("this JSON is not %s: it is not an object", what)
		}
		return nil, fmt.Errorf("this JSON is not %s: line %d gives %s a value of type %s", what, line(mismatch.Offset), mismatch.Field, mismatch.Value)
	}
	return decoded, err
}
