package consultoken

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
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
	// bbolt panics on a damaged page, and faults on one that was cut off.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = corrupt(errors.New("a page cannot be read"))
		}
	}()
	db, err := openBolt(path, true)
	if err != nil {
		return nil, 0, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return corrupt(errors.New("the file is cut off"))
		}
		if err := checkFormat(tx); err != nil {
			return err
		}
		version = tx.ID()
		if restored, err = readAccounts(tx); err != nil {
			return corrupt(err)
		}
		return checkPages(tx)
	})
	return restored, version, err
}

func checkFormat(tx *bbolt.Tx) error {
	format := 0
	if meta := tx.Bucket([]byte(metaBucket)); meta != nil {
		value := meta.Get([]byte(formatKey))
		format, _ = strconv.Atoi(string(value[:min(len(value), 9)]))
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

func checkPages(tx *bbolt.Tx) (err error) {
	damaged := corrupt(errors.New("its pages do not agree"))
	// bbolt's own check believes each page's length, and one of billions exhausts memory.
	const firstDataPage = 2
	pages, free := int(tx.Size())/tx.DB().Info().PageSize, 0
	for id := firstDataPage; id < pages; id++ {
		page, err := tx.Page(id)
		if err != nil {
			return corrupt(err)
		}
		if page.Type == "free" {
			free++
		} else if id += page.OverflowCount; id >= pages {
			return damaged
		}
	}
	// Nor does it notice free pages that do not exist, which a later write would use.
	if free != tx.DB().Stats().FreePageN {
		return damaged
	}
	for range tx.Check() {
		err = damaged
	}
	return err
}

func eachRecord(tx *bbolt.Tx, bucket string, read func(key, value []byte) error) error {
	records, count := tx.Bucket([]byte(bucket)), uint64(0)
	err := records.ForEach(func(key, value []byte) error {
		if count++; int64(len(key)+len(value)) > tx.Size() {
			return errors.New("a record is larger than the file")
		}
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
