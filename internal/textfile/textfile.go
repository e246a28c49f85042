// Package textfile reads the files that users write, however they were saved.
package textfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxBytes limits the size of a file.
const MaxBytes = 16 << 20

// Read returns a file's text as UTF-8 with LF line ends and no BOM. Its errors
// name the file.
func Read(path string) (string, error) {
	text, err := read(path)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return text, nil
}

func read(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	return ReadFrom(file)
}

// ReadFrom is [Read] for a stream. Its errors do not name a file.
func ReadFrom(stream io.Reader) (string, error) {
	raw, err := io.ReadAll(io.LimitReader(stream, MaxBytes+1))
	if err != nil {
		return "", err
	}
	if len(raw) > MaxBytes {
		return "", errors.New("the file is over the limit of 16 MiB")
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	return strings.ReplaceAll(string(text), "\r\n", "\n"), err
}

// TrimLines drops the indentation and blank lines that pasting a key adds.
func TrimLines(text string) string {
	var trimmed strings.Builder
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line != "" {
			trimmed.WriteString(line + "\n")
		}
	}
	return trimmed.String()
}
