package ledger

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"go.etcd.io/bbolt"
)

// Records is all that the ledger holds for one allocation.
type Records struct {
	Allocation
	Tokens        []Token
	Registrations []Registration
}

type contents struct {
	format int
	// transaction is the ID of the last one in the file.
	transaction int
	allocations map[string]*Records
}

func read(path string) (found contents, err error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return found, err
	case !info.Mode().IsRegular():
		return found, errors.New("it is not a file")
	case info.Size() == 0:
		return found, corrupt(errors.New("the file is empty"))
	}
	file, err := os.Open(path)
	if err != nil {
		return found, err
	}
	defer file.Close()
	db, err := openBolt(path, true)
	if err != nil {
		return found, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return corrupt(errors.New("the file is cut off"))
		}
		if err := checkPages(tx, file); err != nil {
			return err
		}
		if found.format, err = formatOf(tx); err != nil {
			return err
		}
		found.transaction = tx.ID()
		if found.allocations, err = readAllocations(tx); err != nil {
			return corrupt(err)
		}
		return nil
	})
	return found, err
}

func formatOf(tx *bbolt.Tx) (found int, err error) {
	if meta := tx.Bucket([]byte(metaBucket)); meta != nil {
		found, _ = strconv.Atoi(string(meta.Get([]byte(formatKey))))
	}
	switch {
	case found > format:
		return 0, fmt.Errorf("its format is %d, and this release reads up to %d: %w", found, format, ErrNewer)
	case found < 1 || !hasJust(tx, bucketsOf[found]):
		return 0, corrupt(errors.New("the file is not a ledger"))
	}
	return found, nil
}

func hasJust(tx *bbolt.Tx, buckets []string) bool {
	cursor := tx.Cursor()
	name, _ := cursor.First()
	for _, want := range buckets {
		if string(name) != want || tx.Bucket(name) == nil {
			return false
		}
		name, _ = cursor.Next()
	}
	return name == nil
}

func eachRecord[R record](tx *bbolt.Tx, bucket string, take func(key string, r R) error) error {
	records, count := tx.Bucket([]byte(bucket)), uint64(0)
	if records == nil {
		return nil // An older format does not have it.
	}
	err := records.ForEach(func(key, value []byte) error {
		count++
		r, err := decodeRecord[R](key, value)
		if err != nil {
			return err
		}
		return take(string(key), r)
	})
	if err == nil && count != records.Sequence() {
		return errors.New("records are missing")
	}
	return err
}

func readAllocations(tx *bbolt.Tx) (map[string]*Records, error) {
	all := map[string]*Records{}
	of := func(allocID string) *Records {
		if all[allocID] == nil {
			all[allocID] = &Records{}
		}
		return all[allocID]
	}
	return all, errors.Join(
		eachRecord(tx, allocBucket, func(allocID string, a Allocation) error {
			of(allocID).Allocation = a
			return nil
		}),
		eachRecord(tx, tokenBucket, func(_ string, t Token) error {
			if t.SecretID == "" {
				return errors.New("a token has no secret")
			}
			of(t.AllocID).Tokens = append(of(t.AllocID).Tokens, t)
			return nil
		}),
		eachRecord(tx, registrationBucket, func(_ string, r Registration) error {
			of(r.AllocID).Registrations = append(of(r.AllocID).Registrations, r)
			return nil
		}),
	)
}
