package jobfile

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/consulhook/consulhook/internal/agentproc"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
	"github.com/consulhook/consulhook/internal/textfile"
)

const (
	parseTimeout    = time.Minute
	maxProblemLines = 3
)

// Variables are the values of an HCL job's variables.
type Variables struct {
	// Values are name=value, as -var takes them.
	Values []string
	Files  []string
	// Lenient is Nomad's -hcl2-strict=false: a job need not declare them all.
	Lenient bool
	// Shared says that they are given to several jobs, so a JSON job may ignore them.
	Shared bool
}

// parseHCL leaves the parsing to Nomad: to its program, or else to the server
// that NOMAD_ADDR names.
func parseHCL(ctx context.Context, path, text string, variables Variables) (*api.Job, error) {
	ctx, cancel := context.WithTimeout(ctx, parseTimeout)
	defer cancel()
	parser, missing := agentproc.Find("nomad")
	if missing == nil {
		return parseWithProgram(ctx, parser, path, text, variables)
	}
	if os.Getenv("NOMAD_ADDR") == "" || os.Getenv("NOMAD_BIN") != "" {
		return nil, fmt.Errorf("HCL needs Nomad to parse it, and %w", missing)
	}
	job, err := parseWithServer(ctx, text, variables)
	switch {
	case err != nil && nomad.Status(err) != http.StatusBadRequest:
		return nil, fmt.Errorf("the server at NOMAD_ADDR did not parse it (%w), and %w", err, missing)
	case err != nil:
		return nil, errors.New(strings.ReplaceAll(err.Error(), "<nil>: ", ""))
	case len(job) > maxParserOutputMiB<<20:
		return nil, errParserOutput
	}
	return decodeJob(string(job))
}

func parseWithProgram(ctx context.Context, parser, path, text string, variables Variables) (*api.Job, error) {
	args := []string{"job", "run", "-output", "-no-color"}
	if variables.Lenient {
		args = append(args, "-hcl2-strict=false")
	}
	// Nomad's messages name the copies that it is given, and "<nil>" where a problem has no place in a file.
	originals := []string{"stdin:", filepath.Base(Name(path)) + ":", "<nil>: ", ""}
	if len(variables.Files) > 0 {
		dir, err := os.MkdirTemp("", "consulhook-vars-")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		for i, file := range variables.Files {
			clean := filepath.Join(dir, strconv.Itoa(i)+strings.ToLower(filepath.Ext(file)))
			if err := copyAsText(file, clean); err != nil {
				return nil, err
			}
			args, originals = append(args, "-var-file="+clean), append(originals, clean, file)
		}
	}
	for _, value := range variables.Values {
		args = append(args, "-var="+value)
	}
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	output, problems := parserOutput{stop: stop}, parserOutput{stop: stop}
	cmd := exec.CommandContext(running, parser, append(args, "-")...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(text), &output, &problems
	// With more threads, the CPU time of its garbage collector grows with the machine.
	cmd.Env = slices.Concat(agentproc.Environ(), jobVariablesInEnv(), []string{"GOMAXPROCS=2"})
	err := cmd.Start()
	if err == nil {
		go watchParser(running, cmd.Process.Pid, stop)
		err = cmd.Wait()
	}
	switch {
	case ctx.Err() != nil:
		return nil, fmt.Errorf("waiting for Nomad to parse it: %w", context.Cause(ctx))
	case running.Err() != nil:
		return nil, context.Cause(running)
	case err != nil && problems.text.Len() > 0:
		return nil, errors.New("not a valid job: " + shorten(strings.NewReplacer(originals...).Replace(problems.text.String())))
	case err != nil || !json.Valid([]byte(output.text.String())):
		return nil, fmt.Errorf("%s did not print a job; set NOMAD_BIN to the nomad program", parser)
	}
	return decodeJob(output.text.String())
}

func copyAsText(from, to string) error {
	text, err := textfile.Read(from)
	if err != nil {
		return fmt.Errorf("-var-file %w", err)
	}
	return os.WriteFile(to, []byte(text), 0o600)
}

func jobVariablesInEnv() (env []string) {
	for _, entry := range os.Environ() {
		if strings.HasPrefix(entry, "NOMAD_VAR_") {
			env = append(env, entry)
		}
	}
	return env
}

// shorten keeps the first few problems, on one line and without Nomad's preamble.
func shorten(problems string) string {
	var lines []string
	for line := range strings.Lines(problems) {
		if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "Error getting job struct") {
			lines = append(lines, line)
		}
	}
	if len(lines) == 0 {
		lines = []string{strings.TrimSpace(problems)}
	}
	short := fmt.Sprintf("%.600s", strings.Join(lines[:min(len(lines), maxProblemLines)], " "))
	if strings.Contains(short, "Undefined -var variable") || strings.Contains(short, "Undefined variable;") {
		short += " To let a job ignore a variable that it does not declare, pass -hcl2-strict=false."
	}
	return short
}

func parseWithServer(ctx context.Context, text string, variables Variables) (json.RawMessage, error) {
	var assignments strings.Builder
	for _, file := range variables.Files {
		content, err := textfile.Read(file)
		if err != nil {
			return nil, fmt.Errorf("-var-file %w", err)
		}
		assignments.WriteString(content + "\n")
	}
	for _, assignment := range variables.Values {
		name, value, _ := strings.Cut(assignment, "=")
		assignments.WriteString(name + " = " + hclValue(value) + "\n")
	}
	client, err := nomad.New(api.DefaultConfig(), request.Retry{})
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return nomad.Put[json.RawMessage](ctx, client, "/v1/jobs/parse", &api.JobsParseRequest{JobHCL: text, Variables: assignments.String()})
}

// hclValue passes a list or an object as it is, and anything else as text.
func hclValue(value string) string {
	if strings.HasPrefix(value, "[") || strings.HasPrefix(value, "{") {
		return value
	}
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(strconv.Quote(value))
}
