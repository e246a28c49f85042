package ledger

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"go.etcd.io/bbolt"
)

// The layout of a bbolt file, version 2. Its numbers are in the machine's byte order.
const (
	metaPages      = 2
	freelistInMeta = 48 // the offset of the free list's page ID

	pageHeaderSize   = 16 // ID, kind, count, overflow
	elementSize      = 16
	bucketHeaderSize = 16 // root page or 0, sequence
	pageIDSize       = 8

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10

	bucketElement = 0x01
	longFreelist  = 0xffff // as the count: the real one comes before the IDs
)

var errDamagedPage = corrupt(errors.New("a page is damaged"))

// checkPages proves that every page has one use, and that nothing points outside
// its page. bbolt trusts both: on a damaged file it loops, exhausts memory, or
// reads other memory of the process. So this must come before it reads a bucket.
func checkPages(tx *bbolt.Tx, file io.ReaderAt) error {
	pageSize := int64(tx.DB().Info().PageSize)
	w := pageWalk{file: file, pageSize: pageSize, used: make([]bool, tx.Size()/pageSize)}
	meta, err := w.read(uint64(tx.ID()%metaPages), 1)
	if err != nil {
		return err
	}
	if err := w.freelist(binary.NativeEndian.Uint64(meta[freelistInMeta:])); err != nil {
		return err
	}
	if err := w.tree(uint64(tx.Cursor().Bucket().Root())); err != nil {
		return err
	}
	if slices.Contains(w.used[metaPages:], false) {
		return errDamagedPage
	}
	// What is left to bbolt's own check is the order of the keys.
	for range tx.Check() {
		err = errDamagedPage
	}
	return err
}

// page is the bytes of a page with its overflow, or of a bucket's inline page.
type page []byte

func (p page) id() uint64       { return binary.NativeEndian.Uint64(p) }
func (p page) kind() uint16     { return binary.NativeEndian.Uint16(p[8:]) }
func (p page) count() uint64    { return uint64(binary.NativeEndian.Uint16(p[10:])) }
func (p page) overflow() uint64 { return p.uint32At(12) }

func (p page) uint32At(offset uint64) uint64 { return uint64(binary.NativeEndian.Uint32(p[offset:])) }

func (p page) holds(offset, size uint64) bool { return offset+size <= uint64(len(p)) }

type pageWalk struct {
	file     io.ReaderAt
	pageSize int64
	used     []bool
}

func (w pageWalk) read(id, pages uint64) (page, error) {
	p := make(page, int64(pages)*w.pageSize)
	_, err := w.file.ReadAt(p, int64(id)*w.pageSize)
	return p, err
}

// claim reports whether the page exists and had no use yet.
func (w pageWalk) claim(id uint64) bool {
	if id < metaPages || id >= uint64(len(w.used)) || w.used[id] {
		return false
	}
	w.used[id] = true
	return true
}

func (w pageWalk) load(id uint64) (page, error) {
	if !w.claim(id) {
		return nil, errDamagedPage
	}
	p, err := w.read(id, 1)
	switch {
	case err != nil:
		return nil, err
	case p.id() != id:
		return nil, errDamagedPage
	case p.overflow() == 0:
		return p, nil
	}
	for extra := range p.overflow() {
		if !w.claim(id + 1 + extra) {
			return nil, errDamagedPage
		}
	}
	return w.read(id, 1+p.overflow())
}

func (w pageWalk) freelist(id uint64) error {
	p, err := w.load(id)
	if err != nil {
		return err
	}
	count, ids := p.count(), p[pageHeaderSize:]
	if count == longFreelist {
		count, ids = binary.NativeEndian.Uint64(ids), ids[pageIDSize:]
	}
	if p.kind() != freelistPage || count > uint64(len(ids)/pageIDSize) {
		return errDamagedPage
	}
	for i := range count {
		if !w.claim(binary.NativeEndian.Uint64(ids[i*pageIDSize:])) {
			return errDamagedPage
		}
	}
	return nil
}

func (w pageWalk) tree(id uint64) error {
	p, err := w.load(id)
	switch {
	case err != nil:
		return err
	case p.kind() == branchPage:
		return w.branch(p)
	}
	return w.leaf(p)
}

func (w pageWalk) branch(p page) error {
	if p.count() == 0 || !p.holds(pageHeaderSize, p.count()*elementSize) {
		return errDamagedPage
	}
	for i := range p.count() {
		at := pageHeaderSize + i*elementSize
		keyAt, keySize, child := at+p.uint32At(at), p.uint32At(at+4), binary.NativeEndian.Uint64(p[at+8:])
		if keySize == 0 || !p.holds(keyAt, keySize) {
			return errDamagedPage
		}
		if err := w.tree(child); err != nil {
			return err
		}
	}
	return nil
}

func (w pageWalk) leaf(p page) error {
	if p.kind() != leafPage || !p.holds(pageHeaderSize, p.count()*elementSize) {
		return errDamagedPage
	}
	for i := range p.count() {
		at := pageHeaderSize + i*elementSize
		flags, keyAt, keySize, valueSize := p.uint32At(at), at+p.uint32At(at+4), p.uint32At(at+8), p.uint32At(at+12)
		if keySize == 0 || !p.holds(keyAt, keySize+valueSize) {
			return errDamagedPage
		}
		if flags&bucketElement == 0 {
			continue
		}
		if err := w.bucket(p[keyAt+keySize:][:valueSize]); err != nil {
			return err
		}
	}
	return nil
}

func (w pageWalk) bucket(value []byte) error {
	if len(value) < bucketHeaderSize {
		return errDamagedPage
	}
	if root := binary.NativeEndian.Uint64(value); root != 0 {
		return w.tree(root)
	}
	// Were an inline page to have an ID, the next write would free the real page of that ID.
	inline := page(value[bucketHeaderSize:])
	if !inline.holds(0, pageHeaderSize) || inline.id() != 0 {
		return errDamagedPage
	}
	return w.leaf(inline)
}
