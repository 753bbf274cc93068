package backup

import (
	"bytes"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/storelib/engine"
)

// run is a sealed run of one entry, as docs/format/raft.md has it.
func run(term replication.Term, data string) []byte {
	b := le.AppendUint64(le.AppendUint64(nil, uint64(term)), 258)
	b = append(le.AppendUint32(append(b, 0, 7, 0), uint32(len(data))), data...)
	return le.AppendUint32(b, crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
}

func sample(lastIndex int64, runs ...[]byte) []byte {
	var file bytes.Buffer
	w := newWriter(&file, &Manifest{Cluster: "c", ClusterID: 9, Group: "a", BaseChecksum: baseChecksum(nil), LastIndex: lastIndex, LastTerm: 3})
	for _, entries := range runs {
		w.block(blockEntries, entries)
	}
	_ = w.end() // a buffer takes everything
	return file.Bytes()
}

func read(t testing.TB, file []byte) (data []string, err error) {
	r, err := NewReader(bytes.NewReader(file), "a.backup")
	if err != nil {
		return nil, err
	}
	err = r.Entries(t.Context(), func(records []engine.Record) error {
		for _, record := range records {
			data = append(data, string(record.Data))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	err = r.Objects(t.Context(), func(o engine.Object, _ []byte) error {
		data = append(data, o.ID.String())
		return nil
	})
	return data, err
}

func wantFault(t *testing.T, file []byte, text string) FormatError {
	t.Helper()
	_, err := read(t, file)
	fault, ok := errors.AsType[*FormatError](err)
	if !ok || fault.File != "a.backup" || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want a fault with %q", err, text)
	}
	return *fault
}

func TestGoldenBytes(t *testing.T) {
	const golden = "5047424b01000000" +
		"4d61000000" + "080002000000090a000400000000000000000a000500000000000000000a0006000000000000000008000742c4b0e3" +
		"0a000800000000000000010a000900000000000000030a000a00000000000000000b000100000001630b0003000000016100" + "f7ab5034" +
		"4c1d000000" + "03000000000000000201000000000000000700020000006869b05d0007" + "548ae154" +
		"4520000000" + "783f58be177a50472dffa5e74c91e47c4bdf347cc7d7f932b2a45319f57ef5a7" + "23da5b87"
	if got := hex.EncodeToString(sample(1, run(3, "hi"))); got != golden {
		t.Errorf("the bytes are\n%s", got)
	}
	file, _ := hex.DecodeString(golden)
	if data, err := read(t, file); err != nil || !slices.Equal(data, []string{"hi"}) {
		t.Errorf("read %q, %v", data, err)
	}
}

func TestEveryCutAndFlipIsRefusedWhereItIs(t *testing.T) {
	good := sample(2, run(3, "one"), run(3, "two"))
	for at := range good {
		flipped := slices.Clone(good)
		flipped[at] ^= 0x10
		for _, fault := range []FormatError{wantFault(t, good[:at], "cut short"), wantFault(t, flipped, "")} {
			if distance := int64(at) - fault.Position; distance < 0 || distance > 120 {
				t.Errorf("a fault at byte %d is reported as: %v", at, fault)
			}
		}
	}
}

func TestGoodBlocksInTheWrongPlaceAreRefused(t *testing.T) {
	one, two := run(3, "one"), run(3, "two")
	good, swapped := sample(2, one, two), sample(2, two, one)
	const endSize = blockHeaderSize + 32 + checksumSize
	copy(swapped[len(swapped)-endSize:], good[len(good)-endSize:])
	newer := slices.Clone(good)
	newer[len(magic)] = formatArchive + 1

	wantFault(t, swapped, "digest is wrong")
	wantFault(t, sample(2, one), "kind L should start here")
	wantFault(t, sample(1, one, two), "kind E should start here")
	wantFault(t, sample(2, run(4, "one"), two), "entry 2 is out of order")
	wantFault(t, sample(0), "out of range")
	wantFault(t, slices.Concat(good, good), "more after the end")
	wantFault(t, newer, "later release")
	wantFault(t, []byte("\x1f\x8b"), "not a Perigee backup")
}

// FuzzReader feeds the reader a file, and good blocks with the same bytes inside, since a fuzzer cannot
// guess a checksum.
func FuzzReader(f *testing.F) {
	good := sample(2, run(3, "one"), run(3, "two"))
	f.Add(good)
	f.Add(good[preambleSize+blockHeaderSize:][:le.Uint32(good[preambleSize+1:])])
	f.Add(run(3, "one")[:26])
	objects := sampleObjects(f)
	f.Add(withObjects(objects...))
	f.Add(objects[0].Encode())
	f.Add(objects[0].data)
	f.Fuzz(func(t *testing.T, data []byte) {
		var withManifest bytes.Buffer
		w := newWriter(&withManifest, new(Manifest))
		withManifest.Truncate(preambleSize)
		w.block(blockManifest, data)
		sealed := le.AppendUint32(slices.Clone(data), crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
		files := [][]byte{data, withManifest.Bytes(), sample(1, sealed), withObjects(storedObject{objects[0].Object, data})}
		if o, err := engine.DecodeObject(data); err == nil {
			files = append(files, withObjects(storedObject{o, objects[0].data}))
		}
		for _, file := range files {
			_, err := read(t, file)
			if fault, ok := errors.AsType[*FormatError](err); err != nil && (!ok || fault.Position > int64(len(file))) {
				t.Fatalf("the error names no place in the file: %v", err)
			}
		}
	})
}
