package consultoken

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"go.etcd.io/bbolt"
)

// readLedger also returns the ID of the last transaction that it saw.
func readLedger(path string) (restored accounts, version int, err error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, 0, err
	case !info.Mode().IsRegular():
		return nil, 0, errors.New("it is not a file")
	case info.Size() == 0:
		return nil, 0, corrupt(errors.New("the file is empty"))
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer file.Close()
	db, err := openBolt(path, true)
	if err != nil {
		return nil, 0, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return corrupt(errors.New("the file is cut off"))
		}
		if err := checkPages(tx, file); err != nil {
			return err
		}
		if err := checkFormat(tx); err != nil {
			return err
		}
		version = tx.ID()
		if restored, err = readAccounts(tx); err != nil {
			return corrupt(err)
		}
		return nil
	})
	return restored, version, err
}

func checkFormat(tx *bbolt.Tx) error {
	format := 0
	if meta := tx.Bucket([]byte(metaBucket)); meta != nil {
		format, _ = strconv.Atoi(string(meta.Get([]byte(formatKey))))
	}
	switch {
	case format > ledgerFormat:
		return fmt.Errorf("its format is %d, and this release reads up to %d: %w", format, ledgerFormat, ErrLedgerNewer)
	case format < 1 || !hasJustOurBuckets(tx):
		return corrupt(errors.New("the file is not a ledger"))
	}
	return nil
}

func hasJustOurBuckets(tx *bbolt.Tx) bool {
	cursor := tx.Cursor()
	name, _ := cursor.First()
	for _, want := range []string{allocBucket, metaBucket, tokenBucket} {
		if string(name) != want || tx.Bucket(name) == nil {
			return false
		}
		name, _ = cursor.Next()
	}
	return name == nil
}

func eachRecord(tx *bbolt.Tx, bucket string, read func(key, value []byte) error) error {
	records, count := tx.Bucket([]byte(bucket)), uint64(0)
	err := records.ForEach(func(key, value []byte) error {
		count++
		return read(key, value)
	})
	if err == nil && count != records.Sequence() {
		return errors.New("records are missing")
	}
	return err
}

func readAccounts(tx *bbolt.Tx) (accounts, error) {
	restored := accounts{}
	err := eachRecord(tx, tokenBucket, func(key, value []byte) error {
		record, err := decodeRecord[tokenRecord](key, value)
		switch {
		case err != nil:
			return err
		case record.SecretID == "":
			return errors.New("a token has no secret")
		case record.Owed:
			restored.open(record.AllocID).owed[record.AccessorID] = record.token()
		default:
			restored.open(record.AllocID).held[record.AccessorID] = record.token()
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return restored, eachRecord(tx, allocBucket, func(key, value []byte) error {
		record, err := decodeRecord[allocRecord](key, value)
		a := restored.open(string(key))
		a.started = record.Started
		for _, place := range record.Sweep {
			a.sweep = append(a.sweep, Place(place))
		}
		return err
	})
}
