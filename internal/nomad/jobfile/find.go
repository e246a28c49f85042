package jobfile

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/consulhook/consulhook/internal/textfile"
)

// Stdin is the path that stands for standard input.
const Stdin = "-"

// Name returns what messages call the file at a path.
func Name(path string) string {
	if path == Stdin {
		return "standard input"
	}
	return path
}

// Found is a job file to read, or a folder that gave none.
type Found struct {
	Path string
	// Err says why a folder gave no file.
	Err error
}

// Listing is what some paths name.
type Listing struct {
	Files []Found
	// Skipped are the HCL and JSON files in folders that hold no job.
	Skipped []string
	// Several is false only for one path that is not a folder, so it does not
	// depend on what a folder holds.
	Several bool
}

// Find lists the files that the paths name, each once. For a folder, those are
// the job files in it and below it, in lexical order.
func Find(paths []string) Listing {
	list := Listing{Several: len(paths) > 1}
	seen := map[string]bool{}
	key := func(path string) string {
		if path == Stdin {
			return ""
		}
		return filepath.Clean(path)
	}
	for _, path := range paths {
		files := []Found{{Path: path}}
		if info, err := os.Stat(path); path != Stdin && err == nil && info.IsDir() {
			files, list.Several = list.inFolder(path), true
		}
		for _, file := range files {
			if !seen[key(file.Path)] {
				seen[key(file.Path)], list.Files = true, append(list.Files, file)
			}
		}
	}
	list.Skipped = slices.DeleteFunc(list.Skipped, func(path string) bool { return seen[key(path)] })
	return list
}

func (l *Listing) inFolder(root string) (found []Found) {
	// With the separator, the walk follows a root that is a symbolic link.
	start := root + string(filepath.Separator)
	_ = filepath.WalkDir(start, func(path string, entry fs.DirEntry, err error) error {
		hidden := path != start && strings.HasPrefix(filepath.Base(path), ".")
		switch {
		case err != nil:
			found = append(found, Found{path, err})
		case hidden && entry.IsDir():
			return filepath.SkipDir
		case hidden || !mayBeJob(path):
		case isJob(path):
			found = append(found, Found{Path: path})
		default:
			l.Skipped = append(l.Skipped, path)
		}
		return nil
	})
	if len(found) == 0 {
		return []Found{{root, fmt.Errorf("%s: the folder has no job file: none named *.nomad, and no *.hcl or *.json that holds a job", root)}}
	}
	return found
}

// mayBeJob keeps a link that leads nowhere, so that its error is shown.
func mayBeJob(path string) bool {
	if !slices.Contains([]string{".nomad", ".hcl", ".json"}, strings.ToLower(filepath.Ext(path))) {
		return false
	}
	info, err := os.Stat(path)
	return err != nil || info.Mode().IsRegular()
}

var (
	jobName = regexp.MustCompile(`(?i)\.nomad(\.hcl|\.json)?$`)
	hclJob  = regexp.MustCompile(`(?m)^\s*job(\s*"|\s+\w)`)
	// jsonJob matches keys that only a job has, in Nomad's JSON or in that of HCL.
	jsonJob = regexp.MustCompile(`(?i)"TaskGroups"\s*:|^\s*\{\s*"job"\s*:\s*\{|"job"\s*:\s*\{(?s:.*)"group"\s*:`)
)

// isJob skips the variables, policies and agent settings that lie beside jobs.
// A file that cannot be read, or JSON that is broken, counts as a job, so that its error is shown.
func isJob(path string) bool {
	if jobName.MatchString(path) {
		return true
	}
	text, err := textfile.Read(path)
	if err == nil && strings.EqualFold(filepath.Ext(path), ".json") {
		return jsonJob.MatchString(text) || !json.Valid([]byte(text))
	}
	return err != nil || hclJob.MatchString(text)
}
