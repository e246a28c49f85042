package ledger

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/consulhook/consulhook/internal/atomicfile"
)

// importSuffix names the folder in which an import is built. That folder is
// whole once the old file has gone, so a crash at any step loses nothing.
const importSuffix = ".import"

// prepare makes the ledger's folder, in the place of a file of format 1 or 2 if there is one.
func (l *Ledger) prepare() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.earlier != nil {
		if err := l.importEarlier(); err != nil {
			return fmt.Errorf("converting the ledger to format %d: %w", format, err)
		}
		l.earlier = nil
	}
	if _, err := os.Stat(l.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	defer atomicfile.SyncFolder(l.path)
	if err := os.Rename(l.path+importSuffix, l.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.MkdirAll(l.path, 0o700)
}

func (l *Ledger) importEarlier() (err error) {
	draft := l.path + importSuffix
	if err := cmp.Or(os.RemoveAll(draft), os.Mkdir(draft, 0o700)); err != nil {
		return err
	}
	for allocID, record := range l.earlier.Records {
		if err := save(draft, allocID, record); err != nil {
			return err
		}
	}
	atomicfile.SyncFolder(draft)
	if len(l.earlier.Damaged) == 0 {
		return os.Remove(l.path)
	}
	l.earlier.Damaged[0].Path, err = setAside(l.path)
	return err
}

type object map[string]json.RawMessage

// move puts a field under a new name into another object, or the same one.
func (o object) move(name string, to object, newName string) {
	if value, ok := o[name]; ok {
		delete(o, name)
		to[newName] = value
	}
}

// earlierRecord collects one allocation from the buckets of formats 1 and 2, under the names of format 3.
type earlierRecord struct {
	Started       json.RawMessage   `json:"started,omitempty"`
	Removals      json.RawMessage   `json:"remove_services_from,omitempty"`
	Tokens        []object          `json:"tokens,omitempty"`
	Issued        map[string]object `json:"issued,omitempty"`
	Registrations []object          `json:"registrations,omitempty"`
}

func (r *earlierRecord) addAllocation(old object) error {
	r.Started, r.Removals = old["started"], old["sweep"]
	if old["loans"] == nil {
		return nil
	}
	err := json.Unmarshal(old["loans"], &r.Issued)
	for _, secret := range r.Issued {
		secret.move("adopted", secret, "fallback")
	}
	return err
}

func (r *earlierRecord) addToken(old object) (err error) {
	var spec object
	if err := json.Unmarshal(old["place"], &spec); err != nil {
		return err
	}
	delete(old, "place")
	for _, name := range []string{"service", "task", "identity", "workload", "name", "auth_method", "instance", "port", "stamp"} {
		old.move(name, spec, name)
	}
	old.move("adopted", old, "fallback")
	old.move("owed", old, "logout_pending")
	old.move("owed_since", old, "logout_at")
	old["spec"], err = json.Marshal(spec)
	r.Tokens = append(r.Tokens, old)
	// Format 3 lists tokens from the oldest to the newest. A longer number is a larger one.
	slices.SortStableFunc(r.Tokens, func(a, b object) int {
		return cmp.Or(len(a["create_index"])-len(b["create_index"]), slices.Compare(a["create_index"], b["create_index"]))
	})
	return err
}

func (r *earlierRecord) addRegistration(old object) error {
	old.move("place", old, "tenancy")
	r.Registrations = append(r.Registrations, old)
	return nil
}

// readEarlier reads every record of a bbolt file that is still whole.
func readEarlier(path string) (Contents, error) {
	records := map[string]*earlierRecord{}
	err := surviveDamage(func() error {
		db, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true, Timeout: 500 * time.Millisecond})
		if err != nil {
			return err
		}
		defer db.Close()
		return db.View(func(tx *bbolt.Tx) error {
			return errors.Join(
				readBucket(tx, "allocations", records, (*earlierRecord).addAllocation),
				readBucket(tx, "tokens", records, (*earlierRecord).addToken),
				readBucket(tx, "registrations", records, (*earlierRecord).addRegistration),
			)
		})
	})
	contents := Contents{Records: map[string]json.RawMessage{}}
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return contents, ErrLocked
	case errors.Is(err, fs.ErrPermission):
		return contents, err
	case err != nil:
		contents.Damaged = []Damage{{Path: path, Err: err}}
	}
	for allocID, record := range records {
		if contents.Records[allocID], err = json.Marshal(record); err != nil {
			return contents, err
		}
	}
	return contents, nil
}

// readBucket goes on past a damaged record. Each key starts with its allocation's ID, each
// value is a CRC-32 of the key and the JSON and then the JSON, and the bucket's sequence counts them.
func readBucket(tx *bbolt.Tx, name string, records map[string]*earlierRecord, add func(*earlierRecord, object) error) error {
	return surviveDamage(func() error {
		bucket, whole := tx.Bucket([]byte(name)), uint64(0)
		if bucket == nil && name == "registrations" && string(tx.Bucket([]byte("meta")).Get([]byte("format"))) == "1" {
			return nil
		}
		err := bucket.ForEach(func(key, value []byte) error {
			_ = surviveDamage(func() error { // The count below tells of it.
				var old object
				sum := crc32.Update(crc32.ChecksumIEEE(key), crc32.IEEETable, value[crc32.Size:])
				if sum != binary.BigEndian.Uint32(value) || json.Unmarshal(value[crc32.Size:], &old) != nil {
					return nil
				}
				allocID, _, _ := strings.Cut(string(key), "/")
				records[allocID] = cmp.Or(records[allocID], &earlierRecord{})
				delete(old, "alloc_id")
				if add(records[allocID], old) == nil {
					whole++
				}
				return nil
			})
			return nil
		})
		if err == nil && whole != bucket.Sequence() {
			err = fmt.Errorf("some of its %s are damaged or missing", name)
		}
		return err
	})
}

// surviveDamage is needed because bbolt trusts its pages, and follows a damaged one out of the file.
func surviveDamage(read func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errors.New("a page is damaged")
		}
	}()
	return read()
}
