// Package ledger is the folder that keeps a node's tokens across restarts. It has
// one file for each allocation, so that damage costs one allocation at most.
// It loads and saves records, and knows nothing of what they mean.
package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/consulhook/consulhook/internal/atomicfile"
)

// Name is what the commands call the ledger in their state folder.
const Name = "ledger.db"

const (
	format      = 3
	extension   = ".json"
	damagedMark = ".damaged-"
)

// The reasons for which [Open] refuses a ledger. Neither changes it.
var (
	ErrLocked = errors.New("another process has it open; stop that one, or use another ledger")
	ErrNewer  = errors.New("a newer release wrote it; use that release")
)

// file is on users' disks. Later formats must keep this envelope and its
// checksum, which is how a newer file is told from a damaged one.
type file struct {
	Format     int             `json:"format"`
	CRC32      uint32          `json:"crc32"`
	Allocation json.RawMessage `json:"allocation"`
}

// A damaged secret would look like a token that Consul has deleted.
func (f file) checksum() uint32 {
	return crc32.ChecksumIEEE(fmt.Appendf(nil, "%d%s", f.Format, []byte(f.Allocation)))
}

// Contents is what a ledger holds.
type Contents struct {
	// Records holds each allocation's JSON, by its ID.
	Records map[string]json.RawMessage
	Damaged []Damage
}

// Damage describes a file that could not be read whole.
type Damage struct {
	// AllocID is empty for a ledger of an earlier format, which is one file.
	AllocID string
	Path    string
	Err     error
}

// Ledger takes changes. It is safe for concurrent use by different allocations.
// A nil Ledger keeps nothing.
type Ledger struct {
	path    string
	lock    *flock.Flock
	failing atomic.Bool

	mu sync.Mutex
	// earlier is a ledger of an earlier format that is still to be replaced.
	earlier *Contents
}

// Open locks the ledger and returns what it holds. It moves damaged files
// aside. A disk that cannot be written is no error until [Ledger.Save].
func Open(path string) (*Ledger, Contents, error) {
	path = filepath.Clean(path)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, Contents{}, err
	}
	l := &Ledger{path: path, lock: flock.New(path + ".lock")}
	locked, err := l.lock.TryLock()
	if err == nil && !locked {
		err = ErrLocked
	}
	var contents Contents
	if err == nil {
		contents, err = Read(path)
	}
	if err != nil {
		return nil, Contents{}, errors.Join(err, l.Close())
	}
	if isFile(path) {
		l.earlier = &contents
	}
	l.failing.Store(l.prepare() != nil)
	// A crash can leave the draft of a write, which holds secrets.
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") && strings.Contains(entry.Name(), extension) {
			_ = os.Remove(filepath.Join(path, entry.Name()))
		}
	}
	for i, damage := range contents.Damaged {
		if damage.AllocID != "" {
			contents.Damaged[i].Path, _ = setAside(damage.Path) // If it cannot be moved, nothing can replace it either.
		}
	}
	return l, contents, nil
}

// Read returns what a ledger holds, and changes nothing. One that does not exist is empty.
func Read(path string) (Contents, error) {
	if isFile(path) {
		return readEarlier(path)
	}
	contents := Contents{Records: map[string]json.RawMessage{}}
	entries, err := os.ReadDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		path += importSuffix
		entries, err = os.ReadDir(path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return contents, err
	}
	for _, entry := range entries {
		name, isRecord := strings.CutSuffix(entry.Name(), extension)
		allocID, err := url.PathUnescape(name)
		if !isRecord || err != nil {
			continue
		}
		switch record, err := readFile(filepath.Join(path, entry.Name())); {
		case errors.Is(err, ErrNewer):
			return contents, err
		case err != nil:
			contents.Damaged = append(contents.Damaged, Damage{allocID, filepath.Join(path, entry.Name()), err})
		default:
			contents.Records[allocID] = record
		}
	}
	return contents, nil
}

func readFile(path string) (json.RawMessage, error) {
	content, err := os.ReadFile(path)
	var f file
	switch {
	case err != nil:
		return nil, err
	case json.Unmarshal(content, &f) != nil:
		return nil, errors.New("it is not valid JSON") // The decoder's own error may quote a secret.
	case f.CRC32 != f.checksum():
		return nil, errors.New("it does not match its checksum")
	case f.Format > format:
		return nil, fmt.Errorf("%s has format %d, and this release reads up to %d: %w", path, f.Format, format, ErrNewer)
	}
	return f.Allocation, nil
}

// Save replaces an allocation's record, and returns once that is on disk. A nil record removes it.
func (l *Ledger) Save(allocID string, record json.RawMessage) error {
	if l == nil {
		return nil
	}
	err := l.prepare()
	if err == nil {
		err = save(l.path, allocID, record)
	}
	// A removal works on a full disk too, so it proves nothing.
	if err != nil || record != nil {
		l.failing.Store(err != nil)
	}
	return err
}

func save(folder, allocID string, record json.RawMessage) error {
	path := filepath.Join(folder, url.PathEscape(allocID)+extension)
	if record == nil {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	f := file{Format: format, Allocation: record}
	return atomicfile.Write(path, fmt.Appendf(nil, `{"format":%d,"crc32":%d,"allocation":%s}`+"\n", f.Format, f.checksum(), []byte(record)))
}

// Check returns nil if the last write worked, or if one works now.
func (l *Ledger) Check() error {
	if l == nil || !l.failing.Load() {
		return nil
	}
	probe := filepath.Join(l.path, "probe")
	defer os.Remove(probe)
	err := l.prepare()
	if err == nil {
		err = atomicfile.Write(probe, []byte("consulhook checks that it can write here\n"))
	}
	l.failing.Store(err != nil)
	return err
}

// Close unlocks the ledger.
func (l *Ledger) Close() error {
	if l == nil {
		return nil
	}
	return l.lock.Close()
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// setAside renames a damaged file, and returns where it is now.
func setAside(path string) (string, error) {
	aside := path + damagedMark + time.Now().UTC().Format("20060102T150405.000")
	if err := os.Rename(path, aside); err != nil {
		return path, err
	}
	return aside, nil
}

// SetAside returns the damaged files that were moved aside, and that nobody has removed since.
func SetAside(path string) (files []string) {
	for folder, mark := range map[string]string{path: extension + damagedMark, filepath.Dir(path): filepath.Base(path) + damagedMark} {
		entries, _ := os.ReadDir(folder) // Only a folder that can be read can have any to show.
		for _, entry := range entries {
			if strings.Contains(entry.Name(), mark) {
				files = append(files, filepath.Join(folder, entry.Name()))
			}
		}
	}
	slices.Sort(files)
	return files
}
